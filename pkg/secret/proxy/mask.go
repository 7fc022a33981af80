package proxy

import (
	"bytes"
	"encoding/json"
	"html"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// A mask overwrites secrets in replies with as many asterisks, so that lengths
// and framing stay right.
type mask struct {
	needles [][]byte
	longest int
}

// minHeld is the shortest start of a secret that waits for the rest of a stream.
// Ordinary messages often end in a shorter one, and must not stall.
const minHeld = 4

func (m *mask) add(needle []byte) {
	if !slices.ContainsFunc(m.needles, func(known []byte) bool { return bytes.Equal(known, needle) }) {
		m.needles, m.longest = append(m.needles, needle), max(m.longest, len(needle))
	}
}

// addSpellings adds value as it is, and as JSON, a URL and HTML would quote it.
func (m *mask) addSpellings(value []byte) {
	text := string(value)
	quoted, _ := json.Marshal(text)
	plainJSON := strings.ReplaceAll(strings.ReplaceAll(text, `\`, `\\`), `"`, `\"`)
	for _, spelling := range []string{
		text, string(quoted[1 : len(quoted)-1]), plainJSON, strings.ReplaceAll(plainJSON, "/", `\/`),
		url.QueryEscape(text), url.PathEscape(text), html.EscapeString(text),
	} {
		m.add([]byte(spelling))
	}
}

// cover masks in out what it finds in raw. Both end at the same place in the
// stream, and raw may start earlier.
func (m *mask) cover(out, raw []byte) {
	offset := len(raw) - len(out)
	for _, needle := range m.needles {
		for from := 0; ; from++ {
			found := bytes.Index(raw[from:], needle)
			if found < 0 {
				break
			}
			from += found
			for i := max(from, offset); i < from+len(needle); i++ {
				out[i-offset] = '*'
			}
		}
	}
}

// unfinished returns how much of raw's end may be the start of a secret.
func (m *mask) unfinished(raw []byte) (length int) {
	for _, needle := range m.needles {
		for n := min(len(needle)-1, len(raw)); n >= minHeld && n > length; n-- {
			if bytes.HasSuffix(raw, needle[:n]) {
				length = n
			}
		}
	}
	return length
}

func (m *mask) header(header http.Header) {
	for name, values := range header {
		if name == "Content-Length" {
			continue
		}
		for i, value := range values {
			out := []byte(value)
			m.cover(out, []byte(value))
			values[i] = string(out)
		}
	}
}

// A maskedBody masks a stream, wherever its reads are split.
type maskedBody struct {
	io.ReadCloser
	mask  *mask
	atEnd func()

	// raw is the recent stream as it came. out is what has not been returned,
	// masked, of which the first ready bytes may be.
	raw, out []byte
	ready    int
	err      error
}

func (b *maskedBody) Read(p []byte) (int, error) {
	for b.ready == 0 && len(p) > 0 {
		if b.err != nil {
			return 0, b.err
		}
		b.fill(p)
	}
	n := copy(p, b.out[:b.ready])
	b.out, b.ready = slices.Delete(b.out, 0, n), b.ready-n
	return n, nil
}

func (b *maskedBody) fill(scratch []byte) {
	var n int
	n, b.err = b.ReadCloser.Read(scratch)
	b.raw, b.out = append(b.raw, scratch[:n]...), append(b.out, scratch[:n]...)
	b.mask.cover(b.out, b.raw)
	b.ready = max(len(b.out)-b.mask.unfinished(b.raw), 0)
	if b.err != nil {
		b.atEnd()
	}
	if b.err == io.EOF {
		b.ready = len(b.out)
	}
	b.raw = slices.Delete(b.raw, 0, max(len(b.raw)-b.mask.longest, 0))
}
