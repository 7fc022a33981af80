package reexec

import (
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// A meter tells a command's CPU time from that of the others in its cgroup. A
// cgroup for each command would hide the sandbox's limits from the runtimes that
// read them, so it looks at every process instead.
//
// The time of a process that comes and goes between two looks is in the cgroup's
// total alone. It goes to the command if only the command can have started one.
// Otherwise the command is charged once it has waited for that process.
type meter struct {
	// processes is nil unless the last look was at them too.
	processes map[int]processUse
	total     time.Duration
	turnover  int64

	observed time.Duration // the sum of what each look found

	// collected is the most that the command's processes held at any look, with
	// the children that they had waited for, and base what they held when armed.
	collected, base time.Duration

	cost time.Duration // of the last look
}

type processUse struct {
	own          bool
	parent, born int64
	self, waited time.Duration
	faults       int64 // a fork adds to them, and so does waiting for a child
}

// A side is the command's processes, or all the others, between two looks.
type side struct {
	used    time.Duration
	mayFork bool
}

func (m *meter) used() time.Duration { return max(m.observed, m.collected-m.base) }

// lookAlone takes the cgroup's total, while nothing else runs there.
func (m *meter) lookAlone(total time.Duration) {
	m.observed += total - m.total
	m.total, m.processes = total, nil
}

// look divides the growth of the cgroup's total between leader's tree and the rest.
func (m *meter) look(leader int, total time.Duration, turnover *atomic.Int64) {
	began := time.Now()
	processes := survey(leader, m.processes)
	var own, others side
	if now := turnover.Load(); now != m.turnover { // a whole command may have come and gone
		m.turnover, others.mayFork = now, true
	}
	sideOf := func(p processUse) *side {
		if p.own {
			return &own
		}
		return &others
	}
	var collected time.Duration
	for pid, now := range processes {
		before, known := m.processes[pid]
		if !known || before.born != now.born {
			before = processUse{faults: -1}
		}
		s := sideOf(now)
		s.used += now.self - before.self
		s.mayFork = s.mayFork || now.faults != before.faults
		if now.own {
			collected += now.self + now.waited
		}
	}
	for pid, before := range m.processes {
		if _, lives := processes[pid]; !lives {
			sideOf(before).mayFork = true
		}
	}
	switch {
	case m.processes == nil:
	case !others.mayFork && (own.mayFork || others.used == 0):
		m.observed += total - m.total - others.used
	default:
		m.observed += own.used
	}
	m.processes, m.total, m.collected, m.cost = processes, total, max(m.collected, collected), time.Since(began)
}

// survey reads every process but init. Those that are known keep their side.
func survey(leader int, known map[int]processUse) map[int]processUse {
	pids, err := numbersIn("/proc")
	if err != nil {
		die("list the processes", err)
	}
	mark, markErr := markOf(leader)
	processes := make(map[int]processUse, len(pids))
	for _, pid := range pids {
		p, ok := readProcess(pid)
		if !ok {
			continue
		}
		if before, ok := known[pid]; ok && before.born == p.born {
			p.own = before.own
		} else if other, err := markOf(pid); gone(err) {
			p.own = processes[int(p.parent)].own
		} else {
			// Where a mark is hidden, the process may be the command's.
			p.own = leader != 0 && (err != nil || markErr != nil && !gone(markErr) || other == mark)
		}
		p.own = p.own || pid == leader
		processes[pid] = p
	}
	return processes
}

// markOf returns the number of a process's cgroup namespace.
func markOf(pid int) (uint64, error) {
	namespace, err := openNamespace(pid)
	if err != nil {
		return 0, err
	}
	defer CloseAll(namespace)
	var stat unix.Stat_t
	err = unix.Fstat(namespace, &stat)
	return stat.Ino, err
}

func readProcess(pid int) (p processUse, ok bool) {
	if pid == 1 {
		return p, false
	}
	fd, err := unix.Open("/proc/"+strconv.Itoa(pid)+"/stat", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return p, false
	}
	defer CloseAll(fd)
	var buffer [1024]byte
	n, _ := unix.Read(fd, buffer[:])
	text := string(buffer[:max(n, 0)])
	// These are numbered as in proc_pid_stat(5). The second is a name, and may hold anything.
	const state, ppid, minflt, cminflt, cutime, cstime, starttime = 3, 4, 10, 11, 16, 17, 22
	fields := strings.Fields(text[strings.LastIndexByte(text, ')')+1:])
	if len(fields) <= starttime-state {
		return p, false
	}
	field := func(number int) int64 {
		value, _ := strconv.ParseInt(fields[number-state], 10, 64)
		return value
	}
	const tick = 10 * time.Millisecond
	p = processUse{parent: field(ppid), born: field(starttime), faults: field(minflt) + field(cminflt), waited: time.Duration(field(cutime)+field(cstime)) * tick}
	p.self, ok = processClock(pid)
	return p, ok
}

// processClock returns the CPU time of all of a process's threads.
func processClock(pid int) (time.Duration, bool) {
	const schedulerClock = 2 // as in clock_getcpuclockid
	var spent unix.Timespec
	err := unix.ClockGettime(int32(^pid<<3|schedulerClock), &spent)
	return time.Duration(spent.Nano()), err == nil
}
