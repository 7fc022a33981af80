//go:build unix

package treestore

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"

	"github.com/nsbox/nsbox/internal/statedir"
)

// A Catalog is a store in the state directory, whose trees are sealed with a
// Data and shown to users as an Info.
type Catalog[Data, Info any] struct {
	Dir      string
	NotFound error
	Describe func(name string, meta Meta, data Data) Info
}

// An Item is one of a catalog's trees, held open.
type Item[Data, Info any] struct {
	Tree *Tree
	Data Data
	Info Info
}

// Store returns the store beneath the catalog.
func (c Catalog[Data, Info]) Store() (Store, error) {
	dir, err := statedir.Path(c.Dir)
	return Store(dir), err
}

// Open opens the tree of a name.
func (c Catalog[Data, Info]) Open(name string) (Item[Data, Info], error) {
	item, err := c.open(Store.Open, name)
	return item, c.missing(name, err)
}

// OpenPin opens the tree that is pinned at path, which has no name.
func (c Catalog[Data, Info]) OpenPin(path string) (Item[Data, Info], error) {
	return c.open(Store.OpenPin, path)
}

func (c Catalog[Data, Info]) open(find func(Store, string) (*Tree, error), key string) (item Item[Data, Info], err error) {
	s, err := c.Store()
	if err == nil {
		item.Tree, err = find(s, key)
	}
	if err != nil {
		return item, err
	}
	if err := json.Unmarshal(item.Tree.Data, &item.Data); err != nil {
		return item, errors.Join(err, item.Tree.Close())
	}
	item.Info = c.Describe(item.Tree.name, item.Tree.Meta, item.Data)
	return item, nil
}

// List describes the trees in order of name.
func (c Catalog[Data, Info]) List() ([]Info, error) {
	s, err := c.Store()
	if err != nil {
		return nil, err
	}
	entries, err := s.List()
	infos := make([]Info, len(entries))
	for i, entry := range entries {
		var data Data
		if err := json.Unmarshal(entry.Data, &data); err != nil {
			return nil, err
		}
		infos[i] = c.Describe(entry.Name, entry.Meta, data)
	}
	return infos, err
}

// Remove removes a name, and its tree if nothing else keeps it.
func (c Catalog[Data, Info]) Remove(name string) error {
	s, err := c.Store()
	if err != nil {
		return err
	}
	return c.missing(name, s.Remove(name))
}

func (c Catalog[Data, Info]) missing(name string, err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: %s", c.NotFound, name)
	}
	return err
}
