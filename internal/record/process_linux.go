package record

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/shortage"
)

// A Process names one process for good, where a pid alone may be reused.
type Process struct {
	Pid int `json:"pid"`

	// Born is its start time in clock ticks since boot.
	Born string `json:"born"`

	// Epoch is the [Epoch] in which those two have their meaning.
	Epoch string `json:"epoch"`
}

// Epoch names this boot of the machine and, in a container, this run of it.
func Epoch() (string, error) {
	boot, bootErr := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, namespaceErr := os.Readlink("/proc/self/ns/pid")
	born, bornErr := birth(1)
	return string(bytes.TrimSpace(boot)) + " " + namespace + " " + born, shortage.Only(errors.Join(bootErr, namespaceErr, bornErr))
}

// Identify describes a process that the caller knows to be running.
func Identify(pid int) (Process, error) {
	born, bornErr := birth(pid)
	epoch, epochErr := Epoch()
	return Process{Pid: pid, Born: born, Epoch: epoch}, cmp.Or(bornErr, epochErr)
}

// birth returns "" for a process that is gone or hidden.
func birth(pid int) (string, error) {
	const startTime = 19 // counted from the field after the name
	stat, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	if fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:])); len(fields) > startTime {
		return fields[startTime], nil
	}
	return "", shortage.Only(err)
}

// End kills the process if it still exists, and waits until it has exited.
func (p Process) End(ctx context.Context) error {
	if p.Born == "" {
		return nil
	}
	fd, err := unix.PidfdOpen(p.Pid, 0)
	if err == unix.ESRCH || err == unix.EINVAL || err == unix.ENOENT { // free, or now a thread's
		return nil
	}
	if err != nil {
		return os.NewSyscallError("pidfd_open", err)
	}
	defer unix.Close(fd)
	// Checked after the open, so the descriptor is that of the process checked.
	if now, err := Identify(p.Pid); err != nil || now != p {
		return err
	}
	if err := unix.PidfdSendSignal(fd, unix.SIGKILL, nil, 0); err != nil && err != unix.ESRCH {
		return os.NewSyscallError("kill", err)
	}
	const sliceMillis = 20
	for ctx.Err() == nil {
		if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, sliceMillis); n > 0 {
			return nil
		}
	}
	return context.Cause(ctx)
}
