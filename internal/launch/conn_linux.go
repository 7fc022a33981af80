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

// A Conn joins a supervisor and one of its clients. It carries whole messages,
// with descriptors. Once the peer has gone, errors are [ErrGone].
type Conn struct{ socket *socket }

// NewConn takes over a non-blocking socket.
func NewConn(fd int) *Conn { return &Conn{socketOf(os.NewFile(uintptr(fd), "supervisor"))} }

// Send sends a message. The files stay open.
func (c *Conn) Send(data []byte, files ...*os.File) error {
	return withFDs(files, nil, func(fds []int) error { return c.socket.send(&reexec.Envelope{Data: data, FDs: fds}) })
}

// withFDs calls use with the files' descriptors, without making them blocking as Fd does.
func withFDs(files []*os.File, fds []int, use func([]int) error) error {
	if len(files) == 0 {
		return use(fds)
	}
	raw, err := files[0].SyscallConn()
	if err != nil {
		return err
	}
	if raw.Control(func(fd uintptr) { err = withFDs(files[1:], append(fds, int(fd)), use) }) != nil {
		return ErrGone
	}
	return err
}

// Receive waits for a message. After ctx has ended, the Conn is of no more use.
func (c *Conn) Receive(ctx context.Context) ([]byte, []*os.File, error) {
	stop := context.AfterFunc(ctx, func() { _ = c.socket.SetReadDeadline(time.Unix(1, 0)) })
	var message reexec.Envelope
	err := c.socket.receive(&message)
	if !stop() {
		if err == nil {
			reexec.CloseAll(message.FDs...)
		}
		return nil, nil, context.Cause(ctx)
	}
	if err != nil {
		return nil, nil, goneAtEOF(err)
	}
	files := make([]*os.File, len(message.FDs))
	for i, fd := range message.FDs {
		files[i] = os.NewFile(uintptr(fd), "received")
	}
	return message.Data, files, nil
}

// Close disconnects.
func (c *Conn) Close() { c.socket.close() }

// atSocket calls act on a new socket, with the address of the one in dir. An
// address must fit in 108 bytes, so that in a long dir goes through /proc.
func atSocket(dir, verb string, act func(fd int, address *unix.SockaddrUnix) error) (int, error) {
	address := &unix.SockaddrUnix{Name: dir + "/socket"}
	if len(address.Name) >= len(unix.RawSockaddrUnix{}.Path) {
		parent, err := unix.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		if err != nil {
			return -1, &os.PathError{Op: "open", Path: dir, Err: err}
		}
		defer reexec.CloseAll(parent)
		address.Name = FDPath(parent) + "/socket"
	}
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err == nil {
		err = act(fd, address)
	}
	if err != nil {
		reexec.CloseAll(fd)
		return -1, &os.PathError{Op: verb, Path: dir + "/socket", Err: err}
	}
	return fd, nil
}

// Dial connects to the supervisor that listens in dir.
func Dial(ctx context.Context, dir string) (*Conn, error) {
	for ctx.Err() == nil {
		fd, err := atSocket(dir, "connect to", func(fd int, address *unix.SockaddrUnix) error { return unix.Connect(fd, address) })
		switch {
		case err == nil:
			return NewConn(fd), nil
		case errors.Is(err, unix.ECONNREFUSED), errors.Is(err, unix.ENOENT):
			return nil, ErrGone
		case !errors.Is(err, unix.EAGAIN): // which is a full backlog
			return nil, err
		}
		time.Sleep(time.Millisecond)
	}
	return nil, context.Cause(ctx)
}

// Listen makes the socket for [Dial] in dir, in place of any earlier one.
func Listen(dir string) (*os.File, error) {
	fd, err := atSocket(dir, "listen on", func(fd int, address *unix.SockaddrUnix) error {
		_ = unix.Unlink(address.Name)
		if err := unix.Bind(fd, address); err != nil {
			return err
		}
		return unix.Listen(fd, unix.SOMAXCONN)
	})
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "listener"), nil
}

// Serve calls handle for each connection to listener, in a goroutine of its
// own, until listener is closed.
func Serve(listener syscall.Conn, handle func(*Conn)) {
	raw, err := listener.SyscallConn()
	for err == nil {
		var fd int
		var refused error
		err = raw.Read(func(listening uintptr) bool {
			fd, _, refused = unix.Accept4(int(listening), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			return !errors.Is(refused, unix.EAGAIN)
		})
		if err == nil && refused == nil {
			go handle(NewConn(fd))
		} else {
			time.Sleep(10 * time.Millisecond) // out of descriptors, until a client leaves
		}
	}
}
