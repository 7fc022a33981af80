// Package snapshot keeps copies of a sandbox's files under names. A snapshot
// never changes, and does not depend on the directory or image that it came from.
//
// Beside its meta.json, a snapshot's directory holds one plain tree for each
// [Part] that the sandbox had.
package snapshot

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"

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
	Created time.Time `json:"created"`

	// Size leaves out the files that it shares with an image.
	Size int64 `json:"sizeBytes"`

	// Image is the reference of the image that the sandbox ran on, if any.
	Image string `json:"image,omitempty"`
}

// A Part is one of the trees in a snapshot.
type Part string

// The parts of a snapshot.
const (
	Workspace Part = "workspace"
	Home      Part = "home"
	Root      Part = "root" // of a sandbox that ran on an image
)

// Settings are what a sandbox needs to use the files as their maker did.
type Settings struct {
	WorkDir string `json:"workDir"`

	// Image and Config describe the image that Root came from.
	Image  string       `json:"image,omitempty"`
	Config image.Config `json:"config,omitzero"`
}

type contents struct {
	Settings
	Parts []Part `json:"parts"`
}

// A Source is a sandbox's files. Each stack of layers has its topmost first.
type Source struct {
	Settings
	Parts map[Part][]overlay.Layer
}

// A Snapshot stays on disk until it is closed, even if it is removed meanwhile.
type Snapshot struct {
	Info     Info
	Settings Settings

	parts []Part
	tree  *treestore.Tree
}

// Dir returns the directory of a part, or "" if the snapshot has none. Nothing
// may change it.
func (s *Snapshot) Dir(part Part) string {
	if !slices.Contains(s.parts, part) {
		return ""
	}
	return s.tree.Path(string(part))
}

// Pin keeps the snapshot for as long as a new file at path, in the state
// directory, exists.
func (s *Snapshot) Pin(path string) error { return s.tree.Pin(path) }

// Close lets go of the snapshot.
func (s *Snapshot) Close() error { return s.tree.Release() }

func catalog() treestore.Catalog[contents, Info] {
	return treestore.Catalog[contents, Info]{Dir: "snapshots", NotFound: ErrNotFound, Describe: describe}
}

func checkName(name string) error {
	const alnum = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
	if name == "" || len(name) > 128 || !strings.Contains(alnum, name[:1]) || strings.Trim(name, alnum+"_.-") != "" {
		return fmt.Errorf("%w %.200q: use up to 128 letters, digits and _.-, with a letter or digit first", ErrName, name)
	}
	return nil
}

func describe(name string, meta treestore.Meta, c contents) Info {
	return Info{Name: name, Size: meta.Size, Created: meta.Created, Image: c.Image}
}

func opened(item treestore.Item[contents, Info], err error) (*Snapshot, error) {
	if err != nil {
		return nil, err
	}
	return &Snapshot{item.Info, item.Data.Settings, item.Data.Parts, item.Tree}, nil
}

// Create copies a sandbox's files to a new snapshot, which appears whole or not
// at all.
func Create(ctx context.Context, name string, src Source) (Info, error) {
	if err := checkName(name); err != nil {
		return Info{}, err
	}
	s, err := catalog().Store()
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
	if err := treestore.Fill(ctx, tree.Path(), func(ctx context.Context) error { return fill(ctx, tree, src) }); err != nil {
		return Info{}, fmt.Errorf("snapshot %s: %w", name, err)
	}
	if err := tree.Name(name); errors.Is(err, fs.ErrExist) {
		return Info{}, taken
	} else if err != nil {
		return Info{}, err
	}
	return describe(name, tree.Meta, contents{Settings: src.Settings}), nil
}

func fill(ctx context.Context, tree *treestore.Tree, src Source) error {
	c := contents{Settings: src.Settings}
	var total int64
	for _, part := range []Part{Workspace, Home, Root} {
		if len(src.Parts[part]) == 0 {
			continue
		}
		size, err := overlay.Flatten(ctx, tree.Path(string(part)), src.Parts[part]...)
		if err != nil {
			return err
		}
		// An empty home would cost each start an overlay.
		if part != Home || os.Remove(tree.Path(string(part))) != nil {
			c.Parts, total = append(c.Parts, part), total+size
		}
	}
	return tree.Seal(total, c)
}

// Open opens a snapshot.
func Open(name string) (*Snapshot, error) {
	if err := checkName(name); err != nil {
		return nil, err
	}
	return opened(catalog().Open(name))
}

// OpenPin opens the snapshot that is pinned at path. It has no Name.
func OpenPin(path string) (*Snapshot, error) { return opened(catalog().OpenPin(path)) }

// List returns the snapshots in order of name.
func List() ([]Info, error) { return catalog().List() }

// Remove removes a snapshot. Sandboxes that started from it keep their files,
// and its space is freed after the last of them.
func Remove(name string) error {
	if err := checkName(name); err != nil {
		return err
	}
	return catalog().Remove(name)
}
