//go:build linux

package integration

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// onlyOutside requires that script succeeds on the host and fails in a sandbox.
func onlyOutside(t *testing.T, script string, flags ...string) {
	t.Helper()
	finish(t, hostCommand(t, "sh", "-c", script)).ok(t)
	inside := runShell(t, "if ("+script+") >/dev/null 2>&1; then echo allowed; else echo refused; fi", flags...)
	assert.Equal(t, "refused", inside.ok(t), script)
}

// pythonScript quotes code, which holds no single quote, for a shell.
func pythonScript(code string) string { return "/usr/bin/python3 -c '" + code + "'" }

func TestGuardHidesTheHostsFiles(t *testing.T) {
	private := writeText(t, filepath.Join(t.TempDir(), "private"), "x")
	for _, path := range []string{private, "/.." + private, "/usr/../.." + private, "/etc/login.defs", "/sys/class", "/dev/kmsg"} {
		onlyOutside(t, "test -e "+path)
	}
	onlyOutside(t, "grep daemon /etc/passwd")
}

func TestGuardKeepsTheRootReadOnly(t *testing.T) {
	mounts := runShell(t, "cat /proc/self/mountinfo", "-w", t.TempDir()).ok(t)
	assert.Contains(t, mounts, " /proc/sys ro,")
	for line := range strings.Lines(mounts) {
		fields := strings.Fields(line)
		target, options := fields[4], strings.Split(fields[5], ",")
		assert.Contains(t, options, "nosuid", target)
		if dir := filepath.Dir(target); dir != "/dev" && dir != "/proc" { // the nodes, and /dev/null as a mask
			assert.Contains(t, options, "nodev", target)
		}
		if options[0] != "ro" {
			assert.Contains(t, []string{"/proc", "/dev/pts", "/dev/shm", "/tmp", "/home/sandbox", "/workspace"}, target)
		}
	}
	dir := t.TempDir()
	runShell(t, "touch /data/new", "--rw", dir+":/data").ok(t)
	assert.Contains(t, runShell(t, "touch /data/new", "--ro", dir+":/data").stderr, "Read-only")
}

func TestGuardReadOnlyReachesSubmounts(t *testing.T) {
	dir := t.TempDir()
	script := `mkdir "$1/sub" && mount -t tmpfs sub "$1/sub" &&
		"$0" run --rw "$1:/data" touch /data/sub/a && ! "$0" run --ro "$1:/data" touch /data/sub/b && ls "$1/sub"`
	unshare := []string{"--mount"}
	if isRoot() {
		require.NoError(t, os.Chown(dir, 1234, 1234)) // tmpfs cannot be id-mapped before Linux 6.3
	} else {
		unshare = append(unshare, "--map-root-user")
	}
	assert.Equal(t, "a", finish(t, hostCommand(t, "unshare", append(unshare, "sh", "-c", script, binary("nsbox"), dir)...)).ok(t))
}

func TestGuardResolvesMountPointsInsideTheRoot(t *testing.T) {
	workspace, outside, volume := t.TempDir(), t.TempDir(), t.TempDir()
	require.NoError(t, os.Symlink(outside, filepath.Join(workspace, "out")))
	require.NoError(t, os.Symlink("/home/sandbox", filepath.Join(workspace, "in")))
	writeText(t, filepath.Join(volume, "a"), "mounted")

	assert.Equal(t, "mounted", runShell(t, "cat ~/v/a", "-w", workspace, "--ro", volume+":/workspace/in/v").ok(t))
	runShell(t, "true", "-w", workspace, "--ro", volume+":/workspace/out/v").refused(t, "/workspace/out/v")
	assert.NoDirExists(t, filepath.Join(outside, "v"))
}

