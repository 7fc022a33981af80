//go:build linux

package integration

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// fullPool returns a pool that has filled, and that the test's end closes.
func fullPool(t *testing.T, config nsbox.Config, options nsbox.PoolOptions) *nsbox.Pool {
	t.Helper()
	pool, err := nsbox.NewPool(t.Context(), config, options)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, pool.Close()) })
	eventually(t, "a full pool", func() bool { return pool.Stats().Ready >= options.Size })
	return pool
}

// ownInits returns the pids of this process's children that are live inits.
func ownInits() []int {
	lists, _ := filepath.Glob("/proc/self/task/*/children")
	var pids []int
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		for child := range strings.FieldsSeq(string(children)) {
			if name, _ := os.ReadFile("/proc/" + child + "/cmdline"); string(name) == "nsbox-init\x00" {
				pid, _ := strconv.Atoi(child)
				pids = append(pids, pid)
			}
		}
	}
	return pids
}

func newInit(others []int) int {
	return slices.DeleteFunc(ownInits(), func(pid int) bool { return slices.Contains(others, pid) })[0]
}

func TestPoolHandsEachSandboxOutOnce(t *testing.T) {
	pool := fullPool(t, nsbox.Config{}, nsbox.PoolOptions{Size: 2})
	for range 10 {
		output, err := pool.Command(t.Context(), "sh", "-c", "ls -A /tmp . ~ | wc -w; touch /tmp/a a ~/a").Output()
		require.NoError(t, err)
		assert.Equal(t, "3\n", string(output)) // the three headings
	}
	stats := pool.Stats()
	assert.EqualValues(t, 10, stats.Hits+stats.Misses)
	assert.GreaterOrEqual(t, stats.Hits, int64(2))
}

// A pooled sandbox's first command is cloned before it is known.
func TestPoolConfinesItsFirstCommandAsAnyOther(t *testing.T) {
	describe := describeConfinement + "grep SigIgn /proc/self/status; read -r line <&3; echo $line"
	run := func(box *nsbox.Sandbox) string {
		reader, writer, err := os.Pipe()
		require.NoError(t, err)
		defer reader.Close()
		_, err = writer.WriteString("passed\n")
		require.NoError(t, errors.Join(err, writer.Close()))
		cmd := box.Command(t.Context(), "sh", "-c", describe)
		cmd.ExtraFiles = []*os.File{reader}
		output, err := cmd.Output()
		require.NoError(t, err)
		return string(output)
	}
	want := run(newBox(t, nsbox.Config{}))
	assert.Contains(t, want, "Seccomp:\t2")
	assert.Contains(t, want, "passed")

	box, err := fullPool(t, nsbox.Config{}, nsbox.PoolOptions{Size: 1}).Get(t.Context())
	require.NoError(t, err)
	defer box.Close()
	require.ErrorIs(t, box.Command(t.Context(), "no-such-program").Run(), syscall.ENOENT)
	assert.Equal(t, want, run(box))
	assert.Equal(t, want, run(box))
}

func TestPoolBlamesNoCommandForAKillBeforeItsStart(t *testing.T) {
	others := ownInits()
	pool := fullPool(t, nsbox.Config{}, nsbox.PoolOptions{Size: 1})
	init := newInit(others)
	eventually(t, "the held command", func() bool { return len(children(init)) == 1 })
	held := children(init)[0]
	require.NoError(t, syscall.Kill(held, syscall.SIGKILL))
	eventually(t, "its end", func() bool { return strings.Contains(readText(t, procPath(held, "status")), "zombie") })

	box, err := pool.Get(t.Context())
	require.NoError(t, err)
	defer box.Close()
	require.ErrorAs(t, box.Command(t.Context(), "true").Run(), new(*nsbox.SetupError))
	assert.Equal(t, "alive", shell(t, box, "echo alive"))
}

