//go:build linux || darwin

// Package stream carries a command's standard streams through pipes of its own.
//
// A workload never holds the caller's descriptors. Through /proc/self/fd it
// could reopen one with more access than it was given, or, as another host
// user, could not open /dev/stdout at all.
package stream

import (
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/shortage"
)

// Streams are the caller's ends. A nil one is /dev/null.
type Streams struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
}

// A Relay copies between Streams and one command.
type Relay struct {
	// Child holds the command's ends, or -1, until CloseChild.
	Child [3]int

	streams Streams
	input   *os.File
	outputs []output
	copying sync.WaitGroup

	// stopInput returns once no more is taken from Stdin, where that can be promised.
	stopInput func()

	remaining atomic.Int64
	exceeded  atomic.Bool
	overflow  func()

	mu   sync.Mutex
	err  error
	open []*os.File
}

type output struct {
	from *os.File
	to   io.Writer
}

// New prepares pipes for streams, or none if the command will have a terminal.
func New(streams Streams, terminal bool) (r *Relay, err error) {
	r = &Relay{Child: [3]int{-1, -1, -1}, streams: streams, stopInput: func() {}}
	if terminal {
		return r, nil
	}
	if streams.Stdin != nil {
		r.input, r.Child[0], err = newPipe(1)
	}
	for i, to := range []io.Writer{streams.Stdout, streams.Stderr} {
		switch {
		case to == nil || err != nil:
		case i == 1 && SameDestination(streams.Stdout, to): // one pipe keeps their order
			r.Child[2], err = unix.FcntlInt(uintptr(r.Child[1]), unix.F_DUPFD_CLOEXEC, 0)
		default:
			var from *os.File
			if from, r.Child[i+1], err = newPipe(0); err == nil {
				r.outputs = append(r.outputs, output{from, to})
			}
		}
	}
	if err != nil {
		r.Abort()
		return nil, os.NewSyscallError("pipe", err)
	}
	return r, nil
}

// newPipe returns the end with index ours as a file, and the other as a descriptor.
func newPipe(ours int) (*os.File, int, error) {
	var ends [2]int
	if err := makePipe(ends[:]); err != nil {
		return nil, -1, err
	}
	// Neither can fail on a new pipe. The mode is for /dev/stdout and its kin.
	_ = unix.Fchmod(ends[0], 0o666)
	_, _ = unix.FcntlInt(uintptr(ends[ours]), unix.F_SETFL, unix.O_NONBLOCK)
	return os.NewFile(uintptr(ends[ours]), "pipe"), ends[1-ours], nil
}

// SameDestination reports whether a and b lead to one place.
func SameDestination(a, b io.Writer) (same bool) {
	defer func() { _ = recover() }() // some types cannot be compared
	if a == b {
		return true
	}
	fileA, okA := a.(*os.File)
	fileB, okB := b.(*os.File)
	if !okA || !okB {
		return false
	}
	infoA, errA := fileA.Stat()
	infoB, errB := fileB.Stat()
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// CloseChild closes our copies of the command's ends.
func (r *Relay) CloseChild() {
	for i, fd := range r.Child {
		if fd >= 0 {
			_ = unix.Close(fd)
			r.Child[i] = -1
		}
	}
}

// Abort closes a relay that was never started.
func (r *Relay) Abort() {
	r.CloseChild()
	_ = r.input.Close()
	for _, o := range r.outputs {
		_ = o.from.Close()
	}
}

// SetLimit allows this many more bytes of output, or any number if not positive.
func (r *Relay) SetLimit(limit int64) {
	if limit <= 0 {
		limit = 1<<63 - 1
	}
	r.remaining.Store(limit)
}

// Start begins to copy, through terminal if that is not nil. It calls overflow
// once if the output passes limit.
func (r *Relay) Start(terminal *os.File, limit int64, overflow func()) {
	r.SetLimit(limit)
	r.overflow = overflow
	if terminal != nil {
		to := r.streams.Stdout
		if to == nil {
			to = io.Discard
		}
		r.input, r.outputs = terminal, []output{{terminal, to}}
	}
	if r.streams.Stdin != nil {
		r.startInput(terminal != nil)
	}
	for _, o := range r.outputs {
		r.copying.Go(func() { r.copyOutput(o) })
	}
}

// inputEnder returns what tells the command that its input has ended.
func (r *Relay) inputEnder(terminal bool) func() {
	if !terminal {
		return func() { _ = r.input.Close() }
	}
	// A terminal's master also carries the output, so it stays open. The mark
	// goes twice, since the first only flushes an unfinished line.
	return func() { _, _ = r.input.WriteString("\x04\x04") }
}

// copyReader copies any reader. A Read cannot be interrupted, so unlike os/exec
// we do not wait for one that outlasts the command.
func (r *Relay) copyReader(terminal bool, end func()) {
	if !terminal {
		r.stopInput = end
	}
	go func() {
		defer end()
		buffer := buffers.Get().(*[bufferSize]byte)
		defer buffers.Put(buffer)
		for {
			n, err := r.streams.Stdin.Read(buffer[:])
			if _, writeErr := r.input.Write(buffer[:n]); writeErr != nil || errors.Is(err, io.EOF) {
				return
			}
			if err != nil {
				r.fail(err)
				return
			}
		}
	}()
}

// Finish delivers what the ended command wrote. It returns the outputs that
// other processes still hold open, for the caller to close.
func (r *Relay) Finish() (open []*os.File, err error) {
	past := time.Unix(1, 0)
	for _, o := range r.outputs {
		_ = o.from.SetReadDeadline(past)
	}
	r.stopInput()
	r.copying.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.open, r.err
}

// Exceeded reports whether output was cut off at the limit.
func (r *Relay) Exceeded() bool { return r.exceeded.Load() }

func (r *Relay) fail(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.err == nil {
		r.err = err
	}
}

const bufferSize = 64 << 10

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

func (r *Relay) copyOutput(o output) {
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	for {
		n, err := o.from.Read(buffer[:])
		if errors.Is(err, os.ErrDeadlineExceeded) && r.drain(o, buffer[:]) {
			r.mu.Lock()
			r.open = append(r.open, o.from)
			r.mu.Unlock()
			return
		}
		if shortage.Is(err) {
			r.fail(err)
		}
		// Closing makes the command's next write fail, as it would have failed directly.
		if err != nil || !r.deliver(o.to, buffer[:n]) {
			_ = o.from.Close()
			return
		}
	}
}

// drain delivers what is already written, and reports whether a writer remains.
func (r *Relay) drain(o output, buffer []byte) (open bool) {
	// No pipe holds more, and a background process could write for ever.
	const mostBuffered = 1 << 20
	_ = control(o.from, func(fd int) {
		for total := 0; total <= mostBuffered; {
			n, err := unix.Read(fd, buffer)
			if open = errors.Is(err, unix.EAGAIN); n <= 0 || !r.deliver(o.to, buffer[:n]) {
				return
			}
			total += n
		}
		open = true
	})
	return open
}

// deliver reports whether the destination can take more.
func (r *Relay) deliver(to io.Writer, data []byte) bool {
	if over := -r.remaining.Add(-int64(len(data))); over > 0 {
		data = data[:max(0, int64(len(data))-over)]
		if !r.exceeded.Swap(true) {
			r.overflow()
		}
	}
	if len(data) == 0 {
		return true
	}
	_, err := to.Write(data)
	if err != nil {
		r.fail(err)
	}
	return err == nil
}

// control runs f with file's descriptor, without making it blocking as Fd does.
func control(file *os.File, f func(fd int)) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Control(func(fd uintptr) { f(int(fd)) })
}
