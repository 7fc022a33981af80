//go:build linux

package integration

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// These use CPU time in one process, in children that are waited for, and in
// children that nobody waits for.
const (
	spinOnce     = "while :; do :; done"
	spinChildren = "while :; do /bin/true; done"
	spinOrphans  = `exec perl -e '$SIG{CHLD} = "IGNORE"; while (1) { fork or do { $x++ for 1..50000; exit }; select undef, undef, undef, 0.005 }'`
)

func startBeside(t *testing.T, box *nsbox.Sandbox, script string) *nsbox.Cmd {
	t.Helper()
	cmd := box.Command(t.Context(), "sh", "-c", script)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	return cmd
}

func cpuOf(t *testing.T, box *nsbox.Sandbox) time.Duration {
	t.Helper()
	usage, err := box.Usage()
	require.NoError(t, err)
	return time.Duration(usage.CPU)
}

func TestExecIsNotChargedForItsNeighbours(t *testing.T) {
	const limit = 60 * time.Millisecond
	for _, c := range []struct{ earlier, later, repeated string }{
		{earlier: spinOnce}, {earlier: spinOrphans}, {later: spinChildren}, {repeated: "true"},
	} {
		box := newBox(t, nsbox.Config{})
		if c.earlier != "" {
			startBeside(t, box, c.earlier)
		}
		innocent := box.Command(t.Context(), "cat")
		innocent.CPUTime = limit
		input, err := innocent.StdinPipe()
		require.NoError(t, err)
		require.NoError(t, innocent.Start())
		if c.later != "" {
			startBeside(t, box, c.later)
		}
		eventually(t, "the neighbours to pass the limit", func() bool {
			if c.repeated != "" {
				shell(t, box, c.repeated)
			}
			return cpuOf(t, box) > 2*limit
		})
		require.NoError(t, input.Close())
		require.NoError(t, innocent.Wait(), c)
		assert.Less(t, time.Duration(innocent.Result.CPU), limit/2, c)
		require.NoError(t, box.Close())
	}
}

func TestExecIsChargedForItsWholeTree(t *testing.T) {
	const limit, idle = 100 * time.Millisecond, "exec sleep 600"
	for _, c := range []struct{ neighbour, script string }{
		{idle, spinOrphans},
		{spinOnce, spinOrphans},
		{spinChildren, spinChildren},
		{spinChildren, "(setsid sh -c '" + spinOnce + "' &); sleep 600"},
	} {
		box := newBox(t, nsbox.Config{})
		startBeside(t, box, c.neighbour)
		if c.neighbour == idle {
			shell(t, box, "until grep -qs '(sleep) S' /proc/[0-9]*/stat; do :; done")
		}
		before := cpuOf(t, box)
		hog := box.Command(t.Context(), "sh", "-c", c.script)
		hog.CPUTime, hog.Timeout = limit, patience
		require.Error(t, hog.Run())
		assert.Equal(t, nsbox.ReasonCPUTime, hog.Result.Reason, c)
		assert.GreaterOrEqual(t, time.Duration(hog.Result.CPU), limit, c)
		assert.LessOrEqual(t, time.Duration(hog.Result.CPU), cpuOf(t, box), c)
		if c.neighbour == idle {
			assert.Greater(t, time.Duration(hog.Result.CPU), (cpuOf(t, box)-before)/3, "most of it was missed")
		}
		require.NoError(t, box.Close())
	}
}

func TestKilledExecReportsItsChildrensTime(t *testing.T) {
	box := newBox(t, nsbox.Config{})
	startBeside(t, box, "sleep 600")
	hog := startBeside(t, box, spinOnce+" & wait")
	eventually(t, "some work", func() bool { return cpuOf(t, box) > 100*time.Millisecond })
	require.NoError(t, hog.Kill())
	require.Error(t, hog.Wait())
	assert.Greater(t, time.Duration(hog.Result.CPU), 50*time.Millisecond)
}

func TestMemoryKillIsBlamedOnOneExec(t *testing.T) {
	box := newBox(t, nsbox.Config{Limits: nsbox.Limits{Memory: 32 * mebibyte}})
	killedInside := startBeside(t, box, "echo $$ >pid; exec sleep 600")
	killedByCaller := startBeside(t, box, "exec sleep 600")
	hog := box.Command(t.Context(), "sh", "-c", "exec "+touchMemory(64))
	require.Error(t, hog.Run())
	assert.Equal(t, nsbox.ReasonOOM, hog.Result.Reason)

	shell(t, box, "until test -s pid; do sleep 0.01; done; kill -KILL $(cat pid)")
	require.Error(t, killedInside.Wait())
	assert.Equal(t, nsbox.ReasonSignaled, killedInside.Result.Reason)

	shell(t, box, touchMemory(64)+"; true") // no command shows the marks of this kill
	require.NoError(t, killedByCaller.Signal(syscall.SIGKILL))
	require.Error(t, killedByCaller.Wait())
	assert.NotEqual(t, nsbox.ReasonOOM, killedByCaller.Result.Reason)
}
