//go:build linux

package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// underEachFilter runs check with the built-in filter and with a profile that
// allows everything, with and without a writable host directory.
func underEachFilter(t *testing.T, check func(box *nsbox.Sandbox)) {
	t.Helper()
	configs := []nsbox.Config{{}}
	if config, ok := withProfile(t, `{"defaultAction": "SCMP_ACT_ALLOW"}`); ok {
		configs = append(configs, config)
	}
	for _, config := range configs {
		check(newBox(t, config))
		config.ProjectDir = t.TempDir()
		check(newBox(t, config))
	}
}

func TestGuardKeepsInitsLimitsAndPriorities(t *testing.T) {
	t.Parallel()
	const script = `exec 2>/dev/null
		try() { "$@" >/dev/null && echo "$1"; }
		change() {
			try prlimit --nofile=99:99 --pid $1
			try renice -n 19 -p $1
			try ionice -c 3 -p $1
			try chrt --idle -p 0 $1
			try taskset -p $(taskset -p $$ | sed 's/.* //') $1
			echo 1000 >/proc/$1/oom_score_adj && echo oom_score_adj
		}
		sleep 60 & change $!
		echo init:
		for task in /proc/1/task/*; do change ${task##*/}; done; true`
	underEachFilter(t, func(box *nsbox.Sandbox) {
		assert.Equal(t, "prlimit\nrenice\nionice\nchrt\ntaskset\noom_score_adj\ninit:", shell(t, box, script))
		assert.Equal(t, "alive", shell(t, box, "echo alive"))
	})
}

func TestPrlimitWorksOnTheWorkloadsOwnProcesses(t *testing.T) {
	t.Parallel()
	const code = `import os, subprocess
from resource import *
child = subprocess.Popen("cat", stdin=subprocess.PIPE)
setrlimit(RLIMIT_NOFILE, (90, 100))
print(prlimit(0, RLIMIT_NOFILE, (80, 100)), prlimit(os.getpid(), RLIMIT_NOFILE, (70, 100)), getrlimit(RLIMIT_NOFILE))
prlimit(child.pid, RLIMIT_NOFILE, (50, 60))
print(prlimit(child.pid, RLIMIT_NOFILE, (40, 60)), prlimit(child.pid, RLIMIT_NOFILE))
for pid, limit in (child.pid, (40, 61)), (child.pid, (60, 40)), (99999, (1, 1)):
    try: prlimit(pid, RLIMIT_NOFILE, limit)
    except Exception as error: print(type(error).__name__)`
	assert.Equal(t, "(90, 100) (80, 100) (70, 100)\n(50, 60) (40, 60)\nPermissionError\nValueError\nProcessLookupError", runPython(t, code).ok(t))
}

// Some container engines, and WSL, hold the one listener that a process can have.
func TestGuardKeepsInitsLimitsUnderAnotherListener(t *testing.T) {
	t.Parallel()
	cmd := cliCommand(t, "run", "sh", "-c", "prlimit --nofile=9:9 sh -c 'ulimit -n'; prlimit --nofile=3:3 --pid 1 2>&1")
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // the thread ends with the goroutine
		program := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW}}
		assert.NoError(t, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
		listener, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, uintptr(unsafe.Pointer(&program)))
		assert.Zero(t, errno)
		defer unix.Close(int(listener))
		output, _ := cmd.CombinedOutput()
		assert.Regexp(t, "^9\nprlimit: .*not permitted\n$", string(output))
	}()
	<-done
}

// On Linux 6.12, a signal that one of init's threads has blocked is fatal unless it is ignored.
func TestGuardInitSurvivesAFloodOfSignals(t *testing.T) {
	const flood = `perl -e 'my $signal = fork ? "TERM" : "URG"; kill $signal, 1 for 1..20000; wait'`
	const ofCommand, ofInit = "SigIgn:\t0000000000000000\n", "SigIgn:\tfffffffff780feff\nSigCgt:\t0000000000000000"
	assert.Equal(t, ofCommand+ofInit, runShell(t, flood+"; grep SigIgn /proc/self/status; grep -E 'Sig(Ign|Cgt)' /proc/1/status").ok(t))
}

