package reexec

import (
	"encoding/binary"
	"strings"
)

// The bounds of one message.
const (
	MaxMessage = 16 << 20
	MaxFDs     = 250
)

// Errors for messages that cannot be sent or understood.
const (
	ErrMalformed codecError = "malformed message"
	ErrVersion   codecError = "message from another version of nsbox"
	ErrTooBig    codecError = "request is over 16 MiB or 250 descriptors"
	ErrNUL       codecError = "text holds a NUL byte"
)

type codecError string

func (e codecError) Error() string { return string(e) }

// A Message lists its fields once, for both directions.
type Message interface{ code(*codec) }

// A codec appends fields to data, or with decoding set takes them from it.
type codec struct {
	decoding bool
	data     []byte
	copied   string // of data, which decoded strings share: a new process pays for each page
	fds      []int
	err      error
}

const magic = 0xb0

func encode(m Message) ([]byte, []int, error) {
	c := codec{data: append(make([]byte, 0, 512), magic, Version)}
	m.code(&c)
	if len(c.data) > MaxMessage || len(c.fds) > MaxFDs {
		return nil, nil, ErrTooBig
	}
	return c.data, c.fds, c.err
}

func decode(m Message, data []byte, fds []int) error {
	if len(data) < 2 || data[0] != magic {
		return ErrMalformed
	}
	if data[1] != Version {
		return ErrVersion
	}
	c := codec{decoding: true, data: data[2:], copied: string(data), fds: fds}
	m.code(&c)
	if c.err == nil && len(c.data)+len(c.fds) > 0 {
		return ErrMalformed
	}
	return c.err
}

func (c *codec) fail(err error) {
	if c.err == nil {
		c.err = err
	}
	if c.decoding {
		c.data = nil
	}
}

func number[T ~int | ~int64 | ~uint8 | ~uint16 | ~uint32 | ~uintptr](c *codec, value *T) {
	if !c.decoding {
		c.data = binary.AppendVarint(c.data, int64(*value))
		return
	}
	decoded, n := binary.Varint(c.data)
	if n <= 0 {
		c.fail(ErrMalformed)
		return
	}
	*value, c.data = T(decoded), c.data[n:]
}

// length codes a count of things that each take at least a byte.
func (c *codec) length(n int) int {
	number(c, &n)
	if c.decoding && (c.err != nil || n < 0 || n > len(c.data)) {
		c.fail(ErrMalformed)
		return 0
	}
	return n
}

func list[T any](c *codec, values *[]T, each func(*codec, *T)) {
	n := c.length(len(*values))
	if c.decoding && n > 0 {
		// Growing beyond this as we go keeps a false count from allocating much.
		*values = make([]T, 0, min(n, 128))
	}
	for i := 0; i < n && c.err == nil; i++ {
		if c.decoding {
			*values = append(*values, *new(T))
		}
		each(c, &(*values)[i])
	}
}

func (c *codec) bools(values ...*bool) {
	bits := 0
	for i, value := range values {
		if *value {
			bits |= 1 << i
		}
	}
	number(c, &bits)
	if c.decoding {
		for i, value := range values {
			*value = bits>>i&1 == 1
		}
	}
}

func (c *codec) blob(value *string) {
	n := c.length(len(*value))
	if c.decoding {
		rest := c.copied[len(c.copied)-len(c.data):]
		*value, c.data = rest[:n], c.data[n:]
	} else {
		c.data = append(c.data, *value...)
	}
}

func (c *codec) bytes(value *[]byte) {
	blob := string(*value)
	c.blob(&blob)
	if c.decoding && blob != "" {
		*value = []byte(blob)
	}
}

// text is a blob that will be a C string, where a NUL would cut it short.
func (c *codec) text(value *string) {
	c.blob(value)
	if strings.IndexByte(*value, 0) >= 0 {
		c.fail(ErrNUL)
	}
}

func (c *codec) fd(fd *int) {
	present := *fd >= 0
	c.bools(&present)
	switch {
	case !c.decoding:
		if present {
			c.fds = append(c.fds, *fd)
		}
	case !present:
		*fd = -1
	case len(c.fds) == 0:
		c.fail(ErrMalformed)
	default:
		*fd, c.fds = c.fds[0], c.fds[1:]
	}
}
