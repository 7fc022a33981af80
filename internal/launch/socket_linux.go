package launch

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/reexec"
)

// A socket is our end of a connection to init. It waits in Go's poller, so a
// thousand sandboxes do not need a thousand threads.
type socket struct {
	*os.File
	raw syscall.RawConn
}

// newPair returns a socket, and the descriptor of its peer.
func newPair(peerBlocks bool) (*socket, int, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, -1, os.NewSyscallError("socketpair", err)
	}
	if peerBlocks {
		_, _ = unix.FcntlInt(uintptr(fds[1]), unix.F_SETFL, 0) // cannot fail on a new socket
	}
	return socketOf(os.NewFile(uintptr(fds[0]), "init")), fds[1], nil
}

func socketOf(file *os.File) *socket {
	raw, _ := file.SyscallConn() // fails only for a nil file
	return &socket{file, raw}
}

func (s *socket) send(m reexec.Message) (err error) {
	if waitErr := s.raw.Write(func(fd uintptr) bool {
		err = reexec.Send(int(fd), m)
		return !errors.Is(err, unix.EAGAIN)
	}); waitErr != nil || errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET) {
		return ErrGone
	}
	return err
}

func (s *socket) receive(m reexec.Message) (err error) {
	if waitErr := s.raw.Read(func(fd uintptr) bool {
		err = reexec.Receive(int(fd), m)
		return !errors.Is(err, unix.EAGAIN)
	}); waitErr != nil {
		return waitErr
	}
	return err
}

// receiveReply returns the descriptors in init's reply, or the error in it.
func (s *socket) receiveReply(ctx context.Context) ([]int, error) {
	stop := context.AfterFunc(ctx, func() { _ = s.SetReadDeadline(time.Unix(1, 0)) })
	var reply reexec.Reply
	err := s.receive(&reply)
	if !stop() {
		reexec.CloseAll(reply.FDs...)
		return nil, context.Cause(ctx)
	}
	if err != nil {
		return nil, goneAtEOF(err)
	}
	if reply.Errno != 0 {
		return nil, &Error{Step: reply.Step, Path: reply.Path, Err: reply.Errno}
	}
	return reply.FDs, nil
}

func (s *socket) close() {
	if s != nil {
		_ = s.Close()
	}
}
