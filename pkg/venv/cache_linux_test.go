package venv_test

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/venv"
)

func fill(dir string) error { return os.WriteFile(filepath.Join(dir, "done"), nil, 0o600) }

func TestConcurrentCallersBuildOnce(t *testing.T) {
	root := t.TempDir()
	var builds atomic.Int32
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() {
			entry, err := venv.Ensure(t.Context(), root, "a", "1", func(dir string) error {
				builds.Add(1)
				time.Sleep(50 * time.Millisecond)
				return fill(dir)
			})
			if assert.NoError(t, err) {
				assert.FileExists(t, filepath.Join(entry, "done"))
			}
		})
	}
	callers.Wait()
	assert.EqualValues(t, 1, builds.Load())
}

func TestEntryHasABoundedSize(t *testing.T) {
	root := t.TempDir()
	ensure := func(size int64) error {
		_, err := venv.Ensure(t.Context(), root, "a", "1", func(dir string) error { return errors.Join(fill(dir), os.Truncate(dir+"/done", size)) })
		return err
	}
	require.ErrorContains(t, ensure(33<<30), "more than 32 GiB")
	require.NoError(t, ensure(31<<30))
}

func TestEntryIsReadableAndPlain(t *testing.T) {
	outside := filepath.Join(t.TempDir(), "done")
	require.NoError(t, fill(filepath.Dir(outside)))
	dir, err := venv.Ensure(t.Context(), t.TempDir(), "a", "1", func(dir string) error {
		return errors.Join(fill(dir), os.Mkdir(dir+"/closed", 0), unix.Mkfifo(dir+"/fifo", 0o666), os.Symlink(outside, dir+"/link"))
	})
	require.NoError(t, err)
	for path, want := range map[string]fs.FileMode{dir: 0o755, dir + "/done": 0o644, dir + "/closed": 0o755, outside: 0o600} {
		info, err := os.Stat(path)
		require.NoError(t, err)
		assert.Equal(t, want, info.Mode().Perm(), path)
	}
	assert.NoFileExists(t, dir+"/fifo")
}

func TestFailedBuildLeavesNothing(t *testing.T) {
	root := t.TempDir()
	failure := errors.New("no such package")
	_, err := venv.Ensure(t.Context(), root, "a", "1", func(dir string) error {
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
		defer cancel()
		_, err := venv.Ensure(ctx, root, "a", "1", fill)
		assert.ErrorIs(t, err, context.DeadlineExceeded, "a waiter can give up")
		return errors.Join(fill(dir), os.Chmod(dir, 0o500), failure)
	})
	require.ErrorIs(t, err, failure)
	left, _ := filepath.Glob(filepath.Join(root, "*/a/*"))
	assert.Empty(t, left)
}

func TestPruningSparesWhatIsInUse(t *testing.T) {
	root := t.TempDir()
	get := func(digest string, age time.Duration) string {
		entry, err := venv.Ensure(t.Context(), root, "a", digest, fill)
		require.NoError(t, err)
		require.NoError(t, os.Chtimes(entry, time.Time{}, time.Now().Add(-age)))
		return entry
	}
	const year = 365 * 24 * time.Hour
	used := get("used", year)
	held, err := venv.Hold(used)
	require.NoError(t, err)
	defer held.Close()
	unused := get("unused", year)
	abandoned := used + ".partial-1"
	require.NoError(t, os.Mkdir(abandoned, 0o700))
	require.NoError(t, os.Chtimes(abandoned, time.Time{}, time.Now().Add(-time.Hour)))

	for i := range 18 {
		get(strconv.Itoa(i), 0)
	}
	assert.DirExists(t, used)
	assert.NoDirExists(t, unused)
	assert.NoDirExists(t, abandoned)
	left, _ := filepath.Glob(filepath.Join(root, "*/a/*"))
	assert.Len(t, left, 16+1)
}

func TestNamesAndDigests(t *testing.T) {
	for _, name := range []string{"", "..", ".venv", "a/b"} {
		_, err := venv.Ensure(t.Context(), t.TempDir(), name, "1", fill)
		require.ErrorContains(t, err, "not a name", name)
	}
	assert.NotEqual(t, venv.Digest("ab", "c"), venv.Digest("a", "bc"))
}

func TestProjectIsConfined(t *testing.T) {
	outside := filepath.Join(t.TempDir(), "secret")
	dir := t.TempDir()
	require.NoError(t, errors.Join(os.WriteFile(outside, []byte("s"), 0o600), os.WriteFile(dir+"/plain", []byte("p"), 0o600),
		os.Symlink(outside, dir+"/out"), os.Symlink("plain", dir+"/in"), unix.Mkfifo(dir+"/fifo", 0o600)))
	project, err := venv.OpenProject(dir)
	require.NoError(t, err)
	defer project.Close()

	data, err := fs.ReadFile(project, "in")
	require.NoError(t, err)
	assert.Equal(t, "p", string(data))
	_, err = fs.ReadFile(project, "out")
	require.ErrorContains(t, err, "escapes")
	_, err = fs.ReadFile(project, "fifo")
	require.ErrorContains(t, err, "not a regular file")
}
