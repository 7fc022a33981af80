//go:build unix

// Package treestore keeps immutable directory trees under names. Images and
// snapshots are each one such store:
//
//	trees/ID/            a tree; it is complete once it has a meta.json
//	trees/ID/meta.json   its version, size and the caller's own data
//	names/NAME           a link to ../trees/ID
//
// A tree lives while it has a name, a process holds it open (a shared flock),
// or it is pinned (a hard link to its meta.json). Anything else is garbage,
// which covers both removal while in use and whatever a crash leaves behind.
package treestore

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	version  = 1
	metaFile = "meta.json"
)

// A Store is the directory of one store, which need not exist yet.
type Store string

// Meta describes a tree.
type Meta struct {
	Version int             `json:"version"`
	ID      string          `json:"id"`
	Created time.Time       `json:"created"`
	Size    int64           `json:"size"`
	Data    json.RawMessage `json:"data"`
}

// A Tree is held open, and so kept, until it is closed.
type Tree struct {
	Meta
	store Store
	name  string // that it was opened by
	lock  *os.File
}

func (s Store) path(elem ...string) string {
	return filepath.Join(string(s), filepath.Join(elem...))
}

// Names may hold slashes, and never a plus sign.
func (s Store) link(name string) string {
	return s.path("names", strings.ReplaceAll(name, "/", "+"))
}

// Path returns the tree's directory joined with elem.
func (t *Tree) Path(elem ...string) string {
	return t.store.path("trees", t.ID, filepath.Join(elem...))
}

// Release is like Close. If the tree was opened by a pin, or by a name that it
// has lost since, it also removes the tree unless something else keeps it.
func (t *Tree) Release() error {
	err := t.Close()
	if target, _ := os.Readlink(t.store.link(t.name)); filepath.Base(target) != t.ID {
		err = errors.Join(err, t.store.collect(t.ID))
	}
	return err
}

// Close lets go of the tree.
func (t *Tree) Close() error {
	// A child that is between fork and exec shares the lock.
	_ = unix.Flock(int(t.lock.Fd()), unix.LOCK_UN)
	return t.lock.Close()
}

// Open opens the tree of a name. If there is none, the error is [fs.ErrNotExist].
func (s Store) Open(name string) (*Tree, error) {
	target, err := os.Readlink(s.link(name))
	if err != nil {
		return nil, err
	}
	tree, err := s.OpenID(filepath.Base(target))
	if err == nil {
		tree.name = name
	}
	return tree, err
}

// OpenID opens a tree, named or not.
func (s Store) OpenID(id string) (*Tree, error) {
	tree, err := s.hold(id, unix.LOCK_SH)
	if err != nil {
		return nil, err
	}
	meta, err := readMeta(tree.Path(metaFile))
	if err != nil {
		tree.Close()
		return nil, err
	}
	meta.ID = id
	tree.Meta = meta
	return tree, nil
}

func (s Store) hold(id string, how int) (*Tree, error) {
	tree := &Tree{Meta: Meta{ID: id}, store: s}
	fd, err := unix.Open(tree.Path(), unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: tree.Path(), Err: err}
	}
	tree.lock = os.NewFile(uintptr(fd), tree.Path())
	if err := unix.Flock(fd, how); err != nil {
		tree.lock.Close()
		return nil, &fs.PathError{Op: "lock", Path: tree.Path(), Err: err}
	}
	return tree, nil
}

func readMeta(path string) (meta Meta, err error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return meta, err
	}
	if err := json.Unmarshal(data, &meta); err != nil {
		return meta, fmt.Errorf("%s is damaged: %w", path, err)
	}
	if meta.Version != version {
		return meta, fmt.Errorf("%s has format version %d, and this nsbox reads version %d", path, meta.Version, version)
	}
	return meta, nil
}

// Pin keeps the tree for as long as a new file at path exists. That must be on
// the store's file system.
func (t *Tree) Pin(path string) error { return os.Link(t.Path(metaFile), path) }

// OpenPin opens the tree that is pinned at path.
func (s Store) OpenPin(path string) (*Tree, error) {
	meta, err := readMeta(path)
	if err != nil {
		return nil, err
	}
	return s.OpenID(meta.ID)
}

// An Entry is a name and its tree.
type Entry struct {
	Name string
	Meta
}

