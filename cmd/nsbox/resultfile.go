package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// namesStream reports whether path is one such as /dev/stdout. Those in /dev/shm are files.
func namesStream(path string) bool {
	return path == "-" || slices.Contains([]string{"/dev", "/dev/fd", "/dev/pts", "/proc/self/fd"}, filepath.Dir(path))
}

// openResult refuses a link, which an earlier workload may have planted, except
// for the system's own such as /dev/stdout.
func openResult(path string, config nsbox.Config) (*os.File, error) {
	if file := inherited(path, 1); file != nil {
		return file, nil
	}
	if namesStream(path) {
		return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o666)
	}
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file; remove it or name another", path)
	}
	return config.CreateOnHost(path)
}

// configOf returns the config of a detached sandbox.
func configOf(reference string) (nsbox.Config, error) {
	box, err := nsbox.Fetch(reference)
	if err != nil {
		return nsbox.Config{}, err
	}
	return box.Config()
}

func writeResult(file *os.File, result *nsbox.Result) error {
	// In the workspace, the workload may have written to the file or put its own there.
	if opened, err := file.Stat(); err == nil && opened.Mode().IsRegular() && !namesStream(file.Name()) {
		if current, err := os.Lstat(file.Name()); err != nil || !os.SameFile(opened, current) {
			return fmt.Errorf("%s was replaced during the run; keep it outside the workspace", file.Name())
		}
		if err := file.Truncate(0); err != nil {
			return err
		}
	}
	return json.NewEncoder(file).Encode(result)
}
