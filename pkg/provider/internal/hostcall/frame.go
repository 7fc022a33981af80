// Package hostcall is the protocol between a provider and the runner that it
// starts in a sandbox, over one stream socket.
//
// A frame is a payload's length (4 bytes, big-endian), a type (1 byte), a call's
// number (4 bytes) and the payload. The runner writes one byte when it is ready,
// and the host sends Program. The runner sends any number of Calls, and gets a
// Result or an Error for each, in any order. It then sends a Value or one of the
// failures, and exits.
//
// The program shares the runner's process, so no frame from it is trusted.
package hostcall

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// A Type says what a frame's payload is.
type Type byte

// The types that the host sends.
const (
	Program Type = 'P' // the JSON of args, a newline, and the source
	Result  Type = 'R' // JSON
	Error   Type = 'E' // text
)

// The types that the runner sends.
const (
	Call           Type = 'C' // a function's name, a NUL, and JSON
	Value          Type = 'V' // JSON
	SyntaxFailure  Type = 'S' // text
	RuntimeFailure Type = 'X' // text
	MemoryFailure  Type = 'M' // text
)

const headerSize = 9

// The ways in which a runner can break the protocol.
var (
	ErrTooLarge  = errors.New("message too large")
	ErrMalformed = errors.New("malformed message")
)

// A Frame is one message.
type Frame struct {
	Type    Type
	ID      uint32
	Payload []byte
}

// Encode returns the frame's bytes.
func (f Frame) Encode() []byte {
	data := make([]byte, headerSize, headerSize+len(f.Payload))
	binary.BigEndian.PutUint32(data, uint32(len(f.Payload)))
	data[4] = byte(f.Type)
	binary.BigEndian.PutUint32(data[5:], f.ID)
	return append(data, f.Payload...)
}

// Read reads a frame from a runner. It allocates at most limit bytes.
func Read(r io.Reader, limit int) (Frame, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return Frame{}, err
	}
	f := Frame{Type: Type(header[4]), ID: binary.BigEndian.Uint32(header[5:])}
	switch f.Type {
	case Call, Value, SyntaxFailure, RuntimeFailure, MemoryFailure:
	default:
		return Frame{}, fmt.Errorf("%w: it begins %q", ErrMalformed, header)
	}
	size := binary.BigEndian.Uint32(header[:])
	if int64(size) > int64(limit) {
		return Frame{}, fmt.Errorf("%w: %d bytes", ErrTooLarge, size)
	}
	f.Payload = make([]byte, size)
	if _, err := io.ReadFull(r, f.Payload); err != nil {
		return Frame{}, io.ErrUnexpectedEOF
	}
	if f.Type == Call && bytes.IndexByte(f.Payload, 0) < 0 {
		return Frame{}, fmt.Errorf("%w: a call without a name", ErrMalformed)
	}
	return f, nil
}
