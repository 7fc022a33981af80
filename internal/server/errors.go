//go:build linux

package server

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"syscall"

	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/image"
	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/overlay"
	"github.com/nsbox/nsbox/pkg/snapshot"
)

// An apiError is the one shape in which a request fails.
type apiError struct {
	status  int
	Code    string   `json:"code"`
	Message string   `json:"message"`
	Paths   []string `json:"paths,omitempty" jsonschema:"in a commit's conflict, what the host changed meanwhile"`
}

func (e *apiError) Error() string { return e.Message }

type errorReply struct {
	Error *apiError `json:"error"`
}

// A kind makes the errors of one code.
type kind func(format string, args ...any) *apiError

func newKind(status int, code string) kind {
	return func(format string, args ...any) *apiError {
		return &apiError{status: status, Code: code, Message: fmt.Sprintf(format, args...)}
	}
}

// statusClientLeft is nginx's. Only logs and metrics ever show it.
const statusClientLeft = 499

var (
	invalid         = newKind(http.StatusBadRequest, "invalid")
	unauthorized    = newKind(http.StatusUnauthorized, "unauthorized")
	denied          = newKind(http.StatusForbidden, "denied")
	notFound        = newKind(http.StatusNotFound, "not_found")
	wrongMethod     = newKind(http.StatusMethodNotAllowed, "method_not_allowed")
	slowRequest     = newKind(http.StatusRequestTimeout, "slow_request")
	conflict        = newKind(http.StatusConflict, "conflict")
	ended           = newKind(http.StatusConflict, "ended")
	tooLarge        = newKind(http.StatusRequestEntityTooLarge, "too_large")
	badRange        = newKind(http.StatusRequestedRangeNotSatisfiable, "invalid")
	commandNotFound = newKind(http.StatusUnprocessableEntity, "command_not_found")
	notExecutable   = newKind(http.StatusUnprocessableEntity, "not_executable")
	busy            = newKind(http.StatusTooManyRequests, "busy")
	clientLeft      = newKind(statusClientLeft, "client_left")
	internal        = newKind(http.StatusInternalServerError, "internal")
	unsupported     = newKind(http.StatusNotImplemented, "unsupported")
	upstream        = newKind(http.StatusBadGateway, "upstream")
	noSpace         = newKind(http.StatusInsufficientStorage, "no_space")

	errDraining = newKind(http.StatusServiceUnavailable, "draining")("the server is stopping")
)

// classify gives any error its status and code.
func classify(err error) *apiError {
	if known, ok := errors.AsType[*apiError](err); ok {
		return known
	}
	failure := kindOf(err)("%s", err)
	if clash, ok := errors.AsType[*overlay.ConflictError](err); ok {
		failure.Paths = clash.Paths
	}
	return failure
}

func kindOf(err error) kind {
	is := func(targets ...error) bool {
		for _, target := range targets {
			if errors.Is(err, target) {
				return true
			}
		}
		return false
	}
	switch {
	case has[*config.DeniedError](err):
		return denied
	case has[*config.Error](err), is(nsbox.ErrInvalid, nsbox.ErrNoOverlay, snapshot.ErrName):
		return invalid
	case has[*nsbox.ExecError](err) && nsbox.ExitCode(err) == nsbox.ExitNotFound:
		return commandNotFound
	case has[*nsbox.ExecError](err):
		return notExecutable
	case is(nsbox.ErrClosed):
		return ended
	case is(nsbox.ErrBusy):
		return busy
	case is(nsbox.ErrNotFound, snapshot.ErrNotFound, image.ErrNotFound):
		return notFound
	case has[*overlay.ConflictError](err), is(snapshot.ErrExist):
		return conflict
	case is(errors.ErrUnsupported):
		return unsupported
	case is(context.Canceled):
		return clientLeft
	case is(syscall.ENOSPC, syscall.EDQUOT):
		return noSpace
	case has[*nsbox.SetupError](err): // its errno is about the host's files
		return internal
	case is(fs.ErrNotExist):
		return notFound
	case is(fs.ErrPermission, syscall.EROFS):
		return denied
	case is(fs.ErrExist, syscall.EBUSY, syscall.ETXTBSY):
		return conflict
	case is(syscall.EFBIG):
		return tooLarge
	case is(fs.ErrInvalid, nsbox.ErrSpecialFile, nsbox.ErrNoMatch, nsbox.ErrAmbiguous,
		syscall.EINVAL, syscall.EISDIR, syscall.ENOTDIR, syscall.ELOOP, syscall.ENAMETOOLONG):
		return invalid
	}
	return internal
}

func has[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

// loggable describes a failure without its text, which may quote a request or a workload.
func loggable(err error) string {
	text := fmt.Sprintf("%T", err)
	if setup, ok := errors.AsType[*nsbox.SetupError](err); ok {
		text = setup.Step
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		text += ": " + errno.Error()
	}
	return text
}
