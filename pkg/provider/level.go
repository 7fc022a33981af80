package provider

import (
	"fmt"
	"slices"
	"strings"
)

// A Level is a strength of isolation. Greater is stronger.
type Level int

// The levels, from weakest to strongest.
const (
	LevelNone    Level = iota // the program can do what the host can
	LevelProcess              // an interpreter inside the host's process
	LevelOS                   // a process that the host's kernel confines
	LevelMachine              // a kernel of its own
)

func levelNames() []string { return []string{"none", "process", "os", "machine"} }

// ParseLevel reads "none", "process", "os" or "machine", in any letter case.
// With an error it returns a level that no provider meets.
func ParseLevel(name string) (Level, error) { return parse[Level]("level", levelNames(), name) }

func (l Level) String() string { return format("level", levelNames(), int(l)) }

// MarshalText writes the level's name.
func (l Level) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

// UnmarshalText reads a name as [ParseLevel] does.
func (l *Level) UnmarshalText(text []byte) (err error) {
	*l, err = ParseLevel(string(text))
	return err
}

// An EgressMode is a strength of network confinement. Greater is stronger.
type EgressMode int

// The egress modes, from weakest to strongest.
const (
	EgressUnrestricted EgressMode = iota // no promise
	EgressProxy                          // only destinations that the host has named
	EgressDenied                         // no network
)

func egressNames() []string { return []string{"unrestricted", "proxy", "denied"} }

// ParseEgressMode reads "unrestricted", "proxy" or "denied", in any letter case.
// With an error it returns a mode that no provider meets.
func ParseEgressMode(name string) (EgressMode, error) {
	return parse[EgressMode]("egress mode", egressNames(), name)
}

func (m EgressMode) String() string { return format("egress mode", egressNames(), int(m)) }

// MarshalText writes the mode's name.
func (m EgressMode) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText reads a name as [ParseEgressMode] does.
func (m *EgressMode) UnmarshalText(text []byte) (err error) {
	*m, err = ParseEgressMode(string(text))
	return err
}

func parse[T ~int](what string, names []string, name string) (T, error) {
	if i := slices.Index(names, strings.ToLower(strings.TrimSpace(name))); i >= 0 {
		return T(i), nil
	}
	return T(len(names)), fmt.Errorf("provider: unknown %s %q; use one of %s", what, name, strings.Join(names, ", "))
}

func format(what string, names []string, value int) string {
	if value < 0 || value >= len(names) {
		return fmt.Sprintf("%s(%d)", what, value)
	}
	return names[value]
}
