package document

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
)

func parseJSON(text []byte) (*Node, error) {
	r := jsonReader{Decoder: json.NewDecoder(bytes.NewReader(text)), text: text}
	r.UseNumber()
	root, err := r.value(0)
	if err == nil {
		if _, err = r.Token(); errors.Is(err, io.EOF) {
			return root, nil
		}
		err = errors.New("more text follows the value")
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

func (r *jsonReader) value(depth int) (*Node, error) {
	if depth > maxDepth {
		return nil, errTooDeep
	}
	token, err := r.Token()
	if err != nil {
		return nil, err
	}
	n := &Node{Line: r.line()}
	switch token {
	case nil:
		return n, nil
	case json.Delim('['):
		n.Kind = List
	case json.Delim('{'):
		n.Kind = Mapping
	default:
		n.Kind, n.Text = Text, fmt.Sprint(token)
		return n, nil
	}
	for r.More() {
		var name json.Token
		if n.Kind == Mapping {
			if name, err = r.Token(); err != nil {
				return nil, err
			}
		}
		item, err := r.value(depth + 1)
		if err != nil {
			return nil, err
		}
		item.Name, _ = name.(string)
		n.Items = append(n.Items, item)
	}
	_, err = r.Token()
	return n, err
}
