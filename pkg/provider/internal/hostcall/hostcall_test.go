package hostcall

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type stream struct {
	io.Reader
	io.Writer
}

var (
	call  = Frame{Type: Call, ID: 7, Payload: []byte("add\x00[1,2]")}.Encode()
	value = Frame{Type: Value, Payload: []byte("3")}.Encode()
)

func FuzzRead(f *testing.F) {
	f.Add(slices.Concat(call, value))
	f.Add(call[:12])
	f.Add([]byte("\xff\xff\xff\xffV\x00\x00\x00\x00"))
	f.Add([]byte("\x00\x00\x00\x00C\x00\x00\x00\x00"))
	f.Add([]byte("hello, world\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		const limit = 64
		var again []byte
		for reader := bytes.NewReader(data); ; {
			frame, err := Read(reader, limit)
			if err != nil {
				break
			}
			require.LessOrEqual(t, len(frame.Payload), limit)
			again = append(again, frame.Encode()...)
		}
		require.True(t, bytes.HasPrefix(data, again), "frames encode to the bytes that they came from")

		last, _ := Serve(t.Context(), stream{bytes.NewReader(data), io.Discard}, limit,
			func(_ context.Context, _ string, argument json.RawMessage) (json.RawMessage, error) {
				return argument, nil
			})
		require.NotEqual(t, Call, last.Type)
	})
}

func TestReadRefuses(t *testing.T) {
	for data, want := range map[string]error{
		"\xff\xff\xff\xffV\x00\x00\x00\x00":   ErrTooLarge,
		"\x00\x00\x00\x00R\x00\x00\x00\x00":   ErrMalformed,
		"\x00\x00\x00\x01C\x00\x00\x00\x00f":  ErrMalformed,
		"\x00\x00\x00\x03V\x00\x00\x00\x0012": io.ErrUnexpectedEOF,
	} {
		_, err := Read(bytes.NewReader([]byte(data)), 1<<20)
		assert.ErrorIs(t, err, want, "%q", data)
	}
}

func TestServeBoundsCallsInFlight(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		var started atomic.Int32
		hang := func(ctx context.Context, _ string, _ json.RawMessage) (json.RawMessage, error) {
			started.Add(1)
			<-ctx.Done()
			return nil, ctx.Err()
		}
		served := make(chan Frame)
		go func() {
			flood := slices.Concat(bytes.Repeat(call, 1000), value)
			last, _ := Serve(ctx, stream{bytes.NewReader(flood), io.Discard}, 64, hang)
			served <- last
		}()
		synctest.Wait()
		assert.EqualValues(t, MaxInFlight, started.Load())

		cancel()
		assert.Equal(t, "3", string((<-served).Payload), "the value behind the flood is still read")
	})
}
