package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nsbox/nsbox/internal/document"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

type node = document.Node

func textNode(name, text string) *node { return &node{Kind: document.Text, Name: name, Text: text} }

// A source says where text came from, which decides what some of it means.
type source struct {
	dir     string // the base of relative paths
	flag    bool   // lists grow rather than being replaced, and values are literal
	request bool   // nothing may be looked up on the host
}

// A setting is a value for one key.
type setting struct {
	key   int    // an index into keys()
	label string // how the user named it
	value *node
}

func keyIndex(path string) int {
	return slices.IndexFunc(keys(), func(k key) bool { return strings.EqualFold(k.path, path) })
}

func isSection(name string) bool {
	return slices.ContainsFunc(keys(), func(k key) bool {
		section, _ := splitKey(k.path)
		return section != "" && strings.EqualFold(section, name)
	})
}

var errRepeated = errors.New("given twice")

// collect matches the names in a mapping to keys.
func collect(mapping *node, prefix string) ([]setting, error) {
	if mapping.Kind == document.Null {
		return nil, nil
	}
	if mapping.Kind == document.Text && strings.EqualFold(prefix, "runtime.") {
		return []setting{{keyIndex("runtime.language"), "runtime", mapping}}, nil
	}
	if err := mapping.Want(document.Mapping); err != nil {
		return nil, asError(err, strings.TrimSuffix(prefix, "."), mapping.Line)
	}
	var settings []setting
	seen := map[string]bool{}
	for _, item := range mapping.Items {
		path := prefix + item.Name
		if seen[strings.ToLower(path)] {
			return nil, asError(errRepeated, path, item.Line)
		}
		seen[strings.ToLower(path)] = true

		switch index := keyIndex(path); {
		case path == "$schema":
		case isSection(path):
			inner, err := collect(item, path+".")
			if err != nil {
				return nil, err
			}
			settings = append(settings, inner...)
		case index < 0 || strings.Contains(item.Name, "."):
			return nil, asError(unknownKey(prefix, item.Name), "", item.Line)
		case item.Kind != document.Null:
			settings = append(settings, setting{index, path, item})
		}
	}
	return settings, nil
}

// apply follows the table's order, so the order in the text never matters.
func apply(cfg *nsbox.Config, settings []setting, src source) error {
	slices.SortStableFunc(settings, func(a, b setting) int { return a.key - b.key })
	for _, s := range settings {
		err := keys()[s.key].value(cfg).decode(s.value, src)
		if denied, ok := errors.AsType[*DeniedError](err); ok {
			denied.Key = keys()[s.key].path
			return denied
		}
		if err != nil {
			return &Error{Line: s.value.Line, Key: s.label, Err: err}
		}
	}
	return nil
}

// unknownKey names the nearest key. People also put a key in the wrong section
// or use its flag's name, so those count as near.
func unknownKey(prefix, name string) error {
	var best string
	var bestScore int
	consider := func(path, spelling string) {
		score := 2 * distance(name, spelling)
		if section, _ := splitKey(path); !strings.EqualFold(section, strings.TrimSuffix(prefix, ".")) {
			score++
		}
		if best == "" || score < bestScore {
			best, bestScore = path, score
		}
	}
	for _, k := range keys() {
		section, leaf := splitKey(k.path)
		flag, _, _ := strings.Cut(k.flag, ",")
		consider(k.path, leaf)
		consider(k.path, k.path)
		if flag != "" {
			consider(k.path, flag)
		}
		if section != "" {
			consider(section, section)
		}
	}
	consider("startCmd", "command")
	consider("startArgs", "args")
	consider("envs", "environment")
	consider("volumes", "mounts")
	consider("network.allowListen", "ports")
	if section, leaf := splitKey(best); strings.EqualFold(best, prefix+name) {
		return fmt.Errorf("unknown key %q; put %q inside %q", name, leaf, section)
	}
	return fmt.Errorf("unknown key %.80q; the nearest known key is %q", prefix+name, best)
}

// distance is Levenshtein's, without regard to letter case.
func distance(typed, known string) int {
	a, b := strings.ToLower(typed[:min(len(typed), 64)]), strings.ToLower(known)
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}

// fields reads a small mapping whose keys are names, in any letter case.
func fields(mapping *node, src source, names []string, values ...value) error {
	seen := make([]bool, len(names))
	for _, item := range mapping.Items {
		i := slices.IndexFunc(names, func(name string) bool { return strings.EqualFold(name, item.Name) })
		if i < 0 {
			nearest := slices.MinFunc(names, func(a, b string) int { return distance(item.Name, a) - distance(item.Name, b) })
			return fmt.Errorf("unknown key %.80q; the nearest known key is %q", item.Name, nearest)
		}
		if seen[i] {
			return fmt.Errorf("%s: %w", item.Name, errRepeated)
		}
		if seen[i] = true; item.Kind == document.Null {
			continue
		}
		if err := values[i].decode(item, src); err != nil {
			return fmt.Errorf("%s: %w", item.Name, err)
		}
	}
	return nil
}
