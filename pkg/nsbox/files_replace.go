package nsbox

import (
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"strconv"
	"syscall"
)

// ReplaceFile is like [Sandbox.WriteFile] for content that arrives as a stream.
// If that fails midway, the file stays as it was. That cannot hold for a name
// that is a link or lies in a read-only directory, which is written in place.
func (s *Sandbox) ReplaceFile(name string, content io.Reader, perm fs.FileMode) error {
	before, err := s.Lstat(name)
	switch {
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return err
	case err == nil && !before.Mode().IsRegular():
		return s.writeInPlace(name, content, perm)
	case err == nil: // a rename would not ask for the file's own permission
		file, err := s.OpenFile(name, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		_ = file.Close()
	}
	dir, _ := path.Split(name)
	draft := dir + ".nsbox-" + strconv.FormatUint(rand.Uint64(), 36)
	file, err := s.OpenFile(draft, os.O_RDWR|os.O_CREATE|os.O_EXCL, perm)
	if err != nil {
		return s.writeInPlace(name, content, perm)
	}
	defer func() { _, _ = file.Close(), s.Remove(draft) }()
	if before != nil {
		err = s.Chmod(draft, before.Mode())
	}
	if err == nil {
		_, err = io.Copy(file, content)
	}
	if err == nil {
		err = s.Rename(draft, name)
	}
	if errors.Is(err, syscall.EBUSY) { // the file is a volume
		return s.writeInPlace(name, io.NewSectionReader(file, 0, 1<<62), perm)
	}
	if failure, ok := errors.AsType[*fs.PathError](err); ok && failure.Path == draft {
		failure.Path = name
	}
	return err
}

func (s *Sandbox) writeInPlace(name string, content io.Reader, perm fs.FileMode) error {
	file, err := s.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, perm)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, content)
	return errors.Join(err, file.Close())
}
