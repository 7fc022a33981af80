package venv

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/treestore"
)

const (
	// layout is the version of what an entry holds.
	layout = "v1"

	// A build prunes the entries of its name that are not in use, beyond the
	// newest maxEntries or unused for maxAge.
	maxEntries = 16
	maxAge     = 30 * 24 * time.Hour

	// maxSize bounds the files of an entry together.
	maxSize = 32 << 30

	partial = ".partial-"
)

// Ensure returns the directory for name and digest in the cache at root. If there
// is none, one caller runs build on an empty directory while the others wait.
func Ensure(ctx context.Context, root, name, digest string, build func(dir string) error) (string, error) {
	if err := CheckName(name); err != nil {
		return "", err
	}
	dir := filepath.Join(root, layout, name, digest)
	if touch(dir) {
		return dir, nil
	}
	if err := os.MkdirAll(filepath.Dir(dir), 0o700); err != nil {
		return "", err
	}
	turn, err := waitForTurn(ctx, dir+".lock")
	if err != nil {
		return "", err
	}
	defer turn.Close()
	defer os.Remove(turn.Name())
	if touch(dir) {
		return dir, nil
	}
	defer prune(filepath.Dir(dir))
	return dir, create(dir, build)
}

// touch makes an entry the last to be pruned, and reports whether it exists.
func touch(dir string) bool { return unix.UtimesNano(dir, nil) == nil }

func create(dir string, build func(dir string) error) error {
	staging, err := os.MkdirTemp(filepath.Dir(dir), filepath.Base(dir)+partial)
	if err != nil {
		return err
	}
	held, err := Hold(staging)
	if err != nil {
		return err
	}
	defer held.Close()
	if err = build(staging); err == nil {
		err = errors.Join(publish(staging), unix.Syncfs(int(held.Fd())))
	}
	if err == nil {
		err = os.Rename(staging, dir)
	}
	if err != nil {
		_ = treestore.RemoveAll(staging)
	}
	touch(dir)
	return err
}

// publish lets whichever user a sandbox runs as read all of dir. On the host, the
// directories above it keep others out.
func publish(dir string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	room := int64(maxSize)
	return fs.WalkDir(root.FS(), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		switch room -= info.Size(); {
		case room < 0:
			return fmt.Errorf("the venv holds more than %d GiB", maxSize>>30)
		case info.Mode()&fs.ModeSymlink != 0:
			return nil
		case !info.IsDir() && !info.Mode().IsRegular(): // a FIFO would join the sandboxes that share it
			return root.Remove(name)
		case info.IsDir() || info.Mode()&0o100 != 0:
			return root.Chmod(name, 0o755)
		}
		return root.Chmod(name, 0o644)
	})
}

// Hold keeps an entry from being pruned until the file is closed.
func Hold(dir string) (*os.File, error) { return lock(dir, os.O_RDONLY|unix.O_DIRECTORY, unix.LOCK_SH) }

// lock opens and locks path, and fails if it was removed in between.
func lock(path string, flags, how int) (*os.File, error) {
	file, err := os.OpenFile(path, flags, 0o600)
	if err != nil {
		return nil, err
	}
	if err = unix.Flock(int(file.Fd()), how|unix.LOCK_NB); err == nil {
		locked, _ := file.Stat()
		if current, _ := os.Stat(path); os.SameFile(locked, current) {
			return file, nil
		}
		err = unix.EWOULDBLOCK
	}
	file.Close()
	return nil, fmt.Errorf("lock %s: %w", path, err)
}

func waitForTurn(ctx context.Context, path string) (*os.File, error) {
	for {
		file, err := lock(path, os.O_RDWR|os.O_CREATE, unix.LOCK_EX)
		if !errors.Is(err, unix.EWOULDBLOCK) {
			return file, err
		}
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// prune removes old entries, and what interrupted builds left behind.
func prune(parent string) {
	children, _ := os.ReadDir(parent)
	var entries []fs.FileInfo
	for _, child := range children {
		if info, err := child.Info(); err == nil && info.IsDir() {
			entries = append(entries, info)
		}
	}
	slices.SortFunc(entries, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	for rank, info := range entries {
		age := time.Since(info.ModTime())
		keep := rank < maxEntries && age < maxAge
		if strings.Contains(info.Name(), partial) {
			keep = age < time.Minute // a builder locks its directory just after making it
		}
		if keep {
			continue
		}
		path := filepath.Join(parent, info.Name())
		if unused, err := lock(path, os.O_RDONLY, unix.LOCK_EX); err == nil {
			if doomed := path + partial; os.Rename(path, doomed) == nil {
				_ = treestore.RemoveAll(doomed)
			}
			unused.Close()
		}
	}
}
