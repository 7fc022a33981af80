package config

import (
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/nsbox/nsbox/internal/document"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

// A value is one field of a Config, with its forms as text.
type value interface {
	decode(n *node, src source) error
	encode() any // nil for the default
	schema() object
}

type scalar[T comparable] struct {
	field  *T
	parse  func(string, source) (T, error)
	format func(T) any // nil if T needs no formatting
	types  []string    // in the JSON Schema
}

func (s scalar[T]) decode(n *node, src source) error {
	text, err := textOf(n)
	if err == nil {
		*s.field, err = s.parse(text, src)
	}
	return err
}

func (s scalar[T]) encode() any {
	var zero T
	switch {
	case *s.field == zero:
		return nil
	case s.format != nil:
		return s.format(*s.field)
	}
	return *s.field
}

func (s scalar[T]) schema() object { return object{"type": s.types} }

func textOf(n *node) (string, error) {
	if strings.ContainsRune(n.Text, 0) {
		return "", errors.New("contains a NUL character")
	}
	return n.Text, n.Want(document.Text)
}

// anywhere adapts a parser whose meaning does not depend on the source.
func anywhere[T any](parse func(string) (T, error)) func(string, source) (T, error) {
	return func(text string, _ source) (T, error) { return parse(text) }
}

func verbatim(text string, _ source) (string, error) { return text, nil }

func text(field *string) scalar[string] {
	return scalar[string]{field: field, parse: verbatim, types: []string{"string", "number"}}
}

// checkedBy finds a fault in text that is parsed later, while its place is still known.
func checkedBy[T any](check func(string) (T, error)) func(string, source) (string, error) {
	return func(text string, _ source) (_ string, err error) {
		if text = strings.TrimSpace(text); text != "" {
			_, err = check(text)
		}
		return text, err
	}
}

func checkedText[T any](field *string, check func(string) (T, error)) value {
	s := text(field)
	s.parse = checkedBy(check)
	return s
}

func boolean(field *bool) value {
	return scalar[bool]{field: field, parse: anywhere(parseBool), types: []string{"boolean"}}
}

func cores(field *float64) value {
	return scalar[float64]{field: field, parse: anywhere(parseCores), types: []string{"number", "string"}}
}

func count(field *int) value {
	return scalar[int]{field: field, parse: anywhere(parseCount), types: []string{"integer", "string"}}
}

func duration(field *time.Duration) value {
	format := func(d time.Duration) any { return d.String() }
	return scalar[time.Duration]{field, anywhere(ParseDuration), format, []string{"string", "number"}}
}

// size takes a bare number in a file as a count of bareUnit.
func size(field *int64, bareUnit int64) value {
	parse := func(text string, src source) (int64, error) {
		if src.flag {
			return ParseSize(text)
		}
		return parseSize(text, bareUnit)
	}
	return scalar[int64]{field, parse, func(bytes int64) any { return formatSize(bytes) }, []string{"string", "number"}}
}

type enumeration struct {
	scalar[string]
	choices []string
}

func (e enumeration) schema() object { return object{"enum": e.choices} }

func choice(field *string, choices ...string) value {
	parse := func(text string, _ source) (string, error) {
		if lower := strings.ToLower(text); lower == "" || slices.Contains(choices, lower) {
			return lower, nil
		}
		return "", fmt.Errorf("%.80q is not one of %s", text, strings.Join(choices, ", "))
	}
	return enumeration{scalar[string]{field: field, parse: parse}, choices}
}

func hostPath(field *string) value {
	return scalar[string]{field: field, parse: parseHostPath, types: []string{"string"}}
}

func parseHostPath(name string, src source) (string, error) {
	switch {
	case name == "":
		return "", nil
	case filepath.IsAbs(name):
		return filepath.Clean(name), nil
	case src.request:
		return "", &DeniedError{Reason: fmt.Sprintf("%.200q is not an absolute path that the operator listed", name)}
	case name == "~" || strings.HasPrefix(name, "~/"):
		home, err := os.UserHomeDir()
		return filepath.Join(home, name[1:]), err
	}
	return filepath.Abs(filepath.Join(src.dir, name))
}

func innerPath(field *string) value {
	parse := func(name string, _ source) (string, error) {
		if name == "" {
			return "", nil
		}
		if !path.IsAbs(name) {
			return "", fmt.Errorf("%.200q is a path inside the sandbox, so it must start with /", name)
		}
		return path.Clean(name), nil
	}
	return scalar[string]{field: field, parse: parse, types: []string{"string"}}
}

// language reads LANGUAGE[@VERSION].
type language struct {
	scalar[string]
	runtime *nsbox.Runtime
}

func (l language) decode(n *node, _ source) error {
	text, err := textOf(n)
	if err != nil {
		return err
	}
	name, version, versioned := strings.Cut(strings.TrimSpace(text), "@")
	if versioned && (name == "" || version == "") {
		return fmt.Errorf("%.80q is not LANGUAGE[@VERSION], such as python@3.12", text)
	}
	if old := l.runtime.Language; old != "" && !strings.EqualFold(old, name) {
		*l.runtime = nsbox.Runtime{} // another language's version and packages do not carry over
	}
	l.runtime.Language = strings.ToLower(name)
	if versioned {
		l.runtime.Version = version
	}
	return nil
}

// cards reads "all", "0,1" or [0, 1].
type cards struct{ scalar[string] }

func (c cards) decode(n *node, src source) error {
	var numbers []string
	err := texts(&numbers).decode(n, src)
	*c.field = strings.ToLower(strings.ReplaceAll(strings.Join(numbers, ","), " ", ""))
	return err
}

func (cards) schema() object {
	return object{"type": []string{"string", "integer", "array"}, "items": object{"type": "integer"}}
}
