package kernel

import (
	"errors"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Reader handles a socket's datagrams as they arrive, one at a time.
type Reader struct {
	file *os.File
	raw  syscall.RawConn
	mu   sync.Mutex
	next func(fd int) error
}

// NewReader takes over fd. Each call of next reads and handles one datagram,
// and returns the error of the read.
func NewReader(fd int, next func(fd int) error) (*Reader, error) {
	err := unix.SetNonblock(fd, true)
	r := &Reader{file: os.NewFile(uintptr(fd), "socket"), next: next}
	if err == nil {
		r.raw, err = r.file.SyscallConn()
	}
	if err != nil {
		return nil, errors.Join(err, r.file.Close())
	}
	go func() {
		for r.raw.Read(r.drain) == nil {
			continue
		}
	}()
	return r, nil
}

// drain reports whether datagrams remain. It stops now and then, so that a
// flood cannot hold up Flush or Close.
func (r *Reader) drain(fd uintptr) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	for range 4096 {
		if errors.Is(r.next(int(fd)), unix.EAGAIN) {
			return false
		}
	}
	return true
}

// Flush returns once everything that has already arrived is handled.
func (r *Reader) Flush() {
	_ = r.raw.Control(func(fd uintptr) { r.drain(fd) }) // fails only after Close
}

// Close closes the socket, and waits for a handler that is running.
func (r *Reader) Close() { _ = r.file.Close() }

// CloseInBackground is to Close as in [Netlink.CloseInBackground].
func (r *Reader) CloseInBackground() {
	release := func() {}
	_ = r.raw.Control(func(fd uintptr) { release = park(int(fd)) })
	r.Close()
	release()
}
