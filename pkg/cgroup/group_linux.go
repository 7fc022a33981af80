package cgroup

import (
	"errors"
	"io/fs"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/cgroup/counter"
)

// closeTimeout is how long Close waits for killed processes to be gone.
const closeTimeout = 5 * time.Second

// A Group holds one sandbox's processes. It is safe for concurrent use. The
// descriptors that its methods return are its own, and valid until
// [Group.Release] or [Group.Close].
type Group struct {
	host *Host

	mu         sync.Mutex
	tops       []dir // one beneath each of the host's parents, locked
	init, work dir   // on v2
	tasks      []int // on v1
	counters   counter.Set
	limits     Limits
	closed     bool
}

// A source says where the kernel keeps a number.
type source struct {
	feature   Feature
	file, key string
	scale     int64
}

// A dialect is what differs between the versions, once a group is made.
type dialect struct {
	cpu, memory, peak, oomKills source
	setCPU, setMemory           func(d dir, old, next Limits) error
}

var dialects = [...]dialect{
	1: {
		cpu:      source{CPUTime, "cpuacct.usage", "", 1},
		memory:   source{Memory, "memory.usage_in_bytes", "", 1},
		peak:     source{Memory, "memory.max_usage_in_bytes", "", 1},
		oomKills: source{Memory, "memory.oom_control", "oom_kill", 1},
		setCPU:   setCPUV1, setMemory: setMemoryV1,
	},
	2: {
		cpu:      source{CPUTime, "cpu.stat", "usage_usec", 1000},
		memory:   source{Memory, "memory.current", "", 1},
		peak:     source{Memory, "memory.peak", "", 1},
		oomKills: source{Memory, "memory.events", "oom_kill", 1},
		setCPU:   setCPUV2, setMemory: setMemoryV2,
	},
}

// New makes a group with those of the limits that [Host.Check] allows. If the
// caller's own cgroup is of no use, the group is empty and its methods do
// nothing; if a parent that was named is of no use, that is an error.
func (h *Host) New(limits Limits) (*Group, error) {
	if h.unusable != nil {
		return nil, h.unusable
	}
	absent := counter.Counter{FD: -1}
	g := &Group{
		host: h, init: dir{fd: -1}, work: dir{fd: -1},
		counters: counter.Set{CPU: absent, PeakMemory: absent, OOMKills: absent},
		limits:   Limits{Swap: -1},
	}
	err := g.create()
	if err == nil {
		err = g.Update(limits)
	}
	if err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}

func (g *Group) create() error {
	if len(g.host.parents) == 0 {
		return nil
	}
	for _, parent := range g.host.parents {
		top, err := claim(parent)
		if err != nil {
			return err
		}
		g.tops = append(g.tops, top)
	}
	prepare := g.prepareV1
	if g.host.version == 2 {
		prepare = g.prepareV2
	}
	if err := prepare(); err != nil {
		return err
	}
	dialect := &dialects[g.host.version]
	var cpuErr, oomErr, peakErr error
	g.counters.CPU, cpuErr = g.openCounter(dialect.cpu)
	g.counters.OOMKills, oomErr = g.openCounter(dialect.oomKills)
	g.counters.PeakMemory, peakErr = g.openCounter(dialect.peak)
	return errors.Join(cpuErr, oomErr, ignoreMissing(peakErr)) // v2 has had a peak since Linux 5.19
}

// dirOf returns the directory that holds a feature's files.
func (g *Group) dirOf(f Feature) (dir, bool) {
	switch {
	case g.host.missing[f] != nil || g.closed:
		return dir{}, false
	case g.host.version == 2:
		return at(g.work.path), true
	default:
		return g.tops[g.host.parentOf[f]], true
	}
}

func (g *Group) openCounter(s source) (c counter.Counter, err error) {
	c = counter.Counter{FD: -1, Key: s.key, Scale: s.scale}
	if d, ok := g.dirOf(s.feature); ok {
		c.FD, err = d.open(s.file, unix.O_RDONLY)
	}
	return c, err
}

// read returns zero for what the host cannot measure.
func (g *Group) read(s source) (int64, error) {
	c, err := g.openCounter(s)
	if c.FD < 0 {
		return 0, err
	}
	defer closeFD(&c.FD)
	value, err := c.Read()
	if err != nil {
		return 0, &fs.PathError{Op: "read", Path: s.file, Err: err}
	}
	return value, nil
}

// InitFD returns, on v2, the directory to start the sandbox's init in with
// CLONE_INTO_CGROUP. Otherwise it returns -1.
//
// Init must not get a cgroup namespace there, or the kernel would not let it
// reach the other leaf. Each command takes one instead, once it has entered.
func (g *Group) InitFD() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.init.fd
}

