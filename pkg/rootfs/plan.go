// Package rootfs decides what a sandbox's root holds. The result is an ordered,
// inspectable [Plan], which package mount carries out.
//
// Init uses this package before any is initialised; see package reexec.
package rootfs

import (
	"strconv"
	"strings"
)

// The workload's identity inside every sandbox.
const (
	ID       = 1000 // its uid and gid
	User     = "sandbox"
	Home     = "/home/sandbox"
	Hostname = "sandbox"
)

// A Kind is what an [Op] does.
type Kind uint8

// The kinds before Tmpfs add content to a filesystem of the sandbox's own. The
// rest mount something.
const (
	Dir     Kind = iota // an empty directory
	File                // a file that holds Data
	Symlink             // a link to Data

	Tmpfs   // a new tmpfs of Size bytes
	Proc    // the sandbox's own procfs
	Devpts  // the sandbox's own terminals
	Bind    // the host's Source, with all that is mounted beneath it
	Device  // the host's device node Source
	Overlay // the host's Source under a tmpfs of Size bytes that takes the writes
	Mask    // an empty file or directory over Target, if that exists
	Protect // Target itself again, read-only
	Pin     // the host directory at Target again, so that it cannot be renamed
)

var kindNames = [...]string{
	"dir", "file", "symlink", "tmpfs", "proc", "devpts", "bind", "device", "overlay", "mask", "protect", "pin",
}

func (k Kind) String() string {
	if int(k) < len(kindNames) {
		return kindNames[k]
	}
	return "kind " + strconv.Itoa(int(k))
}

// Mounts reports whether k is a kind of mount.
func (k Kind) Mounts() bool { return k >= Tmpfs }

// An Op puts one thing at Target, a clean absolute path inside the sandbox.
type Op struct {
	Kind   Kind
	Target string
	Source string

	// Tree, unless zero, is the descriptor of a detached mount of Source, made
	// by someone with the privilege to reach or id-map it.
	Tree int

	Data string
	Size int64 // zero means no bound
	Mode uint32

	// Writable leaves a Tmpfs, Bind or Overlay writable.
	Writable bool

	// Optional skips a mount whose Source is missing or out of reach.
	Optional bool

	// IsFile says that a Bind or a Mask is of a file. Only in /proc must a file say so.
	IsFile bool

	// Resolved says that Source had no links in it, and makes one an error.
	Resolved bool
}

func (op Op) String() string {
	text := op.Kind.String() + " " + op.Target
	switch {
	case op.Kind == Symlink:
		text += " -> " + op.Data
	case op.Source != "" && op.Source != op.Target:
		text += " from " + op.Source
	}
	if op.Size > 0 {
		text += " size=" + strconv.FormatInt(op.Size, 10)
	}
	if op.Writable {
		text += " rw"
	}
	return text
}

// A Plan lists operations in the order in which they happen. The first mounts
// the root itself.
type Plan []Op

func (p Plan) String() string {
	var text strings.Builder
	for _, op := range p {
		text.WriteString(op.String() + "\n")
	}
	return text.String()
}

// Within reports whether the clean path is dir or lies beneath it.
func Within(path, dir string) bool {
	rest, ok := strings.CutPrefix(path, dir)
	return ok && (rest == "" || rest[0] == '/' || dir == "/")
}
