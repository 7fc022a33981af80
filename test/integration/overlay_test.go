//go:build linux

package integration

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/overlay"
)

// onHost runs a script in a host directory, late enough for a file's coarse
// timestamps to put it after whatever came before.
func onHost(t *testing.T, dir, script string) string {
	t.Helper()
	time.Sleep(11 * time.Millisecond)
	cmd := hostCommand(t, "sh", "-ec", script)
	cmd.Dir = dir
	return finish(t, cmd).ok(t)
}

func newProject(t *testing.T, script string) string {
	t.Helper()
	dir := filepath.Join(t.TempDir(), "my project, 项目:1")
	require.NoError(t, os.Mkdir(dir, 0o755))
	onHost(t, dir, script)
	return dir
}

// describeTree prints each file's name, type, mode, link target and checksum.
const describeTree = `find . -mindepth 1 -printf '%p %y %m %l\n' | LC_ALL=C sort; find . -type f -exec cksum {} + | LC_ALL=C sort`

func diffLines(t *testing.T, box *nsbox.Sandbox) []string {
	t.Helper()
	changes, err := box.Diff(t.Context())
	require.NoError(t, err)
	lines := []string{}
	for _, change := range changes {
		lines = append(lines, strings.Join(strings.Fields(change.String()), " "))
	}
	return lines
}

// needTmpfsAttributes skips what an overlay can only do since Linux 6.6.
func needTmpfsAttributes(t *testing.T) {
	t.Helper()
	var major, minor int
	_, err := fmt.Sscanf(readText(t, "/proc/sys/kernel/osrelease"), "%d.%d", &major, &minor)
	require.NoError(t, err)
	if major == 6 && minor < 6 {
		t.Skip("this kernel's tmpfs has no user extended attributes")
	}
}

func TestOverlayKeepsWritesUntilCommit(t *testing.T) {
	dir := newProject(t, "echo old >edit; echo 1 >gone; echo 1 >touched; mkdir sub; echo 1 >sub/moved")
	before := onHost(t, dir, describeTree)
	box := newBox(t, nsbox.Config{ProjectDir: dir, Overlay: true})
	inside := shell(t, box, "echo new >edit; rm gone; touch touched; mv sub/moved here; ln -s /etc/passwd link; "+describeTree)
	require.NoError(t, box.WriteFile("from-go", nil, 0o644))
	require.NoError(t, box.Remove("from-go"))
	assert.Equal(t, before, onHost(t, dir, describeTree))
	assert.Equal(t, []string{"changed edit", "deleted gone", "added here", "added link", "deleted sub/moved"}, diffLines(t, box))

	var patch strings.Builder
	require.NoError(t, box.Patch(t.Context(), &patch))
	assert.Contains(t, patch.String(), "+++ b/edit\n@@ -1,1 +1,1 @@\n-old\n+new\n")
	assert.NotContains(t, patch.String(), "root:")

	report, err := box.Commit(t.Context(), overlay.CommitOptions{})
	require.NoError(t, err)
	assert.Len(t, report.Applied, 5)
	assert.Equal(t, inside, onHost(t, dir, describeTree))
	assert.Empty(t, diffLines(t, box))

	shell(t, box, "echo newer >edit; rm link")
	assert.Equal(t, []string{"changed edit", "deleted link"}, diffLines(t, box))
}

func TestOverlayCommitMatchesTheWorkloadsView(t *testing.T) {
	needTmpfsAttributes(t)
	random := rand.New(rand.NewPCG(8, 8))
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	script := func(steps int) string {
		text := "exec 2>/dev/null; set +e\n"
		for i := range steps {
			name := func() string { return pick("", "", "a/", "b/", "a/b/") + pick("a", "b", "c") }
			step := pick("mkdir -p 1", "mkdir -p 1", "echo N >>1", "echo N >>1", "rm -rf 1", "mv -T 1 2", "ln -sT nowhere/N 1", "chmod 750 1")
			text += strings.NewReplacer("1", name(), "2", name(), "N", fmt.Sprint(i)).Replace(step) + "\n"
		}
		return text + describeTree
	}
	for range scaled(8, 300) {
		dir, steps := newProject(t, script(20)), script(25)
		box := newBox(t, nsbox.Config{ProjectDir: dir, Overlay: true})
		inside := shell(t, box, steps)
		_, err := box.Commit(t.Context(), overlay.CommitOptions{})
		require.NoError(t, err, steps)
		require.Equal(t, inside, onHost(t, dir, describeTree), steps)
		require.NoError(t, box.Close())
	}
}

