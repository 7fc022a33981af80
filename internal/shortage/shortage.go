// Package shortage tells a passing lack of resources from a fact about the host.
//
// Code that looks at the host often takes a failure to mean "not there", and does
// without. After a shortage that would weaken the sandbox, so it must fail instead,
// and must not remember what it saw.
package shortage

import (
	"errors"
	"syscall"
)

// Is reports whether err comes from a lack of descriptors or kernel memory.
func Is(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) ||
		errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.ENOBUFS)
}

// Only returns err if it is a shortage, and otherwise nil.
func Only(err error) error {
	if Is(err) {
		return err
	}
	return nil
}
