package reexec

import (
	"errors"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/mount"
)

// A server is init once the sandbox is built.
type server struct {
	setup  *Setup
	epoll  int
	layers mount.Layers

	// spawned wakes the reaper, which cannot wait while there is no child.
	spawned chan struct{}

	// unreported counts the commands whose last message is still to be sent.
	unreported sync.WaitGroup

	tally tally

	mu       sync.Mutex
	commands []*command
	watched  map[int]func()
	closing  bool
	used     bool // a command has run before
}

// serve answers everything but requests for commands.
func (s *server) serve() {
	s.watch(lifelineFD, s.shutDown)
	s.watch(callsFD, s.acceptCall)
	go s.reap()
	s.dispatch()
}

// watch calls ready, which must not block, whenever fd can be read.
func (s *server) watch(fd int, ready func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.watched[fd] = ready
	if err := unix.EpollCtl(s.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(fd)}); err != nil {
		die("watch a socket", err)
	}
}

// forget stops watching fd, and closes it.
func (s *server) forget(fd int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.watched, fd)
	_ = unix.EpollCtl(s.epoll, unix.EPOLL_CTL_DEL, fd, nil)
	CloseAll(fd)
}

func (s *server) dispatch() {
	// One at a time, so that no event is for a descriptor closed since.
	events := make([]unix.EpollEvent, 1)
	for {
		n, err := unix.EpollWait(s.epoll, events, -1)
		if err != nil && !errors.Is(err, unix.EINTR) {
			die("wait for requests", err)
		}
		if n == 1 {
			s.mu.Lock()
			ready := s.watched[int(events[0].Fd)]
			s.mu.Unlock()
			ready()
		}
	}
}

// shutDown kills every process and never returns. The reaper exits once they
// are gone, so the owner learns that without waiting for the kernel's teardown.
func (s *server) shutDown() {
	s.mu.Lock()
	s.closing = true
	running := slices.Clone(s.commands)
	s.mu.Unlock()
	for _, c := range running {
		c.condemn(Killed)
	}
	killAll()
	s.wakeReaper()
	_ = retry(func() error { return unix.Nanosleep(&unix.Timespec{Sec: 2}, nil) })
	unix.Exit(1)
}

func killAll() { _ = unix.Kill(-1, unix.SIGKILL) }

// hasChildren reports whether the sandbox holds any process besides init.
func hasChildren() bool {
	err := unix.Waitid(unix.P_ALL, 0, nil, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT|unix.WALL, nil)
	return !errors.Is(err, unix.ECHILD)
}

func (s *server) wakeReaper() {
	select {
	case s.spawned <- struct{}{}:
	default:
	}
}

func (s *server) reap() {
	for range s.spawned {
		s.reapAll()
		s.mu.Lock()
		finished := s.closing && len(s.commands) == 0
		s.mu.Unlock()
		if finished {
			s.unreported.Wait()
			_ = unix.Shutdown(lifelineFD, unix.SHUT_RDWR)
			unix.Exit(0)
		}
	}
}

// reapAll returns when no process is left.
func (s *server) reapAll() {
	// These took all others with them, and are reported once those are gone.
	var last []*command
	for {
		var status unix.WaitStatus
		var usage unix.Rusage
		pid, err := unix.Wait4(-1, &status, unix.WALL, &usage)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			break
		}
		if status.Stopped() { // it asked its parent to trace it
			continue
		}
		c := s.take(func(c *command) bool { return c.process.Pid() == pid })
		switch {
		case c == nil: // an orphan
		case !c.ran(): // start has answered for it
		case c.exited(status, &usage):
			killAll()
			last = append(last, c)
		default:
			c.report()
		}
	}
	for _, c := range last {
		c.report()
	}
}

// take removes the running command that matches, if there is one.
func (s *server) take(matches func(*command) bool) *command {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.commands, matches)
	if i < 0 {
		return nil
	}
	c := s.commands[i]
	s.commands = slices.Delete(s.commands, i, i+1)
	return c
}
