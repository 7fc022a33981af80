// Package statedir locates the private directory where nsbox keeps its state.
package statedir

import (
	"fmt"
	"os"
	"path/filepath"
)

// Path returns the state directory joined with elem, without creating it.
func Path(elem ...string) (string, error) {
	base, err := base()
	if err != nil {
		return "", fmt.Errorf("no state directory: %w; set NSBOX_STATE_DIR", err)
	}
	return filepath.Join(base, filepath.Join(elem...)), nil
}

// Ensure is like Path, and creates the directory for the caller's eyes only.
func Ensure(elem ...string) (string, error) {
	dir, err := Path(elem...)
	if err != nil {
		return "", err
	}
	return dir, os.MkdirAll(dir, 0o700)
}

func base() (string, error) {
	if dir := os.Getenv("NSBOX_STATE_DIR"); dir != "" {
		return filepath.Abs(dir)
	}
	if os.Geteuid() == 0 {
		return "/var/lib/nsbox", nil
	}
	if dir := os.Getenv("XDG_STATE_HOME"); filepath.IsAbs(dir) {
		return filepath.Join(dir, "nsbox"), nil
	}
	home, err := os.UserHomeDir()
	return filepath.Join(home, ".local/state/nsbox"), err
}
