//go:build linux

package main

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

func init() {
	register(Suite{Name: "pool", Run: benchPool})
	register(Suite{Name: "pool-network", Run: benchPoolNetwork, OwnNetwork: true})
	register(Suite{Name: "rate", Run: benchRate})
}

// limited has every limit on.
var limited = nsbox.Config{Limits: nsbox.Limits{Memory: 256 << 20, CPU: 2, Pids: 1024}}

func (b *Bench) pool(config nsbox.Config, size int) (*nsbox.Pool, error) {
	pool, err := nsbox.NewPool(b.Context, config, nsbox.PoolOptions{Size: size})
	if err == nil {
		b.Cleanup(func() { _ = pool.Close() })
	}
	return pool, err
}

// settled returns a function that waits until pool is full and has torn down
// what was used, so that its work is not charged to the next case.
func settled(pool *nsbox.Pool, size int) func() error {
	return func() error {
		for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(200 * time.Microsecond) {
			if stats := pool.Stats(); stats.Ready == size && stats.Active == 0 {
				return nil
			}
		}
		return errors.New("the pool did not refill")
	}
}

func (b *Bench) pooledCase(name string, config nsbox.Config, atMost float64, args ...string) (Case, error) {
	const size = 4
	pool, err := b.pool(config, size)
	return Case{
		Name:   name,
		Before: settled(pool, size),
		Run:    func() error { return pool.Command(b.Context, args[0], args[1:]...).Run() },
		After:  settled(pool, size),
		Target: Target{Baseline: BubblewrapName, AtMost: atMost},
	}, err
}

func benchPool(b *Bench) error {
	pooled, err := b.pooledCase("nsbox pool", limited, 0.25, "/bin/true")
	if err != nil {
		return err
	}
	err = b.Compare(Comparison{Title: "Pooled, /bin/true", Idle: true, Chart: true, Cases: []Case{Bare("/bin/true"), pooled, Bubblewrap("/bin/true")}})
	if err != nil {
		return err
	}
	return b.arrivalRates()
}

// arrivalRates sends requests on a fixed schedule, whatever became of earlier ones.
func (b *Bench) arrivalRates() error {
	const size = 16
	pool, err := b.pool(limited, size)
	if err != nil {
		return err
	}
	var figures []Figure
	for rate := 50; ; rate += 50 {
		if err := settled(pool, size)(); err != nil {
			return err
		}
		latencies := make([]float64, b.Scale(2*rate))
		failures := make([]error, len(latencies))
		missesBefore, start := pool.Stats().Misses, time.Now()
		var requests sync.WaitGroup
		for i := range latencies {
			time.Sleep(time.Until(start.Add(time.Duration(i) * time.Second / time.Duration(rate))))
			arrived := time.Now()
			requests.Go(func() {
				failures[i] = pool.Command(b.Context, "/bin/true").Run()
				latencies[i] = Milliseconds(time.Since(arrived))
			})
		}
		requests.Wait()
		if err := errors.Join(failures...); err != nil {
			return err
		}
		cold := 100 * float64(pool.Stats().Misses-missesBefore) / float64(len(latencies))
		figures = append(figures, Figure{Name: fmt.Sprintf("%d a second, %.0f%% cold", rate, cold), Value: Percentile(latencies, 50), Unit: "ms"})
		if cold > 5 || b.Quick && rate >= 200 {
			return b.Figures("Median pooled latency by arrival rate, until the pool falls behind", figures...)
		}
	}
}

func benchPoolNetwork(b *Bench) error {
	n, err := newNetBench(b)
	if err != nil {
		return err
	}
	cases := []Case{Bubblewrap("/bin/true")}
	for _, uplink := range n.uplinks {
		config := n.config(uplink, nil)
		config.Limits = limited.Limits
		pooled, err := b.pooledCase("nsbox pool, "+uplink, config, 0.5, n.probe("connect", 1)...)
		if err != nil {
			return err
		}
		cases = append(cases, pooled)
	}
	return b.Compare(Comparison{Title: "Pooled with a network policy: connect once and exit", Idle: true, Cases: cases})
}

// benchRate keeps every core busy. Five samples of 1,000 make 5,000 sandboxes.
func benchRate(b *Bench) error {
	workers := 2 * runtime.NumCPU()
	each := b.Scale(1000) / workers
	const size = 16
	pool, err := b.pool(limited, size)
	if err != nil {
		return err
	}
	boxes := make(chan *nsbox.Sandbox, workers)
	for range workers {
		box, err := nsbox.New(b.Context, limited)
		if err != nil {
			return err
		}
		b.Cleanup(func() { _ = box.Close() })
		boxes <- box
	}
	baseline := Bubblewrap("/bin/true")
	baseline.Measure = PerSecond(workers, each, baseline.Run)
	fresh := func() (float64, error) {
		start := time.Now()
		_, err := PerSecond(workers, each, func() error { return pool.Command(b.Context, "/bin/true").Run() })()
		err = errors.Join(err, settled(pool, size)())
		return float64(workers*each) / time.Since(start).Seconds(), err
	}
	freshCase := Case{Name: "nsbox, fresh sandboxes", Measure: fresh, Target: Target{Baseline: BubblewrapName, AtLeast: 1.3}}
	exec := func() error {
		box := <-boxes
		defer func() { boxes <- box }()
		return box.Command(b.Context, "/bin/true").Run()
	}
	return b.Compare(Comparison{Title: "Sustained rate, /bin/true", Unit: "/s", Rounds: 5, Cases: []Case{
		freshCase, b.withLeanInit(freshCase),
		{Name: "nsbox, execs in live sandboxes", Measure: PerSecond(workers, each, exec), Target: Target{Baseline: BubblewrapName, AtLeast: 4}},
		baseline,
	}})
}
