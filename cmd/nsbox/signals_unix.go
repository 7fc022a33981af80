//go:build unix

package main

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"slices"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

var (
	// These end a process that does not handle them.
	fatalSignals = []os.Signal{unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT, unix.SIGUSR1, unix.SIGUSR2}

	// SIGPIPE is caught so that a write to a closed stdout fails, and nsbox can clean up.
	otherSignals = []os.Signal{unix.SIGPIPE, unix.SIGTSTP, unix.SIGCONT, unix.SIGWINCH}
)

// forwardSignals passes signals on to cmd once started has been called. Until
// then, a fatal one interrupts the start.
func forwardSignals(cmd *nsbox.Cmd, interrupt context.CancelCauseFunc) (started func()) {
	var running atomic.Bool
	signals := make(chan os.Signal, 16)
	listening := make(chan struct{})
	// Each signal takes a round trip to another thread, which the start can hide.
	go func() {
		// What nohup or a shell's background job ignores stays ignored.
		signal.Notify(signals, slices.DeleteFunc(slices.Concat(otherSignals, fatalSignals), signal.Ignored)...)
		close(listening)
		for received := range signals {
			number := received.(syscall.Signal)
			switch {
			case running.Load():
				forward(cmd, number)
			case slices.Contains(fatalSignals, received):
				interrupt(exitStatus(128 + number))
			}
		}
	}()
	return func() {
		running.Store(true)
		<-listening
	}
}

func forward(cmd *nsbox.Cmd, number syscall.Signal) {
	switch {
	case number == unix.SIGPIPE:
	case number == unix.SIGWINCH && cmd.Terminal != nil:
		_ = cmd.Resize(*windowSize())
	case number == unix.SIGTSTP:
		// The command has a session of its own, where the kernel would drop SIGTSTP.
		_ = cmd.Signal(unix.SIGSTOP)
		_ = unix.Kill(os.Getpid(), unix.SIGSTOP)
	default:
		_ = cmd.Signal(number)
	}
}

// ownsTerminal reports whether stdin is a terminal that we may read and change.
func ownsTerminal() bool {
	group, err := unix.IoctlGetInt(0, unix.TIOCGPGRP)
	own, _ := unix.Getpgid(0)
	return err == nil && group == own
}

func readerLeft(err error) bool { return errors.Is(err, unix.EPIPE) }
