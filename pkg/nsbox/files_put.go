package nsbox

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"strconv"
	"strings"
	"syscall"
)

// PutOptions adjust [Sandbox.Put].
type PutOptions struct {
	// Append adds to the file's end, in place.
	Append bool

	// InPlace overwrites the file directly. That is faster, and a failure leaves a part.
	InPlace bool

	// Mode, if not nil, is given to the file whatever the umask. Otherwise a file
	// keeps its own, and a new one gets 0666 less the umask.
	Mode *fs.FileMode
}

// Put stores a stream as a file, and creates the directories that it lacks. If
// that fails midway, the file stays as it was. That cannot hold for a name that
// is a link or lies in a read-only directory, which is written in place.
func (s *Sandbox) Put(name string, content io.Reader, options PutOptions) (err error) {
	if rest, ok := strings.CutPrefix(name, "~/"); ok {
		// A directory of that name is never what was meant, and is dangerous to remove.
		if _, err := s.Lstat("~"); errors.Is(err, fs.ErrNotExist) {
			return invalid("path", "~ is not expanded; write "+printable(s.env.get("HOME")+"/"+rest))
		}
	}
	if parent, _ := path.Split(name); parent != "" {
		if err := s.MkdirAll(parent, 0o777); err != nil {
			return err
		}
	}
	perm := *cmp.Or(options.Mode, new(fs.FileMode(0o666)))
	switch {
	case options.Append:
		err = s.writeInPlace(name, os.O_APPEND, content, perm)
	case options.InPlace:
		err = s.writeInPlace(name, os.O_TRUNC, content, perm)
	default:
		err = s.replaceFile(name, content, perm)
	}
	if err == nil && options.Mode != nil {
		err = s.Chmod(name, perm)
	}
	return err
}

// Delete is [Sandbox.Remove], or with recursive [Sandbox.RemoveAll]. Either way,
// a name that does not exist is an error.
func (s *Sandbox) Delete(name string, recursive bool) error {
	err := s.Remove(name)
	if recursive && errors.Is(err, fs.ErrExist) {
		return s.RemoveAll(name)
	}
	return err
}

func (s *Sandbox) replaceFile(name string, content io.Reader, perm fs.FileMode) error {
	before, err := s.Lstat(name)
	switch {
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return err
	case err == nil && !before.Mode().IsRegular():
		return s.writeInPlace(name, os.O_TRUNC, content, perm)
	case err == nil: // a rename would not ask for the file's own permission
		file, err := s.OpenFile(name, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		_ = file.Close()
	}
	dir, _ := path.Split(name)
	draft := ".nsbox-" + strconv.FormatUint(rand.Uint64(), 36)
	// Without a name, the draft vanishes even if this process is killed.
	file, err := s.openNameless(dir+".", perm)
	publish := func() error { return s.linkNameless(file, draft, name) }
	if errors.Is(err, errors.ErrUnsupported) {
		file, err = s.openFile(dir+draft, os.O_RDWR|os.O_CREATE|os.O_EXCL, perm)
		publish = func() error { return s.Rename(dir+draft, name) }
		defer func() { _ = s.Remove(dir + draft) }()
	}
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EROFS) {
		return s.writeInPlace(name, os.O_TRUNC, content, perm)
	}
	if err != nil {
		return pathError("open", name, err)
	}
	defer func() { _ = file.Close() }()
	if before != nil {
		err = file.Chmod(before.Mode().Perm())
	}
	if err == nil {
		_, err = io.Copy(file, content)
	}
	if err == nil {
		err = publish()
	}
	if errors.Is(err, syscall.EBUSY) { // the file is a volume
		return s.writeInPlace(name, os.O_TRUNC, io.NewSectionReader(file, 0, 1<<62), perm)
	}
	if failure, ok := errors.AsType[*fs.PathError](err); ok && failure.Path == file.Name() {
		failure.Path = name
	}
	return err
}

func (s *Sandbox) writeInPlace(name string, flag int, content io.Reader, perm fs.FileMode) error {
	file, err := s.OpenFile(name, os.O_WRONLY|os.O_CREATE|flag, perm)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, content)
	return errors.Join(err, file.Close())
}
