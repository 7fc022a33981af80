package launch

import (
	"context"
	"os"

	"github.com/nsbox/nsbox/internal/reexec"
)

// A Client makes requests of one init. It is safe for concurrent use.
type Client struct{ starts, calls *socket }

// NewClient takes over the two files that another client's Files returned.
func NewClient(starts, calls *os.File) *Client { return &Client{socketOf(starts), socketOf(calls)} }

// Files returns the client's sockets, for passing to another process. They are
// non-blocking and must stay so: reach them through SyscallConn, not Fd.
func (c *Client) Files() (starts, calls *os.File) { return c.starts.File, c.calls.File }

// Close disconnects. The sandbox goes on for as long as its owner wants.
func (c *Client) Close() {
	c.starts.close()
	c.calls.close()
}

// Call performs call, and returns the descriptors that it yields.
func (c *Client) Call(ctx context.Context, call reexec.Call) ([]int, error) {
	reply, err := request(c.calls, &call, &call.ReplyTo)
	if err != nil {
		return nil, err
	}
	defer reply.close()
	return reply.receiveReply(ctx)
}

// request sends m with a new socket's peer in its field replyTo.
func request(to *socket, m reexec.Message, replyTo *int) (*socket, error) {
	reply, peer, err := newPair(false)
	if err != nil {
		return nil, err
	}
	defer reexec.CloseAll(peer)
	*replyTo = peer
	if err := to.send(m); err != nil {
		reply.close()
		return nil, err
	}
	return reply, nil
}

// A Session follows one command.
type Session struct{ socket *socket }

// Start asks for a command. The descriptors in start may be closed on return.
func (c *Client) Start(start *reexec.Start) (*Session, error) {
	socket, err := request(c.starts, start, &start.Session)
	return &Session{socket}, err
}

// Started waits until the command runs. It returns the master of the command's
// terminal, or nil.
func (s *Session) Started(ctx context.Context) (*os.File, error) {
	fds, err := s.socket.receiveReply(ctx)
	if len(fds) == 0 {
		return nil, err
	}
	return os.NewFile(uintptr(fds[0]), "terminal"), nil
}

// Control acts on the command.
func (s *Session) Control(control reexec.Control) error { return s.socket.send(&control) }

// Wait waits for the command's end.
func (s *Session) Wait() (reexec.Exit, error) {
	var exit reexec.Exit
	err := s.socket.receive(&exit)
	return exit, goneAtEOF(err)
}

// Close ends the session, and the command if it still runs.
func (s *Session) Close() { s.socket.close() }
