// Package seatbelt confines commands on macOS through sandbox-exec.
//
// Seatbelt filters access to the host's own files and network. It has no
// namespaces and no limits on memory or CPU. The package builds everywhere, so
// that its profiles can be tested anywhere.
package seatbelt

import (
	"cmp"
	_ "embed"
	"fmt"
	"path"
	"slices"
	"strings"
)

// Launcher is the program that applies a profile. It is never looked up in $PATH.
const Launcher = "/usr/bin/sandbox-exec"

var (
	//go:embed base.sb
	baseRules string

	//go:embed network.sb
	networkRules string
)

// A Policy is what a command may do beyond reading the system's own files.
type Policy struct {
	Grants []Grant

	// Network allows outgoing connections, other than to the host itself.
	Network bool

	// Terminal is the device of the command's own terminal, if it has one.
	Terminal string
}

// A Grant opens a file or a tree. Where grants nest, the inner one holds.
type Grant struct {
	// Path is absolute and has no symbolic links, as Seatbelt compares the
	// paths that it has resolved.
	Path     string
	Writable bool
}

// Args returns the arguments that make [Launcher] run command under the policy.
// Paths travel as parameters, and are never part of the profile's text.
func (p Policy) Args(command ...string) ([]string, error) {
	var args []string
	names := map[string]string{}
	param := func(value string) string {
		if names[value] == "" {
			names[value] = fmt.Sprint("PATH_", len(names))
			args = append(args, "-D", names[value]+"="+value)
		}
		return `(param "` + names[value] + `")`
	}

	// The last rule that matches decides, so parents and writable twins go first.
	grants := slices.Clone(p.Grants)
	slices.SortStableFunc(grants, func(a, b Grant) int { return cmp.Or(cmp.Compare(a.Path, b.Path), a.rank()-b.rank()) })

	rules := []byte(baseRules + "\n")
	var pinned []byte
	for _, grant := range grants {
		if !path.IsAbs(grant.Path) || path.Clean(grant.Path) != grant.Path || grant.Path == "/" || strings.ContainsRune(grant.Path, 0) {
			return nil, fmt.Errorf("seatbelt: %q is not a clean, absolute path below /", grant.Path)
		}
		tree := "(subpath " + param(grant.Path) + ")"
		rules = fmt.Appendf(rules, "(allow file-read* file-map-executable %s)\n", tree)
		if grant.Writable {
			rules = fmt.Appendf(rules, "(allow file-write* network-bind network-inbound network-outbound %s)\n", tree)
		} else {
			rules = fmt.Appendf(rules, "(deny file-write* %s)\n", tree)
		}

		// Rules follow names, so neither a grant nor a directory above it may
		// be renamed or replaced.
		for dir := grant.Path; dir != "/"; dir = path.Dir(dir) {
			pinned = fmt.Appendf(pinned, "(allow file-read-metadata (literal %[1]s))\n(deny file-write-unlink (literal %[1]s))\n", param(dir))
		}
	}
	rules = append(rules, pinned...)
	if p.Terminal != "" {
		rules = fmt.Appendf(rules, "(allow file-read* file-write-data file-ioctl (literal \"/dev/tty\") (literal %s))\n", param(p.Terminal))
	}
	if p.Network {
		rules = append(rules, networkRules...)
	}
	return slices.Concat(args, []string{"-p", string(rules), "--"}, command), nil
}

func (g Grant) rank() int {
	if g.Writable {
		return 0
	}
	return 1
}
