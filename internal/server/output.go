//go:build linux

package server

import (
	"bytes"
	"encoding/base64"
	"io"
	"slices"
	"sync"
	"unicode/utf8"
)

// An output is a command's, as JSON can carry it. Package json writes U+FFFD for
// the bytes that are not UTF-8.
type output struct {
	Stdout       string `json:"stdout"`
	Stderr       string `json:"stderr"`
	StdoutBase64 []byte `json:"stdoutBase64,omitempty" jsonschema:"the exact bytes, if they are not UTF-8"`
	StderrBase64 []byte `json:"stderrBase64,omitempty" jsonschema:"the exact bytes, if they are not UTF-8"`
}

func newOutput(stdout, stderr []byte) output {
	return output{string(stdout), string(stderr), unlessText(stdout), unlessText(stderr)}
}

func unlessText(data []byte) []byte {
	if utf8.Valid(data) {
		return nil
	}
	return data
}

// piece is how much output is escaped at a time. JSON can make a byte six, so a
// workload could otherwise make the server hold many times its output limit.
const piece = 256 << 10

func (o *output) size() int { return len(o.Stdout) + len(o.Stderr) }

func (o *output) takeIfLarge() (taken output) {
	if o.size() > piece {
		taken, *o = *o, output{}
	}
	return taken
}

// writeWithin writes a reply from which o was taken, with o back in its place.
func (o *output) writeWithin(w io.Writer, reply []byte) {
	before, after, found := bytes.Cut(reply, []byte(`"stdout":"","stderr":""`))
	if !found || o.size() == 0 {
		_, _ = w.Write(reply)
		return
	}
	_, _ = w.Write(before)
	writeStream(w, "stdout", o.Stdout, o.StdoutBase64)
	_, _ = io.WriteString(w, ",")
	writeStream(w, "stderr", o.Stderr, o.StderrBase64)
	_, _ = w.Write(after)
}

func writeStream(w io.Writer, name, text string, exact []byte) {
	_, _ = io.WriteString(w, `"`+name+`":"`)
	for text != "" {
		size := len(text)
		if size > piece {
			size = wholeCharacters([]byte(text[:piece]))
		}
		quoted, _ := encodeLine(text[:size])
		_, _ = w.Write(quoted[1 : len(quoted)-len("\"\n")])
		text = text[size:]
	}
	if exact != nil {
		_, _ = io.WriteString(w, `","`+name+`Base64":"`)
		const group = 3 // bytes that base64 encodes without padding
		for part := range slices.Chunk(exact, piece/group*group) {
			_, _ = w.Write(base64.StdEncoding.AppendEncode(nil, part))
		}
	}
	_, _ = io.WriteString(w, `"`)
}

// wholeCharacters returns the length of data without a last character that is incomplete.
func wholeCharacters(data []byte) int {
	for start := len(data) - 1; start >= 0 && start > len(data)-utf8.UTFMax; start-- {
		if utf8.RuneStart(data[start]) && !utf8.FullRune(data[start:]) {
			return start
		}
	}
	return len(data)
}

// An event is one line of a stream.
type event struct {
	Type   string    `json:"type" jsonschema:"stdout, stderr, result or error"`
	Text   string    `json:"text,omitempty"`
	Base64 []byte    `json:"base64,omitempty" jsonschema:"the exact bytes, if they are not UTF-8"`
	Result *runReply `json:"result,omitempty"`
	Error  *apiError `json:"error,omitempty"`
}

// A sink takes a command's output to the client.
type sink interface {
	writers() (stdout, stderr io.Writer)

	// started is called once the command runs, and finish once it has ended.
	started()
	finish(*runReply, error) (*runReply, error)
}

type bufferSink struct{ stdout, stderr bytes.Buffer }

func (b *bufferSink) writers() (stdout, stderr io.Writer) { return &b.stdout, &b.stderr }
func (b *bufferSink) started()                            {}

func (b *bufferSink) finish(reply *runReply, err error) (*runReply, error) {
	if err == nil {
		reply.output = newOutput(b.stdout.Bytes(), b.stderr.Bytes())
	}
	return reply, err
}

type streamSink struct {
	mu             sync.Mutex
	call           *call
	stdout, stderr eventWriter

	// abandon ends the command when the client cannot be written to.
	abandon func()
}

func newStreamSink(c *call, abandon func()) *streamSink {
	s := &streamSink{call: c, abandon: abandon}
	s.stdout, s.stderr = eventWriter{sink: s, name: "stdout"}, eventWriter{sink: s, name: "stderr"}
	c.Header().Set("Content-Type", mediaStream)
	c.Header().Set("X-Accel-Buffering", "no") // for nginx
	return s
}

func (s *streamSink) writers() (stdout, stderr io.Writer) { return &s.stdout, &s.stderr }

func (s *streamSink) started() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.call.Flush()
}

func (s *streamSink) finish(reply *runReply, err error) (*runReply, error) {
	s.stdout.send(s.stdout.partial)
	s.stderr.send(s.stderr.partial)
	if err != nil {
		s.send(event{Type: "error", Error: classify(err)})
	} else {
		s.send(event{Type: "result", Result: reply})
	}
	return reply, nil
}

func (s *streamSink) send(e event) {
	line, _ := encodeLine(e)
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, err := s.call.Write(line); err != nil || s.call.control.Flush() != nil {
		s.abandon()
	}
}

// An eventWriter holds back a character that a write cut in two.
type eventWriter struct {
	sink    *streamSink
	name    string
	partial []byte
}

func (w *eventWriter) Write(p []byte) (int, error) {
	data := p
	if len(w.partial) > 0 {
		data = append(w.partial, p...)
	}
	whole := wholeCharacters(data)
	w.send(data[:whole])
	w.partial = bytes.Clone(data[whole:])
	return len(p), nil
}

func (w *eventWriter) send(data []byte) {
	if len(data) > 0 {
		w.sink.send(event{Type: w.name, Text: string(data), Base64: unlessText(data)})
	}
}

// orEmpty keeps a list from being null in JSON.
func orEmpty[T any](list []T) []T {
	if list == nil {
		return []T{}
	}
	return list
}
