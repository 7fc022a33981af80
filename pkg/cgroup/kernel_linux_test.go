package cgroup

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/cgroups/v3/cgroup1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/cgroup/counter"
)

const mib = 1 << 20

// The test binary also plays an owner, which makes a group and waits.
func TestMain(m *testing.M) {
	if os.Getenv("PLAY_OWNER") == "" {
		os.Exit(m.Run())
	}
	g, err := testHost().New(usual)
	if err != nil {
		panic(err)
	}
	fmt.Println(g.tops[0].path)
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func testHost() *Host { return Open(os.Getenv("NSBOX_CGROUP_PARENT")) }

func usableHost(t testing.TB) *Host {
	host := testHost()
	for f := range featureCount {
		err := host.Check(f)
		if err != nil && os.Getenv("CI") == "" {
			t.Skip(err)
		}
		require.NoError(t, err)
	}
	return host
}

func newGroup(t *testing.T, limits Limits) *Group {
	g, err := usableHost(t).New(limits)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, g.Close()) })
	return g
}

// shell prepares a script to run in a group, which it enters as a workload does.
func shell(t *testing.T, g *Group, script string) *exec.Cmd {
	dirFD, tasks := g.Entry()
	cmd := exec.Command("sh", "-c", "")
	cmd.SysProcAttr = &syscall.SysProcAttr{UseCgroupFD: dirFD >= 0, CgroupFD: dirFD}
	for i, fd := range tasks {
		dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		require.NoError(t, err)
		f := os.NewFile(uintptr(dup), "tasks")
		t.Cleanup(func() { _ = f.Close() })
		cmd.ExtraFiles = append(cmd.ExtraFiles, f)
		cmd.Args[2] += fmt.Sprintf("echo 0 >&%d || exit; ", 3+i)
	}
	cmd.Args[2] += script
	return cmd
}

func allocate(size int) string {
	return fmt.Sprintf("exec perl -e '$x = 1; $x x= %d'", size)
}

func value(t *testing.T, c counter.Counter) int64 {
	n, err := c.Read()
	require.NoError(t, err)
	return n
}

func TestCountersTellWhatHappened(t *testing.T) {
	g := newGroup(t, Limits{Memory: 32 * mib})
	counters := g.Counters()
	require.NoError(t, shell(t, g, allocate(16*mib)).Run())
	assert.Zero(t, value(t, counters.OOMKills))
	assert.InDelta(t, 20*mib, value(t, counters.PeakMemory), 4*mib)

	cmd := shell(t, g, allocate(64*mib))
	require.Error(t, cmd.Run())
	assert.EqualValues(t, 1, value(t, counters.OOMKills))
	assert.InDelta(t, 32*mib, value(t, counters.PeakMemory), mib)
	assert.Greater(t, time.Duration(value(t, counters.CPU)), cmd.ProcessState.SystemTime()/2)

	g.Release()
	usage, err := g.Usage()
	require.NoError(t, err)
	assert.InDelta(t, 32*mib, usage.PeakMemory, mib)
}

func TestUpdateTightensAndLoosens(t *testing.T) {
	g := newGroup(t, Limits{Memory: 128 * mib, CPU: 2})
	for _, step := range []struct {
		limits Limits
		fits   bool
	}{
		{Limits{Memory: 16 * mib, CPU: 1}, false},
		{Limits{Memory: 256 * mib, Swap: mib, Pids: 1 << 30}, true},
		{Limits{Memory: 16 * mib, Pids: 4}, false},
		{Limits{Swap: -1}, true},
	} {
		require.NoError(t, g.Update(step.limits))
		assert.Equal(t, step.fits, shell(t, g, allocate(32*mib)).Run() == nil, step.limits)
	}
	require.NoError(t, g.Update(Limits{CPU: MinCPU}))
	require.NoError(t, g.Update(Limits{CPU: 0.5}))
}

