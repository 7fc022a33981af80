package nsbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"time"
)

// An Entry describes a file.
type Entry struct {
	// Path leads to it from where the caller's own name did.
	Path string `json:"path"`
	Name string `json:"name"`

	// Type is "file", "dir", "symlink" or "special".
	Type string `json:"type"`
	Size int64  `json:"size"`

	// Mode holds the permission bits in octal, such as "644".
	Mode     string    `json:"mode"`
	Modified time.Time `json:"modified"`

	// Target is a link's.
	Target string `json:"target,omitempty"`
}

// Describe describes a file, or the link itself if it is one.
func (s *Sandbox) Describe(name string) (Entry, error) {
	info, err := s.Lstat(name)
	if err != nil {
		return Entry{}, err
	}
	return s.entry(name, info), nil
}

func (s *Sandbox) entry(name string, info fs.FileInfo) Entry {
	e := Entry{
		Path: name, Name: info.Name(), Type: "special", Size: info.Size(),
		Mode: fmt.Sprintf("%03o", info.Mode().Perm()), Modified: info.ModTime(),
	}
	// The workload can set a time that JSON has no form for.
	const lastYear = 9998
	if year := e.Modified.Year(); year < 1 || year > lastYear {
		e.Modified = time.Time{}
	}
	switch info.Mode().Type() {
	case 0:
		e.Type = "file"
	case fs.ModeDir:
		e.Type = "dir"
	case fs.ModeSymlink:
		e.Type = "symlink"
		e.Target, _ = s.Readlink(name) // it may be gone by now
	}
	return e
}

// A WalkFunc is called with a file's path and its description. For a directory
// that cannot be read it is called a second time, with err. It may return
// [fs.SkipDir] for a directory, and [fs.SkipAll].
type WalkFunc func(name string, info fs.FileInfo, err error) error

// Walk visits root and all beneath it, each directory before its content. It
// follows a link only if that is root. Names come in order, unless a directory
// has more than 100,000.
func (s *Sandbox) Walk(ctx context.Context, root string, visit WalkFunc) error {
	info, err := s.Stat(root)
	if err != nil {
		return err
	}
	if err := walk(ctx, s.Open, cmp.Or(root, "."), info, visit); !errors.Is(err, fs.SkipAll) {
		return err
	}
	return nil
}

func walk(ctx context.Context, open func(string) (*File, error), name string, info fs.FileInfo, visit WalkFunc) error {
	const batch = 100_000
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err := visit(name, info, nil); err != nil || !info.IsDir() {
		return unlessSkipped(err)
	}
	dir, err := open(name)
	if err != nil {
		return unlessSkipped(visit(name, info, err))
	}
	defer func() { _ = dir.Close() }()
	// A link may have taken the directory's place.
	if opened, err := dir.Stat(); err != nil || !os.SameFile(opened, info) {
		return unlessSkipped(visit(name, info, cmp.Or(err, pathError("open", name, errReplaced))))
	}
	for {
		children, err := dir.file.Readdir(batch)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return unlessSkipped(visit(name, info, err))
		}
		slices.SortFunc(children, func(a, b fs.FileInfo) int { return strings.Compare(a.Name(), b.Name()) })
		for _, child := range children {
			if err := walk(ctx, open, childPath(name, child.Name()), child, visit); err != nil {
				return err
			}
		}
	}
}

var errReplaced = errors.New("it was replaced while it was being read")

func unlessSkipped(err error) error {
	if errors.Is(err, fs.SkipDir) {
		return nil
	}
	return err
}

// childPath does not clean dir, since ".." after a link means something else.
func childPath(dir, name string) string {
	if dir == "." || dir == "" {
		return name
	}
	return strings.TrimRight(dir, "/") + "/" + name
}

// relativePath undoes childPath, at any depth. For root itself it is empty.
func relativePath(root, name string) string {
	if name == cmp.Or(root, ".") {
		return ""
	}
	return name[len(childPath(root, "")):]
}

// walkVisible is Walk for a reader who wants what can be had. It passes over
// what is unreadable, and does not enter /proc and /sys from above.
func (s *Sandbox) walkVisible(ctx context.Context, root string, hidden bool, visit func(name, relative string, info fs.FileInfo) error) error {
	return s.Walk(ctx, root, func(name string, info fs.FileInfo, err error) error {
		relative := relativePath(root, name)
		switch {
		case err != nil && (relative == "" || errors.Is(err, ErrClosed)):
			return err
		case err != nil, relative != "" && !hidden && strings.HasPrefix(info.Name(), "."):
			return fs.SkipDir
		}
		err = visit(name, relative, info)
		if err == nil && relative != "" && info.IsDir() && slices.Contains([]string{"/proc", "/sys"}, path.Clean(s.resolve(name))) {
			return fs.SkipDir
		}
		return err
	})
}

// DefaultMaxResults bounds a [Listing] or [Findings] whose options give no Max.
const DefaultMaxResults = 10_000

// ListOptions say what [Sandbox.List] lists.
type ListOptions struct {
	// Depth is how many levels to list. Zero means one, and [Unlimited] all.
	Depth int

	// Glob keeps only the names that match, such as *.go or *.{js,ts}. With a
	// slash it is matched against the path from the directory, and ** stands for
	// any number of directories.
	Glob string

	// Hidden includes the names that begin with a dot.
	Hidden bool

	// Max bounds the entries. Zero means [DefaultMaxResults].
	Max int
}

// A Listing holds entries in the order of [Sandbox.Walk].
type Listing struct {
	Entries   []Entry `json:"entries"`
	Truncated bool    `json:"truncated"`
}

// List lists a directory, or finds files beneath it by name. For a file, it
// lists that file.
func (s *Sandbox) List(ctx context.Context, dir string, options ListOptions) (Listing, error) {
	glob, err := compileGlob(options.Glob)
	if err != nil {
		return Listing{}, err
	}
	if options.Max < 0 {
		return Listing{}, invalid("listing", "its limit must not be negative")
	}
	listing := Listing{Entries: []Entry{}}
	err = s.walkVisible(ctx, dir, options.Hidden || glob.wantsHidden(), func(name, relative string, info fs.FileInfo) error {
		if relative == "" && info.IsDir() {
			return nil
		}
		if glob.match(cmp.Or(relative, info.Name())) {
			if listing.Truncated = len(listing.Entries) == cmp.Or(options.Max, DefaultMaxResults); listing.Truncated {
				return fs.SkipAll
			}
			listing.Entries = append(listing.Entries, s.entry(name, info))
		}
		if options.Depth >= 0 && strings.Count(relative, "/")+1 >= options.Depth {
			return fs.SkipDir
		}
		return nil
	})
	return listing, err
}
