package reexec

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/spawn"
)

const lastSignal, signalSetSize = 64, 8

// A signalAction is the kernel's struct sigaction, whose first word is the handler.
type signalAction [4]uintptr

// isFatal reports whether the signal can be ignored, and by default ends a process.
func isFatal(signal uintptr) bool {
	switch unix.Signal(signal) {
	case unix.SIGKILL, unix.SIGSTOP, unix.SIGCHLD, unix.SIGCONT, unix.SIGURG, unix.SIGWINCH, unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU:
		return false
	}
	return true
}

// resetSignals makes init deaf to the workload. A process 1 is spared a fatal
// signal only if the thread that it is sent to has not blocked it, as Go's do at
// times, so those are ignored outright. Even the scheduler's SIGURG loses its
// handler, in which a flood would hold a thread.
func resetSignals() {
	const ignore = 1
	for signal := uintptr(1); signal <= lastSignal; signal++ {
		var action signalAction
		if isFatal(signal) {
			action[0] = ignore
		}
		_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, signal, uintptr(unsafe.Pointer(&action)), 0, signalSetSize, 0, 0)
	}
}

// addDefaultSignals keeps a command from inheriting what init ignores.
func addDefaultSignals(p *spawn.Process) {
	action := spawn.Pointer(p, &signalAction{})
	for signal := uintptr(1); signal <= lastSignal; signal++ {
		if isFatal(signal) {
			p.Call("reset the signals of", unix.SYS_RT_SIGACTION, signal, action, 0, signalSetSize)
		}
	}
}
