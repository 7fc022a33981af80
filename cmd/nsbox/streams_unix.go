//go:build unix

package main

import (
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// inherited returns a copy of the caller's descriptor that path names, such as
// /dev/stdout or a shell's /dev/fd/63, or nil. "-" names dash. Opening the path
// would lose the file's position, and fails on another user's pipe.
func inherited(path string, dash int) *os.File {
	fd, ok := map[string]int{"-": dash, "/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}[path]
	for _, dir := range []string{"/dev/fd/", "/proc/self/fd/"} {
		if number, found := strings.CutPrefix(path, dir); found {
			n, err := strconv.Atoi(number)
			fd, ok = n, err == nil
		}
	}
	if !ok {
		return nil
	}
	// One that closes on exec is nsbox's own.
	if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err != nil || flags&unix.FD_CLOEXEC != 0 {
		return nil
	}
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	return os.NewFile(uintptr(duplicate), path)
}
