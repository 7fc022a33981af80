package reexec

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/spawn"
	"github.com/nsbox/nsbox/pkg/cgroup/counter"
)

// A command is one that init started: its clocks, its verdict and its session.
type command struct {
	counters *counter.Set
	tally    *tally
	process  *spawn.Process
	last     bool
	first    bool          // the sandbox's first, so the cgroup's peak is its own
	started  chan struct{} // closed after the Reply, which must precede the Exit

	reported func() // follows its last message

	// shared says that other processes ran beside it, so the cgroup's counters
	// are not its alone.
	shared atomic.Bool

	// killing is held while its tree is killed, which the Exit waits for.
	killing sync.Mutex

	mu      sync.Mutex
	session int
	ended   bool
	clocks  Clocks
	timer   *time.Timer
	began   time.Time
	before  usage
	meter   meter
	exit    Exit

	sentKill bool // its caller sent it SIGKILL
}

// A tally is what a sandbox's commands count together.
type tally struct {
	turnover    atomic.Int64 // the starts and the ends of commands
	blamedKills atomic.Int64 // the memory kills that were some command's verdict
}

type usage struct{ cpu, peak, oomKills int64 }

func (s *server) register(request *Start, process *spawn.Process) *command {
	c := &command{counters: &s.setup.Counters, process: process, last: request.Last, session: request.Session, started: make(chan struct{}), tally: &s.tally}
	s.mu.Lock()
	if s.closing {
		s.mu.Unlock()
		s.shutDown()
	}
	s.unreported.Add(1)
	s.tally.turnover.Add(1)
	c.reported = s.unreported.Done
	c.first, s.used = !s.used, true
	c.shared.Store(!c.first && hasChildren())
	for _, other := range s.commands {
		other.shared.Store(true)
	}
	s.commands = append(s.commands, c)
	s.mu.Unlock()
	c.arm(request.Clocks, !c.first)
	s.watch(request.Session, func() { s.control(c, request.Session) })
	return c
}

// control handles one message from a command's session.
func (s *server) control(c *command, session int) {
	var message Control
	err := Receive(session, &message)
	switch {
	case errors.Is(err, unix.EAGAIN):
	case err != nil:
		c.mu.Lock()
		c.session = -1
		c.mu.Unlock()
		s.forget(session)
		c.end(Killed)
	case message.Action == KillTree:
		c.end(Killed)
	case message.Action == Rearm:
		c.rearm(message.Clocks)
	default:
		c.signal(message.Signal, message.Action == SignalGroup)
	}
}

func (c *command) send(m Message) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sendLocked(m)
}

func (c *command) sendLocked(m Message) {
	// Two small messages always fit. Should one fail, the client must not wait for it.
	if Send(c.session, m) != nil {
		_ = unix.Shutdown(c.session, unix.SHUT_RDWR)
	}
}

// arm starts the clocks. Without measure, the cgroup is new and its counters zero.
func (c *command) arm(clocks Clocks, measure bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended {
		return
	}
	if measure {
		c.before = usage{read(c.counters.CPU), read(c.counters.PeakMemory), read(c.counters.OOMKills)}
	}
	c.clocks, c.meter = clocks, meter{total: time.Duration(c.before.cpu)}
	if clocks.CPU > 0 && c.shared.Load() {
		c.measure()
		c.meter.base = c.meter.collected
	}
	c.began = time.Now()
	c.schedule(0)
}

// measure returns the CPU time that the command has used so far.
func (c *command) measure() time.Duration {
	// Read first: if the command is still alone afterwards, it is all its own.
	total := time.Duration(read(c.counters.CPU))
	if c.shared.Load() {
		c.meter.look(c.process.Pid(), total, &c.tally.turnover)
	} else {
		c.meter.lookAlone(total)
	}
	return c.meter.used()
}

// rearm restarts the clocks of a running command, and says so.
func (c *command) rearm(clocks Clocks) {
	c.arm(clocks, true)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended {
		return
	}
	spent, _ := processClock(c.process.Pid()) // on failure, all its time counts
	c.meter.base = max(c.meter.base, spent)
	c.sendLocked(&Reply{})
}

// schedule sets the timer for the first moment at which a limit can be reached.
func (c *command) schedule(cpuUsed time.Duration) {
	const finest = 2 * time.Millisecond
	c.stopTimer()
	if c.clocks == (Clocks{}) {
		return
	}
	wait := time.Duration(1<<63 - 1)
	if c.clocks.Wall > 0 {
		wait = c.clocks.Wall - time.Since(c.began)
	}
	if c.clocks.CPU > 0 {
		// The workload can widen its affinity, so look at least this often.
		const coarsest = 50 * time.Millisecond
		next := min(coarsest, max(finest, (c.clocks.CPU-cpuUsed)/time.Duration(runtime.NumCPU())))
		// With very many processes, looking must still take only a part of a core.
		const share, longest = 5, 500 * time.Millisecond
		wait = min(wait, max(next, min(share*c.meter.cost, longest)))
	}
	c.timer = time.AfterFunc(wait, c.checkClocks)
}

