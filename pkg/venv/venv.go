// Package venv caches directories of installed packages, each under a digest of
// all that went into it. A change therefore builds a new one, and no caller can
// alter what another gets.
//
// An entry is built under a temporary name and renamed once it is on disk, so
// an interruption leaves nothing half made. Whoever builds or uses an entry
// holds a shared lock on its directory, which keeps it from being pruned.
package venv

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"syscall"
)

// MaxInputSize bounds the bytes of a project that one venv is built from.
const MaxInputSize = 256 << 20

// CheckName reports whether name can name a venv.
func CheckName(name string) error {
	if name == "" || len(name) > 128 || name[0] == '.' || strings.ContainsAny(name, "/\\\x00\n") {
		return fmt.Errorf("%.130q is not a name for a venv, which is one word and not a path", name)
	}
	return nil
}

// Digest identifies a list of inputs, whose boundaries count.
func Digest(inputs ...string) string {
	hash := sha256.New()
	for _, input := range inputs {
		fmt.Fprintf(hash, "%d:%s", len(input), input)
	}
	return hex.EncodeToString(hash.Sum(nil)[:16])
}

// A Project is a directory that a workload may have written to. No link leads
// out of it, no special file blocks, and reading is bounded.
type Project struct {
	root *os.Root // nil if there is no directory
	read int64
}

// OpenProject opens dir. One that is empty or missing holds no files.
func OpenProject(dir string) (*Project, error) {
	if dir == "" {
		return &Project{}, nil
	}
	root, err := os.OpenRoot(dir)
	if os.IsNotExist(err) {
		err = nil
	}
	return &Project{root: root}, err
}

// Close releases the directory.
func (p *Project) Close() {
	if p.root != nil {
		p.root.Close()
	}
}

// Open opens a regular file or a directory.
func (p *Project) Open(name string) (fs.File, error) {
	if p.root == nil {
		return nil, &fs.PathError{Op: "open", Path: name, Err: fs.ErrNotExist}
	}
	file, err := p.root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() && !info.IsDir() {
		file.Close()
		return nil, fmt.Errorf("%s is not a regular file", name)
	}
	return file, nil
}

// ReadFile reads a file, within what is left of MaxInputSize.
func (p *Project) ReadFile(name string) ([]byte, error) {
	file, err := p.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, MaxInputSize-p.read+1))
	if p.read += int64(len(data)); p.read > MaxInputSize {
		return nil, fmt.Errorf("%s: a venv is built from at most %d MiB of the project's files", name, MaxInputSize>>20)
	}
	return data, err
}
