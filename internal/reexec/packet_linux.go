package reexec

import (
	"errors"
	"io"
	"sync"

	"golang.org/x/sys/unix"
)

// maxPacket is well within any socket's default buffer.
const maxPacket = 16 << 10

// inMemfd is the whole packet of a message that is in the last descriptor.
const inMemfd = magic + 1

// A TextError is what arrived in place of a message, such as a crash report.
type TextError string

func (e TextError) Error() string { return string(e) }

// Send sends m. The descriptors in it stay open.
func Send(socket int, m Message) error {
	data, fds, err := encode(m)
	if err != nil {
		return err
	}
	if len(data) > maxPacket {
		file, err := unix.MemfdCreate("nsbox-message", unix.MFD_CLOEXEC)
		if err != nil {
			return err
		}
		defer CloseAll(file)
		if _, err := unix.Write(file, data); err != nil {
			return err
		}
		data, fds = []byte{inMemfd}, append(fds, file)
	}
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	return retry(func() error { return unix.Sendmsg(socket, data, rights, nil, unix.MSG_NOSIGNAL) })
}

type packet struct {
	rights [(MaxFDs + 6) * 4]byte
	data   [maxPacket]byte
}

var packets = sync.Pool{New: func() any { return new(packet) }}

// Receive fills m from the next packet, or returns io.EOF after the last.
func Receive(socket int, m Message) error {
	p := packets.Get().(*packet)
	defer packets.Put(p)
	var size, rightsSize, flags int
	receive := func() (err error) {
		size, rightsSize, flags, _, err = unix.Recvmsg(socket, p.data[:], p.rights[:], unix.MSG_CMSG_CLOEXEC)
		return err
	}
	err := retry(receive)
	if errors.Is(err, unix.ECONNRESET) || err == nil && size == 0 {
		// A packet may still be queued: the peer left something unread, or it
		// sent and closed between the kernel's looks at the queue and at the peer.
		err = retry(receive)
	}
	if err != nil {
		return err
	}
	if size == 0 {
		return io.EOF
	}
	var fds []int
	if messages, _ := unix.ParseSocketControlMessage(p.rights[:rightsSize]); len(messages) > 0 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	data := p.data[:size]
	switch {
	case flags&unix.MSG_CTRUNC != 0:
		err = unix.EMFILE
	case data[0] == inMemfd && len(fds) > 0:
		last := len(fds) - 1
		data, err = readMemfd(fds[last])
		fds = fds[:last]
	case data[0] != magic:
		err = TextError(data)
	}
	if err == nil {
		err = decode(m, data, fds)
	}
	if err != nil {
		CloseAll(fds...)
	}
	return err
}

func readMemfd(fd int) ([]byte, error) {
	defer CloseAll(fd)
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return nil, err
	}
	if stat.Size > MaxMessage {
		return nil, ErrTooBig
	}
	data := make([]byte, stat.Size)
	n, err := unix.Pread(fd, data, 0)
	return data[:max(n, 0)], err
}

// CloseAll closes those of fds that are not -1.
func CloseAll(fds ...int) {
	for _, fd := range fds {
		if fd >= 0 {
			_ = unix.Close(fd)
		}
	}
}

func retry(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
