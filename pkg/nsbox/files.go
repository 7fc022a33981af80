package nsbox

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/nsbox/nsbox/internal/reexec"
)

// The methods in this file are those of os.Root. A name means what it means to
// the workload: it is absolute or relative to the working directory, links stay
// inside the sandbox, and the workload's permissions apply.

// ErrSpecialFile refuses to open a FIFO, a socket, a device or a file in /proc.
var ErrSpecialFile = errors.New("not a regular file or directory")

// MaxReadFile is the size of the largest file that [Sandbox.ReadFile] reads.
// Stream larger ones through [Sandbox.Open].
const MaxReadFile = 1 << 30

func pathError(op, name string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: name, Err: err}
}

// Open opens a file or directory in the sandbox for reading. Its name is
// absolute or relative to the working directory, and means what it means to the
// workload, whose permissions apply.
func (s *Sandbox) Open(name string) (*File, error) { return s.OpenFile(name, os.O_RDONLY, 0) }

// Create creates or empties a file in the sandbox.
func (s *Sandbox) Create(name string) (*File, error) {
	return s.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o666)
}

// OpenFile is like [os.OpenFile], in the sandbox.
func (s *Sandbox) OpenFile(name string, flag int, perm fs.FileMode) (*File, error) {
	file, err := s.openFile(name, flag, perm)
	if err != nil {
		return nil, pathError("open", name, err)
	}
	return &File{file}, nil
}

// ReadFile returns a file's content, of at most [MaxReadFile] bytes.
func (s *Sandbox) ReadFile(name string) ([]byte, error) {
	file, err := s.Open(name)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	var content bytes.Buffer
	if info.Size() <= MaxReadFile {
		content.Grow(int(info.Size()) + bytes.MinRead)
		_, err = content.ReadFrom(io.LimitReader(file, MaxReadFile+1))
	}
	if max(info.Size(), int64(content.Len())) > MaxReadFile {
		return nil, pathError("read", name, fmt.Errorf("%w: the limit is 1 GiB", syscall.EFBIG))
	}
	return content.Bytes(), err
}

// WriteFile replaces a file's content, and creates it with perm if need be.
func (s *Sandbox) WriteFile(name string, data []byte, perm fs.FileMode) error {
	return s.writeInPlace(name, os.O_TRUNC, bytes.NewReader(data), perm)
}

// ReadDir lists a directory, sorted by name.
func (s *Sandbox) ReadDir(name string) ([]fs.DirEntry, error) {
	dir, err := s.Open(name)
	if err != nil {
		return nil, err
	}
	defer func() { _ = dir.Close() }()
	entries, err := dir.ReadDir(-1)
	slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	return entries, err
}

// Stat describes a file.
func (s *Sandbox) Stat(name string) (fs.FileInfo, error) {
	info, err := s.stat(name, true)
	return info, pathError("stat", name, err)
}

// Lstat describes a file, or the link itself if it is one.
func (s *Sandbox) Lstat(name string) (fs.FileInfo, error) {
	info, err := s.stat(name, false)
	return info, pathError("lstat", name, err)
}

// Readlink returns a link's target.
func (s *Sandbox) Readlink(name string) (string, error) {
	target, err := s.readlink(name)
	return target, pathError("readlink", name, err)
}

func (s *Sandbox) change(verb string, op reexec.Op, name, other string, numbers ...int64) error {
	if name == "" {
		return pathError(verb, name, syscall.ENOENT)
	}
	return pathError(verb, name, s.changeFile(reexec.Call{Op: op, Path: s.resolve(name), Other: other, Numbers: numbers}))
}

// Mkdir creates a directory.
func (s *Sandbox) Mkdir(name string, perm fs.FileMode) error {
	return s.change("mkdir", reexec.Mkdir, name, "", int64(perm.Perm()))
}

// MkdirAll creates a directory and the parents that it lacks.
func (s *Sandbox) MkdirAll(name string, perm fs.FileMode) error {
	err := s.Mkdir(name, perm)
	if parent, _ := path.Split(strings.TrimRight(name, "/")); errors.Is(err, fs.ErrNotExist) && parent != "" {
		if err := s.MkdirAll(parent, perm); err != nil {
			return err
		}
		err = s.Mkdir(name, perm)
	}
	if err != nil {
		if info, statErr := s.Stat(name); statErr == nil && info.IsDir() {
			return nil
		}
	}
	return err
}

// Remove removes a file, a link or an empty directory.
func (s *Sandbox) Remove(name string) error { return s.change("remove", reexec.Remove, name, "") }

// RemoveAll removes name and all beneath it. A name that does not exist is no error.
func (s *Sandbox) RemoveAll(name string) error {
	if name = strings.TrimRight(name, "/"); name == "" || path.Base(name) == "." || path.Base(name) == ".." {
		return pathError("remove", name, syscall.EINVAL)
	}
	err := s.Remove(name)
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if info, statErr := s.Lstat(name); statErr != nil || !info.IsDir() {
		return err
	}
	entries, err := s.ReadDir(name)
	for _, entry := range entries {
		if err == nil {
			err = s.RemoveAll(name + "/" + entry.Name())
		}
	}
	if err != nil {
		return err
	}
	return s.Remove(name)
}

// Rename moves a file within one file system of the sandbox.
func (s *Sandbox) Rename(oldname, newname string) error {
	return s.change("rename "+printable(oldname)+" to", reexec.Rename, newname, s.resolve(oldname))
}

// Symlink creates newname as a link to oldname.
func (s *Sandbox) Symlink(oldname, newname string) error {
	return s.change("symlink", reexec.Symlink, newname, oldname)
}

// Chmod changes a file's permission bits.
func (s *Sandbox) Chmod(name string, mode fs.FileMode) error {
	return s.change("chmod", reexec.Chmod, name, "", int64(mode.Perm()))
}

// Chtimes changes a file's access and modification times, unless zero.
func (s *Sandbox) Chtimes(name string, atime, mtime time.Time) error {
	nanoseconds := func(t time.Time) int64 {
		if t.IsZero() {
			return reexec.KeepTime
		}
		return t.UnixNano()
	}
	return s.change("chtimes", reexec.Chtimes, name, "", nanoseconds(atime), nanoseconds(mtime))
}

// FS returns the working directory as a file system.
func (s *Sandbox) FS() fs.FS { return workspaceFS{s} }

type workspaceFS struct{ box *Sandbox }

func checked[T any](op, name string, call func(string) (T, error)) (none T, _ error) {
	if !fs.ValidPath(name) {
		return none, pathError(op, name, fs.ErrInvalid)
	}
	return call(name)
}

func (w workspaceFS) Open(name string) (fs.File, error) {
	file, err := checked("open", name, w.box.Open)
	if err != nil {
		return nil, err
	}
	return file, nil
}

func (w workspaceFS) ReadFile(name string) ([]byte, error) {
	return checked("open", name, w.box.ReadFile)
}

func (w workspaceFS) Stat(name string) (fs.FileInfo, error) { return checked("stat", name, w.box.Stat) }

func (w workspaceFS) Lstat(name string) (fs.FileInfo, error) {
	return checked("lstat", name, w.box.Lstat)
}

func (w workspaceFS) ReadLink(name string) (string, error) {
	return checked("readlink", name, w.box.Readlink)
}
