//go:build !unix

package notation

import (
	"errors"
	"syscall"
)

// ParseSignal fails, as this system has no signals to send.
func ParseSignal(string) (syscall.Signal, error) { return 0, errors.ErrUnsupported }
