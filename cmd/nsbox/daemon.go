package main

import (
	"fmt"
	"os"
	"syscall"

	"github.com/nsbox/nsbox/internal/daemon"
)

// executeDaemon replaces this process with nsboxd, which holds all that is too
// heavy to link into every sandbox's init.
func executeDaemon(name string, args []string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	path, err := daemon.Path()
	if err != nil {
		return fmt.Errorf("nsbox %s needs %w", name, err)
	}
	if err := os.Setenv("NSBOX_PROGRAM", self); err != nil {
		return err
	}
	return fmt.Errorf("execute %s: %w", path, syscall.Exec(path, append([]string{path, name}, args...), os.Environ()))
}
