package secret

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// A channel carries calls in both directions. A call is one packet: a host
// name, a socket for the reply, and perhaps a connection. The reply is done and
// perhaps a connection, or the text of an error.
type channel struct{ *net.UnixConn }

const done = "."

func newChannel() (own channel, peer *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return own, nil, err
	}
	if own, err = openChannel(fds[0]); err != nil {
		return own, nil, errors.Join(err, unix.Close(fds[1]))
	}
	return own, os.NewFile(uintptr(fds[1]), "channel"), nil
}

func openChannel(fd int) (channel, error) {
	conn, err := adopt[*net.UnixConn](fd)
	return channel{conn}, err
}

// adopt closes fd, and returns its socket.
func adopt[T net.Conn](fd int) (typed T, err error) {
	file := os.NewFile(uintptr(fd), "socket")
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		return typed, err
	}
	typed, ok := conn.(T)
	if !ok {
		return typed, errors.Join(unix.EPROTOTYPE, conn.Close())
	}
	return typed, nil
}

// send passes descriptors through Control, since taking them with File would
// put the sockets in blocking mode.
func (c channel) send(text string, fds []int, sockets ...syscall.Conn) (err error) {
	if len(sockets) == 0 {
		var rights []byte
		if fds != nil {
			rights = unix.UnixRights(fds...)
		}
		_, _, err = c.WriteMsgUnix([]byte(text), rights, nil)
		return err
	}
	raw, err := sockets[0].SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = c.send(text, append(fds, int(fd)), sockets[1:]...) }); closed != nil {
		return closed
	}
	return err
}

func (c channel) receive() (text string, fds []int, err error) {
	const maxText, maxFDs = 1024, 2
	data, rights := make([]byte, maxText), make([]byte, unix.CmsgSpace(4*maxFDs))
	size, rightsSize, _, _, err := c.ReadMsgUnix(data, rights)
	if errors.Is(err, io.EOF) {
		// The kernel can report the end just ahead of the peer's last packet.
		size, rightsSize, _, _, err = c.ReadMsgUnix(data, rights)
	}
	if err != nil {
		return "", nil, err
	}
	if messages, _ := unix.ParseSocketControlMessage(rights[:rightsSize]); len(messages) > 0 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	return string(data[:size]), fds, nil
}

func (c channel) call(ctx context.Context, host string, conn *net.TCPConn) (*net.TCPConn, error) {
	reply, peer, err := newChannel()
	if err != nil {
		return nil, err
	}
	defer reply.Close()
	defer context.AfterFunc(ctx, func() { _ = reply.Close() })()
	sockets := []syscall.Conn{peer}
	if conn != nil {
		sockets = append(sockets, conn)
	}
	if err := errors.Join(c.send(host, nil, sockets...), peer.Close()); err != nil {
		return nil, err
	}
	switch text, fds, err := reply.receive(); {
	case err != nil:
		return nil, err
	case text != done:
		return nil, errors.New(text)
	case len(fds) == 0:
		return nil, errors.New("no connection")
	default:
		return adopt[*net.TCPConn](fds[0])
	}
}

// A handler answers one call. Both connections are closed for it.
type handler func(ctx context.Context, host string, conn *net.TCPConn) (*net.TCPConn, error)

// answer serves calls, each on a goroutine, until the channel closes.
func (c channel) answer(handle handler) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	for {
		host, fds, err := c.receive()
		if err != nil {
			return
		}
		if len(fds) > 0 {
			go answerOne(ctx, handle, host, fds)
		}
	}
}

func answerOne(ctx context.Context, handle handler, host string, fds []int) {
	var given *net.TCPConn
	if len(fds) > 1 {
		if given, _ = adopt[*net.TCPConn](fds[1]); given != nil {
			defer given.Close()
		}
	}
	reply, err := openChannel(fds[0])
	if err != nil {
		return
	}
	defer reply.Close()
	switch result, err := handle(ctx, host, given); {
	case err != nil:
		_ = reply.send(err.Error(), nil)
	case result == nil:
		_ = reply.send(done, nil)
	default:
		_ = reply.send(done, nil, result)
		_ = result.Close()
	}
}
