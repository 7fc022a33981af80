package launch

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/spawn"
)

// pidFile takes over child's pidfd, so that waiting for it holds no thread.
func pidFile(child *spawn.Process, name string) *os.File {
	_, _ = unix.FcntlInt(uintptr(child.PidFD()), unix.F_SETFL, unix.O_NONBLOCK)
	return os.NewFile(uintptr(child.PidFD()), name)
}

// reapAndClose waits for the process to end.
func reapAndClose(pidfd *os.File) {
	raw, _ := pidfd.SyscallConn()
	_ = raw.Read(func(fd uintptr) bool {
		return !errors.Is(unix.Waitid(unix.P_PIDFD, int(fd), nil, unix.WEXITED|unix.WALL, nil), unix.EAGAIN)
	})
	_ = pidfd.Close()
}

// sendKill does nothing once the process has been reaped.
func sendKill(pidfd *os.File) {
	_ = withFDs([]*os.File{pidfd}, nil, func(fds []int) error { return unix.PidfdSendSignal(fds[0], unix.SIGKILL, nil, 0) })
}
