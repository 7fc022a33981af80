//go:build linux

package integration

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/internal/treestore"
	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/overlay"
	"github.com/nsbox/nsbox/pkg/snapshot"
)

// freshStores gives a test a state directory of its own.
func freshStores(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("NSBOX_STATE_DIR", dir)
	t.Cleanup(func() { assert.NoError(t, treestore.RemoveAll(dir)) })
}

func storedTrees(t *testing.T, store string) int {
	t.Helper()
	trees, err := filepath.Glob(filepath.Join(os.Getenv("NSBOX_STATE_DIR"), store, "trees/*"))
	require.NoError(t, err)
	return len(trees)
}

func takeSnapshot(t *testing.T, box *nsbox.Sandbox, name string) {
	t.Helper()
	_, err := box.Snapshot(t.Context(), name)
	require.NoError(t, err)
}

func TestSnapshotForksAreIndependent(t *testing.T) {
	freshStores(t)
	dir := newProject(t, "echo host >kept; echo 1 >gone")
	origin := newBox(t, nsbox.Config{ProjectDir: dir, Overlay: true, WorkDir: "/src"})
	want := shell(t, origin, "rm gone; mkdir -p ro/d; echo 1 >ro/d/f; chmod 555 ro/d; ln -s /etc link; echo mine >~/rc; "+describeTree)
	takeSnapshot(t, origin, "base")
	_, err := origin.Snapshot(t.Context(), "base")
	require.ErrorIs(t, err, snapshot.ErrExist)
	shell(t, origin, "echo later >later")
	onHost(t, dir, "echo later >kept")

	first, second := newBox(t, nsbox.Config{From: "base"}), newBox(t, nsbox.Config{From: "base"})
	assert.Equal(t, "/src\n700", shell(t, first, "echo first >kept; echo first >~/rc; pwd; stat -c %a ~"))
	assert.Equal(t, want, shell(t, second, describeTree))
	assert.Equal(t, "mine", shell(t, second, "cat ~/rc"))
	assert.Equal(t, []string{"changed kept"}, diffLines(t, first))
	_, err = first.Commit(t.Context(), overlay.CommitOptions{})
	require.ErrorIs(t, err, nsbox.ErrNoOverlay)

	takeSnapshot(t, first, "child")
	require.NoError(t, snapshot.Remove("base"))
	assert.Equal(t, want, shell(t, second, describeTree), "a running fork lost its files")
	runShell(t, "true", "--from", "base").refused(t, "no such snapshot")
	require.NoError(t, first.Close())
	require.NoError(t, second.Close())
	assert.Equal(t, 1, storedTrees(t, "snapshots"))
	assert.Equal(t, "first\nfirst\n1", runShell(t, "cat kept ~/rc ro/d/f", "--from", "child").ok(t))
}

func TestSnapshotOfAPrivateWorkspace(t *testing.T) {
	freshStores(t)
	box := newBox(t, nsbox.Config{})
	shell(t, box, "echo 1 >f; echo 1 >/tmp/f")
	takeSnapshot(t, box, "private")
	assert.Equal(t, "/workspace/f", runShell(t, "find /workspace /tmp ~ -type f", "--from", "private").ok(t))
	runShell(t, "true", "--from", "private", "-w", t.TempDir()).refused(t, "not both")
	_, err := box.Snapshot(t.Context(), "../escape")
	assert.ErrorIs(t, err, snapshot.ErrName)
}

func TestSnapshotHoldsOnlyWhatTheWorkloadSaw(t *testing.T) {
	dir := newProject(t, "echo secret >.env; echo 1 >public; mkdir state; echo secret >state/token")
	t.Setenv("NSBOX_STATE_DIR", dir+"/state")
	if isRoot() {
		onHost(t, dir, "chown -R 1234:1234 .; chown -R 0:0 state; echo secret >roots; chmod 600 roots")
	}
	mask := nsbox.Volume{Source: writeText(t, t.TempDir()+"/empty", ""), Target: "/workspace/.env", ReadOnly: true}
	takeSnapshot(t, newBox(t, nsbox.Config{ProjectDir: dir, Volumes: []nsbox.Volume{mask}}), "masked")
	assert.Equal(t, "public", runShell(t, "ls -A", "--from", "masked").ok(t))

	takeSnapshot(t, newBox(t, nsbox.Config{ProjectDir: dir}), "bare")
	assert.Equal(t, "secret", runShell(t, "cat .env", "--from", "bare").ok(t))
}
