package seccomp

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Load sets no_new_privs and installs f, for good, on the calling thread and on
// whatever it starts. The goroutine must be locked to its thread and stay so.
func (f Filter) Load() error {
	if len(f) == 0 {
		return fmt.Errorf("no seccomp filter for %s: %w", runtime.GOARCH, errors.ErrUnsupported)
	}
	if len(f)%instructionSize != 0 || len(f)/instructionSize > unix.BPF_MAXINSNS {
		return fmt.Errorf("seccomp filter of %d bytes: %w", len(f), unix.EINVAL)
	}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return os.NewSyscallError("prctl", err)
	}
	program := unix.SockFprog{
		Len:    uint16(len(f) / instructionSize),
		Filter: (*unix.SockFilter)(unsafe.Pointer(&f[0])),
	}
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return os.NewSyscallError("seccomp", errno)
	}
	return nil
}