func TestGuardGivesNewNamespaces(t *testing.T) {
	for _, kind := range []string{"user", "pid", "mnt", "net", "ipc", "uts", "cgroup"} {
		own, err := os.Readlink("/proc/self/ns/" + kind)
		require.NoError(t, err)
		onlyOutside(t, fmt.Sprintf(`test "$(readlink /proc/self/ns/%s)" = %q`, kind, own))
	}
	onlyOutside(t, "grep -qs integration /proc/[0-9]*/comm")
}

func TestGuardCutsOffTheNetwork(t *testing.T) {
	for network, dial := range map[string]string{
		"tcp":  `socket.create_connection(("127.0.0.1", int("%s".split(":")[1])))`,
		"unix": `socket.socket(socket.AF_UNIX).connect("%s".replace("@", "\0"))`,
	} {
		listener, err := net.Listen(network, map[string]string{"tcp": "127.0.0.1:0", "unix": "@nsbox-test-" + uniqueSleep()}[network])
		require.NoError(t, err)
		onlyOutside(t, pythonScript("import socket; "+fmt.Sprintf(dial, listener.Addr())))
		require.NoError(t, listener.Close())
	}
}

func TestGuardPassesNoStrayDescriptor(t *testing.T) {
	dir := t.TempDir()
	leak := `exec 7<"$0" 100<"$0"; exec "$@" ls /proc/self/fd`
	assert.Contains(t, finish(t, hostCommand(t, "bash", "-c", leak, dir)).ok(t), "100")
	assert.Equal(t, "0\n1\n2\n3", finish(t, hostCommand(t, "bash", "-c", leak, dir, binary("nsbox"), "run")).ok(t))

	box := newBox(t, nsbox.Config{})
	for fd := 3; fd < 32; fd++ {
		cmd := box.Command(t.Context(), "true")
		cmd.Dir = "/proc/self/fd/" + strconv.Itoa(fd)
		assert.Error(t, cmd.Run(), cmd.Dir)
	}
}

func TestGuardHidesInit(t *testing.T) {
	box := newBox(t, nsbox.Config{})
	for _, probe := range []string{"cat %s/environ", "cat %s/maps", "cat %s/exe", "ls %s/fd/0", "ls %s/root/", "echo 1000 >%s/oom_score_adj"} {
		shell(t, box, fmt.Sprintf(probe, "/proc/$$")+" >/dev/null")
		assert.Error(t, box.Command(t.Context(), "sh", "-c", fmt.Sprintf(probe, "/proc/1")).Run(), probe)
	}
	// Before it executes, a command is a clone of init.
	shell(t, box, `printf '#!/proc/self/exe\n' >script && chmod +x script && /proc/self/exe -c true`)
	for _, name := range []string{"/proc/self/exe", "./script"} {
		assert.ErrorIs(t, box.Command(t.Context(), name).Run(), syscall.EACCES, name)
	}
}

func TestGuardKeepsAReplacedBinarySealed(t *testing.T) {
	copied := filepath.Join(t.TempDir(), "nsbox")
	marker := uniqueSleep()
	script := `cp "$0" "$1" && exec 7<"$1" && rm "$1" && exec /proc/self/fd/7 run sh -c "sleep $2"`
	owner := hostCommand(t, "sh", "-c", script, binary("nsbox"), copied, marker+";:")
	require.NoError(t, owner.Start())
	defer func() { _, _ = owner.Process.Kill(), owner.Wait() }()
	eventually(t, "the sleep", func() bool { return processesWith(marker) == 1 })

	held, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", owner.Process.Pid))
	require.NoError(t, err)
	i := slices.IndexFunc(held, func(fd string) bool {
		link, _ := os.Readlink(fd)
		return strings.Contains(link, "memfd:nsbox-init")
	})
	require.GreaterOrEqual(t, i, 0)
	program, err := os.Open(held[i])
	require.NoError(t, err)
	defer program.Close()
	seals, err := unix.FcntlInt(program.Fd(), unix.F_GET_SEALS, 0)
	require.NoError(t, err)
	const unchangeable = unix.F_SEAL_WRITE | unix.F_SEAL_GROW | unix.F_SEAL_SHRINK
	assert.Equal(t, unchangeable, seals&unchangeable)
}