func TestLimitsReadTheSameElsewhere(t *testing.T) {
	g := newGroup(t, Limits{CPU: 0.5, Memory: 64 * mib, Swap: 32 * mib, Pids: 9})
	if g.host.version == 2 {
		for file, want := range map[string]string{
			"cpu.max": "50000 100000", "memory.max": "67108864", "memory.swap.max": "33554432", "pids.max": "9",
		} {
			got, err := os.ReadFile(filepath.Join(g.Views()[0].Source, file))
			require.NoError(t, err)
			assert.Equal(t, want+"\n", string(got), file)
		}
		return
	}
	cmd := shell(t, g, "echo; exec sleep 60")
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	defer func() { _ = cmd.Process.Kill(); _ = cmd.Wait() }()
	_, err = out.Read(make([]byte, 1))
	require.NoError(t, err)

	theirs, err := cgroup1.Load(cgroup1.PidPath(cmd.Process.Pid))
	require.NoError(t, err)
	stats, err := theirs.Stat(cgroup1.IgnoreNotExist)
	require.NoError(t, err)
	assert.EqualValues(t, 64*mib, stats.Memory.Usage.Limit)
	assert.EqualValues(t, 96*mib, stats.Memory.Swap.Limit)
	assert.EqualValues(t, 9, stats.Pids.Limit)
	usage, err := g.Usage()
	require.NoError(t, err)
	assert.EqualValues(t, stats.Pids.Current, usage.Pids)
}

func TestCloseWaitsForTheDyingAndLeavesNothing(t *testing.T) {
	usableHost(t)
	descriptors := func() int { return len(listNames("/proc/self/fd")) }
	before := descriptors()
	require.NoError(t, newGroup(t, usual).Close())
	assert.Equal(t, before, descriptors())

	g := newGroup(t, usual)
	views := g.Views()
	cmd := shell(t, g, "echo; exec sleep 0.2")
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	_, err = out.Read(make([]byte, 1))
	require.NoError(t, err)
	require.NoError(t, g.Close())
	require.NoError(t, cmd.Wait())
	for _, view := range views {
		assert.NoDirExists(t, view.Source)
	}
}

func TestViewsAreReadableUnderAnyUmask(t *testing.T) {
	defer unix.Umask(unix.Umask(0o077))
	for _, view := range newGroup(t, usual).Views() {
		info, err := os.Stat(view.Source)
		require.NoError(t, err)
		assert.EqualValues(t, 0o004, info.Mode()&0o006, view)
	}
}

func TestSweepRemovesOnlyTheGroupsOfTheDead(t *testing.T) {
	host := usableHost(t)
	for range 70 { // enough for Sweep to take its short cut
		newGroup(t, usual)
	}
	for name, flags := range map[string]uintptr{"here": 0, "in another pid namespace": unix.CLONE_NEWPID} {
		t.Run(name, func(t *testing.T) {
			if flags != 0 && os.Geteuid() != 0 {
				t.Skip("only root can make a pid namespace")
			}
			owner := exec.Command(os.Args[0])
			owner.Env, owner.Stderr = append(os.Environ(), "PLAY_OWNER=1"), os.Stderr
			owner.SysProcAttr = &syscall.SysProcAttr{Cloneflags: flags}
			_, err := owner.StdinPipe()
			require.NoError(t, err)
			out, err := owner.StdoutPipe()
			require.NoError(t, err)
			require.NoError(t, owner.Start())
			var top string
			_, err = fmt.Fscanln(out, &top)
			require.NoError(t, err)

			host.Sweep()
			assert.DirExists(t, top)
			require.NoError(t, owner.Process.Kill())
			require.Error(t, owner.Wait())
			host.Sweep()
			prefix := strings.TrimRight(filepath.Base(top), "0123456789abcdef")
			for _, parent := range host.Parents() {
				left, _ := filepath.Glob(filepath.Join(parent, prefix+"*"))
				assert.Empty(t, left)
			}
		})
	}
}
