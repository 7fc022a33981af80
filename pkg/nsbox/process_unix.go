//go:build linux || darwin

package nsbox

import (
	"errors"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/reexec"
)

// groupSignals are those that a terminal or a shell's job control sends to a whole job.
var groupSignals = []syscall.Signal{
	unix.SIGINT, unix.SIGQUIT, unix.SIGHUP, unix.SIGWINCH, unix.SIGTSTP, unix.SIGSTOP, unix.SIGCONT,
}

func resizeTerminal(terminal *os.File, size WindowSize) (err error) {
	if terminal == nil {
		return errors.New("the command has no terminal")
	}
	raw, _ := terminal.SyscallConn()
	if closed := raw.Control(func(fd uintptr) {
		err = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Cols})
	}); closed != nil {
		return os.ErrProcessDone
	}
	return err
}

func resultOf(exit reexec.Exit, cutOff bool) *Result {
	const signalBase = 128
	status := unix.WaitStatus(exit.Status)
	result := &Result{
		Reason:     ReasonExited,
		ExitCode:   status.ExitStatus(),
		Wall:       Duration(exit.Wall),
		CPU:        Duration(exit.CPU),
		PeakMemory: exit.PeakMemory,
	}
	if status.Signaled() {
		result.Reason, result.ExitCode = ReasonSignaled, signalBase+int(status.Signal())
		if result.Signal = unix.SignalName(status.Signal()); result.Signal == "" {
			result.Signal = "SIG" + strconv.Itoa(int(status.Signal()))
		}
	}
	// These codes hold even if the command finished just before the kill.
	const killed = signalBase + int(unix.SIGKILL)
	switch {
	case cutOff:
		result.Reason, result.ExitCode = ReasonOutputLimit, killed
	case exit.Verdict == reexec.Killed:
		result.Reason, result.ExitCode = ReasonKilled, killed
	case exit.Verdict == reexec.TimedOut:
		result.Reason, result.ExitCode = ReasonTimeout, ExitTimeout
	case exit.Verdict == reexec.OutOfCPUTime:
		result.Reason, result.ExitCode = ReasonCPUTime, ExitTimeout
	case exit.Verdict == reexec.OutOfMemory:
		result.Reason = ReasonOOM
	}
	return result
}
