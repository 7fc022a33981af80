package nsbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/nsbox/nsbox/internal/reexec"
)

// With no init to act for it, the caller reaches files by itself, and so only
// those that os.Root can confine it to: the workspace's.

var errOutsideWorkspace = fmt.Errorf("outside the workspace: %w on macOS", errors.ErrUnsupported)

// inWorkspace calls do with name made relative to the workspace.
func inWorkspace[T any](s *Sandbox, name string, do func(string) (T, error)) (result T, err error) {
	if !s.alive() {
		return result, ErrClosed
	}
	rest, ok := strings.CutPrefix(s.resolve(name), s.config.WorkDir)
	if !ok || rest != "" && rest[0] != '/' {
		return result, errOutsideWorkspace
	}
	result, err = do("." + rest)
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		err = failure.Err
	}
	return result, err
}

func (s *Sandbox) openFile(name string, flag int, perm fs.FileMode) (*os.File, error) {
	return inWorkspace(s, name, func(name string) (*os.File, error) {
		// Opening a FIFO must not wait for its other end.
		file, err := s.workspace.OpenFile(name, flag|syscall.O_NONBLOCK, perm.Perm())
		if err != nil {
			return nil, err
		}
		if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() && !info.IsDir() {
			_ = file.Close()
			return nil, ErrSpecialFile
		}
		return file, nil
	})
}

func (s *Sandbox) stat(name string, follow bool) (fs.FileInfo, error) {
	if follow {
		return inWorkspace(s, name, s.workspace.Stat)
	}
	return inWorkspace(s, name, s.workspace.Lstat)
}

func (s *Sandbox) readlink(name string) (string, error) {
	return inWorkspace(s, name, s.workspace.Readlink)
}

func (s *Sandbox) changeFile(call reexec.Call) error {
	moment := func(nanoseconds int64) time.Time {
		if nanoseconds == reexec.KeepTime {
			return time.Time{}
		}
		return time.Unix(0, nanoseconds)
	}
	_, err := inWorkspace(s, call.Path, func(name string) (any, error) {
		switch call.Op {
		case reexec.Mkdir:
			return nil, s.workspace.Mkdir(name, fs.FileMode(call.Numbers[0]))
		case reexec.Remove:
			return nil, s.workspace.Remove(name)
		case reexec.Rename:
			return inWorkspace(s, call.Other, func(old string) (any, error) { return nil, s.workspace.Rename(old, name) })
		case reexec.Symlink:
			return nil, s.workspace.Symlink(call.Other, name)
		case reexec.Chmod:
			return nil, s.workspace.Chmod(name, fs.FileMode(call.Numbers[0]))
		case reexec.Chtimes:
			return nil, s.workspace.Chtimes(name, moment(call.Numbers[0]), moment(call.Numbers[1]))
		}
		return nil, errors.ErrUnsupported
	})
	return err
}
