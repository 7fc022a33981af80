//go:build linux

package main

import (
	"os/exec"
	"slices"
)

// The names of the peers' rows, for [Target.Baseline].
const (
	BareName       = "bare"
	BubblewrapName = "bubblewrap"
	CrunName       = "crun"
)

// Bare runs a program with no sandbox.
func Bare(args ...string) Case {
	return Case{Name: BareName, Run: Command(args...)}
}

// Bubblewrap runs a program under the baseline, which has neither limits nor a
// seccomp filter. More options may come before the program.
func Bubblewrap(args ...string) Case {
	if _, err := exec.LookPath("bwrap"); err != nil {
		return Case{Name: BubblewrapName, Unavailable: "bwrap is not installed"}
	}
	return Case{Name: BubblewrapName, Run: Command(BubblewrapArgs(args...)...)}
}

// BubblewrapArgs returns the command line that [Bubblewrap] runs.
func BubblewrapArgs(args ...string) []string {
	return slices.Concat([]string{
		"bwrap", "--unshare-all", "--die-with-parent", "--ro-bind", "/usr", "/usr",
		"--symlink", "usr/bin", "/bin", "--symlink", "usr/lib", "/lib", "--symlink", "usr/lib64", "/lib64",
		"--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp",
	}, args)
}
