//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// A Bench is what a suite measures and reports through.
type Bench struct {
	// Context ends when the user interrupts the run.
	Context context.Context

	// Quick asks for a short, rough run.
	Quick bool

	dir      string
	out      io.Writer
	cleanups []func()
	charted  []table
	missed   int
}

// newBench makes a scratch directory, and points nsbox at it for its state and,
// unless $NSBOX_BIN_DIR names others, for freshly built binaries.
func newBench(ctx context.Context, quick bool) (*Bench, error) {
	dir, err := os.MkdirTemp("", "nsbox-bench-")
	if err != nil {
		return nil, err
	}
	err = errors.Join(os.Chmod(dir, 0o755), os.Setenv("NSBOX_STATE_DIR", filepath.Join(dir, "state")))
	if err == nil && os.Getenv("NSBOX_BIN_DIR") == "" {
		err = buildBinaries(ctx, filepath.Join(dir, "bin"))
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	return &Bench{Context: ctx, Quick: quick, dir: dir, out: os.Stdout}, nil
}

func buildBinaries(ctx context.Context, dir string) error {
	build := exec.CommandContext(ctx, "go", "build", "-o", dir+"/", "github.com/nsbox/nsbox/cmd/...")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		return fmt.Errorf("go build: %w: %s", err, out)
	}
	return os.Setenv("NSBOX_BIN_DIR", dir)
}

func (b *Bench) runSuite(suite Suite) error {
	defer func() {
		for _, cleanup := range slices.Backward(b.cleanups) {
			cleanup()
		}
		b.cleanups = nil
	}()
	return suite.Run(b)
}

// Cleanup arranges for do to run when the suite ends.
func (b *Bench) Cleanup(do func()) { b.cleanups = append(b.cleanups, do) }

// TempDir returns a new directory that is removed when the run ends.
func (b *Bench) TempDir() (string, error) { return os.MkdirTemp(b.dir, "") }

// Binary returns the path of "nsbox" or "nsboxd".
func (b *Bench) Binary(name string) string { return filepath.Join(os.Getenv("NSBOX_BIN_DIR"), name) }

// Scale returns n, or about a tenth of it in a quick run.
func (b *Bench) Scale(n int) int {
	if b.Quick {
		return min(n, max(n/10, 3))
	}
	return n
}

// Command returns a function that runs a program, for [Case.Run].
func Command(args ...string) func() error {
	return func() error {
		// A pipe would add its goroutine's cost to every sample.
		fd, err := unix.MemfdCreate("stderr", unix.MFD_CLOEXEC)
		if err != nil {
			return err
		}
		stderr := os.NewFile(uintptr(fd), "stderr")
		defer stderr.Close()
		cmd := exec.Command(args[0], args[1:]...)
		cmd.Env, cmd.Stderr = commandEnv(), stderr
		if err := cmd.Run(); err != nil {
			message, _ := io.ReadAll(io.NewSectionReader(stderr, 0, 4096))
			return fmt.Errorf("%s: %w: %s", args[0], err, bytes.TrimSpace(message))
		}
		return nil
	}
}

// commandEnv keeps variables such as NODE_OPTIONS from slowing those cases that
// would inherit them.
func commandEnv() []string {
	return slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return !strings.HasPrefix(name, "NSBOX_") && !slices.Contains([]string{"PATH", "HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"}, name)
	})
}

func describeMachine() string {
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo")
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	model := runtime.GOARCH
	for line := range strings.Lines(string(cpuinfo)) {
		if name, value, _ := strings.Cut(line, ":"); strings.TrimSpace(name) == "model name" {
			model = strings.TrimSpace(value)
		}
	}
	return fmt.Sprintf("%d cores (%s), Linux %s, %s, uid %d.",
		runtime.NumCPU(), model, bytes.TrimSpace(release), runtime.Version(), os.Geteuid())
}
