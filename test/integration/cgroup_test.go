//go:build linux

package integration

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/cgroup"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

func cgroupHost(t *testing.T) *cgroup.Host {
	host := cgroup.Open(os.Getenv("NSBOX_CGROUP_PARENT"))
	require.NoError(t, host.Check(cgroup.Memory))
	return host
}

func subdirectories(dir string) (dirs []string) {
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && path != dir {
			dirs = append(dirs, path)
		}
		return nil
	})
	return dirs
}

// ownCgroup makes a cgroup for one test. It returns a name for it as a parent,
// and its directory in the memory hierarchy.
func ownCgroup(t *testing.T) (parent, memoryDir string) {
	name := fmt.Sprintf("nsbox-case-%d", time.Now().UnixNano())
	parents := cgroupHost(t).Parents()
	for _, dir := range parents {
		dir = filepath.Join(dir, name)
		require.NoError(t, os.Mkdir(dir, 0o755))
		t.Cleanup(func() {
			for _, each := range slices.Backward(append([]string{dir}, subdirectories(dir)...)) {
				eventually(t, each+" to be empty", func() bool { return os.Remove(each) == nil })
			}
		})
	}
	return filepath.Join(os.Getenv("NSBOX_CGROUP_PARENT"), name), filepath.Join(parents[0], name)
}

// inOwnMounts prepares a script that may mount, and finds nsbox on its PATH with
// no cgroup parent set.
func inOwnMounts(t *testing.T, script string, args ...string) *exec.Cmd {
	flags := "--mount"
	if !isRoot() {
		flags = "-mr"
	}
	cmd := hostCommand(t, "unshare", append([]string{flags, "sh", "-ec", script, "sh"}, args...)...)
	cmd.Env = append(os.Environ(), "NSBOX_CGROUP_PARENT=", "PATH="+os.Getenv("NSBOX_BIN_DIR")+":/usr/bin:/usr/sbin")
	return cmd
}

// inContainer is like inOwnMounts, with the cgroup at dir shown as a container's is.
func inContainer(t *testing.T, dir, script string) *exec.Cmd {
	mount := `mount --bind "$1" /sys/fs/cgroup/memory`
	if cgroupHost(t).Version() == 2 {
		mount = `mount -t tmpfs none /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup`
		return inOwnMounts(t, `echo 0 >"$1/cgroup.procs"; exec unshare --cgroup sh -ec "$2"`, dir, mount+"\n"+script)
	}
	return inOwnMounts(t, `echo 0 >"$1/cgroup.procs"; `+mount+"\n"+script, dir)
}

func TestCgroupInAContainer(t *testing.T) {
	_, dir := ownCgroup(t)
	o := finish(t, inContainer(t, dir, "exec nsbox run --memory 16M -- "+touchMemory(32)))
	assert.Equal(t, 137, o.code, o.stderr)
	assert.Contains(t, o.stderr, "oom")
}

func TestCgroupSharedWithOthersIsLeftAlone(t *testing.T) {
	_, dir := ownCgroup(t)
	o := finish(t, inContainer(t, dir, "nsbox run --memory 16M -- true || exit; cat /proc/self/cgroup"))
	if cgroupHost(t).Version() == 1 { // which has no rule against sharing
		o.ok(t)
		return
	}
	o.refused(t, "limit memory", "holds other processes")
	assert.Empty(t, subdirectories(dir))

	_, fix, _ := strings.Cut(o.stderr, "leaf: ")
	o = finish(t, inContainer(t, dir, strings.TrimSpace(fix)+" 2>/dev/null || true\nnsbox run --memory 16M -- "+touchMemory(32)+" || exit"))
	assert.Contains(t, o.stderr, "oom", "the fix that was printed must work")
}

func TestCgroupOuterLimitsKeepHolding(t *testing.T) {
	parent, dir := ownCgroup(t)
	limits := map[string]string{"memory.max": "48M", "memory.swap.max": "0"}
	if cgroupHost(t).Version() == 1 {
		limits = map[string]string{"memory.limit_in_bytes": "48M", "memory.swappiness": "0"}
	}
	for file, value := range limits {
		require.NoError(t, os.WriteFile(filepath.Join(dir, file), []byte(value), 0))
	}
	t.Setenv("NSBOX_CGROUP_PARENT", parent)
	_, result := runLimited(t, touchMemory(96), "--memory", "256M")
	assert.Equal(t, nsbox.ReasonOOM, result.Reason)
	assert.Empty(t, subdirectories(dir), "a run removes its cgroup")
}

func TestCgroupOfAKilledOwnerIsSwept(t *testing.T) {
	parent, dir := ownCgroup(t)
	t.Setenv("NSBOX_CGROUP_PARENT", parent)
	marker := uniqueSleep()
	owner := cliCommand(t, "run", "--", "sh", "-c", "sleep "+marker)
	require.NoError(t, owner.Start())
	eventually(t, "the workload to start", func() bool { return processesWith(marker) > 0 })
	live := subdirectories(dir)
	require.NotEmpty(t, live)
	runShell(t, "true").ok(t)
	assert.Equal(t, live, subdirectories(dir))

	require.NoError(t, owner.Process.Kill())
	require.Error(t, owner.Wait())
	eventually(t, "a start to sweep", func() bool {
		runShell(t, "true").ok(t)
		return len(subdirectories(dir)) == 0
	})
	assert.Zero(t, processesWith(marker))
}

func TestCgroupShowsTheLimitsInside(t *testing.T) {
	script := "cd /sys/fs/cgroup; cat memory.max pids.max; cut -d' ' -f1 cpu.max"
	if cgroupHost(t).Version() == 1 {
		script = "cd /sys/fs/cgroup; cat memory/memory.limit_in_bytes pids/pids.max cpu/cpu.cfs_quota_us"
	}
	o := runShell(t, script+"; cut -d: -f3 /proc/self/cgroup | sort -u", "--memory", "64M", "--pids", "20", "--cpu", "0.5")
	assert.Equal(t, []string{strconv.Itoa(64 * mebibyte), "20", "50000", "/"}, strings.Fields(o.ok(t)))
}

func TestCgroupParentThatIsWrongIsAnError(t *testing.T) {
	t.Setenv("NSBOX_CGROUP_PARENT", "nsbox-absent")
	runShell(t, "echo ran").refused(t, "nsbox-absent does not exist")
}

func TestCgroupAbsentRefusesLimitsAndFallsBackForDefaults(t *testing.T) {
	without := func(args ...string) outcome {
		return finish(t, inOwnMounts(t, `mount -t tmpfs none /sys/fs/cgroup; exec nsbox run "$@"`, args...))
	}
	for flag, value := range map[string]string{"memory": "64M", "swap": "1M", "cpu": "1", "pids": "9", "cpu-time": "1s"} {
		o := without("--"+flag, value, "--", "echo", "ran")
		o.refused(t, "limit "+flag, "no cgroup filesystem is mounted")
		assert.Empty(t, o.stdout)
	}

	path := filepath.Join(t.TempDir(), "result")
	o := without("--result", path, "--", "prlimit", "--data", "--nproc", "--noheadings", "--output", "HARD")
	assert.Equal(t, []string{strconv.Itoa(nsbox.DefaultMemory), strconv.Itoa(nsbox.DefaultPids)}, strings.Fields(o.ok(t)))
	var result nsbox.Result
	require.NoError(t, json.Unmarshal([]byte(readText(t, path)), &result))
	assert.ElementsMatch(t, []string{"seccomp", "network", "rlimit_data", "rlimit_nproc"}, result.Enforced)
}
