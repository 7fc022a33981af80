//go:build unix

package notation

import (
	"fmt"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// ParseSignal reads TERM, SIGTERM, term or 15.
func ParseSignal(text string) (syscall.Signal, error) {
	const last = 64
	if number, err := strconv.Atoi(text); err == nil && number > 0 && number <= last {
		return syscall.Signal(number), nil
	}
	if signal := unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(text), "SIG")); signal != 0 {
		return signal, nil
	}
	return 0, fmt.Errorf("there is no such signal; give a name such as TERM, or a number from 1 to %d", last)
}
