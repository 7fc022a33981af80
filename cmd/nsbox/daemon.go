package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
)

// executeDaemon replaces this process with nsboxd, which holds all that is too
// heavy to link into every sandbox's init.
func executeDaemon(name string, args []string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	daemon, err := exec.LookPath(filepath.Join(filepath.Dir(self), "nsboxd"))
	if err != nil {
		daemon, err = exec.LookPath("nsboxd")
	}
	if err != nil {
		return fmt.Errorf("nsbox %s needs nsboxd, beside nsbox or on PATH; in the source tree, run: go install ./cmd/...", name)
	}
	if err := os.Setenv("NSBOX_PROGRAM", self); err != nil {
		return err
	}
	return fmt.Errorf("execute %s: %w", daemon, syscall.Exec(daemon, append([]string{daemon, name}, args...), os.Environ()))
}