// Entry says how a process comes under the limits. On v2 it is started with
// CLONE_INTO_CGROUP and dirFD. Otherwise dirFD is -1, and the process writes "0"
// to each of tasksFDs before it has a second thread.
func (g *Group) Entry() (dirFD int, tasksFDs []int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.work.fd, append([]int(nil), g.tasks...)
}

// Delegate lets an init that runs as another host user use [Group.Entry]. The
// limits stay the caller's to change.
func (g *Group) Delegate(uid, gid int) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.host.version != 2 || len(g.tops) == 0 {
		return nil
	}
	top := g.tops[0]
	for _, name := range []string{"cgroup.procs", workLeaf + "/cgroup.procs"} {
		if err := unix.Fchownat(top.fd, name, uid, gid, 0); err != nil {
			return top.fail("chown", name, err)
		}
	}
	return nil
}

// Views returns what the sandbox should see of its group.
func (g *Group) Views() []View {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.host.version == 2 && len(g.tops) > 0 {
		return []View{{Source: g.work.path, Target: mountRoot}}
	}
	return g.viewsV1()
}

// Counters returns the group's counters.
func (g *Group) Counters() counter.Set {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.counters
}

// Update replaces the limits, as far as [Host.Check] allows.
func (g *Group) Update(next Limits) error {
	if err := next.validate(); err != nil {
		return err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return fs.ErrClosed
	}
	dialect, old := &dialects[g.host.version], g.limits
	if d, ok := g.dirOf(Memory); ok && (next.Memory != old.Memory || next.Swap != old.Swap) {
		if err := dialect.setMemory(d, old, next); err != nil {
			return err
		}
		g.limits.Memory, g.limits.Swap = next.Memory, next.Swap
	}
	if d, ok := g.dirOf(Pids); ok && next.Pids != old.Pids {
		if err := d.write("pids.max", formatLimit(int64(min(next.Pids, maxPids)), "max")); err != nil {
			return err
		}
		g.limits.Pids = next.Pids
	}
	if d, ok := g.dirOf(CPU); ok && next.CPU != old.CPU {
		if err := dialect.setCPU(d, old, next); err != nil {
			return err
		}
		g.limits.CPU = next.CPU
	}
	return nil
}

func formatLimit(n int64, unlimited string) string {
	if n <= 0 {
		return unlimited
	}
	return strconv.FormatInt(n, 10)
}

// Usage returns what the group's processes have used, dead ones included.
func (g *Group) Usage() (Usage, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return Usage{}, fs.ErrClosed
	}
	if len(g.tops) == 0 {
		return Usage{}, nil
	}
	dialect := &dialects[g.host.version]
	cpu, cpuErr := g.read(dialect.cpu)
	memory, memoryErr := g.read(dialect.memory)
	pids, pidsErr := g.read(source{Pids, "pids.current", "", 1})
	peak, peakErr := g.read(dialect.peak)
	usage := Usage{CPU: time.Duration(cpu), Memory: memory, PeakMemory: peak, Pids: int(pids)}
	return usage, errors.Join(cpuErr, memoryErr, pidsErr, ignoreMissing(peakErr))
}

// Release closes the descriptors that were for init, once init has its copies.
func (g *Group) Release() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.release()
}

func (g *Group) release() {
	for _, fd := range []*int{&g.init.fd, &g.work.fd, &g.counters.CPU.FD, &g.counters.PeakMemory.FD, &g.counters.OOMKills.FD} {
		closeFD(fd)
	}
	for i := range g.tasks {
		closeFD(&g.tasks[i])
	}
	g.tasks = nil
}

// Close removes the group, whose processes must be dead or dying. If some are
// still there after a few seconds, it fails and leaves the group to [Host.Sweep].
func (g *Group) Close() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.release()
	var errs []error
	deadline := time.Now().Add(closeTimeout)
	for _, top := range slices.Backward(g.tops) { // the first goes last, for Sweep
		err := g.host.remove(top.path)
		for pause := 50 * time.Microsecond; errors.Is(err, unix.EBUSY) && time.Now().Before(deadline); {
			// On v2 each run waits here for its init, and time.Sleep takes a millisecond at least.
			span := unix.NsecToTimespec(int64(pause))
			_ = unix.Nanosleep(&span, nil)
			pause = min(pause+pause/2, 20*time.Millisecond)
			err = g.host.remove(top.path)
		}
		errs = append(errs, err)
		closeFD(&top.fd)
	}
	g.tops, g.closed = nil, true
	return errors.Join(errs...)
}