func TestPoolAdaptsAtHandOut(t *testing.T) {
	base := nsbox.Config{Limits: nsbox.Limits{Memory: 256 << 20}}
	pool := fullPool(t, base, nsbox.PoolOptions{Size: 2})
	allocate := func(config nsbox.Config) nsbox.Reason {
		box, err := pool.GetFor(t.Context(), config)
		require.NoError(t, err)
		defer box.Close()
		require.NoError(t, box.WriteFile("a.py", []byte(`import os; b"x" * (int(os.environ["MIB"]) << 20)`), 0o644))
		cmd := box.Command(t.Context(), "python3", "a.py")
		_ = cmd.Run()
		require.Contains(t, []int{0, 137}, cmd.Result.ExitCode)
		return cmd.Result.Reason
	}
	config := base
	config.Env = []string{"MIB=64"}
	assert.Equal(t, nsbox.ReasonExited, allocate(config))
	config.Limits.Memory = 32 << 20
	assert.Equal(t, nsbox.ReasonOOM, allocate(config))
	assert.EqualValues(t, 2, pool.Stats().Hits)

	config.Limits = nsbox.Limits{Tmp: 1 << 20}
	assert.Equal(t, nsbox.ReasonExited, allocate(config))
	assert.EqualValues(t, 1, pool.Stats().Misses)
}

func TestPoolStartsClocksAtHandOut(t *testing.T) {
	const timeout = 500 * time.Millisecond
	pool := fullPool(t, nsbox.Config{Limits: nsbox.Limits{Timeout: timeout}}, nsbox.PoolOptions{Size: 1})
	time.Sleep(timeout + 100*time.Millisecond)
	require.NoError(t, pool.Command(t.Context(), "true").Run())
	assert.Equal(t, nsbox.ExitTimeout, nsbox.ExitCode(pool.Command(t.Context(), "sleep", "600").Run()))
}

func TestPoolPushesBack(t *testing.T) {
	pool := fullPool(t, nsbox.Config{}, nsbox.PoolOptions{Size: 1, MaxActive: 1, MaxWaiting: 1})
	held, err := pool.Get(t.Context())
	require.NoError(t, err)

	impatient, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, err = pool.Get(impatient)
	assert.ErrorIs(t, err, context.DeadlineExceeded)

	waiter := make(chan error)
	go func() { waiter <- pool.Command(t.Context(), "true").Run() }()
	eventually(t, "a waiter", func() bool { return pool.Stats().Waiting == 1 })
	_, err = pool.Get(t.Context())
	assert.ErrorIs(t, err, nsbox.ErrBusy)
	require.NoError(t, held.Close())
	assert.NoError(t, <-waiter)
}

func TestPoolSkipsTheDeadAndLeavesNothing(t *testing.T) {
	eventually(t, "earlier sandboxes' end", func() bool { return len(ownInits()) == 0 })
	pool := fullPool(t, nsbox.Config{}, nsbox.PoolOptions{Size: 3})
	inits := ownInits()
	require.Len(t, inits, 3)
	for _, pid := range inits {
		require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
		eventually(t, "its end", func() bool { return syscall.Kill(pid, 0) != nil })
	}
	box, err := pool.Get(t.Context())
	require.NoError(t, err)
	marker := uniqueSleep()
	shell(t, box, "sleep "+marker+" &")

	require.NoError(t, pool.Close())
	assert.Zero(t, processesWith(marker))
	eventually(t, "every init's end", func() bool { return len(ownInits()) == 0 })
	_, err = pool.Get(t.Context())
	assert.ErrorIs(t, err, nsbox.ErrClosed)
}

func TestPoolReportsABadConfigAtOnce(t *testing.T) {
	_, err := nsbox.NewPool(t.Context(), nsbox.Config{ProjectDir: "/no/such"}, nsbox.PoolOptions{})
	assert.ErrorIs(t, err, os.ErrNotExist)
}

// An owner of many sandboxes passes each its sockets through descriptors that it keeps.
func TestManySandboxesHoldOnlyTheirOwnSockets(t *testing.T) {
	require.NoError(t, nsbox.Command(t.Context(), nsbox.Config{}, "true").Run())
	held := len(openDescriptors(t, os.Getpid()))
	var boxes []*nsbox.Sandbox
	for range 40 {
		boxes = append(boxes, newBox(t, nsbox.Config{}))
	}
	others := ownInits()
	last := newBox(t, nsbox.Config{})
	assert.Equal(t, "0 1 2 3", shell(t, last, "cd /proc/self/fd; echo *"))

	cmd := last.Command(t.Context(), "sleep", "600")
	require.NoError(t, cmd.Start())
	require.NoError(t, syscall.Kill(newInit(others), syscall.SIGKILL))
	require.Error(t, cmd.Wait())
	require.ErrorIs(t, last.Command(t.Context(), "true").Run(), nsbox.ErrClosed)

	for _, box := range append(boxes, last) {
		require.NoError(t, box.Close())
	}
	eventually(t, "the descriptors to be closed", func() bool { return len(openDescriptors(t, os.Getpid())) <= held })
}