func TestGuardInitSurvivesEverySignal(t *testing.T) {
	box := newBox(t, nsbox.Config{})
	shell(t, box, `for signal in $(seq 64); do for task in /proc/1/task/*; do kill -$signal ${task##*/}; done; done; sleep 0.05`)
	assert.Equal(t, "alive", shell(t, box, "echo alive"))
	assert.Equal(t, "143", shell(t, box, `sleep 5 & kill $!; wait $! 2>/dev/null; echo $?`))
}

func TestGuardMasksProc(t *testing.T) {
	for _, name := range []string{"cmdline", "interrupts", "kallsyms"} {
		onlyOutside(t, `test -n "$(head -c 1 /proc/`+name+`)"`)
	}
	onlyOutside(t, "test -f /proc/keys")
}

func TestGuardDropsEveryPrivilege(t *testing.T) {
	status := runShell(t, "cat /proc/self/status").ok(t)
	for _, set := range []string{"Inh", "Prm", "Eff", "Bnd", "Amb"} {
		assert.Contains(t, status, "Cap"+set+":\t0000000000000000")
	}
	assert.Contains(t, status, "NoNewPrivs:\t1")
	assert.Contains(t, status, "Seccomp:\t2")
	onlyOutside(t, "grep 'CapBnd.*ff' /proc/self/status")
	onlyOutside(t, "grep 'NoNewPrivs.*0' /proc/self/status")

	hostUID := func(box *nsbox.Sandbox) string { return strings.Fields(shell(t, box, "cat /proc/self/uid_map"))[1] }
	first, second := hostUID(newBox(t, nsbox.Config{})), hostUID(newBox(t, nsbox.Config{}))
	if !isRoot() {
		assert.Equal(t, strconv.Itoa(os.Geteuid()), first)
		return
	}
	assert.NotContains(t, []string{"0", second}, first)
	withGroups := []string{"--groups", "0,6"}
	assert.Equal(t, "0 6", finish(t, hostCommand(t, "setpriv", append(withGroups, "id", "-G")...)).ok(t))
	assert.Equal(t, "1000", finish(t, hostCommand(t, "setpriv", append(withGroups, binary("nsbox"), "run", "id", "-G")...)).ok(t))
}

func TestGuardForbidsSetIDFilesOnTheHost(t *testing.T) {
	dir := t.TempDir()
	for _, code := range []string{
		`os.chmod("f", 0o4755)`, `os.chmod("f", 0o2755)`, `os.fchmod(os.open("f", 0), 0o4755)`,
		`os.open("g", os.O_CREAT, 0o4755)`, `os.mknod("h", 0o104755)`,
	} {
		onlyOutside(t, "cd "+dir+" && touch f && rm -f g h && "+pythonScript("import os; "+code), "--rw", dir)
	}
	runShell(t, "touch f && chmod 755 f", "-w", dir).ok(t)

	// Init, which serves file calls, is not under the filter.
	box := newBox(t, nsbox.Config{ProjectDir: dir})
	const setID = os.ModeSetuid | os.ModeSetgid | 0o6000
	require.NoError(t, box.WriteFile("written", nil, setID|0o755))
	require.NoError(t, box.Chmod("f", setID|0o700))
	require.NoError(t, os.Chmod(writeText(t, dir+"/existing", ""), setID|0o755))
	require.NoError(t, box.Put("existing", strings.NewReader("x"), nsbox.PutOptions{Append: true}))
	assert.Equal(t, "700\n755\n755", shell(t, box, "stat -c %a f written existing"))
}

func TestGuardDumpsNoCore(t *testing.T) {
	// At a limit of one byte, the kernel starts none of the host's core handlers either.
	assert.Regexp(t, `^Max core file size +(1 +1|0 +0) `, runShell(t, "grep core /proc/self/limits").ok(t))
}

