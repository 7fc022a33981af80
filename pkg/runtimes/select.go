package runtimes

import (
	"cmp"
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// An Interpreter is one installation on the host.
type Interpreter struct {
	// Executable is its absolute path, which is the same inside a sandbox.
	Executable string

	// Prefix is the directory that a sandbox sees for it, read-only. It is
	// empty for one in the system's directories, which every sandbox sees.
	Prefix string

	// Version is as much as is known without running it, such as "3.12.1" or
	// "3.12". One with no Prefix is asked for its --version if more is needed.
	Version string

	// Active marks one that the caller's shell would run. It is chosen ahead of
	// newer ones.
	Active bool

	// Borrowed marks one that is part of some project's environment. It is
	// chosen only if no other matches.
	Borrowed bool
}

// System is the version that selects the system's own interpreter.
const System = "system"

// Select returns the interpreter for version, which is empty for any, [System],
// or the first parts of one. It passes over those that skip rejects.
func (l *Language) Select(version string, skip func(Interpreter) bool) (Interpreter, error) {
	want := strings.TrimSuffix(strings.TrimPrefix(strings.ToLower(strings.TrimSpace(version)), "v"), ".x")
	if want != System && leadingVersion(want) != want {
		return Interpreter{}, fmt.Errorf("%.40q is not a version; write its first parts, as in 3.12 or 20, or %q", version, System)
	}
	var matches, others []Interpreter
	for found := range l.Find {
		if skip != nil && skip(found) || slices.ContainsFunc(others, found.same) {
			continue
		}
		switch {
		case !found.matches(want):
			others = append(others, found)
		case found.Active || want == System || want == "" && found.Prefix == "":
			return found, nil
		default:
			matches = append(matches, found)
		}
	}
	if len(matches) > 0 {
		if plain := slices.DeleteFunc(slices.Clone(matches), func(i Interpreter) bool { return i.Borrowed }); len(plain) > 0 {
			matches = plain
		}
		return slices.MaxFunc(matches, byVersion), nil
	}
	missing := strings.TrimSpace(l.Command + " " + version)
	if len(others) == 0 {
		return Interpreter{}, fmt.Errorf("%s is not installed, nor is any other version", missing)
	}
	slices.SortStableFunc(others, byVersion)
	var listed []string
	for _, other := range others {
		listed = append(listed, cmp.Or(other.Version, "unknown")+" ("+other.Executable+")")
	}
	return Interpreter{}, fmt.Errorf("%s is not installed; found %s", missing, strings.Join(listed, ", "))
}

func (i Interpreter) same(other Interpreter) bool { return i.Executable == other.Executable }

func (i *Interpreter) matches(want string) bool {
	if want == System {
		return i.Prefix == ""
	}
	if want != i.Version && extends(want, i.Version) && i.Prefix == "" {
		i.Version = cmp.Or(askVersion(i.Executable), i.Version)
	}
	return extends(i.Version, want)
}

// extends reports whether version starts with whole parts that equal start.
func extends(version, start string) bool {
	return start == "" || strings.HasPrefix(version+".", start+".")
}

func byVersion(a, b Interpreter) int {
	return slices.CompareFunc(strings.Split(a.Version, "."), strings.Split(b.Version, "."), func(x, y string) int {
		m, _ := strconv.Atoi(x)
		n, _ := strconv.Atoi(y)
		return cmp.Compare(m, n)
	})
}

// leadingVersion returns the digits and dots that text starts with.
func leadingVersion(text string) string {
	return strings.Trim(text[:len(text)-len(strings.TrimLeft(text, "0123456789."))], ".")
}

var askedVersions sync.Map

// askVersion runs a program unconfined, so it is only for the system's own.
func askVersion(executable string) string {
	if version, ok := askedVersions.Load(executable); ok {
		return version.(string)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	cmd := exec.CommandContext(ctx, executable, "--version")
	cmd.Dir, cmd.Env = "/", []string{"PATH=/usr/bin:/bin"}
	out, _ := cmd.Output()
	for _, word := range strings.Fields(string(out)) {
		if version := leadingVersion(strings.TrimLeft(word, "(v")); strings.Contains(version, ".") {
			askedVersions.Store(executable, version)
			return version
		}
	}
	return ""
}
