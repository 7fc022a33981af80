//go:build !linux && !darwin

package nsbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"

	"github.com/nsbox/nsbox/internal/reexec"
)

type platform struct{}

var errNoSandbox = fmt.Errorf("nsbox has no sandbox for %s: %w", runtime.GOOS, errors.ErrUnsupported)

// SetInitProgram has no meaning on this system.
func SetInitProgram(string) error { return errNoSandbox }

// Usage has no meaning on this system.
func (*Sandbox) Usage() (Usage, error) { return Usage{}, errNoSandbox }

func (*Sandbox) build(context.Context, Limits) error { return errNoSandbox }
func (*Sandbox) changeLimits(_, _ Limits) error      { return errNoSandbox }
func (*Sandbox) start(*Cmd) (process, error)         { return nil, errNoSandbox }
func (*Sandbox) endProcesses()                       {}
func (*Sandbox) stop()                               {}
func (*Sandbox) isEmpty() bool                       { return false }
func (*Sandbox) alive() bool                         { return false }

func (*Sandbox) openFile(string, int, fs.FileMode) (*os.File, error) { return nil, errNoSandbox }
func (*Sandbox) stat(string, bool) (fs.FileInfo, error)              { return nil, errNoSandbox }
func (*Sandbox) readlink(string) (string, error)                     { return "", errNoSandbox }
func (*Sandbox) changeFile(reexec.Call) error                        { return errNoSandbox }
