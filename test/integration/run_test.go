//go:build linux

package integration

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

func TestRunPrintsFromInside(t *testing.T) {
	assert.Equal(t, "42 sandbox", runPython(t, "import socket; print(6*7, socket.gethostname())").ok(t))
}

func TestRunTellsWhyItEnded(t *testing.T) {
	for script, want := range map[string]nsbox.Result{
		"exit 0":      {Reason: nsbox.ReasonExited},
		"exit 3":      {Reason: nsbox.ReasonExited, ExitCode: 3},
		"exit 137":    {Reason: nsbox.ReasonExited, ExitCode: 137},
		"kill -9 $$":  {Reason: nsbox.ReasonSignaled, ExitCode: 137, Signal: "SIGKILL"},
		"kill -11 $$": {Reason: nsbox.ReasonSignaled, ExitCode: 139, Signal: "SIGSEGV"},
	} {
		o, got := runResult(t, "sh", "-c", script)
		assert.Equal(t, want, nsbox.Result{Reason: got.Reason, ExitCode: got.ExitCode, Signal: got.Signal}, script)
		assert.Equal(t, outcome{code: want.ExitCode}, o, script)
		assert.Subset(t, got.Enforced, []string{"memory", "pids", "seccomp", "network"})
		assert.Positive(t, got.Wall)
		assert.Positive(t, got.PeakMemory)
	}
}

func TestRunExitsAsAShellWouldForProgramsThatCannotRun(t *testing.T) {
	dir := t.TempDir()
	writeText(t, filepath.Join(dir, "plain"), "#!/bin/sh\n")
	for name, code := range map[string]int{"no-such-program": 127, "/no/such": 127, "./plain": 126, "/usr": 126} {
		o := cli(t, "run", "-w", dir, name)
		assert.Equal(t, code, o.code, name)
		assert.Contains(t, o.stderr, name)
	}
}

func TestRunSaysWhyAFileCannotBeExecuted(t *testing.T) {
	dir := t.TempDir()
	foreign := strings.Replace(readText(t, "/bin/true"), "/ld-linux", "/ld-other", 1)
	for content, want := range map[string]outcome{
		"#!/bin/sh\r\ntrue\r\n":   {code: 127, stderr: "CRLF"},
		"#! /no/such -x\n":        {code: 127, stderr: `interpreter "/no/such"`},
		foreign:                   {code: 127, stderr: "loader"},
		"\ufeff#!/bin/sh\ntrue\n": {code: 126, stderr: "byte order mark"},
		"true\n":                  {code: 126, stderr: "no #! line"},
		"MZ\x00\x00":              {code: 126, stderr: "not a program for this system"},
	} {
		require.NoError(t, os.Chmod(writeText(t, dir+"/tool", content), 0o755))
		for _, args := range [][]string{{"run", "-w", dir, "./tool"}, {"start", "-w", dir, "-e", "PATH=/bin:/workspace", "tool"}} {
			o := cli(t, args...)
			assert.Equal(t, want.code, o.code, o.stderr)
			assert.Contains(t, o.stderr, want.stderr)
		}
	}
	assert.Contains(t, cli(t, "run", "echo hello").stderr, "arguments separately")
}

func TestRunWritesTheResultToTheCallersStream(t *testing.T) {
	log := t.TempDir() + "/log"
	for _, name := range []string{"-", "/dev/stdout", "/dev/fd/3"} {
		const script = `{ "$0" run --result "$1" echo first; echo last; } >"$2" 3>&1`
		finish(t, hostCommand(t, "sh", "-c", script, binary("nsbox"), name, log)).ok(t)
		assert.Regexp(t, `^first\n\{"reason":"exited".*\}\nlast\n$`, readText(t, log), name)
	}
}

