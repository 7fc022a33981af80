package mount

import (
	"cmp"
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

	// last is the parent of the latest entry. Plans list siblings together.
	last directory
}

type directory struct {
	name string
	fd   int
	own  bool
}

func (t *tree) adopt(fd int) error {
	var stat unix.Stat_t
	err := unix.Fstat(fd, &stat)
	t.own = append(t.own, stat.Dev)
	return err
}

func (t *tree) owns(fd int) (bool, error) {
	var stat unix.Stat_t
	err := unix.Fstat(fd, &stat)
	return slices.Contains(t.own, stat.Dev), err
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

// enter makes last the directory name, which it creates if need be.
func (t *tree) enter(name string) error {
	if t.last.name == name {
		return nil
	}
	fd, err := t.openDirectory(name)
	if err != nil {
		return err
	}
	own, err := t.owns(fd)
	if err != nil {
		closeFD(fd)
		return err
	}
	t.leave()
	t.last = directory{name, fd, own}
	return nil
}

func (t *tree) leave() {
	if t.last.name != "" {
		closeFD(t.last.fd)
		t.last = directory{}
	}
}

// openDirectory opens name, which it creates if need be.
func (t *tree) openDirectory(name string) (int, error) {
	fd, err := t.open(name)
	if !errors.Is(err, unix.ENOENT) {
		return fd, err
	}
	if err := t.create(rootfs.Op{Kind: rootfs.Dir, Target: name, Mode: 0o755}); err != nil {
		return -1, err
	}
	return t.open(name)
}

// mount attaches source at name, which it creates if need be.
func (t *tree) mount(source int, name string) error {
	isDir, err := isDirectory(source)
	if err != nil {
		return err
	}
	point := rootfs.Op{Kind: rootfs.File, Target: name, Mode: 0o644}
	if isDir {
		point.Kind, point.Mode = rootfs.Dir, 0o755
	}
	createErr := t.create(point)
	if createErr == nil && !slices.Contains(t.made, name) {
		return unix.MoveMount(source, "", t.last.fd, path.Base(name), unix.MOVE_MOUNT_F_EMPTY_PATH)
	}
	// What is there already may be a link, even to the directory that is open.
	t.leave()
	target, err := t.open(name)
	if err != nil {
		return cmp.Or(createErr, err)
	}
	defer closeFD(target)
	return attach(source, target)
}

func (t *tree) create(op rootfs.Op) error {
	if slices.Contains(t.made, op.Target) {
		return nil
	}
	if err := t.enter(path.Dir(op.Target)); err != nil {
		return err
	}
	if !t.last.own {
		return errForeign
	}
	dir := t.last.fd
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
