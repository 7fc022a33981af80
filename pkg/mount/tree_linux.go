package mount

import (
	"errors"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/rootfs"
)

// errForeign means that a path is not in a filesystem of the sandbox's own.
const errForeign = unix.EXDEV

// A tree resolves paths inside a root, and creates entries only in filesystems
// that it adopted: never in a user's directory.
type tree struct {
	root int
	own  []uint64

	// made holds the targets of content that is already in place.
	made []string
}

func (t *tree) adopt(fd int) error {
	var stat unix.Stat_t
	err := unix.Fstat(fd, &stat)
	t.own = append(t.own, stat.Dev)
	return err
}

func (t *tree) open(name string) (int, error) {
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS}
	for {
		// A rename or mount anywhere on the host makes the kernel doubt a "..".
		if fd, err := unix.Openat2(t.root, name, how); !errors.Is(err, unix.EAGAIN) {
			return fd, err
		}
	}
}

// mountPoint opens name, which it creates if need be.
func (t *tree) mountPoint(name string, isDir bool) (int, error) {
	fd, err := t.open(name)
	if !errors.Is(err, unix.ENOENT) {
		return fd, err
	}
	op := rootfs.Op{Kind: rootfs.File, Target: name, Mode: 0o644}
	if isDir {
		op = rootfs.Op{Kind: rootfs.Dir, Target: name, Mode: 0o755}
	}
	if err := t.create(op); err != nil {
		return -1, err
	}
	return t.open(name)
}

func (t *tree) create(op rootfs.Op) error {
	if slices.Contains(t.made, op.Target) {
		return nil
	}
	dir, err := t.mountPoint(path.Dir(op.Target), true)
	if err != nil {
		return err
	}
	defer closeFD(dir)
	var stat unix.Stat_t
	if err := unix.Fstat(dir, &stat); err != nil {
		return err
	}
	if !slices.Contains(t.own, stat.Dev) {
		return errForeign
	}
	name := path.Base(op.Target)
	switch {
	case op.Kind == rootfs.Dir:
		return unix.Mkdirat(dir, name, op.Mode)
	case op.Kind == rootfs.Symlink:
		return unix.Symlinkat(op.Data, dir, name)
	case op.Data == "":
		return unix.Mknodat(dir, name, unix.S_IFREG|op.Mode, 0)
	}
	file, err := unix.Openat(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, op.Mode)
	if err != nil {
		return err
	}
	defer closeFD(file)
	n, err := unix.Write(file, []byte(op.Data))
	if err == nil && n < len(op.Data) {
		return unix.ENOSPC
	}
	return err
}

func isDirectory(fd int) (bool, error) {
	var stat unix.Stat_t
	err := unix.Fstat(fd, &stat)
	return stat.Mode&unix.S_IFMT == unix.S_IFDIR, err
}
