// Package snapshot keeps copies of a sandbox's files under names. A snapshot
// never changes, and does not depend on the host directory that it came from.
//
// Beside its meta.json, a snapshot's directory holds:
//
//	workspace/  the whole workspace
//	home/       the whole home directory, unless that was empty
//	root/       with an image, an overlay layer of the changes to its root
//	image       with an image, the pin that keeps it
package snapshot

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/nsbox/nsbox/internal/statedir"
	"github.com/nsbox/nsbox/internal/treestore"
	"github.com/nsbox/nsbox/pkg/image"
	"github.com/nsbox/nsbox/pkg/overlay"
)

// The errors that callers tell apart.
var (
	ErrNotFound = errors.New("no such snapshot")
	ErrExist    = errors.New("snapshot exists already")
	ErrName     = errors.New("bad snapshot name")
)

// Info describes a snapshot.
type Info struct {
	Name    string    `json:"name"`
	Size    int64     `json:"sizeBytes"`
	Created time.Time `json:"created"`

	// Image is the reference of the image that the sandbox ran on, if any.
	Image string `json:"image,omitempty"`
}

type contents struct {
	Image string `json:"image,omitempty"`
	Home  bool   `json:"home,omitempty"`
}

// A Source is a sandbox's files. Each stack of layers has its topmost first.
type Source struct {
	Workspace []overlay.Layer
	Home      []overlay.Layer

	// Root holds the layers above Image, if there is one.
	Root  []overlay.Layer
	Image *image.Image
}

// A Snapshot stays on disk until it is closed, even if it is removed meanwhile.
type Snapshot struct {
	Info
	home bool
	tree *treestore.Tree
}

// Workspace returns the directory of the workspace.
func (s *Snapshot) Workspace() string { return s.tree.Path("workspace") }

// Home returns the home directory, or "" if it was empty.
func (s *Snapshot) Home() string {
	if !s.home {
		return ""
	}
	return s.tree.Path("home")
}

// Root returns the layer to put over the image, or "" if there is none.
func (s *Snapshot) Root() string {
	if s.Image == "" {
		return ""
	}
	return s.tree.Path("root")
}

// OpenImage opens the very image that the snapshot was taken on, whatever its
// reference means now.
func (s *Snapshot) OpenImage() (*image.Image, error) {
	opened, err := image.OpenPin(s.tree.Path("image"))
	if err != nil {
		return nil, fmt.Errorf("image %s of snapshot %s: %w", s.Image, s.Name, err)
	}
	opened.Reference = s.Image
	return opened, nil
}

// Pin keeps the snapshot for as long as a new file at path, in the state
// directory, exists.
func (s *Snapshot) Pin(path string) error { return s.tree.Pin(path) }

// Close lets go of the snapshot.
func (s *Snapshot) Close() error { return s.tree.Close() }

func store() (treestore.Store, error) {
	dir, err := statedir.Path("snapshots")
	return treestore.Store(dir), err
}

func locate(name string) (treestore.Store, error) {
	const alnum = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
	if name == "" || len(name) > 128 || !strings.Contains(alnum, name[:1]) || strings.Trim(name, alnum+"_.-") != "" {
		return "", fmt.Errorf("%w %.200q: use up to 128 letters, digits and _.-, with a letter or digit first", ErrName, name)
	}
	return store()
}

func describe(name string, meta treestore.Meta) (*Snapshot, error) {
	var c contents
	err := json.Unmarshal(meta.Data, &c)
	return &Snapshot{Info: Info{Name: name, Size: meta.Size, Created: meta.Created, Image: c.Image}, home: c.Home}, err
}

func opened(name string, tree *treestore.Tree) (*Snapshot, error) {
	s, err := describe(name, tree.Meta)
	if err != nil {
		tree.Close()
		return nil, err
	}
	s.tree = tree
	return s, nil
}

// Create copies a sandbox's files to a new snapshot, which appears whole or not
// at all.
func Create(ctx context.Context, name string, src Source) (Info, error) {
	s, err := locate(name)
	if err != nil {
		return Info{}, err
	}
	taken := fmt.Errorf("%w: %s", ErrExist, name)
	if tree, err := s.Open(name); err == nil {
		tree.Close()
		return Info{}, taken
	}
	tree, err := s.Create()
	if err != nil {
		return Info{}, err
	}
	defer s.Collect() //nolint:errcheck // The next one tries again.
	defer tree.Close()
	if err := fill(ctx, tree, src); err != nil {
		return Info{}, fmt.Errorf("snapshot %s: %w", name, err)
	}
	if err := tree.Name(name); errors.Is(err, fs.ErrExist) {
		return Info{}, taken
	} else if err != nil {
		return Info{}, err
	}
	created, err := describe(name, tree.Meta)
	return created.Info, err
}

func fill(ctx context.Context, tree *treestore.Tree, src Source) error {
	workspace, err := overlay.Flatten(ctx, tree.Path("workspace"), src.Workspace...)
	if err != nil {
		return err
	}
	home, err := overlay.Flatten(ctx, tree.Path("home"), src.Home...)
	if err != nil {
		return err
	}
	// An empty one would cost each start an overlay.
	c := contents{Home: os.Remove(tree.Path("home")) != nil}
	var root int64
	if src.Image != nil {
		c.Image = src.Image.Reference
		if root, err = overlay.Squash(ctx, tree.Path("root"), src.Root...); err != nil {
			return err
		}
		if err := src.Image.Pin(tree.Path("image")); err != nil {
			return err
		}
	}
	return tree.Seal(workspace+home+root, c)
}

// Open opens a snapshot.
func Open(name string) (*Snapshot, error) {
	s, err := locate(name)
	if err != nil {
		return nil, err
	}
	tree, err := s.Open(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w: %s", ErrNotFound, name)
	} else if err != nil {
		return nil, err
	}
	return opened(name, tree)
}

// OpenPin opens the snapshot that is pinned at path. It has no Name.
func OpenPin(path string) (*Snapshot, error) {
	s, err := store()
	if err != nil {
		return nil, err
	}
	tree, err := s.OpenPin(path)
	if err != nil {
		return nil, err
	}
	return opened("", tree)
}

// List returns the snapshots in order of name.
func List() ([]Info, error) {
	s, err := store()
	if err != nil {
		return nil, err
	}
	entries, err := s.List()
	infos := make([]Info, len(entries))
	for i, entry := range entries {
		found, err := describe(entry.Name, entry.Meta)
		if err != nil {
			return nil, err
		}
		infos[i] = found.Info
	}
	return infos, err
}

// Remove removes a snapshot. Sandboxes that started from it keep their files,
// and its space is freed after the last of them.
func Remove(name string) error {
	s, err := locate(name)
	if err != nil {
		return err
	}
	if err := s.Remove(name); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: %s", ErrNotFound, name)
	} else if err != nil {
		return err
	}
	return image.Collect()
}

// Collect frees the space of removed snapshots, and then of removed images,
// that are no longer in use.
func Collect() error {
	s, err := store()
	if err != nil {
		return err
	}
	return errors.Join(s.Collect(), image.Collect())
}