func TestOverlayConflicts(t *testing.T) {
	needTmpfsAttributes(t)
	dir := newProject(t, "for f in both removed mine theirs renamed; do echo 0 >$f; done")
	box := newBox(t, nsbox.Config{ProjectDir: dir, Overlay: true})
	onHost(t, dir, "true")
	shell(t, box, "for f in both removed mine; do echo box >>$f; done")
	before := onHost(t, dir, "echo host >both; echo host >theirs; rm removed; touch -d 2001-01-01 both; "+describeTree)

	_, err := box.Commit(t.Context(), overlay.CommitOptions{})
	var conflict *overlay.ConflictError
	require.ErrorAs(t, err, &conflict)
	assert.Equal(t, []string{"both", "removed"}, conflict.Paths)
	assert.Equal(t, before, onHost(t, dir, describeTree))

	_, err = box.Commit(t.Context(), overlay.CommitOptions{Force: true})
	require.NoError(t, err)
	assert.Equal(t, "0\nbox\nhost", onHost(t, dir, "cat both theirs"))
}

func TestOverlayHoldsBackWhatGitWouldRun(t *testing.T) {
	const git = "git -c user.name=a -c user.email=a@example.org "
	dir := newProject(t, "git init -q; echo 1 >file; git add file; "+git+"commit -qm first")
	box := newBox(t, nsbox.Config{ProjectDir: dir, Overlay: true})
	shell(t, box, "echo 2 >file && "+git+`commit -qam second && git config core.fsmonitor 'touch by-config; false' &&
		printf '#!/bin/sh\ntouch by-hook' >.git/hooks/post-commit && chmod +x .git/hooks/post-commit &&
		mkfifo pipe && cp /bin/true suid && chmod 6755 suid`)
	useGit := "git status >/dev/null; " + git + "commit -q --allow-empty -m third; git log --format=%s -1 HEAD^; LC_ALL=C ls; stat -c %a suid"

	report, err := box.Commit(t.Context(), overlay.CommitOptions{})
	require.NoError(t, err)
	var held []string
	for _, change := range report.Held {
		held = append(held, change.Path)
	}
	assert.Equal(t, []string{".git/config", ".git/hooks/post-commit", "pipe"}, held)
	assert.Equal(t, "second\nfile\nsuid\n755", onHost(t, dir, useGit))

	_, err = box.Commit(t.Context(), overlay.CommitOptions{Git: true})
	require.NoError(t, err)
	assert.Equal(t, "third\nby-config\nby-hook\nfile\nsuid\n755", onHost(t, dir, useGit))
}

func TestOverlayIsCapped(t *testing.T) {
	const write = "head -c 3000000 /dev/zero >big"
	dir := newProject(t, "true")
	shell(t, newBox(t, nsbox.Config{ProjectDir: dir, Overlay: true}), write)
	box := newBox(t, nsbox.Config{ProjectDir: dir, Overlay: true, Limits: nsbox.Limits{Disk: 1 << 20}})
	assert.Contains(t, shell(t, box, write+" || true"), "No space left")
}

func TestOverlayCommitsAsTheOwner(t *testing.T) {
	dir, owner := newProject(t, "echo 1 >old"), os.Getuid()
	if isRoot() {
		owner = 1234
		onHost(t, dir, "chown -R 1234:1234 .")
	}
	box := newBox(t, nsbox.Config{ProjectDir: dir, Overlay: true})
	shell(t, box, "echo 2 >old; mkdir d; echo 2 >d/new; ln -s x d/link; chmod 0 d/new d")
	_, err := box.Commit(t.Context(), overlay.CommitOptions{})
	require.NoError(t, err)
	require.NoError(t, unix.Chmod(dir+"/d", 0o755))
	for _, name := range []string{"old", "d", "d/new", "d/link"} {
		info, err := os.Lstat(filepath.Join(dir, name))
		require.NoError(t, err)
		assert.EqualValues(t, owner, info.Sys().(*syscall.Stat_t).Uid, name)
	}
}

func TestOverlayMountPointsAreNoChanges(t *testing.T) {
	dir, data := newProject(t, "true"), newProject(t, "echo 1 >f")
	box := newBox(t, nsbox.Config{ProjectDir: dir, Overlay: true, Volumes: []nsbox.Volume{{Source: data, Target: "/workspace/data"}}})
	assert.Equal(t, "1", shell(t, box, "cat data/f; echo 2 >data/g"))
	assert.Empty(t, diffLines(t, box))
}

func TestOverlayRefusals(t *testing.T) {
	runShell(t, "true", "--overlay").refused(t, "needs a workspace")
	_, err := newBox(t, nsbox.Config{ProjectDir: t.TempDir()}).Diff(t.Context())
	require.ErrorIs(t, err, nsbox.ErrNoOverlay)

	dir, elsewhere := newProject(t, "true"), t.TempDir()
	box := newBox(t, nsbox.Config{ProjectDir: dir, Overlay: true})
	shell(t, box, "touch planted")
	require.NoError(t, os.Remove(dir))
	require.NoError(t, os.Symlink(elsewhere, dir))
	_, err = box.Commit(t.Context(), overlay.CommitOptions{Force: true})
	require.ErrorIs(t, err, unix.ELOOP)
	assert.NoFileExists(t, elsewhere+"/planted")
}
