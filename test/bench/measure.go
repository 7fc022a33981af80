//go:build linux

package main

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"
)

const (
	defaultRounds = 200
	idlePause     = 100 * time.Millisecond
)

// A Target bounds a row's median: its ratio to the row named Baseline or, with no
// Baseline, its own value in the table's unit. A zero bound is no bound.
type Target struct {
	Baseline        string
	AtMost, AtLeast float64
}

// A Case is one way to do the job that a comparison measures.
type Case struct {
	Name   string
	Target Target

	// Run does the job once, and is timed.
	Run func() error

	// Measure replaces Run for a case that takes its own reading, in the
	// comparison's unit: a rate, or the time of only part of its work.
	Measure func() (float64, error)

	// Before and After run around each sample, untimed. Either may be nil.
	Before, After func() error

	// Unavailable says why a peer cannot run here. Its row then says so.
	Unavailable string
}

// A Comparison samples its cases in turn, so that all meet the same noise.
type Comparison struct {
	Title string
	Cases []Case

	// Unit is "ms" if empty. Cases that set Run may also use "µs" or "s".
	Unit string

	// Rounds is the number of samples of each case; 200 if zero.
	Rounds int

	// Idle adds a table of a quarter as many samples, each after a pause in
	// which caches cool and the kernel's grace periods end.
	Idle bool

	// Chart includes the comparison in the -svg drawing.
	Chart bool
}

// Compare measures the cases and prints their medians and 99th percentiles.
func (b *Bench) Compare(c Comparison) error {
	c.Unit = cmp.Or(c.Unit, "ms")
	rounds := b.Scale(cmp.Or(c.Rounds, defaultRounds))
	if !c.Idle {
		return b.compare(c, c.Title, rounds, 0)
	}
	if err := b.compare(c, c.Title+", back to back", rounds, 0); err != nil {
		return err
	}
	return b.compare(c, fmt.Sprintf("%s, after %d ms idle", c.Title, idlePause.Milliseconds()), max(rounds/4, 3), idlePause)
}

func (b *Bench) compare(c Comparison, title string, rounds int, pause time.Duration) error {
	samples := make([][]float64, len(c.Cases))
	for range rounds + 1 {
		// A fixed order would always charge one case for another's teardown.
		for _, i := range rand.Perm(len(c.Cases)) {
			if err := b.Context.Err(); err != nil {
				return err
			}
			if c.Cases[i].Unavailable != "" {
				continue
			}
			value, err := c.Cases[i].sample(c.Unit, pause)
			if err != nil {
				return fmt.Errorf("%s: %s: %w", title, c.Cases[i].Name, err)
			}
			samples[i] = append(samples[i], value)
		}
	}

	t := table{title: title, unit: c.Unit, samples: rounds}
	for i, each := range c.Cases {
		r := row{Figure: Figure{Name: each.Name, Unit: c.Unit, Target: each.Target}, unavailable: each.Unavailable}
		if each.Unavailable == "" {
			warm := samples[i][1:]
			r.Value, r.p99 = Percentile(warm, 50), Percentile(warm, 99)
		}
		t.rows = append(t.rows, r)
	}
	if c.Chart {
		b.charted = append(b.charted, t)
	}
	return b.print(t)
}

var timeUnits = map[string]time.Duration{"µs": time.Microsecond, "ms": time.Millisecond, "s": time.Second}

func (c *Case) sample(unit string, pause time.Duration) (value float64, err error) {
	if c.Before != nil {
		if err := c.Before(); err != nil {
			return 0, err
		}
	}
	time.Sleep(pause)
	switch {
	case c.Measure != nil:
		value, err = c.Measure()
	case timeUnits[unit] == 0:
		err = fmt.Errorf("%q is no unit of time, so the case needs Measure", unit)
	default:
		start := time.Now()
		err = c.Run()
		value = float64(time.Since(start)) / float64(timeUnits[unit])
	}
	if c.After != nil {
		err = cmp.Or(err, c.After())
	}
	return value, err
}

// Percentile returns the smallest sample that p percent of them do not exceed.
func Percentile(samples []float64, p float64) float64 {
	rank := int(math.Ceil(p * float64(len(samples)) / 100))
	return slices.Sorted(slices.Values(samples))[max(rank, 1)-1]
}

// Milliseconds converts a time for [Case.Measure] or a [Figure].
func Milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

// PerSecond returns a [Case.Measure] that calls run n times in each of several
// goroutines, and gives the calls completed per second.
func PerSecond(goroutines, n int, run func() error) func() (float64, error) {
	return func() (float64, error) {
		done := make(chan error)
		start := time.Now()
		for range goroutines {
			go func() {
				var err error
				for i := 0; i < n && err == nil; i++ {
					err = run()
				}
				done <- err
			}()
		}
		var err error
		for range goroutines {
			err = cmp.Or(err, <-done)
		}
		return float64(goroutines*n) / time.Since(start).Seconds(), err
	}
}