// PTRACE_TRACEME makes init the tracer, which is then told of every stop.
func TestCommandThatStopsUnderTraceHasNotEnded(t *testing.T) {
	t.Parallel()
	cmd := newBox(t, nsbox.Config{}).Command(t.Context(), "perl", "-e", fmt.Sprintf(`syscall(%d, 0, 0, 0, 0); kill "WINCH", $$`, unix.SYS_PTRACE))
	cmd.Timeout = 300 * time.Millisecond
	require.Error(t, cmd.Run())
	assert.Equal(t, nsbox.ReasonTimeout, cmd.Result.Reason)
}

func TestSetGroupIDDirectoriesWorkOnTheHost(t *testing.T) {
	t.Parallel()
	const script = `set -e; umask 022
		mkdir -p a/b; touch a/b/file; cp -a a copy; chmod u+w,g+w a; chmod -R o-rx "$PWD/copy"
		mkdir -m 2770 made; mkdir unpacked; tar c a | tar xpC unpacked; git init -q --shared repo
		python3 -c 'import os; os.chmod("b", 0o2700, dir_fd=os.open("a", 0)); os.fchmod(os.open("made", 0), 0o2711)'
		stat -c '%n %a' a a/b copy copy/b made unpacked/a/b repo/.git/objects`
	workspace := func() string {
		dir := t.TempDir()
		require.NoError(t, os.Chmod(dir, os.ModeSetgid|0o755))
		return dir
	}
	outside := finish(t, hostCommand(t, "sh", "-c", "cd "+workspace()+"; "+script)).ok(t)
	require.Contains(t, outside, "copy/b 2750")
	assert.Equal(t, outside, runShell(t, script, "-w", workspace()).ok(t))
}

func TestGuardGivesNoFileTheSetIDBitMeantForADirectory(t *testing.T) {
	t.Parallel()
	dir, readOnly := t.TempDir(), t.TempDir()
	// One name is a directory and a file by turns, until chmod has met both.
	const code = `import ctypes, os, threading
os.mkdir("a"); open("b", "w"); os.symlink("b", "link"); os.mkdir("shut"); os.mkdir("shut/inner"); os.chmod("shut", 0)
def chmod(path):
    try: return os.chmod(path, 0o6755) or "done"
    except OSError as error: return error.strerror
print([chmod(path) for path in ("link", "/proc/self/fd/%d" % os.open("b", 0), "shut/inner", "/ro", "missing", "/proc/1/root/workspace")])
os.chmod("shut", 0o755)
seen = []
def swap():
    while len(seen) < 500 or len(set(seen)) < 2: ctypes.CDLL(None).renameat2(-100, b"a", -100, b"b", 2)
swapper = threading.Thread(target=swap); swapper.start()
while swapper.is_alive(): seen.append(chmod("a"))
print(sorted(set(seen)))`
	assert.Equal(t, "['Operation not permitted', 'Operation not permitted', 'Permission denied', 'Read-only file system', "+
		"'No such file or directory', 'Too many levels of symbolic links']\n['Operation not permitted', 'done']",
		runPython(t, code, "-w", dir, "--ro", readOnly+":/ro").ok(t))
	for _, name := range []string{"a", "b"} {
		info, err := os.Stat(filepath.Join(dir, name))
		require.NoError(t, err)
		assert.Equal(t, info.IsDir(), info.Mode()&(os.ModeSetuid|os.ModeSetgid) != 0, info.Mode())
	}
}

func TestGuardInitCannotChangeTheNetwork(t *testing.T) {
	var permitted uint64
	_, err := fmt.Sscanf(shell(t, newBox(t, nsbox.Config{}), "grep CapPrm /proc/1/status"), "CapPrm: %x", &permitted)
	require.NoError(t, err)
	assert.NotZero(t, permitted&(1<<unix.CAP_SYS_ADMIN))
	assert.Zero(t, permitted&(1<<unix.CAP_NET_ADMIN|1<<unix.CAP_NET_RAW))
}

func TestStartLeavesTheCallerAsDumpableAsItWas(t *testing.T) {
	for _, dumpable := range []int{0, 1} {
		require.NoError(t, unix.Prctl(unix.PR_SET_DUMPABLE, uintptr(dumpable), 0, 0, 0))
		var runs sync.WaitGroup
		for range 4 {
			runs.Go(func() { assert.NoError(t, nsbox.Command(t.Context(), nsbox.Config{}, "true").Run()) })
		}
		runs.Wait()
		now, err := unix.PrctlRetInt(unix.PR_GET_DUMPABLE, 0, 0, 0, 0)
		require.NoError(t, err)
		assert.Equal(t, dumpable, now)
	}
}