func TestGuardForbidsNestedNamespaces(t *testing.T) {
	onlyOutside(t, "unshare --user true")
	// clone3 with CLONE_NEWUSER, whose flags no filter can read.
	onlyOutside(t, pythonScript(`import ctypes, os
args = (ctypes.c_uint64 * 8)(0x10000000)
os._exit(ctypes.CDLL(None).syscall(435, args, 64) < 0)`))
}

func TestGuardClosesSideDoors(t *testing.T) {
	onlyOutside(t, pythonScript(`import ctypes; exit(ctypes.CDLL(None).syscall(425, 1, bytes(120)) < 0)`)) // io_uring_setup
	// An unknown call is ENOSYS, so that libc falls back.
	code := `import ctypes; libc = ctypes.CDLL(None, use_errno=True); print(libc.syscall(1000), ctypes.get_errno())`
	assert.Equal(t, "-1 38", runPython(t, code).ok(t))
}

func TestGuardShowsItsCgroupReadOnly(t *testing.T) {
	const find = "limit=$(ls /sys/fs/cgroup/pids.max /sys/fs/cgroup/pids/pids.max 2>/dev/null); "
	assert.Equal(t, "77", runShell(t, find+"cat $limit", "--pids", "77").ok(t))
	assert.Regexp(t, "Read-only|Permission denied", runShell(t, find+"echo max >$limit", "--pids", "77").stderr)
	assert.Empty(t, runShell(t, "grep -v ':/$' /proc/self/cgroup; true").ok(t))
}

func TestGuardRefusesControlSockets(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"app.sock", "docker.sock"} {
		runShell(t, "true", "--ro", dir).ok(t)
		listener, err := net.Listen("unix", filepath.Join(dir, name))
		require.NoError(t, err)
		t.Cleanup(func() { _ = listener.Close() })
	}
	runShell(t, "test -S /app", "--ro", dir+"/app.sock:/app").ok(t)
	runShell(t, "true", "--ro", dir+"/docker.sock").refused(t, "docker.sock", "controls the host")
	runShell(t, "true", "--ro", dir).refused(t, "docker.sock", "controls the host")
}

func TestGuardHidesTheStateDirectory(t *testing.T) {
	home := t.TempDir()
	writeText(t, filepath.Join(home, "state/token"), "secret")
	assert.Equal(t, "secret", runShell(t, "cat state/token", "-w", home).ok(t))
	t.Setenv("NSBOX_STATE_DIR", filepath.Join(home, "state"))
	assert.Empty(t, runShell(t, "ls state", "-w", home).ok(t))
	runShell(t, "true", "-w", filepath.Join(home, "state")).refused(t, "state directory")
}

func TestGuardNeverHandsOverTheCallersFiles(t *testing.T) {
	input := filepath.Join(t.TempDir(), "input")
	overwrite := func(prefix ...string) string {
		writeText(t, input, "original")
		finish(t, hostCommand(t, "sh", append([]string{"-c", `"$@" sh -c 'printf changed >/proc/self/fd/0' <"$0"`, input}, prefix...)...))
		return readText(t, input)
	}
	assert.Equal(t, "changed", overwrite())
	assert.Equal(t, "original", overwrite(binary("nsbox"), "run"))
}

func TestGuardWorkloadDiesWithItsOwner(t *testing.T) {
	marker, dir := uniqueSleep(), t.TempDir()
	cmd := cliCommand(t, "run", "-w", dir, "sh", "-c", "setsid sleep "+marker+" & sleep "+marker)
	require.NoError(t, cmd.Start())
	eventually(t, "both sleeps", func() bool { return processesWith(marker) == 2 })
	require.NoError(t, cmd.Process.Kill())
	require.Error(t, cmd.Wait())
	eventually(t, "their end", func() bool { return processesWith(marker) == 0 })
	assert.Empty(t, runShell(t, "ls -A", "-w", dir).ok(t))
}
