package fetch

import (
	"bytes"
	"cmp"
	"io"
)

// A readAhead is a pipe whose producer may run some megabytes ahead.
type readAhead struct {
	chunks chan []byte
	stop   chan struct{}
	err    error // the producer's, valid once chunks is closed
	rest   []byte
}

func newReadAhead(produce func(io.Writer) error) *readAhead {
	r := &readAhead{chunks: make(chan []byte, 256), stop: make(chan struct{})}
	go func() {
		defer close(r.chunks)
		r.err = produce(writerFunc(func(data []byte) (int, error) {
			select {
			case r.chunks <- bytes.Clone(data):
				return len(data), nil
			case <-r.stop:
				return 0, io.ErrClosedPipe
			}
		}))
	}()
	return r
}

func (r *readAhead) Read(data []byte) (int, error) {
	for len(r.rest) == 0 {
		var more bool
		if r.rest, more = <-r.chunks; !more {
			return 0, cmp.Or(r.err, io.EOF)
		}
	}
	n := copy(data, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}

// Close stops the producer and waits for it.
func (r *readAhead) Close() {
	close(r.stop)
	for range r.chunks { //nolint:revive // Draining is the wait.
	}
}
