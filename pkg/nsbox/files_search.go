package nsbox

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"strings"
)

// SearchOptions say what [Sandbox.Search] looks for. Give Text or Pattern.
type SearchOptions struct {
	// Text is sought as it is, or with IgnoreCase in any letter case.
	Text       string
	IgnoreCase bool

	// Pattern is asked about each line, without its ending. A *regexp.Regexp is one.
	Pattern interface{ Match(line []byte) bool }

	// Glob and Hidden choose the files, as in [ListOptions].
	Glob   string
	Hidden bool

	// Before and After are how many lines to add around each match, up to 100.
	Before, After int

	// Max bounds the matches. Zero means [DefaultMaxResults].
	Max int
}

// A Match is a line that was found. Lines are cut at 2 KiB.
type Match struct {
	Path   string   `json:"path"`
	Line   int      `json:"line"`
	Text   string   `json:"text"`
	Before []string `json:"before,omitempty"`
	After  []string `json:"after,omitempty"`
}

// Findings hold matches in the order of [Sandbox.Walk].
type Findings struct {
	Matches []Match `json:"matches"`

	// Truncated says that there are more than Max, or than 16 MiB of text.
	Truncated bool `json:"truncated"`
}

const (
	maxContextLines = 100
	maxShownLine    = 2 << 10
	maxFindings     = 16 << 20
	maxSearchedLine = 16 << 20
)

// Search finds lines in a file, or in the files beneath a directory. It passes
// over links, what is unreadable, and the rest of a file from a NUL byte on or
// from a line of over 16 MiB.
func (s *Sandbox) Search(ctx context.Context, root string, options SearchOptions) (Findings, error) {
	glob, err := compileGlob(options.Glob)
	if err != nil {
		return Findings{}, err
	}
	search, err := newSearch(options)
	if err != nil {
		return Findings{}, err
	}
	err = s.walkVisible(ctx, root, options.Hidden || glob.wantsHidden(), func(name, relative string, info fs.FileInfo) error {
		if info.IsDir() || relative != "" && (!info.Mode().IsRegular() || info.Size() == 0 || !glob.match(relative)) {
			return nil
		}
		file, err := s.Open(name)
		if err != nil && relative != "" && !errors.Is(err, ErrClosed) {
			return nil
		}
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		return search.scan(ctx, name, file)
	})
	return search.Findings, err
}

type search struct {
	Findings
	options SearchOptions
	matches func(line []byte) bool
	buffer  []byte
	size    int
}

func newSearch(options SearchOptions) (*search, error) {
	s := &search{Findings: Findings{Matches: []Match{}}, options: options, buffer: make([]byte, lineBuffer)}
	text := []byte(options.Text)
	switch {
	case (options.Text == "") == (options.Pattern == nil):
		return nil, invalid("search", "give either a text or a pattern")
	case strings.Contains(options.Text, "\n"):
		return nil, invalid("search", "it goes line by line, so the text must be one line")
	case min(options.Before, options.After, options.Max) < 0 || max(options.Before, options.After) > maxContextLines:
		return nil, invalid("search", "the lines before and after must be from 0 to 100, and the limit must not be negative")
	case options.Pattern != nil:
		s.matches = options.Pattern.Match
	case options.IgnoreCase:
		text = bytes.ToLower(text)
		s.matches = func(line []byte) bool { return bytes.Contains(bytes.ToLower(line), text) }
	default:
		s.matches = func(line []byte) bool { return bytes.Contains(line, text) }
	}
	return s, nil
}

func (s *search) scan(ctx context.Context, name string, file io.Reader) error {
	const linesPerCheck = 64
	scanner := bufio.NewScanner(file)
	scanner.Buffer(s.buffer, maxSearchedLine)
	scanner.Split(textLines)
	first := len(s.Matches)
	var recent []string
	for number := 1; scanner.Scan(); number++ {
		if number%linesPerCheck == 0 && ctx.Err() != nil {
			return context.Cause(ctx)
		}
		line := scanner.Bytes()
		if number == 1 {
			line = bytes.TrimPrefix(line, []byte("\ufeff"))
		}
		shown := cutText(line, maxShownLine)
		for i := len(s.Matches) - 1; i >= first && number-s.Matches[i].Line <= s.options.After; i-- {
			s.Matches[i].After = append(s.Matches[i].After, string(shown))
			s.size += len(shown)
		}
		if s.matches(line) {
			if s.Truncated = len(s.Matches) == cmp.Or(s.options.Max, DefaultMaxResults) || s.size > maxFindings; s.Truncated {
				return fs.SkipAll
			}
			s.Matches = append(s.Matches, Match{Path: name, Line: number, Text: string(shown), Before: recent[:len(recent):len(recent)]})
			s.size += len(name) + len(shown) + len(strings.Join(recent, ""))
		}
		if s.options.Before > 0 {
			recent = append(recent[max(0, len(recent)+1-s.options.Before):], string(shown))
		}
	}
	if err := scanner.Err(); !errors.Is(err, errBinary) && !errors.Is(err, bufio.ErrTooLong) {
		return err
	}
	return nil
}

var errBinary = errors.New("not text")

func textLines(data []byte, atEOF bool) (int, []byte, error) {
	advance, line, err := bufio.ScanLines(data, atEOF)
	if bytes.IndexByte(data[:cmp.Or(advance, len(data))], 0) >= 0 {
		return 0, nil, errBinary
	}
	return advance, line, err
}
