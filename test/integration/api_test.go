//go:build linux

package integration

import (
	"context"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

func TestCommandErrorsAreTyped(t *testing.T) {
	box := newBox(t, nsbox.Config{})
	output, err := box.Command(t.Context(), "sh", "-c", "echo out; echo err >&2; exit 3").Output()
	var exit *nsbox.ExitError
	require.ErrorAs(t, err, &exit)
	assert.Equal(t, []any{"out\n", "err\n", 3}, []any{string(output), string(exit.Stderr), exit.ExitCode})

	assert.ErrorAs(t, box.Command(t.Context(), "missing").Run(), new(*nsbox.ExecError))
	assert.ErrorIs(t, box.Command(t.Context(), "echo", "a\x00b").Run(), nsbox.ErrInvalid)

	cmd := box.Command(t.Context(), "true")
	cmd.Dir = "/missing"
	var setup *nsbox.SetupError
	require.ErrorAs(t, cmd.Run(), &setup)
	assert.Equal(t, nsbox.SetupError{Step: "change to directory", Path: "/missing", Err: syscall.ENOENT}, *setup)

	require.NoError(t, box.Close())
	assert.ErrorIs(t, box.Command(t.Context(), "true").Run(), nsbox.ErrClosed)
}

// With a process in the background, init may reap the child before it learns that the start failed.
func TestCommandThatCannotStartSparesABusySandbox(t *testing.T) {
	t.Parallel()
	box := newBox(t, nsbox.Config{})
	shell(t, box, "sleep 600 & echo $! >pid")
	for range 200 {
		require.ErrorAs(t, box.Command(t.Context(), "./missing").Run(), new(*nsbox.ExecError))
		misplaced := box.Command(t.Context(), "true")
		misplaced.Dir = "missing"
		require.ErrorIs(t, misplaced.Run(), fs.ErrNotExist)
	}
	shell(t, box, "kill -0 $(cat pid)")
}

func TestCommandTakesItsOwnSettings(t *testing.T) {
	box := newBox(t, nsbox.Config{Env: []string{"A=1", "B=${A}2$$", "C=box"}})
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	cmd := box.Command(t.Context(), "sh", "-c", `echo "$B $C $PWD $(cat)"; echo extra >&3`)
	cmd.Env, cmd.Dir, cmd.Stdin, cmd.ExtraFiles = []string{"C=$A"}, "../tmp", strings.NewReader("in"), []*os.File{writer}
	output, err := cmd.Output()
	require.NoError(t, err)
	assert.Equal(t, "12$ $A /tmp in\n", string(output))
	require.NoError(t, writer.Close())
	extra, err := io.ReadAll(reader)
	require.NoError(t, err)
	assert.Equal(t, "extra\n", string(extra))
}

func TestCommandTakesAsManyArgumentsAsTheKernel(t *testing.T) {
	box := newBox(t, nsbox.Config{})
	output, err := box.Command(t.Context(), "sh", strings.Fields("-c echo${IFS}$# zero"+strings.Repeat(" argument", 50_000))...).Output()
	require.NoError(t, err)
	assert.Equal(t, "50000\n", string(output))
	assert.ErrorIs(t, box.Command(t.Context(), "true", strings.Repeat("x", 1<<20)).Run(), syscall.E2BIG)
}

func TestCommandsRunConcurrently(t *testing.T) {
	box := newBox(t, nsbox.Config{})
	var group sync.WaitGroup
	for i := range 40 {
		group.Go(func() {
			cmd := box.Command(t.Context(), "sh", "-c", "echo $0; exit $0", strconv.Itoa(i))
			if i%4 == 0 {
				cmd = nsbox.Command(t.Context(), nsbox.Config{}, cmd.Args[0], cmd.Args[1:]...)
			}
			output, err := cmd.Output()
			assert.Equal(t, strconv.Itoa(i)+"\n", string(output))
			assert.Equal(t, i, nsbox.ExitCode(err), err)
		})
	}
	group.Wait()
}

func TestCommandEndsItsWholeTreeAndNoOther(t *testing.T) {
	box := newBox(t, nsbox.Config{})
	spared, doomed := uniqueSleep(), uniqueSleep()
	shell(t, box, "sleep "+spared+" &")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	cmd := box.Command(ctx, "sh", "-c", "(setsid sleep "+doomed+" &); sleep "+doomed)
	require.NoError(t, cmd.Start())
	eventually(t, "the sleeps", func() bool { return processesWith(doomed) == 2 && processesWith(spared) == 1 })
	cancel()
	assert.ErrorIs(t, cmd.Wait(), context.Canceled)
	assert.Equal(t, nsbox.ReasonKilled, cmd.Result.Reason)
	assert.Equal(t, []int{0, 1}, []int{processesWith(doomed), processesWith(spared)})

	require.NoError(t, box.Close())
	assert.Zero(t, processesWith(spared))
}

func TestCommandTimeoutCatchesAProcessThatKeepsMoving(t *testing.T) {
	box := newBox(t, nsbox.Config{})
	// One process at a time, each in a new session, for ten seconds at most.
	cmd := box.Command(t.Context(), "python3", "-c", `
import os, time
if os.fork():
    time.sleep(100)
log, end = os.open("hops", os.O_WRONLY | os.O_CREAT), time.time() + 10
while time.time() < end and not os.fork():
    os.setsid()
    os.write(log, b".")
os._exit(0)`)
	cmd.Timeout = 2 * time.Second
	require.Error(t, cmd.Run())
	assert.Equal(t, nsbox.ReasonTimeout, cmd.Result.Reason)
	hops := shell(t, box, "wc -c <hops")
	assert.NotEqual(t, "0", hops)
	assert.Equal(t, hops, shell(t, box, "sleep 0.2; wc -c <hops"))
}

func TestCommandLeavesBackgroundWritersRunning(t *testing.T) {
	box := newBox(t, nsbox.Config{})
	shell(t, box, "(while ! test -e go; do sleep 0.01; done; head -c 1000000 /dev/zero && touch done) &")
	shell(t, box, "touch go")
	eventually(t, "the writer", func() bool { _, err := box.Stat("done"); return err == nil })
}

func TestCommandOutputIsBoundedWhereItIsBuffered(t *testing.T) {
	cmd := nsbox.Command(t.Context(), nsbox.Config{}, "yes")
	output, err := cmd.Output()
	require.Error(t, err)
	assert.Len(t, output, nsbox.DefaultOutput)
	assert.Equal(t, nsbox.ReasonOutputLimit, cmd.Result.Reason)
}

func TestSandboxEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	box, err := nsbox.New(ctx, nsbox.Config{})
	require.NoError(t, err)
	cmd := box.Command(t.Context(), "sleep", "600")
	require.NoError(t, cmd.Start())
	cancel()
	require.Error(t, cmd.Wait())
	assert.Equal(t, nsbox.ReasonKilled, cmd.Result.Reason)
	require.NoError(t, box.Close())
}

