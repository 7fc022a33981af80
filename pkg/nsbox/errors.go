package nsbox

import (
	"errors"
	"io/fs"
	"strconv"
	"strings"
	"unicode"
)

// ErrClosed means that the sandbox or pool has ended.
var ErrClosed = errors.New("the sandbox has ended")

// Exit codes for what is not the command's own end.
const (
	ExitTimeout       = 124 // either time limit
	ExitFailure       = 125 // nsbox itself failed
	ExitNotExecutable = 126
	ExitNotFound      = 127
)

// A SetupError means that nsbox failed, and the command never ran. It wraps
// [errors.ErrUnsupported] where the host lacks a feature.
type SetupError struct {
	Step string
	Path string // may be empty
	Err  error  // often a syscall.Errno

	// Fix, if not empty, says what to do about it.
	Fix string
}

func (e *SetupError) Error() string {
	text := e.Step
	if e.Path != "" {
		text += " " + printable(e.Path)
	}
	text += ": " + e.Err.Error()
	if e.Fix != "" {
		text += "; " + e.Fix
	}
	return text
}

func (e *SetupError) Unwrap() error { return e.Err }

// An ExecError means that the sandbox has no such program, or cannot execute it.
type ExecError struct {
	Name string
	Err  error

	// Detail, if not empty, gives the cause more exactly than Err does.
	Detail string
}

func (e *ExecError) Error() string {
	if e.Detail != "" {
		return "cannot execute " + printable(e.Name) + ": " + e.Detail
	}
	if e.ExitCode() != ExitNotFound {
		return "cannot execute " + printable(e.Name) + ": " + e.Err.Error()
	}
	if strings.Contains(e.Name, "/") {
		return printable(e.Name) + ": not found in the sandbox, which sees only the workspace (-w), volumes and system directories"
	}
	return printable(e.Name) + ": command not found on the sandbox's PATH"
}

func (e *ExecError) Unwrap() error { return e.Err }

// ExitCode is what a shell would give.
func (e *ExecError) ExitCode() int {
	if errors.Is(e.Err, fs.ErrNotExist) {
		return ExitNotFound
	}
	return ExitNotExecutable
}

// An ExitError means that the command ran and did not succeed.
type ExitError struct {
	*Result

	// Stderr holds the command's, if [Cmd.Output] collected it.
	Stderr []byte

	// cause is the context's error, if that ended the command, or else that of a
	// stream which failed.
	cause error
}

func (e *ExitError) Error() string { return e.String() }
func (e *ExitError) Unwrap() error { return e.cause }

// ExitCode returns the exit code that stands for err: 0 for nil, the command's
// for an [ExitError], a shell's for an [ExecError], and otherwise ExitFailure.
func ExitCode(err error) int {
	if exit, ok := errors.AsType[*ExitError](err); ok {
		return exit.ExitCode
	}
	if exec, ok := errors.AsType[*ExecError](err); ok {
		return exec.ExitCode()
	}
	if err != nil {
		return ExitFailure
	}
	return 0
}

// printable quotes text that would break a one-line message.
func printable(text string) string {
	if text == "" || strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return strconv.Quote(text)
	}
	return text
}
