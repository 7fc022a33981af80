package reexec

import (
	"errors"
	"io"
	"path"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

func (s *server) acceptCall() {
	var call Call
	err := Receive(callsFD, &call)
	if errors.Is(err, io.EOF) {
		s.shutDown()
	}
	if err != nil {
		return
	}
	// A file system may take its time.
	go func() { call.reply(s.perform(&call)) }()
}

func (s *server) perform(call *Call) ([]int, error) {
	switch call.Op {
	case Layer:
		layer, ok := s.layers[call.Path]
		if !ok {
			return nil, failed("find the layer of", call.Path, unix.ENOENT)
		}
		fd, err := unix.FcntlInt(uintptr(layer), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return nil, err
		}
		return []int{fd}, nil
	case Discard:
		for _, fd := range call.FDs {
			s.discard(fd)
		}
		return nil, nil
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	setEffectiveCapabilities(0)
	defer setEffectiveCapabilities(Capabilities)
	if call.Op == Open {
		fd, err := openFile(call.Path, call.number(0), call.number(1))
		if err != nil {
			return nil, err
		}
		return []int{fd}, nil
	}
	return nil, changeFile(call)
}

func (c *Call) number(i int) int64 {
	if i < len(c.Numbers) {
		return c.Numbers[i]
	}
	return 0
}

func setEffectiveCapabilities(effective uint32) {
	data := [2]unix.CapUserData{{Effective: effective, Permitted: Capabilities}}
	if err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &data[0]); err != nil {
		die("set capabilities", err)
	}
}

func (c *Call) reply(fds []int, err error) {
	_ = Send(c.ReplyTo, replyTo(err, fds...))
	CloseAll(append(fds, c.ReplyTo)...)
}

// discard keeps a pipe or terminal drained, so that a background process that
// outlives its command neither blocks nor gets SIGPIPE.
func (s *server) discard(fd int) {
	s.watch(fd, func() {
		p := packets.Get().(*packet)
		defer packets.Put(p)
		if n, err := unix.Read(fd, p.data[:]); n <= 0 && !errors.Is(err, unix.EAGAIN) {
			s.forget(fd)
		}
	})
}

// permissions leaves out set-uid and set-gid, which the workload may not set either.
const permissions = unix.S_ISVTX | 0o777

func resolve(name string, flags, mode int64) (int, error) {
	how := &unix.OpenHow{Flags: uint64(flags) | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_MAGICLINKS}
	if flags&unix.O_CREAT != 0 || flags&unix.O_TMPFILE == unix.O_TMPFILE {
		how.Mode = uint64(mode) & permissions
	}
	return unix.Openat2(unix.AT_FDCWD, name, how)
}

// openFile opens a regular file or a directory, or with O_PATH anything. In
// /proc it opens nothing, because there "self" is init.
func openFile(name string, flags, mode int64) (int, error) {
	if flags&unix.O_PATH == 0 {
		flags |= unix.O_NONBLOCK | unix.O_NOCTTY // or a FIFO would wait for its other end
	}
	fd, err := resolve(name, flags, mode)
	if errors.Is(err, unix.ENXIO) {
		return -1, failed(StepSpecial, name, err)
	}
	if err != nil {
		return -1, err
	}
	var stat unix.Stat_t
	var filesystem unix.Statfs_t
	err = errors.Join(unix.Fstat(fd, &stat), unix.Fstatfs(fd, &filesystem))
	kind := stat.Mode & unix.S_IFMT
	switch {
	case err != nil:
	case filesystem.Type == unix.PROC_SUPER_MAGIC && kind != unix.S_IFDIR:
		err = failed(StepSpecial, name, unix.EACCES)
	case flags&unix.O_PATH != 0:
	case kind != unix.S_IFREG && kind != unix.S_IFDIR:
		err = failed(StepSpecial, name, unix.ENXIO)
	case flags&unix.O_ACCMODE != unix.O_RDONLY && stat.Mode&(unix.S_ISUID|unix.S_ISGID) != 0:
		// The workload's write would clear these bits, but root's keeps them.
		err = errors.Join(unix.Fchmod(fd, stat.Mode&permissions), unix.SetNonblock(fd, false))
	default:
		err = unix.SetNonblock(fd, false)
	}
	if err != nil {
		CloseAll(fd)
		return -1, err
	}
	return fd, nil
}

func changeFile(call *Call) error {
	defer CloseAll(call.FDs...)
	if call.Op == Chmod || call.Op == Chtimes {
		fd, err := openFile(call.Path, unix.O_PATH, 0)
		if err != nil {
			return err
		}
		defer CloseAll(fd)
		opened := "/proc/self/fd/" + strconv.Itoa(fd)
		if call.Op == Chmod {
			return unix.Chmod(opened, uint32(call.number(0))&permissions)
		}
		return unix.UtimesNano(opened, []unix.Timespec{timespec(call.number(0)), timespec(call.number(1))})
	}
	return inParent(call.Path, func(dir int, name string) error {
		switch call.Op {
		case Mkdir:
			return unix.Mkdirat(dir, name, uint32(call.number(0))&permissions)
		case Symlink:
			return unix.Symlinkat(call.Other, dir, name)
		case Rename:
			return inParent(call.Other, func(oldDir int, oldName string) error { return unix.Renameat(oldDir, oldName, dir, name) })
		case Link:
			return replaceWith(call.FDs, dir, call.Other, name)
		case Remove:
			if err := unix.Unlinkat(dir, name, 0); !errors.Is(err, unix.EISDIR) {
				return err
			}
			return unix.Unlinkat(dir, name, unix.AT_REMOVEDIR)
		}
		return unix.ENOSYS
	})
}

// replaceWith goes by way of draft, since a link cannot replace a file.
func replaceWith(fds []int, dir int, draft, name string) error {
	if len(fds) != 1 {
		return unix.EBADF
	}
	if err := unix.Linkat(unix.AT_FDCWD, "/proc/self/fd/"+strconv.Itoa(fds[0]), dir, draft, unix.AT_SYMLINK_FOLLOW); err != nil {
		return err
	}
	err := unix.Renameat(dir, draft, dir, name)
	if err != nil {
		_ = unix.Unlinkat(dir, draft, 0)
	}
	return err
}

func timespec(nanoseconds int64) unix.Timespec {
	if nanoseconds == KeepTime {
		return unix.Timespec{Nsec: unix.UTIME_OMIT}
	}
	return unix.NsecToTimespec(nanoseconds)
}

func inParent(name string, act func(dir int, name string) error) error {
	parent, base := path.Split(strings.TrimRight(name, "/"))
	if base == "" {
		parent, base = "/", "."
	}
	dir, err := resolve(parent, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer CloseAll(dir)
	return act(dir, base)
}
