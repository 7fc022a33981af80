//go:build linux

package server

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/statedir"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

const (
	// instanceLabel marks the sandboxes of an instance. A server sees no others,
	// since they were not made within its ceiling.
	instanceLabel = "nsbox.server"

	instancesDir  = "servers-v1"
	privatePrefix = "private-"
)

// An Instance is a server's identity, which lasts across restarts: a label on
// its sandboxes, and a directory for its own files.
type Instance struct {
	Dir string

	name string

	// held is the directory, locked for as long as a private server lives.
	held *os.File
}

// OpenInstance returns the instance of that name.
func OpenInstance(name string) (*Instance, error) {
	const letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_"
	if name == "" || len(name) > 64 || strings.Trim(name, letters) != "" || strings.HasPrefix(name, privatePrefix) {
		return nil, fmt.Errorf("the instance %.80q needs a name of up to 64 letters, digits, - and _ that does not start with %s", name, privatePrefix)
	}
	dir, err := statedir.Ensure(instancesDir, name)
	return &Instance{Dir: dir, name: name}, err
}

// PrivateInstance returns a new instance that ends with its server.
func PrivateInstance() (*Instance, error) {
	const length = 10
	name := privatePrefix + strings.ToLower(rand.Text()[:length])
	// It gets its name once it is locked, or it could be taken for abandoned.
	unnamed, err := statedir.Ensure(instancesDir, "."+name)
	if err != nil {
		return nil, err
	}
	i := &Instance{Dir: filepath.Join(filepath.Dir(unnamed), name), name: name}
	if i.held, err = lockDirectory(unnamed); err != nil {
		return nil, err
	}
	return i, os.Rename(unnamed, i.Dir)
}

func lockDirectory(path string) (*os.File, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

func (i *Instance) owns(d *nsbox.Detached) bool { return d.Labels()[instanceLabel] == i.name }

func (i *Instance) query(name string) (own []*nsbox.Detached, err error) {
	all, err := nsbox.Query(name)
	for _, d := range all {
		if i.owns(d) {
			own = append(own, d)
		}
	}
	return own, err
}

// Close removes a private instance with its sandboxes, and leaves any other as it is.
func (i *Instance) Close() error {
	if i.held == nil {
		return nil
	}
	defer i.held.Close()
	own, err := i.query("")
	for _, d := range own {
		err = errors.Join(err, destroy(context.Background(), d))
	}
	if err != nil {
		return err
	}
	return os.RemoveAll(i.Dir)
}

func destroy(ctx context.Context, d *nsbox.Detached) error {
	err := d.Destroy(ctx)
	if errors.Is(err, nsbox.ErrNotFound) {
		return nil
	}
	return err
}

// closeAbandoned cleans up after the private servers that were killed.
func (i *Instance) closeAbandoned() error {
	parent := filepath.Dir(i.Dir)
	entries, err := os.ReadDir(parent)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), privatePrefix) {
			continue
		}
		other := &Instance{Dir: filepath.Join(parent, entry.Name()), name: entry.Name()}
		if other.held, _ = lockDirectory(other.Dir); other.held != nil {
			err = errors.Join(err, other.Close())
		}
	}
	return err
}
