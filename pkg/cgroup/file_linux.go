package cgroup

import (
	"errors"
	"io/fs"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/shortage"
)

// A dir is an open cgroup directory. Bare descriptors are used throughout,
// because os.File would register each cgroup file with the runtime's poller.
type dir struct {
	fd   int
	path string
}

// at names a cgroup directory without opening it.
func at(path string) dir { return dir{unix.AT_FDCWD, path} }

func (d dir) relative(name string) string {
	if d.fd == unix.AT_FDCWD {
		return d.path + "/" + name
	}
	return name
}

func (d dir) fail(op, name string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: filepath.Join(d.path, name), Err: err}
}

func (d dir) open(name string, flags int) (int, error) {
	fd, err := unix.Openat(d.fd, d.relative(name), flags|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, d.fail("open", name, err)
	}
	return fd, nil
}

func (d dir) openDir(name string) (dir, error) {
	fd, err := d.open(name, unix.O_RDONLY|unix.O_DIRECTORY)
	return dir{fd, d.path + "/" + name}, err
}

// mkdir makes and opens a child that the sandbox's user can read, whatever the
// caller's umask.
func (d dir) mkdir(name string) (dir, error) {
	if err := unix.Mkdirat(d.fd, d.relative(name), 0o755); err != nil {
		return dir{fd: -1}, d.fail("mkdir", name, err)
	}
	child, err := d.openDir(name)
	if err == nil {
		err = d.fail("chmod", name, unix.Fchmod(child.fd, 0o755))
	}
	if err != nil {
		closeFD(&child.fd)
		_ = unix.Unlinkat(d.fd, d.relative(name), unix.AT_REMOVEDIR)
	}
	return child, err
}

func (d dir) access(name string, mode uint32) error {
	return unix.Faccessat(d.fd, d.relative(name), mode, unix.AT_EACCESS)
}

// has says yes in a shortage, so that no limit is left out for that.
func (d dir) has(name string) bool {
	err := d.access(name, unix.F_OK)
	return err == nil || shortage.Is(err)
}

func (d dir) write(name, value string) error {
	fd, err := d.open(name, unix.O_WRONLY)
	if err != nil {
		return err
	}
	defer closeFD(&fd)
	// Setting a memory limit fails on any pending signal, the runtime's included.
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		_, err = unix.Write(fd, []byte(value))
	}
	if err != nil {
		return d.fail("write "+strconv.Quote(value)+" to", name, err)
	}
	return nil
}

// words returns the first page of a file, split at white space.
func (d dir) words(name string) ([]string, error) {
	fd, err := d.open(name, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer closeFD(&fd)
	var page [4096]byte
	n, err := unix.Read(fd, page[:])
	if err != nil {
		return nil, d.fail("read", name, err)
	}
	return strings.Fields(string(page[:n])), nil
}

func closeFD(fd *int) {
	if *fd >= 0 {
		_ = unix.Close(*fd) // nothing is buffered, so nothing can be lost
		*fd = -1
	}
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
