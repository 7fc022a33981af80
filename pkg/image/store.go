//go:build unix

package image

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"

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

func catalog() treestore.Catalog[Config, Info] {
	return treestore.Catalog[Config, Info]{Dir: "images", NotFound: ErrNotFound, Describe: describe}
}

func describe(reference string, meta treestore.Meta, config Config) Info {
	return Info{Reference: reference, Config: config, Size: meta.Size, Stored: meta.Created}
}

func opened(item treestore.Item[Config, Info], err error) (*Image, error) {
	if err != nil {
		return nil, err
	}
	return &Image{item.Info, item.Tree}, nil
}

// Open opens a stored image.
func Open(reference string) (*Image, error) {
	name, err := Normalize(reference)
	if err != nil {
		return nil, err
	}
	image, err := opened(catalog().Open(name))
	if errors.Is(err, ErrNotFound) {
		err = fmt.Errorf("%w: %s; get it with: nsbox image pull %[2]s", ErrNotFound, reference)
	}
	return image, err
}

// OpenPin opens the image that is pinned at path. Its Reference is empty.
func OpenPin(path string) (*Image, error) { return opened(catalog().OpenPin(path)) }

// List returns the stored images in order of reference.
func List() ([]Info, error) { return catalog().List() }

// Remove removes a reference. The files go too, unless another reference or a
// sandbox still uses them.
func Remove(reference string) error {
	name, err := Normalize(reference)
	if err != nil {
		return err
	}
	return catalog().Remove(name)
}

// Scratch makes a directory on the store's file system that is removed by
// release, or by a later collection if the process dies first.
func Scratch() (dir string, release func(), err error) {
	s, err := catalog().Store()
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
	name, err := Normalize(reference)
	if err != nil {
		return Info{}, err
	}
	s, err := catalog().Store()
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
	return describe(name, tree.Meta, config), nil
}

func openByID(s treestore.Store, id string) *treestore.Tree {
	entries, _ := s.List()
	for _, entry := range entries {
		var config Config
		if json.Unmarshal(entry.Data, &config) == nil && config.ID == id {
			tree, _ := s.OpenID(entry.ID)
			return tree
		}
	}
	return nil
}
