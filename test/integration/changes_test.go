//go:build linux

package integration

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/overlay"
)

// startWithFiles starts a detached sandbox that the test's end destroys.
func startWithFiles(t *testing.T, args ...string) string {
	t.Helper()
	id := cli(t, append([]string{"start"}, args...)...).ok(t)
	detached, err := nsbox.Fetch(id)
	require.NoError(t, err)
	t.Cleanup(func() { _ = detached.Destroy(context.Background()) })
	return id
}

func TestOverlayRunKeepsItsChanges(t *testing.T) {
	needTmpfsAttributes(t)
	freshStores(t)
	dir := newProject(t, "git init -q; echo 1 >edit; mkdir redo; echo 1 >redo/old")
	before := onHost(t, dir, describeTree)
	assert.Empty(t, runShell(t, "touch edit", "-w", dir, "--overlay").stderr)
	assert.Empty(t, cli(t, "ps", "-aq").ok(t), "a run without changes was kept")

	script := `echo 2 >edit; rm -r redo; mkdir redo; echo 1 >redo/new; echo x >.git/hooks/pre-push; mkdir shut; chmod 0 shut; yes`
	ran, result := runResult(t, "-w", dir, "--overlay", "--name", "job", "--max-output", "1K", "sh", "-c", script)
	assert.Equal(t, nsbox.ReasonOutputLimit, result.Reason)
	assert.Contains(t, ran.stderr, "kept in sandbox "+result.Sandbox)
	assert.Equal(t, before, onHost(t, dir, describeTree))

	const hook = "added   .git/hooks/pre-push  (left out: git hook or configuration)"
	const rest = "changed edit\nadded   redo/new\ndeleted redo/old\nadded   shut/"
	assert.Equal(t, hook+"\n"+rest, cli(t, "diff", result.Sandbox).ok(t))
	assert.Contains(t, cli(t, "diff", "-p", "job").ok(t), "-1\n+2\n")
	var changes []overlay.Change
	require.NoError(t, json.Unmarshal([]byte(cli(t, "diff", "--json", "job").ok(t)), &changes))
	assert.Equal(t, overlay.Change{Path: "edit", Kind: overlay.Changed, Type: overlay.File, Mode: 0o644, Size: 2}, changes[1])

	onHost(t, dir, "echo host >edit")
	cli(t, "commit", "job").refused(t, "nothing was applied", "edit", "--force")
	assert.FileExists(t, dir+"/redo/old")
	committed := cli(t, "commit", "--force", "job")
	assert.Equal(t, strings.Replace(rest, "edit", "edit  (conflict: the host changed it too)", 1), committed.ok(t))
	assert.Contains(t, committed.stderr, hook)
	assert.Equal(t, "2\nnew", onHost(t, dir, "cat edit; ls redo; test ! -e .git/hooks/pre-push; rmdir shut; echo later >edit"))
	assert.Equal(t, hook, cli(t, "diff", "job").ok(t), "the host's later work is no change")
	cli(t, "rm", "job").ok(t)
	cli(t, "diff", "job").refused(t, "job")
}

func TestOverlayDetachedLiveAndEnded(t *testing.T) {
	freshStores(t)
	dir := newProject(t, "echo 0 >f")
	id := startWithFiles(t, "-w", dir, "--overlay")
	cli(t, "exec", id, "sh", "-c", "echo 1 >f").ok(t)
	assert.Equal(t, "changed f", cli(t, "commit", id).ok(t))
	cli(t, "exec", id, "sh", "-c", "echo 2 >f").ok(t)

	detached, err := nsbox.Fetch(id)
	require.NoError(t, err)
	connected, err := detached.Connect(t.Context())
	require.NoError(t, err)
	assert.Equal(t, []string{"changed f"}, diffLines(t, connected))
	require.NoError(t, connected.Close())

	cli(t, "kill", id).ok(t)
	assert.Equal(t, "f\n1", onHost(t, dir, "ls -A; cat f"))
	assert.Equal(t, "changed f", cli(t, "commit", id).ok(t))
	assert.Equal(t, "2", onHost(t, dir, "cat f"))
}

func TestOverlayCommitFinishesAfterAKill(t *testing.T) {
	freshStores(t)
	dir := newProject(t, "mkdir old; cd old; seq 200 | xargs touch")
	ran, result := runResult(t, "-w", dir, "--overlay", "sh", "-c", "rm -r old; for i in $(seq 1000 2000); do echo $i >$i; done; "+describeTree)
	commit := cliCommand(t, "commit", result.Sandbox)
	require.NoError(t, commit.Start())
	eventually(t, "the first files", func() bool { _, err := os.Stat(dir + "/1010"); return err == nil })
	require.NoError(t, commit.Process.Kill())
	_ = commit.Wait()
	t.Logf("%s files were in place", onHost(t, dir, "ls | wc -l"))
	cli(t, "commit", result.Sandbox).ok(t)
	assert.Equal(t, ran.ok(t), onHost(t, dir, describeTree))
}

