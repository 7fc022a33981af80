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
		return s.writeInPlace(name, content, perm)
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
		return s.writeInPlace(name, io.NewSectionReader(file, 0, 1<<62), perm)
	}
	if failure, ok := errors.AsType[*fs.PathError](err); ok && failure.Path == file.Name() {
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
