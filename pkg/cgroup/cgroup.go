// Package cgroup limits and measures a sandbox's processes with Linux control
// groups: v2, and v1 behind the same types.
//
// A Host is a place where groups can be made, and a Group holds one sandbox.
// On v2 a group has two leaves, so that the sandbox's init stays outside the
// limits:
//
//	PARENT/nsbox-ID/init
//	PARENT/nsbox-ID/work
//
// On v1 it is PARENT/nsbox-ID in the memory, pids, cpu and cpuacct hierarchies,
// and init stays in its owner's cgroups.
//
// No running process is moved into a group, because the kernel makes that wait
// for an RCU grace period. A process is born there (v2), or joins while it has
// a single thread (v1).
//
// The package reads and writes the kernel's files itself, and takes only
// detection and parsing from containerd/cgroups: that module's managers link
// D-Bus, eBPF and protobuf, whose initialisers every sandbox would pay for.
package cgroup

import (
	"errors"
	"fmt"
	"math"
	"time"
)

// Limits bound a group. Sizes are in bytes.
type Limits struct {
	// CPU is a quota in cores. Zero or less means none.
	CPU float64

	// Memory is unlimited if zero or less.
	Memory int64

	// Swap is in addition to Memory. Zero means no swap, and less no limit.
	Swap int64

	// Pids counts processes and threads. Zero or less means no limit.
	Pids int
}

// The range of a CPU quota, in cores.
const (
	MinCPU = 0.001
	MaxCPU = 1 << 20
)

// maxPids is the kernel's PID_MAX_LIMIT, above which pids.max refuses a number.
const maxPids = 4 << 20

func (l Limits) validate() error {
	if math.IsNaN(l.CPU) || l.CPU > 0 && (l.CPU < MinCPU || l.CPU > MaxCPU) {
		return fmt.Errorf("a CPU limit of %v cores is outside the kernel's range, %v to %d", l.CPU, MinCPU, MaxCPU)
	}
	return nil
}

// quota returns the CPU limit as microseconds of run time in each period.
func (l Limits) quota() (runtime, period int64) {
	period = defaultPeriod
	if l.CPU < 0.01 {
		period = 1_000_000 // the kernel grants no less than a millisecond at a time
	}
	return int64(math.Round(l.CPU * float64(period))), period
}

const defaultPeriod = 100_000

// A Feature is something that a host may be able to limit or measure.
type Feature int

// The features of a host.
const (
	CPU Feature = iota
	Memory
	Swap
	Pids
	CPUTime // measuring the CPU time of a whole group
	featureCount
)

func (f Feature) String() string {
	return [featureCount]string{"cpu", "memory", "swap", "pids", "cpu-time"}[f]
}

// An UnsupportedError says why a host lacks a feature, and how to get it. It
// matches [errors.ErrUnsupported].
type UnsupportedError struct {
	Cause string
	Fix   string
}

func (e *UnsupportedError) Error() string { return e.Cause + "; " + e.Fix }
func (e *UnsupportedError) Unwrap() error { return errors.ErrUnsupported }

// A View is a path on the host to bind read-only at Target in the sandbox,
// where language runtimes look to size their heaps and thread pools.
type View struct {
	Source string
	Target string
	IsFile bool
}

// Usage is what a group has used. What the host cannot measure is zero.
type Usage struct {
	CPU        time.Duration
	Memory     int64
	PeakMemory int64
	Pids       int
}
