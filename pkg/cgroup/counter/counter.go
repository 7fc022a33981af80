// Package counter reads numbers from open cgroup files.
//
// Init uses this package before any is initialised; see package reexec.
package counter

import (
	"errors"
	"strconv"
	"strings"
)

// A Counter is one number in an open cgroup file. It is plain data, so that the
// descriptor can be passed to a process that cannot see the cgroup filesystem.
type Counter struct {
	// FD is -1 if the host has no such counter.
	FD int

	// Key is the first word of the number's line, or empty if the file holds
	// only the number.
	Key string

	// Scale converts the kernel's unit to the counter's.
	Scale int64
}

// A Set is what a verdict on a command is made from.
type Set struct {
	CPU        Counter // nanoseconds
	PeakMemory Counter // bytes
	OOMKills   Counter // processes
}

func (c Counter) parse(text string) (int64, error) {
	for line := range strings.Lines(text) {
		if c.Key != "" {
			var found bool
			if line, found = strings.CutPrefix(line, c.Key+" "); !found {
				continue
			}
		}
		value, err := strconv.ParseInt(strings.TrimSpace(line), 10, 64)
		return value * c.Scale, err
	}
	return 0, errors.New("cgroup counter " + strconv.Quote(c.Key) + " is missing")
}