func TestOverlayLossIsReported(t *testing.T) {
	freshStores(t)
	dir := newProject(t, "true")
	id := startWithFiles(t, "-w", dir, "--overlay", "--auto-start")
	detached, err := nsbox.Fetch(id)
	require.NoError(t, err)
	require.NoError(t, syscall.Kill(detached.Recorded().Pid, syscall.SIGKILL))
	cli(t, "wait", id)
	for _, args := range [][]string{{"diff", id}, {"diff", "-p", id}, {"commit", id}, {"snapshot", id, "kept"}} {
		cli(t, args...).refused(t, "were not saved")
	}
	assert.Contains(t, cli(t, "restore").ok(t), "started")
	for _, command := range []string{"diff", "commit"} {
		assert.Contains(t, cli(t, command, id).stderr, "before the last restart were not saved")
	}
	cli(t, "rm", "-f", id).ok(t)

	marker := uniqueSleep()
	run := cliCommand(t, "run", "--name", "killed", "-w", dir, "--overlay", "sh", "-c", "touch f; sleep "+marker)
	require.NoError(t, run.Start())
	eventually(t, "the write", func() bool { return processesWith(marker) == 1 })
	require.NoError(t, run.Process.Kill())
	require.Error(t, run.Wait())
	cli(t, "diff", "killed").refused(t, "not found")

	t.Setenv("NSBOX_STATE_DIR", writeText(t, filepath.Join(t.TempDir(), "file"), ""))
	runShell(t, "touch f; exit 3", "-w", dir, "--overlay").refused(t, "the changes are lost")
}

func TestOverlayRestoreLosesNothing(t *testing.T) {
	freshStores(t)
	dir := newProject(t, "true")
	id := startWithFiles(t, "-w", dir, "--overlay", "--auto-start")
	cli(t, "exec", id, "touch", "f").ok(t)
	detached, err := nsbox.Fetch(id)
	require.NoError(t, err)
	require.NoError(t, syscall.Kill(detached.Recorded().Pid, syscall.SIGTERM))
	cli(t, "wait", id)
	cli(t, "restore").refused(t, "a restart would lose")
	assert.Equal(t, "added   f", cli(t, "commit", id).ok(t))
	assert.Contains(t, cli(t, "restore").ok(t), "started")
	assert.Equal(t, "f", cli(t, "exec", id, "ls").ok(t))
	assert.Empty(t, cli(t, "diff", id).ok(t))
}

func TestSnapshotCommands(t *testing.T) {
	importImage(t, v1.Config{WorkingDir: "/app"})
	id := startWithFiles(t, "--image", "small", "sh", "-c", "echo built >data; rm new; echo rc >~/rc")
	cli(t, "wait", id).ok(t)
	cli(t, "image", "rm", "small").ok(t)
	cli(t, "diff", id).refused(t, "no overlay")
	cli(t, "snapshot", id, "built").ok(t)
	cli(t, "snapshot", id, "built").refused(t, "exists already")
	assert.Equal(t, 1, storedTrees(t, "images"))
	cli(t, "rm", id).ok(t)
	assert.Zero(t, storedTrees(t, "images"))
	assert.Regexp(t, `\nbuilt .*small:latest`, cli(t, "snapshot", "--list").ok(t))

	fork := startWithFiles(t, "--from", "built")
	assert.Equal(t, "data\nbuilt\nrc", cli(t, "exec", fork, "sh", "-c", "ls; cat data ~/rc").ok(t))
	cli(t, "snapshot", "--rm", "built").ok(t)
	cli(t, "snapshot", fork, "again").ok(t)
	cli(t, "rm", "-f", fork).ok(t)
	assert.Equal(t, "built", runShell(t, "cat data", "--from", "again").ok(t))
	cli(t, "snapshot", "--rm", "again").ok(t)
	assert.Equal(t, "[]", cli(t, "snapshot", "--list", "--json").ok(t))
	assert.Zero(t, storedTrees(t, "snapshots"))
}

func TestSnapshotHoldsNoSecret(t *testing.T) {
	importImage(t, v1.Config{})
	t.Setenv("TOKEN", "not-for-the-disk")
	id := startWithFiles(t, "--image", "small", "--secret", "TOKEN")
	assert.Equal(t, "not-for-the-disk", cli(t, "exec", id, "cat", "/run/secrets/TOKEN").ok(t))
	cli(t, "snapshot", id, "live").ok(t)
	cli(t, "kill", id).ok(t)
	cli(t, "snapshot", id, "ended").ok(t)
	assert.Empty(t, onHost(t, os.Getenv("NSBOX_STATE_DIR"), "grep -rl $TOKEN . || true"))
}
