//go:build linux

package integration

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/cgroup"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

const mebibyte = 1 << 20

// touchMemory is a command that fills one buffer of this many MiB, and exits.
// Zeros would not do: under pressure, the kernel can drop pages that hold only those.
func touchMemory(size int) string {
	return fmt.Sprintf("perl -e '$x = 1; $x x= %d << 20'", size)
}

func runLimited(t *testing.T, script string, flags ...string) (outcome, nsbox.Result) {
	t.Helper()
	return runResult(t, append(flags, "--", "sh", "-c", script)...)
}

func TestLimitMemory(t *testing.T) {
	o, result := runLimited(t, "exec "+touchMemory(128), "--memory", "205M")
	o.ok(t)
	assert.InDelta(t, 136*mebibyte, result.PeakMemory, 8*mebibyte)
	assert.Subset(t, result.Enforced, []string{"memory", "swap", "pids"})

	o, result = runLimited(t, "exec "+touchMemory(512), "--memory", "205M")
	assert.Equal(t, nsbox.ReasonOOM, result.Reason)
	assert.Equal(t, "SIGKILL", result.Signal)
	assert.InDelta(t, 205*mebibyte, result.PeakMemory, 2*mebibyte)
	assert.Equal(t, 137, o.code)
	assert.Contains(t, o.stderr, "--memory")
}

func TestLimitMemoryCountsAChildOfAShell(t *testing.T) {
	limit, size := 512, 700
	if inGuest() {
		limit, size = 51, 70
	}
	o, result := runLimited(t, touchMemory(size)+"; echo went on", "--memory", strconv.Itoa(limit)+"M")
	assert.Equal(t, "went on\n", o.stdout)
	assert.Equal(t, nsbox.ReasonOOM, result.Reason)
	assert.InDelta(t, limit*mebibyte, result.PeakMemory, 2*mebibyte)
}

func TestLimitMemoryCountsFilesAndSparesInit(t *testing.T) {
	box := newBox(t, nsbox.Config{Limits: nsbox.Limits{Memory: 16 * mebibyte}})
	cmd := box.Command(t.Context(), "dd", "if=/dev/zero", "of=/tmp/fill", "bs=64k", "count=1024")
	require.Error(t, cmd.Run())
	assert.Equal(t, nsbox.ReasonOOM, cmd.Result.Reason)

	// With no room left, a command may fail, but must end and spare the sandbox.
	cmd = box.Command(t.Context(), "true")
	cmd.Timeout = patience
	if _ = cmd.Run(); cmd.Result != nil {
		assert.Contains(t, []nsbox.Reason{nsbox.ReasonExited, nsbox.ReasonOOM}, cmd.Result.Reason)
	}
	require.NoError(t, box.Remove("/tmp/fill"))
	assert.Equal(t, "again", shell(t, box, "echo again"))
}

func TestLimitSwap(t *testing.T) {
	_, result := runLimited(t, touchMemory(48), "--memory", "32M")
	assert.Equal(t, nsbox.ReasonOOM, result.Reason, "no swap is the default")

	_, result = runLimited(t, touchMemory(48), "--memory", "32M", "--swap", "64M")
	if !cgroup.HasSwap() {
		require.False(t, inGuest(), "the guest is where swap is tested")
		assert.Equal(t, nsbox.ReasonOOM, result.Reason)
		return
	}
	assert.True(t, result.Success(), result)

	_, result = runLimited(t, touchMemory(96), "--memory", "32M", "--swap", "16M")
	assert.Equal(t, nsbox.ReasonOOM, result.Reason)
}

const spinTwice = "while :; do :; done & while :; do :; done"

func TestLimitCPU(t *testing.T) {
	cores := func(flags ...string) float64 {
		_, result := runLimited(t, spinTwice, flags...)
		require.Equal(t, nsbox.ReasonTimeout, result.Reason)
		return float64(result.CPU) / float64(result.Wall)
	}
	const low, high = 0.425, 0.575
	// A busy host can only lower a share, so the best of a few is the limit's.
	var limited, free float64
	for try := 0; try < 3 && (limited < low || free < high); try++ {
		limited = max(limited, cores("--cpu", "0.5", "--timeout", "2s"))
		free = max(free, cores("--timeout", "500ms"))
	}
	assert.Less(t, limited, high)
	if limited < low && free < 1 && os.Getenv("CI") == "" {
		t.Skipf("the host is too busy to spare a core: %.2f without a limit", free)
	}
	assert.Greater(t, limited, low)
	assert.Greater(t, free, high)
}

func TestLimitCPUTimeCountsTheTreeAndNotItsSleep(t *testing.T) {
	o, result := runLimited(t, spinTwice, "--cpu-time", "400ms", "--timeout", "60s")
	assert.Equal(t, nsbox.ExitTimeout, o.code)
	assert.Equal(t, nsbox.ReasonCPUTime, result.Reason)
	assert.WithinRange(t, time.Unix(0, int64(result.CPU)), time.Unix(0, 400e6), time.Unix(0, 900e6))

	if !inGuest() { // where merely starting a program can take that long
		runShell(t, "sleep 0.5", "--cpu-time", "400ms").ok(t)
	}
}

