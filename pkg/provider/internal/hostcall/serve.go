package hostcall

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"sync"
)

// MaxInFlight is the number of calls that run at once. Further ones wait in the
// socket, at the sandbox's expense.
const MaxInFlight = 16

// A Handler answers one call.
type Handler func(ctx context.Context, name string, argument json.RawMessage) (json.RawMessage, error)

// Serve answers calls until the stream ends, and returns the last frame that was
// not a call. The error, if any, wraps [ErrTooLarge] or [ErrMalformed].
//
// Once ctx has ended it starts no call, but still reads on, since the value may
// be behind calls that nobody waits for. It does not wait for handlers.
func Serve(ctx context.Context, conn io.ReadWriter, limit int, handle Handler) (last Frame, err error) {
	reader := bufio.NewReader(conn)
	inFlight := make(chan struct{}, MaxInFlight)
	var writing sync.Mutex
	answer := func(call Frame) {
		defer func() { <-inFlight }()
		name, argument, _ := bytes.Cut(call.Payload, []byte{0})
		result, err := handle(ctx, string(name), argument)
		reply := Frame{Type: Result, ID: call.ID, Payload: result}
		if err != nil {
			reply.Type, reply.Payload = Error, []byte(err.Error())
		}
		writing.Lock()
		defer writing.Unlock()
		_, _ = conn.Write(reply.Encode()) // fails only when the runner is gone
	}

	for {
		frame, err := Read(reader, limit)
		switch {
		case errors.Is(err, ErrTooLarge), errors.Is(err, ErrMalformed):
			return last, err
		case err != nil:
			// The runner has ended, perhaps in mid-frame. Its status says why.
			return last, nil //nolint:nilerr
		case frame.Type != Call:
			last = frame
		case ctx.Err() == nil:
			select {
			case inFlight <- struct{}{}:
				go answer(frame)
			case <-ctx.Done():
			}
		}
	}
}