func TestRunRefusesBadInputAndLeavesNothing(t *testing.T) {
	dir := t.TempDir()
	file := writeText(t, filepath.Join(t.TempDir(), "file"), "")
	for _, c := range []struct{ flags, parts []string }{
		{[]string{"--ro", dir + "/missing"}, []string{dir + "/missing", "no such file", "create it"}},
		{[]string{"-w", dir + "/missing"}, []string{dir + "/missing", "no such file"}},
		{[]string{"-w", file}, []string{file, "not a directory"}},
		{[]string{"--memory", "256"}, []string{"256", "ambiguous"}},
		{[]string{"--mem", "1G"}, []string{"did you mean --memory?"}},
		{[]string{"--cpus", "1"}, []string{"did you mean --cpu?"}},
		{[]string{"--runtime", "python", "-c", "1"}, []string{"put -- before"}},
		{[]string{"--memory", "lots"}, []string{"lots"}},
		{[]string{"--ro", "/dev/stdout:/pipe"}, []string{"it is a pipe"}},
		{[]string{"--ro", "/:/host"}, []string{"whole root"}},
		{[]string{"--ro", "/tmp/..:/host"}, []string{"whole root"}},
		{[]string{"--ro", "/proc:/host"}, []string{"host's processes"}},
		{[]string{"--rw", "/dev/null:/null"}, []string{"--device"}},
		{[]string{"--ro", dir + ":/proc/x"}, []string{"/proc/x"}},
		{[]string{"-w", dir, "--ro", file + ":/workspace"}, []string{"/workspace", "already"}},
		{[]string{"-w", dir, "--ro", file + ":/workspace/new"}, []string{"/workspace/new", "create it there"}},
		{[]string{"--workdir", "relative"}, []string{"relative", "must start with /"}},
		{[]string{"--result", dir + "/no/such"}, []string{"--result", "no such"}},
		{[]string{"--no-such-flag"}, []string{"--no-such-flag", "--help"}},
	} {
		runShell(t, "echo ran", c.flags...).refused(t, c.parts...)
	}
	cli(t, "run").refused(t, "no command")
	cli(t, "python3").refused(t, "nsbox run --")
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestRunWorkspaceFilesBelongToItsOwner(t *testing.T) {
	owners := []int{os.Geteuid()}
	if isRoot() {
		owners = append(owners, 1234)
	}
	for _, owner := range owners {
		dir := t.TempDir()
		others := writeText(t, filepath.Join(dir, "made-by-the-caller"), "")
		if isRoot() {
			require.NoError(t, os.Chown(dir, owner, owner))
		}
		runShell(t, "mkdir d && echo x >d/f && rm -f made-by-the-caller", "-w", dir).ok(t)
		info, err := os.Stat(filepath.Join(dir, "d/f"))
		require.NoError(t, err)
		assert.EqualValues(t, owner, info.Sys().(*syscall.Stat_t).Uid)
		assert.NoFileExists(t, others)
	}
}

func TestRunTakesAnyWorkspacePath(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "my files, 数据")
	writeText(t, filepath.Join(dir, "a"), "here")
	link := filepath.Join(t.TempDir(), "link")
	require.NoError(t, os.Symlink(dir, link))
	assert.Equal(t, "here", runShell(t, "cat a", "-w", dir).ok(t))
	assert.Equal(t, "/my work,here", runShell(t, `printf "$PWD,"; cat a`, "-w", link, "--workdir", "/my work").ok(t))
}

func TestRunNestsVolumesInAnyOrder(t *testing.T) {
	outer, inner := t.TempDir(), t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(outer, "inner"), 0o755))
	file := writeText(t, filepath.Join(t.TempDir(), "hosts"), "replaced")
	script := "touch /data/inner/new && ! touch /data/new 2>/dev/null && cat /etc/hosts"
	assert.Equal(t, "replaced", runShell(t, script, "--rw", inner+":/data/inner", "--ro", outer+":/data", "--ro", file+":/etc/hosts").ok(t))
	assert.FileExists(t, filepath.Join(inner, "new"))
}

func TestRunOnARootfs(t *testing.T) {
	root := filepath.Join(t.TempDir(), "a root, of: sorts")
	writeText(t, filepath.Join(root, "etc/mark"), "base")
	writeText(t, filepath.Join(root, "real/kept"), "kept")
	for link, target := range map[string]string{"bin": "usr/bin", "lib": "usr/lib", "lib64": "usr/lib64", "data": "/real", "etc/hosts": "/etc/mark"} {
		require.NoError(t, os.Symlink(target, filepath.Join(root, link)))
	}
	before := finish(t, hostCommand(t, "find", root)).ok(t)
	volume := writeText(t, filepath.Join(t.TempDir(), "v"), "volume")
	script := "cat /etc/mark /data/kept /real/new; id -un; grep -c localhost /etc/hosts; ! touch /x 2>/dev/null; ls /.. | grep -c real"
	output := runShell(t, script, "--rootfs", root, "--ro", "/usr", "--ro", volume+":/data/new").ok(t)
	assert.Equal(t, "basekeptvolumesandbox\n2\n1", output)
	assert.Equal(t, before, finish(t, hostCommand(t, "find", root)).ok(t))
}

