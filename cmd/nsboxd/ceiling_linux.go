package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/spf13/pflag"

	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

// What the servers assume where the operator says nothing.
const (
	defaultTimeout     = 30 * time.Second
	defaultIdleTimeout = time.Hour
)

// readCeiling returns the operator's config, and the bound on calls for where
// that has no timeout.
func readCeiling(flags *config.Flags) (ceiling nsbox.Config, timeout time.Duration, err error) {
	// "unlimited" reads as zero, so only this shows that no timeout was given.
	const unset = nsbox.Unlimited
	ceiling, err = flags.ConfigOver(nsbox.Config{Limits: nsbox.Limits{Timeout: unset}, IdleTimeout: defaultIdleTimeout}, nil)
	if ceiling.Limits.Timeout == unset {
		ceiling.Limits.Timeout, timeout = 0, defaultTimeout
	}
	return ceiling, timeout, err
}

// renamingFlags registers the config's flags, with one under another name.
type renamingFlags struct {
	*pflag.FlagSet
	from, to string
}

func (r renamingFlags) FuncP(name, shorthand, usage string, set func(string) error) {
	if name == r.from {
		name = r.to
	}
	r.FlagSet.FuncP(name, shorthand, usage, set)
}

// useLeanInit makes nsbox each sandbox's init and supervisor. It starts far
// sooner than this program, which serves if there is none.
func useLeanInit() error {
	program := os.Getenv("NSBOX_PROGRAM")
	if program == "" {
		self, err := os.Executable()
		if err != nil {
			return err
		}
		if program, _ = exec.LookPath(filepath.Join(filepath.Dir(self), "nsbox")); program == "" {
			return nil
		}
	}
	if err := nsbox.SetInitProgram(program); err != nil {
		return fmt.Errorf("NSBOX_PROGRAM: %w", err)
	}
	return nil
}
