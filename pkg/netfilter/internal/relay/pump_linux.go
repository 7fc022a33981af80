package relay

import (
	"errors"
	"net"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// The kernel's buffers are bounded too. The first maxWide connections at any
// time have ones that grow to fit the path; the rest have fixed ones.
const (
	maxWide      = 32
	narrowBuffer = 64 << 10
)

// Bulk data is spliced through one of a few pipes. The rest is copied, so an
// idle connection holds neither a pipe nor a buffer, as it would with io.Copy.
const (
	maxPipes = 4
	pipeSize = 1 << 20
)

type buffer [64 << 10]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

func getBuffer() *buffer {
	buf, _ := buffers.Get().(*buffer)
	return buf
}

// join copies both ways until both ends have finished. It calls sent when the
// sandbox has no more to say.
func (r *Relay) join(inside, outside *net.TCPConn, sent func()) {
	if r.wide.tryAcquire() {
		defer r.wide.release()
	} else {
		for _, conn := range []*net.TCPConn{inside, outside} {
			_, _ = conn.SetReadBuffer(narrowBuffer), conn.SetWriteBuffer(narrowBuffer) // fail only once closed
		}
	}
	r.holding(func() {
		var back sync.WaitGroup
		back.Go(func() { r.pump(inside, outside, func() {}) })
		r.pump(outside, inside, func() { r.progress.Add(1) })
		sent()
		back.Wait()
	}, inside, outside)
}

// pump copies one way, and passes on how the source ended. If dst fails, its
// last words are left for the opposite pump.
func (r *Relay) pump(dst, src *net.TCPConn, moved func()) {
	from, fromErr := src.SyscallConn()
	to, toErr := dst.SyscallConn()
	if fromErr != nil || toErr != nil {
		return
	}
	for bulk := false; ; moved() {
		var c chunk
		if err := from.Read(func(fd uintptr) bool { return c.fill(int(fd), bulk, &r.pipes) }); err != nil {
			return
		}
		if c.err != nil {
			abort(dst)
			return
		}
		if c.size == 0 {
			_ = dst.CloseWrite()
			return
		}
		bulk = c.size >= len(buffer{})/4
		if c.flush(to, &r.pipes) != nil {
			return
		}
	}
}

// A chunk is data on its way, in either a pipe or a buffer.
type chunk struct {
	pipe *pipe
	buf  *buffer
	size int
	err  error
}

// fill reports whether fd had anything to say.
func (c *chunk) fill(fd int, bulk bool, pipes *pipePool) bool {
	if bulk {
		if p := pipes.get(); p != nil {
			n, err := unix.Splice(fd, nil, p[1], nil, pipeSize, unix.SPLICE_F_NONBLOCK)
			if n > 0 {
				*c = chunk{pipe: p, size: int(n)}
				return true
			}
			pipes.put(p, true)
			if err != nil && !errors.Is(err, unix.EAGAIN) {
				c.err = err
				return true
			}
			// Only a read tells the end from urgent data, where splice stops too.
		}
	}
	c.buf = getBuffer()
	if c.size, c.err = unix.Read(fd, c.buf[:]); c.size <= 0 {
		buffers.Put(c.buf)
	}
	return !errors.Is(c.err, unix.EAGAIN)
}

func (c *chunk) flush(to syscall.RawConn, pipes *pipePool) error {
	done := 0
	err := to.Write(func(fd uintptr) bool {
		for c.err = nil; done < c.size && c.err == nil; {
			var n int
			n, c.err = c.writeFrom(done, int(fd))
			done += max(n, 0)
		}
		return !errors.Is(c.err, unix.EAGAIN)
	})
	if c.pipe != nil {
		pipes.put(c.pipe, done == c.size)
	} else {
		buffers.Put(c.buf)
	}
	return errors.Join(err, c.err)
}

func (c *chunk) writeFrom(offset, fd int) (int, error) {
	if c.pipe == nil {
		return unix.Write(fd, c.buf[offset:c.size])
	}
	n, err := unix.Splice(c.pipe[0], nil, fd, nil, c.size-offset, unix.SPLICE_F_NONBLOCK)
	return int(n), err
}

type pipe [2]int

func (p *pipe) close() { _, _ = unix.Close(p[0]), unix.Close(p[1]) }

type pipePool struct {
	mu     sync.Mutex
	free   []*pipe
	made   int
	closed bool
}

// get returns nil if there is none to be had.
func (pool *pipePool) get() *pipe {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if last := len(pool.free) - 1; last >= 0 {
		p := pool.free[last]
		pool.free = pool.free[:last]
		return p
	}
	p := new(pipe)
	if pool.made == maxPipes || unix.Pipe2(p[:], unix.O_CLOEXEC|unix.O_NONBLOCK) != nil {
		return nil
	}
	_, _ = unix.FcntlInt(uintptr(p[1]), unix.F_SETPIPE_SZ, pipeSize) // a small pipe is merely slower
	pool.made++
	return p
}

func (pool *pipePool) put(p *pipe, empty bool) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if empty && !pool.closed {
		pool.free = append(pool.free, p)
		return
	}
	pool.made--
	p.close()
}

func (pool *pipePool) close() {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	for _, p := range pool.free {
		p.close()
	}
	pool.free, pool.closed = nil, true
}
