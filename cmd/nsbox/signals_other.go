//go:build !unix

package main

import (
	"context"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// No sandbox starts on these systems, so there is nothing to attach to.

func forwardSignals(*nsbox.Cmd, context.CancelCauseFunc) func() { return func() {} }
func ownsTerminal() bool                                        { return false }
func readerLeft(error) bool                                     { return false }
