//go:build linux

package integration

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/test/testnet"
)

// holdings are what a run takes from the host, and must give back.
type holdings struct {
	Processes, Descriptors, Goroutines, Mounts, Cgroups, Records int
	Links, Routes, Firewall                                      string
}

func takeStock(t *testing.T, cgroups func() int) holdings {
	// Go keeps pipes and buffers in pools, which take two collections to empty.
	runtime.GC()
	runtime.GC()
	descriptors, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	records, _ := os.ReadDir(os.Getenv("NSBOX_STATE_DIR") + "/sandboxes")
	h := holdings{
		Processes:   len(descendants(os.Getpid())) + len(supervisorsOf(os.Getenv("NSBOX_STATE_DIR"))),
		Descriptors: len(descriptors), Goroutines: runtime.NumGoroutine(), Cgroups: cgroups(), Records: len(records),
		Mounts: strings.Count(readText(t, "/proc/self/mountinfo"), "\n"),
		Links:  onSealedHost(t, "ip -br link | cut -d' ' -f1"), Routes: onSealedHost(t, "ip route; ip -6 route"),
	}
	if isRoot() {
		h.Firewall = onSealedHost(t, "nft --stateless list ruleset")
	}
	return h
}

// A soakRun does one kind of run, and says what was wrong with it.
type soakRun func(ctx context.Context, tag string) error

// expectEnd returns a run of a script, with the tag as $0, that must end for a reason.
// If that is its own exit, it must print the tag.
func expectEnd(reason nsbox.Reason, script string, command func(context.Context, string, ...string) *nsbox.Cmd) soakRun {
	return func(ctx context.Context, tag string) error {
		cmd := command(ctx, "bash", "-c", script, tag)
		cmd.Stdin = strings.NewReader(tag + "\n")
		output, err := cmd.CombinedOutput()
		if cmd.Result == nil || cmd.Result.Reason != reason || reason == nsbox.ReasonExited && (err != nil || strings.TrimSpace(string(output)) != tag) {
			return fmt.Errorf("%s: want %s, got %.200q and %w", script, reason, output, err)
		}
		return nil
	}
}

func soakRuns(t *testing.T, pool *nsbox.Pool) []soakRun {
	cold := func(config nsbox.Config) func(context.Context, string, ...string) *nsbox.Cmd {
		return func(ctx context.Context, name string, args ...string) *nsbox.Cmd {
			return nsbox.Command(ctx, config, name, args...)
		}
	}
	limited := func(reason nsbox.Reason, limits nsbox.Limits, script string) soakRun {
		return expectEnd(reason, script, cold(nsbox.Config{Limits: limits}))
	}
	const exited = nsbox.ReasonExited
	const fetch = `! { : </dev/tcp/203.0.113.10/81; } 2>/dev/null && exec 3<>/dev/tcp/echo.example.org/80 && echo $0 >&3 && head -1 <&3`
	plain, pooled := expectEnd(exited, "cat", cold(nsbox.Config{})), expectEnd(exited, "sleep 100 & echo $0", pool.Command)
	return []soakRun{
		plain, plain, plain, pooled, pooled, pooled,
		expectEnd(exited, "echo $0 >$0; cat $0; rm $0", cold(nsbox.Config{ProjectDir: t.TempDir()})),
		expectEnd(exited, "cat >file; cat file", cold(nsbox.Config{ProjectDir: t.TempDir(), Overlay: true})),
		expectEnd(exited, fetch, cold(nsbox.Config{Network: networkOf("+echo.example.org:80", "relay")})),
		expectEnd(exited, fetch, cold(nsbox.Config{Network: networkOf("+echo.example.org:80", "auto")})),
		expectEnd(nsbox.ReasonSignaled, "kill $$", cold(nsbox.Config{})),
		limited(nsbox.ReasonTimeout, nsbox.Limits{Timeout: 20 * time.Millisecond}, "setsid sleep 100 & sleep 100"),
		limited(nsbox.ReasonCPUTime, nsbox.Limits{CPUTime: 5 * time.Millisecond}, "while :; do :; done"),
		limited(nsbox.ReasonOutputLimit, nsbox.Limits{Output: 1000}, "yes"),
		limited(nsbox.ReasonOOM, nsbox.Limits{Memory: 4 << 20}, "exec dd if=/dev/zero of=/dev/null bs=32M count=1"),
		soakMissingProgram, soakCancelled, soakSession, soakDetached,
	}
}

