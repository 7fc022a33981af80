// Package daemon finds nsboxd, which holds all that is too heavy to link into
// every sandbox's init.
package daemon

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
)

// ErrMissing reads as the object of "needs".
var ErrMissing = errors.New("nsboxd, beside nsbox or on PATH; in the source tree, run: go install ./cmd/...") //nolint:staticcheck // the dots are part of the command

// Path returns the nsboxd beside the running program, or else the one on PATH.
func Path() (string, error) {
	if self, err := os.Executable(); err == nil {
		if path, err := exec.LookPath(filepath.Join(filepath.Dir(self), "nsboxd")); err == nil {
			return path, nil
		}
	}
	if path, err := exec.LookPath("nsboxd"); err == nil {
		return path, nil
	}
	return "", ErrMissing
}
