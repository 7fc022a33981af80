package config

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/nsbox/nsbox/internal/document"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

const (
	// maxItems bounds a list, so that comparing two of them stays cheap.
	maxItems = 10_000

	// maxReplaceable bounds volumes and secrets, which are compared pair by pair.
	// A sandbox takes no more of either.
	maxReplaceable = 200
)

func tooMany(limit int) error { return fmt.Errorf("more than %d items", limit) }

// A list is replaced by a file's key and extended by a flag.
type list[T any] struct {
	field  *[]T
	parse  func(*node, source) (T, error)
	format func(T) any
	item   object // in the JSON Schema

	// replaces reports whether a flag's item takes the place of an earlier one.
	replaces func(a, b T) bool

	// strict refuses a lone value in place of a list of one.
	strict bool
}

func (l list[T]) decode(n *node, src source) error {
	entries := n.Items
	if n.Kind != document.List {
		if l.strict {
			return n.Want(document.List)
		}
		entries = []*node{n}
	}
	var items []T
	if src.flag {
		items = *l.field
	}
	if len(items)+len(entries) > maxItems {
		return tooMany(maxItems)
	}
	for i, entry := range entries {
		item, err := l.parse(entry, src)
		if err != nil && n.Kind == document.List {
			err = fmt.Errorf("item %d: %w", i+1, err)
		}
		if err != nil {
			return err
		}
		if src.flag && l.replaces != nil {
			items = slices.DeleteFunc(items, func(old T) bool { return l.replaces(item, old) })
		}
		if items = append(items, item); l.replaces != nil && len(items) > maxReplaceable {
			return tooMany(maxReplaceable)
		}
	}
	*l.field = items
	return nil
}

func (l list[T]) encode() any {
	if len(*l.field) == 0 {
		return nil
	}
	if l.format == nil {
		return *l.field
	}
	var items []any
	for _, item := range *l.field {
		items = append(items, l.format(item))
	}
	return items
}

func (l list[T]) schema() object {
	array := object{"type": "array", "items": l.item}
	if l.strict {
		return array
	}
	return object{"anyOf": []object{array, l.item}}
}

var errEmpty = errors.New("is empty")

// nonEmpty refuses "", which usually comes from an unset shell variable.
func nonEmpty(parse func(string, source) (string, error)) func(*node, source) (string, error) {
	return func(n *node, src source) (string, error) {
		text, err := textOf(n)
		if err != nil {
			return "", err
		}
		if strings.TrimSpace(text) == "" {
			return "", errEmpty
		}
		return parse(text, src)
	}
}

func texts(field *[]string) value {
	trim := func(text string, _ source) (string, error) { return strings.TrimSpace(text), nil }
	return list[string]{field: field, parse: nonEmpty(trim), item: text(nil).schema()}
}

func checkedTexts[T any](field *[]string, check func(string) (T, error)) value {
	return list[string]{field: field, parse: nonEmpty(checkedBy(check)), item: text(nil).schema()}
}

func hostPaths(field *[]string) value {
	return list[string]{field: field, parse: nonEmpty(parseHostPath), item: hostPath(nil).schema()}
}

func arguments(field *[]string) value {
	parse := func(n *node, _ source) (string, error) {
		text, err := textOf(n)
		if n.Kind != document.Text {
			err = fmt.Errorf("%w; write it in quotes if it is text", err)
		}
		return text, err
	}
	return list[string]{field: field, parse: parse, item: object{"type": []string{"string", "number", "boolean"}}, strict: true}
}

func volumes(field *[]nsbox.Volume) value {
	return list[nsbox.Volume]{
		field: field,
		parse: parseVolume,
		format: func(v nsbox.Volume) any {
			return object{"source": v.Source, "target": v.Target, "readOnly": v.ReadOnly}
		},
		replaces: func(a, b nsbox.Volume) bool { return targetOf(a) == targetOf(b) },
		item: object{
			"type": "object", "required": []string{"source"}, "additionalProperties": false,
			"properties": object{"source": hostPath(nil).schema(), "target": innerPath(nil).schema(), "readOnly": boolean(nil).schema()},
		},
	}
}

func targetOf(v nsbox.Volume) string {
	if v.Target == "" {
		return v.Source
	}
	return v.Target
}

func parseVolume(n *node, src source) (nsbox.Volume, error) {
	var v nsbox.Volume
	if n.Kind != document.Mapping {
		return v, fmt.Errorf("want a mapping of source, target and readOnly, not %v", n.Kind)
	}
	err := fields(n, src, []string{"source", "target", "readOnly"}, hostPath(&v.Source), innerPath(&v.Target), boolean(&v.ReadOnly))
	if err == nil && v.Source == "" {
		err = fmt.Errorf("source %w", errEmpty)
	}
	return v, err
}