func (c *command) stopTimer() {
	if c.timer != nil {
		c.timer.Stop()
	}
}

func (c *command) checkClocks() {
	c.mu.Lock()
	verdict := OwnEnd
	var cpuUsed time.Duration
	if c.clocks.CPU > 0 && !c.ended {
		cpuUsed = c.measure()
	}
	switch {
	case c.ended:
	case c.clocks.CPU > 0 && cpuUsed >= c.clocks.CPU:
		verdict = OutOfCPUTime
	case c.clocks.Wall > 0 && time.Since(c.began) >= c.clocks.Wall:
		verdict = TimedOut
	default:
		c.schedule(cpuUsed)
	}
	c.mu.Unlock()
	if verdict != OwnEnd {
		c.end(verdict)
	}
}

func (c *command) signal(signal unix.Signal, group bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if pid := c.process.Pid(); pid > 0 && !c.ended {
		c.sentKill = c.sentKill || signal == unix.SIGKILL
		if group {
			pid = -pid
		}
		_ = unix.Kill(pid, signal)
	}
}

// condemn records why the command is being ended, unless that is settled.
func (c *command) condemn(verdict Verdict) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended || c.exit.Verdict != OwnEnd {
		return false
	}
	c.exit.Verdict = verdict
	return true
}

// end kills the command and all that it started.
func (c *command) end(verdict Verdict) {
	if !c.condemn(verdict) {
		return
	}
	go func() {
		c.killing.Lock()
		defer c.killing.Unlock()
		for c.process.Pid() == 0 { // about to be cloned
			select {
			case <-c.started:
				if c.process.Pid() == 0 {
					return
				}
			case <-time.After(time.Millisecond):
			}
		}
		if c.shared.Load() && verdict != OutOfCPUTime { // its children's time is about to go with them
			c.mu.Lock()
			if !c.ended {
				c.measure()
			}
			c.mu.Unlock()
		}
		if c.last {
			killAll()
		} else {
			killTree(c.process.Pid())
		}
	}()
}

// abandon stops the clocks of a command that never ran.
func (c *command) abandon() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ended = true
	c.stopTimer()
}

// ran waits for the start, and reports whether it succeeded.
func (c *command) ran() bool {
	<-c.started
	c.mu.Lock()
	defer c.mu.Unlock()
	return !c.ended
}

// exited takes note of the main process's end, and reports whether every other
// process must now end too.
func (c *command) exited(status unix.WaitStatus, rusage *unix.Rusage) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ended = true
	c.stopTimer()
	c.tally.turnover.Add(1)
	c.exit.Status = uint32(status)
	c.exit.Wall = time.Since(c.began)
	c.exit.CPU = max(0, c.meter.used(), time.Duration(rusage.Utime.Nano()+rusage.Stime.Nano())-c.meter.base)
	c.exit.PeakMemory = rusage.Maxrss << 10
	return c.last
}

// report sends the Exit, with the cgroup's figures where they are the command's own.
func (c *command) report() {
	status, alone := unix.WaitStatus(c.exit.Status), !c.shared.Load()
	if alone && c.counters.CPU.FD >= 0 {
		c.exit.CPU = time.Duration(read(c.counters.CPU) - c.before.cpu)
	}
	if peak := read(c.counters.PeakMemory); alone && peak > 0 && (c.first || peak > c.before.peak) {
		c.exit.PeakMemory = peak
	}
	switch {
	case c.exit.Verdict != OwnEnd:
		go func() {
			c.killing.Lock()
			defer c.killing.Unlock()
			c.send(&c.exit)
			c.reported()
		}()
		return
	case c.ranOutOfMemory(status, alone):
		c.exit.Verdict = OutOfMemory
	case c.clocks.CPU > 0 && c.exit.CPU > c.clocks.CPU: // between two looks
		c.exit.Verdict = OutOfCPUTime
	}
	c.send(&c.exit)
	c.reported()
}

// ranOutOfMemory reports whether a memory kill during the command was its own.
// The kernel does not say whose it was, so beside others the command must show
// the marks, and each kill is blamed once.
func (c *command) ranOutOfMemory(status unix.WaitStatus, alone bool) bool {
	if alone {
		return read(c.counters.OOMKills) > c.before.oomKills
	}
	const killedChild = 128 + int(unix.SIGKILL)
	marked := status.Signal() == unix.SIGKILL && !c.sentKill || status.ExitStatus() == killedChild
	blamed := max(c.before.oomKills, c.tally.blamedKills.Load())
	if !marked || read(c.counters.OOMKills) <= blamed {
		return false
	}
	c.tally.blamedKills.Store(blamed + 1)
	return true
}

// read returns the counter's value, or 0 if there is no counter.
func read(c counter.Counter) int64 {
	value, err := c.Read()
	if err != nil {
		die("read a cgroup counter", err)
	}
	return value
}
