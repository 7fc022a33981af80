//go:build linux

package integration

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// describeConfinement prints the same in every sandbox of one config.
const describeConfinement = `exec 2>&1
echo /proc/self/fd/* /* /etc/* /etc/ssl/* /dev/*
read -r _ host _ </proc/self/uid_map; [ "$host" != 0 ] || echo runs as root
cd /sys/fs/cgroup
for f in cgroup.procs */cgroup.procs; do [ -e "$f" ] && grep -qx $$ "$f" && echo in "$f"; done
awk 'FILENAME ~ /mountinfo/ { print $5, $6; next }
     FILENAME !~ /status/ || /^(Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp)/' \
  /proc/self/status /proc/self/mountinfo /proc/self/limits /proc/self/cgroup /etc/hosts /etc/resolv.conf \
  /proc/sys/user/max_user_namespaces /proc/sys/kernel/hostname \
  $(ls memory.max memory.swap.max pids.max memory/memory.limit_in_bytes pids/pids.max 2>/dev/null)
`

// A call is the nth use of a system call by one of nsbox's processes.
type call struct {
	process, name string
	nth           int
	path          string
}

func (c call) String() string { return fmt.Sprintf("%s's %s #%d %s", c.process, c.name, c.nth, c.path) }

// A saboteur runs commands under testdata/failcall.c.
type saboteur struct {
	t            *testing.T
	program, log string
}

func newSaboteur(t *testing.T) saboteur {
	dir := t.TempDir()
	s := saboteur{t, dir + "/failcall", dir + "/log"}
	finish(t, hostCommand(t, "cc", "-pthread", "-o", s.program, "testdata/failcall.c")).ok(t)
	return s
}

// run calls nsbox with target failing, or fatal if errno is 0. It returns once all
// of nsbox's processes have ended, with the calls that they made and the one hit.
func (s saboteur) run(target call, errno syscall.Errno, args ...string) (o outcome, calls []call, hit call) {
	s.t.Helper()
	o = finish(s.t, hostCommand(s.t, s.program, append([]string{
		s.log, target.process, target.name, strconv.Itoa(target.nth), strconv.Itoa(int(errno)), binary("nsbox"),
	}, args...)...))
	require.NotEqual(s.t, -1, o.code, "a process hung after %v: %s", target, o.stderr)
	uses := map[call]int{}
	for line := range strings.Lines(readText(s.t, s.log)) {
		if words := strings.Split(line, "\t"); len(words) == 4 {
			kind := call{process: words[0], name: words[1]}
			uses[kind]++
			calls = append(calls, call{kind.process, kind.name, uses[kind], words[2]})
			if words[3] == "!\n" {
				hit = calls[len(calls)-1]
			}
		}
	}
	return o, calls[1:], hit // the first executes nsbox
}

// someOf returns all calls in a long test. Otherwise it returns about count, spread
// over every kind.
func someOf(calls []call, count int) (some []call) {
	if longTest() {
		return calls
	}
	calls = slices.SortedStableFunc(slices.Values(calls), func(a, b call) int {
		return cmp.Or(cmp.Compare(a.process, b.process), cmp.Compare(a.name, b.name))
	})
	for chunk := range slices.Chunk(calls, max(1, len(calls)/count)) {
		some = append(some, chunk[len(chunk)-1])
	}
	return some
}

// runtimeAborted reports whether Go's runtime or libc gave up, as they do when they
// cannot make a thread or a poller, or change every thread's user. No program can catch that.
func runtimeAborted(o outcome) bool {
	return o.code != 0 && regexp.MustCompile(`pthread_create failed|fatal error: runtime:|init failed: SIGABRT`).MatchString(o.stderr)
}

// assertWholeOrRefused checks that a run gave what it should or, having given at most
// a part of that, failed in one line with one of the causes.
func assertWholeOrRefused(t *testing.T, fault any, want string, o outcome, causes ...string) {
	t.Helper()
	if o.code == 0 || !strings.HasPrefix(want, o.stdout) {
		assert.Equal(t, want, o.stdout, "%v: %s", fault, o.stderr)
		return
	}
	o.stderr = regexp.MustCompile(`(?m)^nsbox: blocked .*\n`).ReplaceAllString(o.stderr, "")
	named := slices.ContainsFunc(causes, func(cause string) bool { return strings.Contains(o.stderr, cause) })
	if !runtimeAborted(o) && (o.code != nsbox.ExitFailure || strings.Count(o.stderr, "\n") != 1 || !named) {
		t.Errorf("%v: exit %d: %.600q", fault, o.code, o.stderr)
	}
}

// watchCgroups gives the test's sandboxes a parent cgroup, and checks at its end that
// a start leaves nothing there.
func watchCgroups(t *testing.T) (count func() int) {
	parent, _ := ownCgroup(t)
	hierarchies := cgroupHost(t).Parents()
	t.Setenv("NSBOX_CGROUP_PARENT", parent)
	count = func() (n int) {
		for _, dir := range hierarchies {
			n += len(subdirectories(filepath.Join(dir, filepath.Base(parent))))
		}
		return n
	}
	t.Cleanup(func() {
		eventually(t, "a start to sweep the cgroups", func() bool { return sweepByCLI() == nil && count() == 0 })
	})
	return count
}

// sweepByCLI runs a sandbox, also once the test's context has ended.
func sweepByCLI() error { return exec.Command(binary("nsbox"), "run", "true").Run() }

// descendants returns the processes beneath pid, the dead but unreaped included.
func descendants(pid int) (all []int) {
	for _, child := range children(pid) {
		all = append(append(all, child), descendants(child)...)
	}
	return all
}

func children(pid int) (pids []int) {
	paths, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, path := range paths {
		data, _ := os.ReadFile(path)
		stat := string(data)
		if after := strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:]); len(after) > 1 && after[1] == strconv.Itoa(pid) {
			child, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			pids = append(pids, child)
		}
	}
	return pids
}

func procPath(pid int, name string) string { return "/proc/" + strconv.Itoa(pid) + "/" + name }