func TestRunPassesOnlyTheVariablesGiven(t *testing.T) {
	cmd := cliCommand(t, "run", "-e", "PASSED", "-e", "TEXT=$HOME and $$", "env")
	cmd.Env = append(os.Environ(), "PASSED=a$HOME", "PRIVATE=b")
	env := strings.Split(finish(t, cmd).ok(t), "\n")
	assert.Subset(t, env, []string{"PASSED=a$HOME", "TEXT=$HOME and $$", "HOME=/home/sandbox"})
	assert.NotContains(t, env, "PRIVATE=b")
}

func TestRunResultCannotBeForged(t *testing.T) {
	// A path in /dev that is a file like any other.
	dir, err := os.MkdirTemp("/dev/shm", "nsbox-test")
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(dir)) })
	if isRoot() {
		require.NoError(t, os.Chown(dir, 1234, 1234)) // tmpfs cannot be id-mapped before Linux 6.3
	}
	path := filepath.Join(dir, "result.json")
	victim := writeText(t, filepath.Join(t.TempDir(), "victim"), "intact")

	require.NoError(t, os.Chmod(writeText(t, path, ""), 0o666))
	runShell(t, "yes | head -c 9999 >result.json", "-w", dir, "--result", path).ok(t)
	assert.NotContains(t, readText(t, path), "y\ny")

	runShell(t, "ln -sf "+victim+" result.json", "-w", dir, "--result", path).refused(t, "was replaced")
	runShell(t, "true", "--result", path).refused(t, "not a regular file")
	assert.Equal(t, "intact", readText(t, victim))
}

func TestRunResultFollowsNoPlantedParent(t *testing.T) {
	workspace, outside := t.TempDir(), t.TempDir()
	victim := writeText(t, filepath.Join(outside, "result.json"), "intact")
	id := detach(t, "-w", workspace)
	defer func() { cli(t, "rm", "-f", id).ok(t) }()
	execScript(t, id, "mkdir plain; ln -s "+outside+" out").ok(t)
	own := filepath.Join(t.TempDir(), "own")
	require.NoError(t, os.Symlink(workspace, own))

	for _, path := range []string{workspace + "/out/result.json", own + "/plain/../out/result.json"} {
		runShell(t, "true", "-w", own, "--result", path).refused(t, "--result", "where a workload can make links")
		runShell(t, "true", "--rw", workspace+":/data", "--result", path).refused(t, "where a workload can make links")
		cli(t, "exec", "--result", path, id, "true").refused(t, "where a workload can make links")
	}
	assert.Equal(t, "intact", readText(t, victim))

	cli(t, "exec", "--result", own+"/plain/result.json", id, "true").ok(t)
	runShell(t, "true", "--ro", workspace, "--result", workspace+"/out/result.json").ok(t)
	assert.Contains(t, readText(t, victim), "exited")
}

func TestHelpVersionAndCompletion(t *testing.T) {
	assert.Contains(t, cli(t, "--help").ok(t), "Examples:")
	assert.Contains(t, cli(t, "run", "--help").ok(t), "--memory")
	assert.Regexp(t, `^nsbox \S+ \(go`, cli(t, "version").ok(t))
	complete := cli(t, "completion", "bash").ok(t) + `
		COMP_WORDS=(nsbox run --mem) COMP_CWORD=2; _nsbox; echo "${COMPREPLY[@]}"
		COMP_WORDS=(nsbox vers) COMP_CWORD=1; _nsbox; echo "${COMPREPLY[@]}"`
	assert.Equal(t, "--memory\nversion", finish(t, hostCommand(t, "bash", "-c", complete)).ok(t))
	cli(t, "completion", "csh").refused(t, "bash, zsh or fish")
}
