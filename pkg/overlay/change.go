// Package overlay reads what a workload wrote to the upper layer of an overlay
// mount: it lists the changes, prints them as a patch, applies them to the
// directory beneath, and copies layers to disk.
//
// A layer is hostile and may change while it is read. Every step is relative
// to a descriptor, follows no link, crosses no mount and opens no special file.
// Work is proportional to the upper layer and to what it deletes, never to the
// rest of the tree.
//
// Layers are in the kernel's format for mounts with the userxattr option: a
// deletion is a character device 0:0, and a directory that hides the one
// beneath it has user.overlay.opaque set.
package overlay

import (
	"fmt"
	"io/fs"
	"strconv"
	"strings"
)

// MaxPath is the length in bytes of the longest path that is carried over.
const MaxPath = 3800

// A Kind says what happened to a path.
type Kind string

// The kinds of change. A file that became a directory, or the reverse, is one
// deletion and one addition.
const (
	Added   Kind = "added"
	Changed Kind = "changed"
	Deleted Kind = "deleted"
)

// A Type is a type of file.
type Type string

// The types of file.
const (
	File    Type = "file"
	Dir     Type = "dir"
	Symlink Type = "symlink"
	Special Type = "special"
)

// A Hold is the reason why a commit leaves a change out.
type Hold string

// The reasons to leave a change out. Only HoldGit can be overridden.
const (
	HoldGit     Hold = "git"     // git would run it, or take orders from it
	HoldSpecial Hold = "special" // a socket, FIFO or device
	HoldMount   Hold = "mount"   // the host has something mounted there
	HoldPath    Hold = "path"    // longer than MaxPath, or a name that commits reserve
)

// A Change is one difference between a workspace and the directory beneath it.
type Change struct {
	// Path is relative to the workspace, and chosen by the workload: it may
	// hold any byte but NUL.
	Path string `json:"path"`
	Kind Kind   `json:"kind"`

	// Type, Mode and Size describe the new file, or the deleted one. Mode holds
	// the nine permission bits only.
	Type Type        `json:"type"`
	Mode fs.FileMode `json:"mode"`
	Size int64       `json:"size"`

	// Conflict is set if the host changed the same path meanwhile.
	Conflict bool `json:"conflict,omitempty"`

	// Held is empty unless a commit leaves the change out.
	Held Hold `json:"held,omitempty"`

	old version // what the directory beneath had
}

// A version identifies one state of a file.
type version struct {
	mode  uint32 // zero if there is no file
	inode uint64
	size  int64
	mtime int64
}

// String describes the change in one line that is safe to print.
func (c Change) String() string {
	name := c.Path
	if c.Type == Dir {
		name += "/"
	}
	line := fmt.Sprintf("%-7s %s", c.Kind, printable(name))
	if c.Conflict {
		line += "  (conflict: the host changed it too)"
	}
	if c.Held != "" {
		line += "  (left out: " + c.Held.explain() + ")"
	}
	return line
}

func (h Hold) explain() string {
	switch h {
	case HoldGit:
		return "git hook or configuration"
	case HoldSpecial:
		return "special file"
	case HoldMount:
		return "mount point on the host"
	default:
		return "path too long or reserved"
	}
}

func printable(name string) string {
	if quoted := strconv.Quote(name); quoted[1:len(quoted)-1] != name {
		return quoted
	}
	return name
}

// CommitOptions adjust a commit. The zero value is the safe one.
type CommitOptions struct {
	// Git also applies changes to git's hooks and configuration, which then run
	// on the host the next time that git is used there.
	Git bool `json:"git,omitempty"`

	// Force overwrites what the host changed meanwhile.
	Force bool `json:"force,omitempty"`
}

// A Report says what a commit did.
type Report struct {
	Applied []Change `json:"applied"`
	Held    []Change `json:"held"`
}

// A ConflictError lists the paths that both the host and the workload changed.
type ConflictError struct {
	Paths []string
}

func (e *ConflictError) Error() string {
	const most = 10
	var names []string
	for _, name := range e.Paths[:min(most, len(e.Paths))] {
		names = append(names, printable(name))
	}
	if more := len(e.Paths) - most; more > 0 {
		names = append(names, fmt.Sprintf("and %d more", more))
	}
	return "changed on the host since the sandbox started: " + strings.Join(names, ", ")
}