func secrets(field *[]nsbox.Secret) value {
	return list[nsbox.Secret]{
		field:    field,
		parse:    parseSecret,
		format:   func(s nsbox.Secret) any { return secretName(s) },
		replaces: sameSecret,
		item: object{
			"type": []string{"string", "object"}, "required": []string{"name"}, "additionalProperties": false,
			"properties": object{"name": object{"type": "string"}, "host": object{"type": "string"}},
		},
	}
}

func secretName(s nsbox.Secret) string { return strings.TrimSuffix(s.Name+"@"+s.Host, "@") }

func sameSecret(a, b nsbox.Secret) bool { return a.Name == b.Name && strings.EqualFold(a.Host, b.Host) }

// parseSecret never quotes its input, in case that is the secret itself.
func parseSecret(n *node, src source) (s nsbox.Secret, err error) {
	var bound bool
	if n.Kind == document.Mapping {
		err = fields(n, src, []string{"name", "host"}, text(&s.Name), text(&s.Host))
		bound = slices.ContainsFunc(n.Items, func(item *node) bool { return strings.EqualFold(item.Name, "host") })
	} else if s.Name, err = textOf(n); err == nil {
		s.Name, s.Host, bound = strings.Cut(s.Name, "@")
	}
	// An empty host must not turn a placeholder into the secret itself.
	if err == nil && (s.Name == "" || bound && s.Host == "" || strings.ContainsAny(s.Name+s.Host, "=@")) {
		err = errors.New("want NAME[@HOST]; the value comes from the variable NAME in the caller's environment")
	}
	return s, err
}

// environment reads a mapping, or a list of KEY=VALUE. It always adds to the
// variables so far, since a later entry wins.
type environment struct{ field *[]string }

func (e environment) decode(n *node, src source) error {
	if len(n.Items) > maxItems {
		return tooMany(maxItems)
	}
	var entries []string
	if n.Kind == document.Mapping {
		seen := map[string]bool{}
		for _, item := range n.Items {
			if seen[item.Name] {
				return fmt.Errorf("%.80s: %w", item.Name, errRepeated)
			}
			seen[item.Name] = true
			entry, err := mappedEnv(item)
			if err != nil {
				return err
			}
			entries = append(entries, entry)
		}
	} else if err := (list[string]{field: &entries, parse: nonEmpty(parseEnv)}).decode(n, src); err != nil {
		return err
	}
	*e.field = append(*e.field, entries...)
	return nil
}

func (e environment) encode() any { return list[string]{field: e.field}.encode() }

func (environment) schema() object {
	return object{
		"type":                 []string{"object", "array"},
		"additionalProperties": object{"type": []string{"string", "number", "boolean", "null"}},
		"items":                object{"type": "string", "pattern": "^[^=]+="},
	}
}

func mappedEnv(item *node) (string, error) {
	if err := checkEnvName(item.Name); err != nil {
		return "", err
	}
	text, err := textOf(item)
	if err != nil && item.Kind != document.Null {
		return "", fmt.Errorf("%.80s: %w", item.Name, err)
	}
	return item.Name + "=" + text, nil
}

func checkEnvName(name string) error {
	if name == "" || strings.ContainsAny(name, "= \t\n\x00") {
		return fmt.Errorf("%.80q is not the name of a variable", name)
	}
	return nil
}

// ParseEnv reads the argument of -e. KEY=VALUE is taken literally, and KEY alone
// takes the caller's own value.
func ParseEnv(argument string) (name, value string, err error) {
	name, value, found := strings.Cut(argument, "=")
	if err := checkEnvName(name); err != nil {
		return "", "", err
	}
	if !found {
		if value, found = os.LookupEnv(name); !found {
			return "", "", fmt.Errorf("%.80s is not set, so it cannot be passed in", name)
		}
	}
	return name, value, nil
}

func parseEnv(entry string, src source) (string, error) {
	name, _, hasValue := strings.Cut(entry, "=")
	switch err := checkEnvName(name); {
	case err != nil:
		return "", err
	case !hasValue && src.request:
		return "", &DeniedError{Reason: fmt.Sprintf("%.80s has no value, and a request cannot read the host's variables", name)}
	case !hasValue && !src.flag:
		return "", fmt.Errorf("%.80s has no value; to pass the host's, use the flag -e %s", name, name)
	case !src.flag:
		return entry, nil
	}
	name, value, err := ParseEnv(entry)
	return nsbox.LiteralEnv(name, value), err
}
