// Package document reads the files that people write and save, and JSON and YAML
// into one kind of tree.
package document

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxDepth = 32

var errTooDeep = errors.New("nested more than " + strconv.Itoa(maxDepth) + " levels deep")

// A Kind is what a [Node] holds.
type Kind int

// The kinds.
const (
	Null Kind = iota
	Text
	List
	Mapping
)

func (k Kind) String() string {
	return [...]string{"nothing", "a single value", "a list", "a mapping"}[k]
}

// A Node is a JSON or YAML value. Numbers and booleans stay as they were
// spelled, since only the key knows whether 3.10 is a quota or a version.
type Node struct {
	Kind  Kind
	Line  int
	Name  string // its key, within a mapping
	Text  string
	Items []*Node
}

// Want fails unless n is of kind k.
func (n *Node) Want(k Kind) error {
	if n.Kind != k {
		return fmt.Errorf("want %v, not %v", k, n.Kind)
	}
	return nil
}

// An Error is a fault at a line.
type Error struct {
	Line int
	Err  error
}

func (e *Error) Error() string { return fmt.Sprintf("line %d: %v", e.Line, e.Err) }
func (e *Error) Unwrap() error { return e.Err }

// Plain returns a file's text without a byte order mark, in UTF-8 if the mark
// said UTF-16, and with LF for each line's end.
func Plain(data []byte) []byte {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data) // it replaces what it cannot decode
	return bytes.ReplaceAll(bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n")), []byte("\r"), []byte("\n"))
}

// ParseJSON reads JSON, in time and memory that grow as the data does.
func ParseJSON(data []byte) (*Node, error) { return parse(data, parseJSON) }

// Parse reads JSON, or YAML of at most maxTokens tokens. It tries JSON first,
// because YAML parsers differ from it in corners.
func Parse(data []byte, maxTokens int) (*Node, error) {
	return parse(data, func(text []byte) (*Node, error) {
		root, jsonErr := parseJSON(text)
		if jsonErr == nil {
			return root, nil
		}
		root, err := parseYAML(text, maxTokens)
		if err != nil && bytes.HasPrefix(bytes.TrimSpace(text), []byte("{")) {
			return nil, jsonErr
		}
		return root, err
	})
}

func parse(data []byte, syntax func([]byte) (*Node, error)) (*Node, error) {
	text := Plain(data)
	if !utf8.Valid(text) || bytes.IndexByte(text, 0) >= 0 {
		return nil, errors.New("not UTF-8 text; save it as UTF-8")
	}
	if len(bytes.TrimSpace(text)) == 0 {
		return &Node{}, nil
	}
	root, err := syntax(text)
	if before, _, found := bytes.Cut(text, []byte("\u00a0")); found {
		if located, ok := errors.AsType[*Error](err); ok {
			located.Err = fmt.Errorf("%w; line %d has a no-break space, which is not a space", located.Err, bytes.Count(before, []byte("\n"))+1)
		}
	}
	return root, err
}
