package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

type kind int

const (
	kindNull kind = iota
	kindText
	kindList
	kindMapping
)

func (k kind) String() string {
	return [...]string{"nothing", "a single value", "a list", "a mapping"}[k]
}

// A node is a JSON or YAML value. Numbers and booleans stay as they were
// spelled, since only the key knows whether 3.10 is a quota or a version.
type node struct {
	kind  kind
	line  int
	name  string // its key, within a mapping
	text  string
	items []*node
}

func textNode(name, text string) *node { return &node{kind: kindText, name: name, text: text} }

func (n *node) want(k kind) error {
	if n.kind != k {
		return fmt.Errorf("want %v, not %v", k, n.kind)
	}
	return nil
}

type parser func(text []byte) (*node, error)

var errTooDeep = errors.New("nested more than " + strconv.Itoa(MaxDepth) + " levels deep")

func parse(data []byte, syntax parser) (*node, error) {
	if len(data) > MaxSize {
		return nil, fmt.Errorf("larger than the limit of %s", formatSize(MaxSize))
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil || !utf8.Valid(text) || bytes.IndexByte(text, 0) >= 0 {
		return nil, errors.New("not UTF-8 text; save it as UTF-8")
	}
	text = bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))
	text = bytes.ReplaceAll(text, []byte("\r"), []byte("\n"))
	if len(bytes.TrimSpace(text)) == 0 {
		return &node{}, nil
	}
	root, err := syntax(text)
	if before, _, found := bytes.Cut(text, []byte("\u00a0")); err != nil && found {
		located := asError(err, "", 0)
		located.Err = fmt.Errorf("%w; line %d has a no-break space, which is not a space", located.Err, bytes.Count(before, []byte("\n"))+1)
		return nil, located
	}
	return root, err
}

// parseEither tries JSON first, because YAML parsers differ from it in corners.
func parseEither(text []byte) (*node, error) {
	root, jsonErr := parseJSON(text)
	if jsonErr == nil {
		return root, nil
	}
	root, err := parseYAML(text)
	if err != nil && bytes.HasPrefix(bytes.TrimSpace(text), []byte("{")) {
		return nil, jsonErr
	}
	return root, err
}

func parseJSON(text []byte) (*node, error) {
	r := jsonReader{Decoder: json.NewDecoder(bytes.NewReader(text)), text: text}
	r.UseNumber()
	root, err := r.value(0)
	if err == nil {
		if _, err = r.Token(); errors.Is(err, io.EOF) {
			return root, nil
		}
		err = errors.New("more text follows the config")
	}
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return nil, &Error{Line: r.line(), Err: fmt.Errorf("invalid JSON: %w", err)}
}

type jsonReader struct {
	*json.Decoder
	text     []byte
	counted  int64 // the offset up to which newlines were counted
	newlines int
}

func (r *jsonReader) line() int {
	offset := r.InputOffset()
	r.newlines += bytes.Count(r.text[r.counted:offset], []byte("\n"))
	r.counted = offset
	return r.newlines + 1
}

func (r *jsonReader) value(depth int) (*node, error) {
	if depth > MaxDepth {
		return nil, errTooDeep
	}
	token, err := r.Token()
	if err != nil {
		return nil, err
	}
	n := &node{line: r.line()}
	switch token {
	case nil:
		return n, nil
	case json.Delim('['):
		n.kind = kindList
	case json.Delim('{'):
		n.kind = kindMapping
	default:
		n.kind, n.text = kindText, fmt.Sprint(token)
		return n, nil
	}
	for r.More() {
		var name json.Token
		if n.kind == kindMapping {
			if name, err = r.Token(); err != nil {
				return nil, err
			}
		}
		item, err := r.value(depth + 1)
		if err != nil {
			return nil, err
		}
		item.name, _ = name.(string)
		n.items = append(n.items, item)
	}
	_, err = r.Token()
	return n, err
}
