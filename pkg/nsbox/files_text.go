package nsbox

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"unicode/utf8"
)

// ErrNoMatch means that the text to replace is not in the file.
var ErrNoMatch = errors.New("the text to replace was not found")

// The bounds of the operations on text.
const (
	DefaultLineBytes = 1 << 20
	MaxEditFile      = 64 << 20
)

// A LineRange selects lines of a file.
type LineRange struct {
	// First counts from 1, which is also what zero means.
	First int

	// Count is the most lines to return. Zero means all that fit in MaxBytes.
	Count int

	// MaxBytes bounds the text. Zero means [DefaultLineBytes].
	MaxBytes int
}

// Lines are part of a file.
type Lines struct {
	// Text holds whole lines with their endings, as they are in the file.
	Text  string `json:"text"`
	First int    `json:"first"`
	Count int    `json:"count"`

	// More says that the file goes on after Text.
	More bool `json:"more"`

	// Cut says that Text is only the start of one line, which is over MaxBytes.
	Cut bool `json:"cut,omitempty"`
}

// ReadLines returns a range of lines, which must lie in the file's first
// [MaxReadFile] bytes. A range past the end is empty.
func (s *Sandbox) ReadLines(name string, want LineRange) (Lines, error) {
	if want.First < 0 || want.Count < 0 || want.MaxBytes < 0 {
		return Lines{}, invalid("line range", "it must not be negative")
	}
	file, err := s.Open(name)
	if err != nil {
		return Lines{}, err
	}
	defer func() { _ = file.Close() }()
	want.First, want.MaxBytes = max(want.First, 1), cmp.Or(want.MaxBytes, DefaultLineBytes)
	// A sparse file can be a line of any length.
	limited := &io.LimitedReader{R: file, N: MaxReadFile + 1}
	lines, err := readLines(bufio.NewReaderSize(limited, lineBuffer), want)
	if err == nil && limited.N == 0 && !lines.More {
		err = pathError("read", name, fmt.Errorf("%w: lines are read from the first 1 GiB", syscall.EFBIG))
	}
	return lines, err
}

const lineBuffer = 64 << 10

func readLines(reader *bufio.Reader, want LineRange) (Lines, error) {
	lines := Lines{First: want.First}
	var text []byte
	for number, lineStart := 1, 0; ; {
		part, err := reader.ReadSlice('\n')
		partial := errors.Is(err, bufio.ErrBufferFull)
		if err != nil && !partial && !errors.Is(err, io.EOF) {
			return Lines{}, err
		}
		if number >= want.First {
			if lines.More = len(part) > 0 && want.Count > 0 && lines.Count == want.Count; lines.More {
				break
			}
			if text = append(text, part...); len(text) > want.MaxBytes {
				if lines.More, lines.Cut = true, lines.Count == 0; lines.Cut {
					lineStart, lines.Count = len(cutText(text, want.MaxBytes)), 1
				}
				text = text[:lineStart]
				break
			}
			if !partial && len(text) > lineStart {
				lineStart, lines.Count = len(text), lines.Count+1
			}
		}
		if errors.Is(err, io.EOF) {
			break
		}
		if !partial {
			number++
		}
	}
	lines.Text = string(text)
	return lines, nil
}

// cutText shortens text to at most size bytes, between characters.
func cutText(text []byte, size int) []byte {
	if len(text) <= size {
		return text
	}
	for back := 1; back < utf8.UTFMax && size > 0 && !utf8.RuneStart(text[size]); back++ {
		size--
	}
	return text[:size]
}

// Edit replaces old with replacement in a file of at most [MaxEditFile] bytes,
// and returns how often. If old does not occur, the error is [ErrNoMatch]. Unless
// all is set it must occur only once, or the error is [ErrAmbiguous]. In a file
// whose lines end in CRLF, a bare LF in either text stands for CRLF.
//
// The file is changed in place, so it keeps its mode and links. If there is no
// room for the result, it is left as it was.
func (s *Sandbox) Edit(name, old, replacement string, all bool) (int, error) {
	if old == "" {
		return 0, invalid("edit", "the text to replace is empty")
	}
	file, err := s.OpenFile(name, os.O_RDWR, 0)
	if err != nil {
		return 0, err
	}
	defer func() { _ = file.Close() }()
	before, err := io.ReadAll(io.LimitReader(file, MaxEditFile+1))
	if err != nil {
		return 0, err
	}
	after, count, err := replaceText(before, old, replacement, all)
	if err != nil {
		return 0, pathError("edit", name, err)
	}
	// The new end comes first, since only that can run out of room.
	common := min(len(before), len(after))
	if _, err := file.WriteAt(after[common:], int64(common)); err != nil {
		return 0, errors.Join(err, file.Truncate(int64(len(before))))
	}
	if _, err := file.WriteAt(after[:common], 0); err != nil {
		return 0, err
	}
	return count, file.Truncate(int64(len(after)))
}

func replaceText(content []byte, old, replacement string, all bool) ([]byte, int, error) {
	if crlf := bytes.Count(content, []byte("\r\n")); crlf > 0 {
		// Where endings are mixed, what matches exactly is meant exactly.
		if crlf == bytes.Count(content, []byte("\n")) || !bytes.Contains(content, []byte(old)) {
			toCRLF := strings.NewReplacer("\r\n", "\r\n", "\n", "\r\n")
			old, replacement = toCRLF.Replace(old), toCRLF.Replace(replacement)
		}
	}
	count := bytes.Count(content, []byte(old))
	switch {
	case max(len(content), len(content)+count*(len(replacement)-len(old))) > MaxEditFile:
		return nil, 0, fmt.Errorf("%w: the limit for an edit is 64 MiB", syscall.EFBIG)
	case count == 0 && (bytes.HasPrefix(content, []byte("\xff\xfe")) || bytes.HasPrefix(content, []byte("\xfe\xff"))):
		return nil, 0, fmt.Errorf("%w: the file is UTF-16; convert it to UTF-8", ErrNoMatch)
	case count == 0:
		return nil, 0, fmt.Errorf("%w; it must match exactly, white space included", ErrNoMatch)
	// Count misses those that overlap.
	case !all && bytes.Index(content, []byte(old)) != bytes.LastIndex(content, []byte(old)):
		return nil, 0, fmt.Errorf("%w: the text to replace occurs %d times; add the lines around it, or replace all", ErrAmbiguous, max(count, 2))
	}
	return bytes.ReplaceAll(content, []byte(old), []byte(replacement)), count, nil
}
