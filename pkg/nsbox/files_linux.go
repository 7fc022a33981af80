package nsbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/launch"
	"github.com/nsbox/nsbox/internal/reexec"
)

// fileCall has init act, so that paths and permissions are the workload's.
func (s *Sandbox) fileCall(call reexec.Call) ([]int, error) {
	fds, err := s.client.Call(context.Background(), call)
	failure, ok := errors.AsType[*launch.Error](err)
	switch {
	case errors.Is(err, reexec.ErrNUL):
		return nil, fmt.Errorf("%w: %w", fs.ErrInvalid, err)
	case !ok:
		return fds, publicError(err)
	case failure.Step == reexec.StepSpecial:
		return nil, ErrSpecialFile
	}
	return nil, failure.Err
}

func (s *Sandbox) changeFile(call reexec.Call) error {
	_, err := s.fileCall(call)
	return err
}

func (s *Sandbox) openFile(name string, flag int, perm fs.FileMode) (*os.File, error) {
	fds, err := s.fileCall(reexec.Call{Op: reexec.Open, Path: s.resolve(name), Numbers: []int64{int64(flag), int64(perm.Perm())}})
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fds[0]), name), nil
}

func (s *Sandbox) openNameless(dir string, perm fs.FileMode) (*os.File, error) {
	return s.openFile(dir, os.O_RDWR|unix.O_TMPFILE, perm)
}

func (s *Sandbox) linkNameless(file *os.File, draft, name string) error {
	defer runtime.KeepAlive(file)
	return pathError("replace", name, s.changeFile(reexec.Call{Op: reexec.Link, Path: s.resolve(name), Other: draft, FDs: []int{int(file.Fd())}}))
}

func (s *Sandbox) stat(name string, follow bool) (fs.FileInfo, error) {
	flag := unix.O_PATH
	if !follow {
		flag |= unix.O_NOFOLLOW
	}
	file, err := s.openFile(name, flag, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	return file.Stat()
}

func (s *Sandbox) readlink(name string) (string, error) {
	file, err := s.openFile(name, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	target := make([]byte, unix.PathMax)
	n, err := unix.Readlinkat(int(file.Fd()), "", target)
	if errors.Is(err, unix.ENOENT) { // it exists, so it is no link
		err = unix.EINVAL
	}
	return string(target[:max(n, 0)]), err
}
