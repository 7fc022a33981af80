// Package kernel speaks netlink and nftables on sockets that were opened
// elsewhere. A sandbox's sockets come from its init, since an ordinary user's
// process cannot enter the namespace, and neither library adopts a descriptor;
// they encode the messages, and this package carries them.
package kernel

import (
	"encoding/binary"
	"errors"
	"iter"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// A Netlink is a netlink socket.
type Netlink int

// Message encodes a request whose body is parts.
func Message(kind, flags int, parts ...nl.NetlinkRequestData) []byte {
	request := nl.NewNetlinkRequest(kind, flags)
	request.Data = parts
	return request.Serialize()
}

// Send has the kernel carry out the messages, and returns its first complaint.
// The kernel works within the write, so success needs no acknowledgement.
func (s Netlink) Send(messages []byte) error {
	if _, err := unix.Write(int(s), messages); err != nil {
		return err
	}
	var first error
	var buf [64]byte // an error's header and code; the echoed request is cut off
	for {
		_, _, err := unix.Recvfrom(int(s), buf[:], unix.MSG_DONTWAIT)
		switch {
		case errors.Is(err, unix.EAGAIN):
			return first
		case errors.Is(err, unix.ENOBUFS): // more complaints than fit, the first among them
		case err != nil:
			return err
		case first == nil && binary.NativeEndian.Uint16(buf[4:]) == unix.NLMSG_ERROR:
			first = errno(buf[unix.NLMSG_HDRLEN:])
		}
	}
}

// ErrInterrupted says that what was being listed changed meanwhile.
var ErrInterrupted = nl.ErrDumpInterrupted

// Dump sends a request for a list and calls each with the body of every entry.
func (s Netlink) Dump(request []byte, each func(body []byte)) error {
	if _, err := unix.Write(int(s), request); err != nil {
		return err
	}
	var interrupted error
	buf := make([]byte, 32<<10)
	for {
		n, err := unix.Read(int(s), buf)
		if err != nil {
			return err
		}
		messages, err := syscall.ParseNetlinkMessage(buf[:n])
		if err != nil {
			return err
		}
		for _, m := range messages {
			if m.Header.Flags&unix.NLM_F_DUMP_INTR != 0 {
				interrupted = ErrInterrupted
			}
			if m.Header.Type == unix.NLMSG_DONE || m.Header.Type == unix.NLMSG_ERROR {
				return errors.Join(errno(m.Data), interrupted)
			}
			each(m.Data)
		}
	}
}

func errno(body []byte) error {
	if code := int32(binary.NativeEndian.Uint32(body)); code < 0 {
		return unix.Errno(-code)
	}
	return nil
}

// Attrs yields the type and value of each attribute in data.
func Attrs(data []byte) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for len(data) >= unix.NLA_HDRLEN {
			size := int(binary.NativeEndian.Uint16(data))
			if size < unix.NLA_HDRLEN || size > len(data) ||
				!yield(binary.NativeEndian.Uint16(data[2:])&nl.NLA_TYPE_MASK, data[unix.NLA_HDRLEN:size]) {
				return
			}
			data = data[min((size+3)&^3, len(data)):]
		}
	}
}

// Open opens a socket in the caller's own network namespace.
func Open(protocol int) (Netlink, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, protocol)
	return Netlink(fd), err
}

// Close closes the socket.
func (s Netlink) Close() { _ = unix.Close(int(s)) }

// CloseInBackground is Close without the wait: whoever closes a netfilter
// socket last waits some 15 ms if anything was deleted just before.
func (s Netlink) CloseInBackground() {
	defer park(int(s))()
	s.Close()
}

// park keeps fd's file open until release is called, and then leaves the last
// close to a kernel thread, which not even the end of the process waits for. It
// sends the file to a socket along with that socket itself, which makes both
// garbage for the kernel to collect.
func park(fd int) (release func()) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return func() {}
	}
	_ = unix.Sendmsg(pair[0], []byte{0}, unix.UnixRights(pair[1], fd), nil, 0) // failure costs only the wait
	return func() { _, _ = unix.Close(pair[1]), unix.Close(pair[0]) }
}

// Watch calls changed after each burst of events in the given groups, a bit
// mask, of the caller's own namespace.
func Watch(protocol int, groups uint32, changed func()) (*Reader, error) {
	s, err := Open(protocol)
	if err != nil {
		return nil, err
	}
	if err := unix.Bind(int(s), &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		s.Close()
		return nil, err
	}
	pending := false
	return NewReader(int(s), func(fd int) error {
		var discard [1]byte
		_, err := unix.Read(fd, discard[:])
		if !errors.Is(err, unix.EAGAIN) {
			pending = true
		} else if pending {
			pending = false
			changed()
		}
		return err
	})
}
