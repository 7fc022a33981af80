//go:build linux && !cgo && libseccomp

package seccomp

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/nsbox/nsbox/internal/daemon"
)

// compilerVersion tells one nsboxd from another without running it.
func compilerVersion() (string, error) {
	path, err := daemon.Path()
	if err != nil {
		return "", fmt.Errorf("compiling it needs %w", err)
	}
	info, err := os.Stat(path)
	if err != nil {
		return "", err
	}
	return fmt.Sprint(info.Size(), info.ModTime().UnixNano()), nil
}

func compileSource(source []byte, _ string) (Filter, error) {
	path, err := daemon.Path()
	if err != nil {
		return nil, err
	}
	child := exec.Command(path, ChildCommand)
	child.Stdin = bytes.NewReader(source)
	filter, err := child.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && len(exit.Stderr) > 0 {
		return nil, errors.New(strings.TrimPrefix(strings.TrimSpace(string(exit.Stderr)), "nsbox: "))
	}
	// An empty filter would be no filter.
	if err == nil && (len(filter) == 0 || len(filter)%instructionSize != 0) {
		return nil, fmt.Errorf("%s returned no filter", path)
	}
	return filter, err
}