func TestLimitTimeoutEndsTheWholeTree(t *testing.T) {
	marker := uniqueSleep()
	o, result := runLimited(t, fmt.Sprintf("setsid sleep %s & sleep %[1]s", marker), "--timeout", "1s")
	assert.Equal(t, nsbox.ExitTimeout, o.code)
	assert.Equal(t, nsbox.ReasonTimeout, result.Reason)
	assert.InDelta(t, 1.25, time.Duration(result.Wall).Seconds(), 0.25)
	assert.Zero(t, processesWith(marker))
}

func TestLimitOutput(t *testing.T) {
	o, result := runLimited(t, "head -c 600 /dev/zero >&2; yes | head -c 1M; sleep 5", "--max-output", "64K")
	assert.Equal(t, nsbox.ReasonOutputLimit, result.Reason)
	assert.Equal(t, "SIGKILL", result.Signal)
	assert.Equal(t, 64<<10, len(o.stdout)+strings.Count(o.stderr, "\x00"))

	assert.Len(t, runShell(t, "head -c 65536 /dev/zero", "--max-output", "64K").ok(t), 64<<10)
}

// forkLoop tries for 30 children, and prints how many it has after each.
const forkLoop = `i=0; while [ $i -lt 30 ]; do sleep 60 & i=$((i+1)); echo $i; done`

func lastLine(text string) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	return lines[len(lines)-1]
}

func TestLimitPids(t *testing.T) {
	assert.Equal(t, "9", lastLine(runShell(t, forkLoop, "--pids", "10").stdout))
	assert.Equal(t, "30", lastLine(runShell(t, forkLoop).ok(t)))
}

func TestLimitTmpAndShm(t *testing.T) {
	for dir, flag := range map[string]string{"/tmp": "--tmp", "/dev/shm": "--shm", "/workspace": "--disk", "/home/sandbox": "--disk"} {
		o := runShell(t, fmt.Sprintf("head -c 3M /dev/zero >%s/a && echo fits && head -c 2M /dev/zero >%[1]s/b", dir), flag, "4M")
		assert.Equal(t, "fits\n", o.stdout, dir)
		assert.Contains(t, o.stderr, "No space left on device", dir)
	}

	const emptyFiles = "cd /tmp; seq 1500 | xargs touch"
	runShell(t, emptyFiles, "--tmp", "1M").ok(t)
	assert.Contains(t, runShell(t, emptyFiles, "--tmp", "64K").stderr, "No space left on device")
}

func TestLimitDefaultsAreInForce(t *testing.T) {
	script := "cd /sys/fs/cgroup; cat memory.max pids.max"
	if cgroupHost(t).Version() == 1 {
		script = "cd /sys/fs/cgroup; cat memory/memory.limit_in_bytes pids/pids.max"
	}
	o := runShell(t, script+"; df -BM --output=size /tmp /dev/shm /workspace /home/sandbox | sed 1d")
	assert.Equal(t, []string{"2147483648", "1024", "512M", "64M", "1024M", "1024M"}, strings.Fields(o.ok(t)))
}

func TestLimitHogsLeaveTheSandboxAnswering(t *testing.T) {
	for name, script := range map[string]string{
		"cpu":    "for i in 1 2 3 4 5 6; do while :; do :; done & done; touch ready; wait",
		"memory": "touch ready; for i in $(seq 1000); do " + touchMemory(64) + "; done; sleep 60",
		"fork":   "touch ready; for i in $(seq 1000); do (sleep 60 &); done 2>/dev/null & exec sleep 60",
	} {
		t.Run(name, func(t *testing.T) {
			box := newBox(t, nsbox.Config{Limits: nsbox.Limits{CPU: 0.5, Memory: 32 * mebibyte, Pids: 16}})
			require.NoError(t, box.WriteFile("note", []byte("still here"), 0o644))
			hog := box.Command(t.Context(), "sh", "-c", script)
			require.NoError(t, hog.Start())
			eventually(t, "the hog to reach a limit", func() bool {
				usage, err := box.Usage()
				require.NoError(t, err)
				return usage.Pids >= 15 || usage.PeakMemory >= 31*mebibyte || name == "cpu" && usage.Pids >= 7
			})
			note, err := box.ReadFile("note")
			require.NoError(t, err)
			assert.Equal(t, "still here", string(note))
			require.NoError(t, box.Close())
			require.Error(t, hog.Wait())
			assert.Equal(t, nsbox.ReasonKilled, hog.Result.Reason)
		})
	}
}

// These start interpreters, which is too slow for the guest.

func TestRuntimesSizeThemselvesFromTheLimits(t *testing.T) {
	const threads = "import numpy, os; numpy.ones((300, 300)) @ numpy.ones((300, 300)); " +
		"print(len(os.listdir('/proc/self/task')), os.environ.get('OPENBLAS_NUM_THREADS', 1))"
	assert.Equal(t, "1 1", runPython(t, threads, "--cpu", "1", "--pids", "16").ok(t))

	assert.Equal(t, "42", runShell(t, "node -p 6*7", "--memory", "256M").ok(t))

	// By default Java's heap is a quarter of the memory that it finds.
	assert.Regexp(t, `\bMaxHeapSize += 268435456 `, runShell(t, "java -XX:+PrintFlagsFinal -version", "--memory", "1G").ok(t))
}
