//go:build unix

package image

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/nsbox/nsbox/internal/statedir"
	"github.com/nsbox/nsbox/internal/treestore"
)

// ErrNotFound means that the store has no image of that name.
var ErrNotFound = errors.New("no such image")

// Config is what an image says about itself.
type Config struct {
	// ID is the digest of the image's configuration, which covers its layers.
	ID string `json:"id"`

	Env        []string `json:"env,omitempty"`
	Entrypoint []string `json:"entrypoint,omitempty"`
	Cmd        []string `json:"cmd,omitempty"`
	WorkingDir string   `json:"workingDir,omitempty"`
}

// Info describes a stored image.
type Info struct {
	Reference string `json:"reference"`
	Config
	Size   int64     `json:"sizeBytes"`
	Stored time.Time `json:"stored"`
}

// An Image is an unpacked image, which stays on disk until it is closed even if
// it is removed or replaced meanwhile.
type Image struct {
	Info
	tree *treestore.Tree
}

// Root returns the directory of the root file system. Nothing may change it.
func (i *Image) Root() string { return i.tree.Path("root") }

// Close lets go of the image.
func (i *Image) Close() error { return i.tree.Release() }

// Pin keeps the image for as long as a new file at path, in the state
// directory, exists.
func (i *Image) Pin(path string) error { return i.tree.Pin(path) }

func store() (treestore.Store, error) {
	dir, err := statedir.Path("images")
	return treestore.Store(dir), err
}

func locate(reference string) (treestore.Store, string, error) {
	name, errName := Normalize(reference)
	s, err := store()
	return s, name, errors.Join(errName, err)
}

func describe(reference string, meta treestore.Meta) (Info, error) {
	info := Info{Reference: reference, Size: meta.Size, Stored: meta.Created}
	return info, json.Unmarshal(meta.Data, &info.Config)
}

func opened(reference string, tree *treestore.Tree) (*Image, error) {
	info, err := describe(reference, tree.Meta)
	if err != nil {
		tree.Close()
		return nil, err
	}
	return &Image{info, tree}, nil
}

// Open opens a stored image.
func Open(reference string) (*Image, error) {
	s, name, err := locate(reference)
	if err != nil {
		return nil, err
	}
	tree, err := s.Open(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w: %s; get it with: nsbox image pull %[2]s", ErrNotFound, reference)
	} else if err != nil {
		return nil, err
	}
	return opened(name, tree)
}

// OpenPin opens the image that is pinned at path. Its Reference is empty.
func OpenPin(path string) (*Image, error) {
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

// List returns the stored images in order of reference.
func List() ([]Info, error) {
	s, err := store()
	if err != nil {
		return nil, err
	}
	entries, err := s.List()
	infos := make([]Info, len(entries))
	for i, entry := range entries {
		if infos[i], err = describe(entry.Name, entry.Meta); err != nil {
			return nil, err
		}
	}
	return infos, err
}

// Remove removes a reference. The files go too, unless another reference or a
// sandbox still uses them.
func Remove(reference string) error {
	s, name, err := locate(reference)
	if err != nil {
		return err
	}
	if err = s.Remove(name); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: %s", ErrNotFound, reference)
	}
	return err
}

// Scratch makes a directory on the store's file system that is removed by
// release, or by a later collection if the process dies first.
func Scratch() (dir string, release func(), err error) {
	s, err := store()
	if err != nil {
		return "", nil, err
	}
	tree, err := s.Create()
	if err != nil {
		return "", nil, err
	}
	return tree.Path(), func() {
		tree.Close()
		_ = s.Collect() // The next one tries again.
	}, nil
}

// Add stores an image under a reference, in place of any other. Unless an image
// with the same ID is stored already, it calls unpack to create the directory
// root, flush it to disk and return its size. The image appears whole or not at all.
func Add(reference string, config Config, unpack func(root string) (int64, error)) (Info, error) {
	s, name, err := locate(reference)
	if err != nil {
		return Info{}, err
	}
	defer s.Collect() //nolint:errcheck // The next one tries again.
	tree := openByID(s, config.ID)
	if tree == nil {
		if tree, err = s.Create(); err != nil {
			return Info{}, err
		}
	}
	defer tree.Close()
	if tree.Data == nil {
		size, err := unpack(tree.Path("root"))
		if err == nil {
			err = tree.Seal(size, config)
		}
		if err != nil {
			return Info{}, err
		}
	}
	if err := tree.Rename(name); err != nil {
		return Info{}, err
	}
	return describe(name, tree.Meta)
}

func openByID(s treestore.Store, id string) *treestore.Tree {
	entries, _ := s.List()
	for _, entry := range entries {
		if info, _ := describe("", entry.Meta); info.ID == id {
			tree, _ := s.OpenID(entry.ID)
			return tree
		}
	}
	return nil
}