func TestFilesBehaveAsOSRoot(t *testing.T) {
	box := newBox(t, nsbox.Config{})
	require.NoError(t, box.MkdirAll("a/b/c", 0o755))
	require.NoError(t, box.WriteFile("a/b/old", []byte("text"), 0o600))
	require.NoError(t, box.Rename("a/b/old", "/workspace/a/new"))
	require.NoError(t, box.Symlink("a/new", "link"))
	require.NoError(t, box.Chmod("link", 0o640|fs.ModeSetuid))
	require.NoError(t, box.Chtimes("link", time.Time{}, time.Unix(1000, 0)))
	assert.Equal(t, "text sandbox 640 1000", shell(t, box, "echo $(cat link) $(stat -c '%U %a %Y' a/new)"))
	require.NoError(t, fstest.TestFS(box.FS(), "a/new", "a/b/c", "link"))

	assert.ErrorIs(t, box.Remove("a"), syscall.ENOTEMPTY)
	require.NoError(t, box.RemoveAll("a"))
	_, err := box.Stat("link")
	assert.ErrorIs(t, err, fs.ErrNotExist)
}

func TestFilesStayInsideWithTheWorkloadsPermissions(t *testing.T) {
	dir := t.TempDir()
	outside := writeText(t, filepath.Join(t.TempDir(), "outside"), "host")
	box := newBox(t, nsbox.Config{ProjectDir: dir})
	shell(t, box, "ln -s "+outside+" link; mkfifo fifo; echo x >locked; chmod 0 locked; truncate -s 2G sparse")
	assert.Equal(t, "host", readText(t, filepath.Join(dir, "link")))
	for name, want := range map[string]error{
		"link":               fs.ErrNotExist,
		"../../.." + outside: fs.ErrNotExist,
		"locked":             fs.ErrPermission,
		"fifo":               nsbox.ErrSpecialFile,
		"/dev/zero":          nsbox.ErrSpecialFile,
		"/proc/self/maps":    nsbox.ErrSpecialFile,
		"/proc/self/exe":     syscall.ELOOP,
		"/dev/stdin":         syscall.ELOOP,
		"sparse":             syscall.EFBIG,
		"a\x00b":             fs.ErrInvalid,
	} {
		_, err := box.ReadFile(name)
		assert.ErrorIs(t, err, want, name)
	}
	assert.Error(t, box.WriteFile("link", []byte("changed"), 0o644))
	assert.ErrorIs(t, box.WriteFile("fifo", nil, 0o644), nsbox.ErrSpecialFile)
	assert.ErrorIs(t, box.WriteFile("/etc/passwd", nil, 0o644), syscall.EROFS)
	assert.Equal(t, "host", readText(t, outside))
}