func soakMissingProgram(ctx context.Context, tag string) error {
	if err := nsbox.Command(ctx, nsbox.Config{}, tag).Run(); nsbox.ExitCode(err) != nsbox.ExitNotFound {
		return fmt.Errorf("a missing program gave %w", err)
	}
	return nil
}

// soakCancelled gives up somewhere between the first step and the running command.
func soakCancelled(ctx context.Context, tag string) error {
	number, _ := strconv.Atoi(strings.TrimPrefix(tag, "run"))
	ctx, cancel := context.WithTimeout(ctx, 100*time.Microsecond<<(number%14))
	defer cancel()
	config := nsbox.Config{Network: nsbox.Network{AllowInternet: number%3 == 0}}
	if err := nsbox.Command(ctx, config, "sleep", "100").Run(); !errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("a cancelled run gave %w", err)
	}
	return nil
}

func soakSession(ctx context.Context, tag string) error {
	box, err := nsbox.New(ctx, nsbox.Config{})
	if err != nil {
		return err
	}
	terminal := box.Command(ctx, "test", "-t", "1")
	terminal.Terminal = &nsbox.WindowSize{Rows: 24, Cols: 80}
	return errors.Join(box.WriteFile("file", []byte(tag), 0o600), terminal.Run(),
		expectEnd(nsbox.ReasonExited, "sleep 100 & cat file", box.Command)(ctx, tag), box.Close())
}

func soakDetached(ctx context.Context, tag string) error {
	d, err := nsbox.Start(ctx, nsbox.Config{})
	if err != nil {
		return err
	}
	box, err := d.Connect(ctx)
	if err == nil {
		err = errors.Join(expectEnd(nsbox.ReasonExited, "cat", box.Command)(ctx, tag), box.Close())
	}
	return errors.Join(err, d.Destroy(ctx))
}

func soak(t *testing.T, total int) {
	const atOnce = 64
	pool, err := nsbox.NewPool(t.Context(), nsbox.Config{}, nsbox.PoolOptions{Size: 8, MaxActive: 2 * atOnce})
	require.NoError(t, err)
	runs := soakRuns(t, pool)
	var next, failures atomic.Int64
	var workers sync.WaitGroup
	for range atOnce {
		workers.Go(func() {
			for i := int(next.Add(1)); i <= total && failures.Load() < 20; i = int(next.Add(1)) {
				ctx, cancel := context.WithTimeout(t.Context(), patience)
				if !assert.NoError(t, runs[i%len(runs)](ctx, "run"+strconv.Itoa(i)), "run %d", i) {
					failures.Add(1)
				}
				cancel()
			}
		})
	}
	workers.Wait()
	require.NoError(t, pool.Close())
}

func TestSoak(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	total := scaled(300, 50_000)
	if count, err := strconv.Atoi(os.Getenv("NSBOX_TEST_SOAK")); err == nil {
		total = count
	}
	world.DNS.Set("echo.example.org", "203.0.113.10")
	serveEcho(t, world, "203.0.113.10:80", "203.0.113.10:81")
	cgroups := watchCgroups(t)
	ownRecords(t)

	// The first of each kind starts what lasts as long as the process, such as its poller.
	soak(t, 20)
	var before holdings
	eventually(t, "the first runs to be gone", func() bool {
		earlier := before
		time.Sleep(100 * time.Millisecond)
		before = takeStock(t, cgroups)
		return before == earlier && before.Processes+before.Cgroups+before.Records == 0 && !strings.Contains(before.Links+before.Firewall, "nsbox")
	})
	began := time.Now()
	soak(t, total)
	t.Logf("%d runs in %v", total, time.Since(began).Round(time.Millisecond))
	assert.EventuallyWithT(t, func(c *assert.CollectT) {
		after := takeStock(t, cgroups)
		after.Goroutines-- // this one
		assert.Equal(c, before, after)
	}, patience/3, 100*time.Millisecond)

	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	assert.Less(t, memory.HeapAlloc, uint64(16<<20), "the heap grows with each run")
}