// List returns the entries in order of name.
func (s Store) List() ([]Entry, error) {
	links, err := os.ReadDir(s.path("names"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var entries []Entry
	for _, link := range links {
		meta, err := readMeta(s.path("names", link.Name(), metaFile))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		entries = append(entries, Entry{strings.ReplaceAll(link.Name(), "+", "/"), meta})
	}
	return entries, nil
}

// Create makes an empty tree, to be filled and then sealed and named.
func (s Store) Create() (*Tree, error) {
	for _, dir := range []string{"trees", "names"} {
		if err := os.MkdirAll(s.path(dir), 0o700); err != nil {
			return nil, err
		}
	}
	for {
		dir, err := os.MkdirTemp(s.path("trees"), "")
		if err != nil {
			return nil, err
		}
		// Until it is locked, a collection may take it.
		tree, err := s.hold(filepath.Base(dir), unix.LOCK_SH)
		if err == nil {
			if _, err = os.Stat(dir); err == nil {
				return tree, nil
			}
			tree.Close()
		}
		if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
}

// Seal completes a tree whose files have been flushed to disk.
func (t *Tree) Seal(size int64, data any) (err error) {
	t.Version, t.Created, t.Size = version, time.Now().UTC(), size
	if t.Data, err = json.Marshal(data); err != nil {
		return err
	}
	text, err := json.Marshal(t.Meta)
	if err != nil {
		return err
	}
	file, err := os.OpenFile(t.Path(metaFile), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o400)
	if err != nil {
		return err
	}
	_, err = file.Write(text)
	return errors.Join(err, file.Sync(), file.Close(), t.lock.Sync())
}

// Name names a sealed tree. If the name is taken, the error is [fs.ErrExist].
func (t *Tree) Name(name string) error {
	return os.Symlink(filepath.Join("../trees", t.ID), t.store.link(name))
}

// Rename is like Name, and takes the name from any tree that has it.
func (t *Tree) Rename(name string) error {
	scratch, err := os.MkdirTemp(t.Path(), "name")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	link := filepath.Join(scratch, "link")
	if err := os.Symlink(filepath.Join("../trees", t.ID), link); err != nil {
		return err
	}
	return os.Rename(link, t.store.link(name))
}

// Remove removes a name, and its tree if nothing else keeps it.
func (s Store) Remove(name string) error {
	if err := os.Remove(s.link(name)); err != nil {
		return err
	}
	return s.Collect()
}

// Collect removes the trees that nothing keeps.
func (s Store) Collect() error {
	trees, err := os.ReadDir(s.path("trees"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	named, errNames := s.namedIDs()
	if err := errors.Join(err, errNames); err != nil {
		return err
	}
	for _, entry := range trees {
		if !named[entry.Name()] {
			err = errors.Join(err, s.collect(entry.Name()))
		}
	}
	return err
}

func (s Store) collect(id string) error {
	tree, err := s.hold(id, unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) || errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer tree.Close()
	// Names and pins are only added under the lock, so this look is final.
	named, err := s.namedIDs()
	var meta unix.Stat_t
	if err != nil || named[id] || unix.Lstat(tree.Path(metaFile), &meta) == nil && meta.Nlink > 1 {
		return err
	}
	if err := os.Remove(tree.Path(metaFile)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return RemoveAll(tree.Path())
}

func (s Store) namedIDs() (map[string]bool, error) {
	links, err := os.ReadDir(s.path("names"))
	if err != nil {
		return nil, err
	}
	named := map[string]bool{}
	for _, link := range links {
		target, err := os.Readlink(s.path("names", link.Name()))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		named[filepath.Base(target)] = true
	}
	return named, nil
}

// RemoveAll is like [os.RemoveAll] for a tree of the caller's own, whose
// directories may lack the permissions that removal needs.
func RemoveAll(path string) error {
	err := os.RemoveAll(path)
	if !errors.Is(err, fs.ErrPermission) {
		return err
	}
	// From the parent, since a workload may have left a link at path itself.
	parent, errParent := os.OpenRoot(filepath.Dir(path))
	if errParent != nil {
		return err
	}
	defer parent.Close()
	if info, err := parent.Lstat(filepath.Base(path)); err == nil && info.IsDir() {
		unlock(parent, info.Name())
	}
	return os.RemoveAll(path)
}

func unlock(parent *os.Root, name string) {
	if parent.Chmod(name, 0o700) != nil {
		return
	}
	dir, err := parent.OpenRoot(name)
	if err != nil {
		return
	}
	defer dir.Close()
	entries, _ := fs.ReadDir(dir.FS(), ".")
	for _, entry := range entries {
		if entry.IsDir() {
			unlock(dir, entry.Name())
		}
	}
}
