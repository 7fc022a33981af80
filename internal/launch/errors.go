// Package launch is the owner's side of a sandbox's init: it starts that
// process, gives it an identity, and speaks the protocol of package reexec.
package launch

import (
	"errors"
	"io"
)

// ErrGone means that init has ended, and the sandbox with it.
var ErrGone = errors.New("the sandbox has ended")

// An Error names the step that failed, here or in init.
type Error struct {
	Step string
	Path string
	Err  error
}

func (e *Error) Error() string {
	text := e.Step
	if e.Path != "" {
		text += " " + e.Path
	}
	return text + ": " + e.Err.Error()
}

func (e *Error) Unwrap() error { return e.Err }

// The steps of starting init that fail where a host forbids user namespaces.
const (
	StepNamespaces = "create namespaces"
	StepMapUser    = "map the sandbox's user"
)

func goneAtEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return ErrGone
	}
	return err
}
