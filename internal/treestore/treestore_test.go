//go:build unix

package treestore

import (
	"io/fs"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestWhatKeepsATree(t *testing.T) {
	store, pin := Store(t.TempDir()), t.TempDir()+"/pin"
	tree, err := store.Create()
	require.NoError(t, err)
	kept := func() bool {
		require.NoError(t, store.Collect())
		_, err := os.Stat(tree.Path())
		return err == nil
	}
	require.NoError(t, os.MkdirAll(tree.Path("locked/dir"), 0o700))
	require.NoError(t, os.Chmod(tree.Path("locked"), 0))
	assert.True(t, kept(), "being built")
	require.NoError(t, tree.Seal(7, "data"))
	require.NoError(t, tree.Name("a/b"))
	require.ErrorIs(t, tree.Name("a/b"), fs.ErrExist)
	require.NoError(t, tree.Close())
	assert.True(t, kept(), "named")

	entries, err := store.List()
	require.NoError(t, err)
	assert.Equal(t, []Entry{{"a/b", tree.Meta}}, entries)
	tree, err = store.Open("a/b")
	require.NoError(t, err)
	require.NoError(t, store.Remove("a/b"))
	assert.True(t, kept(), "open")

	require.NoError(t, tree.Pin(pin))
	require.NoError(t, tree.Close())
	assert.True(t, kept(), "pinned")
	tree, err = store.OpenPin(pin)
	require.NoError(t, err)
	require.NoError(t, tree.Close())
	require.NoError(t, os.Remove(pin))
	assert.False(t, kept())
}

func TestNewerFormatIsRefusedAndKept(t *testing.T) {
	store := Store(t.TempDir())
	tree, err := store.Create()
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(tree.Path(metaFile), []byte(`{"version":2}`), 0o600))
	require.NoError(t, tree.Name("a"))
	require.NoError(t, tree.Close())
	require.NoError(t, store.Collect())
	_, err = store.Open("a")
	assert.ErrorContains(t, err, "format version 2")
}

func TestRemoveAllUnlocksOnlyItsTree(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"/tree/a/b", "/outside/d", "/fixed"} {
		require.NoError(t, os.MkdirAll(dir+name, 0o755))
	}
	require.NoError(t, os.Symlink("../outside", dir+"/fixed/link"))
	require.NoError(t, os.Symlink("../outside", dir+"/tree/link"))
	for _, name := range []string{"/tree/a", "/tree", "/fixed", "/outside/d"} {
		require.NoError(t, os.Chmod(dir+name, 0o500))
	}
	require.NoError(t, RemoveAll(dir+"/tree"))
	assert.NoDirExists(t, dir+"/tree")

	_ = RemoveAll(dir + "/fixed/link") // which only root can do
	info, err := os.Stat(dir + "/outside/d")
	require.NoError(t, err)
	assert.Equal(t, fs.FileMode(0o500), info.Mode().Perm())
	require.NoError(t, RemoveAll(dir+"/fixed"))
}
