package nsbox

import (
	"fmt"
	"path"
	"slices"
	"strings"
)

// A glob holds alternatives, each split at its slashes. With none, all matches.
type glob [][]string

func compileGlob(pattern string) (glob, error) {
	const maxLength, maxAlternatives, maxBraces = 4096, 256, 32
	fail := func(problem string) (glob, error) { return nil, invalid(fmt.Sprintf("glob %.60q", pattern), problem) }
	if len(pattern) > maxLength {
		return fail("it is longer than 4096 bytes")
	}
	// Each pair is expanded in a copy of each alternative.
	if strings.Count(pattern, "{") > maxBraces {
		return fail("it has more than 32 pairs of braces")
	}
	if pattern == "" {
		return nil, nil
	}
	var compiled glob
	for pending := []string{pattern}; len(pending) > 0; {
		next := pending[0]
		if pending = pending[1:]; len(pending)+len(compiled) >= maxAlternatives {
			return fail("it has more than 256 alternatives")
		}
		if choices := expandBraces(next); choices != nil {
			pending = append(pending, choices...)
			continue
		}
		if !strings.Contains(next, "/") {
			next = "**/" + next
		}
		parts := strings.Split(strings.TrimPrefix(strings.ReplaceAll(next, "[!", "[^"), "./"), "/")
		for _, part := range parts {
			if _, err := path.Match(part, ""); err != nil {
				return fail("close its bracket, or write \\[ for a plain one")
			}
		}
		compiled = append(compiled, parts)
	}
	return compiled, nil
}

// expandBraces expands the first innermost {a,b}, and returns nil if there is none.
func expandBraces(pattern string) (choices []string) {
	open := -1
	for i := 0; i < len(pattern); i++ {
		switch pattern[i] {
		case '\\':
			i++
		case '{':
			open = i
		case '}':
			if open < 0 {
				continue
			}
			for choice := range strings.SplitSeq(pattern[open+1:i], ",") {
				choices = append(choices, pattern[:open]+choice+pattern[i+1:])
			}
			return choices
		}
	}
	return nil
}

// wantsHidden reports whether the glob names something that begins with a dot.
func (g glob) wantsHidden() bool {
	return slices.ContainsFunc(slices.Concat(g...), func(part string) bool { return strings.HasPrefix(part, ".") })
}

func (g glob) match(relative string) bool {
	if g == nil {
		return true
	}
	names := strings.Split(relative, "/")
	return slices.ContainsFunc(g, func(parts []string) bool { return matchParts(parts, names) })
}

// matchParts goes back only to the latest **, so its time is never exponential.
func matchParts(parts, names []string) bool {
	p, n, star, resume := 0, 0, -1, 0
	for n < len(names) {
		if p < len(parts) && parts[p] == "**" {
			star, resume, p = p, n, p+1
			continue
		}
		if p < len(parts) {
			if ok, _ := path.Match(parts[p], names[n]); ok {
				p, n = p+1, n+1
				continue
			}
		}
		if star < 0 {
			return false
		}
		resume++
		p, n = star+1, resume
	}
	return p == len(parts)
}
