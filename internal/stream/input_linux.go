package stream

import (
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

func makePipe(ends []int) error { return unix.Pipe2(ends, unix.O_CLOEXEC) }

func (r *Relay) startInput(terminal bool) {
	end := r.inputEnder(terminal)
	file, isFile := r.streams.Stdin.(*os.File)
	stop, err := -1, error(nil)
	if isFile {
		stop, err = unix.Eventfd(0, unix.EFD_CLOEXEC)
	}
	if !isFile || err != nil {
		r.copyReader(terminal, end)
		return
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		feeder := feeder{stop: stop, terminal: terminal, to: r.input, end: end, fail: r.fail}
		if err := control(file, feeder.feed); err != nil {
			end()
		}
	}()
	r.stopInput = func() {
		_, _ = unix.Write(stop, []byte{1, 0, 0, 0, 0, 0, 0, 0})
		_ = r.input.SetWriteDeadline(time.Unix(1, 0))
		<-done
		_ = unix.Close(stop)
	}
}

// A feeder copies a file that others may read after us, as in a shell's "while
// read" loop, so it tries to take no more from it than the command did.
type feeder struct {
	from, stop int
	to         *os.File
	terminal   bool
	end        func()
	fail       func(error)
}

func (f feeder) feed(from int) {
	f.from = from
	defer f.end()
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	var stat unix.Stat_t
	if unix.Fstat(from, &stat) != nil {
		return
	}
	kind := stat.Mode & unix.S_IFMT
	if kind == unix.S_IFIFO && !f.terminal && !f.lend(buffer[:]) {
		return
	}
	unsent, rewinds := 0, kind == unix.S_IFREG && !f.terminal
	for f.await(from, unix.POLLIN) && f.awaitForeground() {
		n, err := unix.Read(from, buffer[:])
		if errors.Is(err, unix.EINTR) || errors.Is(err, unix.EAGAIN) {
			continue
		}
		// A terminal that hung up, or an input not open for reading, is merely empty.
		if err != nil && kind == unix.S_IFREG && !errors.Is(err, unix.EBADF) {
			f.fail(os.NewSyscallError("read the command's input", err))
		}
		if n <= 0 {
			break
		}
		if sent, err := f.to.Write(buffer[:n]); err != nil {
			unsent = n - sent
			break
		}
	}
	if rewinds {
		f.awaitEmpty()
		_, _ = unix.Seek(from, -int64(unsent+f.unread()), io.SeekCurrent)
	}
}

// lend shows the command the start of a pipe without taking it, and takes only
// what the command read. It reports whether the command is reading in bulk.
func (f feeder) lend(buffer []byte) bool {
	f.resize(1)
	for taken := 0; taken < len(buffer); {
		if !f.await(f.from, unix.POLLIN) {
			return false
		}
		var lent int64
		var err error
		_ = control(f.to, func(to int) { lent, err = unix.Tee(f.from, to, len(buffer), unix.SPLICE_F_NONBLOCK) })
		if errors.Is(err, unix.EAGAIN) && f.awaitEmpty() {
			continue
		}
		if lent <= 0 {
			return false
		}
		emptied := f.awaitEmpty()
		if read := int(lent) - f.unread(); read > 0 && f.readable() {
			_, _ = unix.Read(f.from, buffer[:read])
			taken += read
		}
		if !emptied {
			return false
		}
	}
	f.resize(len(buffer))
	return true
}

// awaitEmpty reports whether the command read all that it was given. A pipe of
// one page is writable only when empty, and shrinks to that once the rest fits.
func (f feeder) awaitEmpty() (emptied bool) {
	const retryMillis = 1
	for pause := retryMillis; !f.resize(1); pause = min(2*pause, 16) {
		if !f.pause(pause) {
			return false
		}
	}
	_ = control(f.to, func(to int) { emptied = f.await(to, unix.POLLOUT) })
	return emptied && f.unread() == 0
}

func (f feeder) resize(size int) (ok bool) {
	_ = control(f.to, func(to int) {
		_, err := unix.FcntlInt(uintptr(to), unix.F_SETPIPE_SZ, size)
		ok = err == nil
	})
	return ok
}

func (f feeder) unread() (n int) {
	_ = control(f.to, func(to int) { n, _ = unix.IoctlGetInt(to, unix.TIOCINQ) })
	return n
}

func (f feeder) readable() bool {
	n, _ := unix.IoctlGetInt(f.from, unix.TIOCINQ)
	return n > 0
}

// awaitForeground keeps a background job from being stopped for reading its
// terminal on behalf of a command that may never want input.
func (f feeder) awaitForeground() bool {
	const retryMillis = 100
	for waited := false; ; waited = true {
		group, err := unix.IoctlGetUint32(f.from, unix.TIOCGPGRP)
		if err != nil || int(group) == unix.Getpgrp() {
			return !waited || f.await(f.from, unix.POLLIN)
		}
		if !f.pause(retryMillis) {
			return false
		}
	}
}

// await waits until fd is ready, and reports false if told to stop.
func (f feeder) await(fd int, events int16) bool { return f.poll(fd, events, -1) }

func (f feeder) pause(millis int) bool { return f.poll(-1, 0, millis) }

func (f feeder) poll(fd int, events int16, millis int) bool {
	fds := []unix.PollFd{{Fd: int32(f.stop), Events: unix.POLLIN}, {Fd: int32(fd), Events: events}}
	for {
		if _, err := unix.Poll(fds, millis); !errors.Is(err, unix.EINTR) {
			return err == nil && fds[0].Revents == 0
		}
	}
}
