package reexec

import (
	"errors"
	"io"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/spawn"
)

// acceptStarts starts commands for ever. It runs on the thread that holds the
// filter, which alone may clone them.
func (s *server) acceptStarts() {
	if s.setup.Standby {
		s.useStandby()
	}
	for {
		s.acceptStart(s.newProcess())
	}
}

// useStandby clones the first command before it is asked for.
func (s *server) useStandby() {
	const otherSteps = 16
	standby := s.newProcess()
	if standby.Hold(2*MaxFDs+otherSteps) != nil {
		return
	}
	// After a long wait the runtime preempts a goroutine, and a locked one slowly.
	used := make(chan struct{})
	go func() {
		for !s.acceptStart(standby) {
		}
		close(used)
	}()
	<-used
}

// acceptStart waits for a request, and reports whether that used process.
func (s *server) acceptStart(process *spawn.Process) bool {
	var request Start
	err := Receive(startsFD, &request)
	if errors.Is(err, io.EOF) {
		s.shutDown()
	}
	// A bad request's session is closed by now, which tells its sender.
	return err == nil && s.start(&request, process)
}

// start runs one command and replies on its session. It reports whether it used process.
func (s *server) start(request *Start, process *spawn.Process) bool {
	defer CloseAll(request.Files...)
	master, filler, err := s.addCommand(process, request)
	defer CloseAll(master, filler)
	if err != nil {
		_ = Send(request.Session, replyTo(err))
		CloseAll(request.Session)
		return false
	}
	// Registered first, because a workload can stop the child before it executes.
	c := s.register(request, process)
	defer close(c.started)
	failure := process.Start()
	switch {
	case failure == nil && master >= 0:
		c.send(replyTo(nil, master))
	case failure == nil:
		c.send(replyTo(nil))
	default:
		s.take(func(other *command) bool { return other == c })
		c.abandon()
		subject := request.Args[0]
		if failure.Step == StepChdir {
			subject = request.Dir
		}
		c.send(replyTo(failed(failure.Step, subject, failure.Errno)))
		c.reported()
	}
	s.wakeReaper()
	return true
}

// newProcess returns a process with the steps that every command begins with.
func (s *server) newProcess() *spawn.Process {
	const usualSteps = 80
	p := spawn.New(0, usualSteps)
	addDefaultSignals(p)
	s.addLimits(p)
	// After joining, so that the namespace's root is the sandbox's cgroup. No
	// descendant can leave the namespace, so it also marks the command's tree.
	p.Call("create a cgroup namespace for", unix.SYS_UNSHARE, unix.CLONE_NEWCGROUP)
	p.Call("create a session for", unix.SYS_SETSID)
	return p
}

// addCommand adds the rest, or on an error nothing. It returns the descriptors that
// it opened, or -1: a terminal's master, and what stands in for the files not given.
func (s *server) addCommand(p *spawn.Process, request *Start) (master, filler int, err error) {
	master, filler = -1, -1
	if len(request.Args) == 0 {
		return master, filler, failed(StepExecute, "", unix.ENOENT)
	}
	if len(request.Files) > MaxFDs {
		return master, filler, failed("pass descriptors to", request.Args[0], unix.EMFILE)
	}
	program, err := lookPath(request)
	if err != nil {
		return master, filler, failed(StepExecute, request.Args[0], err)
	}
	if request.Terminal {
		master, filler, err = openTerminal(request.Rows, request.Cols)
	} else if slices.Contains(request.Files, -1) {
		filler, err = unix.Open("/dev/null", unix.O_RDWR|unix.O_CLOEXEC, 0)
	}
	if err != nil {
		return master, filler, failed("open streams for", request.Args[0], err)
	}
	files := slices.Clone(request.Files)
	for i, fd := range files {
		if fd < 0 {
			files[i] = filler
		}
	}

	if request.Terminal {
		p.Call("attach a terminal to", unix.SYS_IOCTL, uintptr(filler), unix.TIOCSCTTY)
	}
	// Both before any path is resolved, or /proc would lead to init's descriptors.
	p.Files(files)
	p.Capabilities(0, 0, 0)
	p.Call(StepChdir, unix.SYS_CHDIR, p.String(request.Dir))
	if filter := s.setup.CommandFilter; len(filter) > 0 {
		p.Call("load the seccomp profile for", unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, spawn.Pointer(p, bpfProgram(filter)))
	}
	p.Call(StepExecute, unix.SYS_EXECVE, p.String(program), p.Strings(request.Args), p.Strings(request.Env))
	return master, filler, nil
}

func (s *server) addLimits(p *spawn.Process) {
	if s.setup.CgroupDir >= 0 {
		p.IntoCgroup(s.setup.CgroupDir)
	}
	for _, tasks := range s.setup.CgroupTasks {
		// A thread that moves itself skips the kernel's global lock.
		p.Call("join the cgroup for", unix.SYS_WRITE, uintptr(tasks), p.String("0"), 1)
	}
	rlimit := func(resource int, value int64) {
		var limit unix.Rlimit
		if value > 0 && unix.Getrlimit(resource, &limit) == nil {
			limit.Max = min(limit.Max, uint64(value))
			limit.Cur = min(limit.Cur, limit.Max)
			p.Call("set an rlimit for", unix.SYS_PRLIMIT64, 0, uintptr(resource), spawn.Pointer(p, &limit))
		}
	}
	rlimit(unix.RLIMIT_DATA, s.setup.MaxData)
	rlimit(unix.RLIMIT_NPROC, s.setup.MaxProcesses)
}

// lookPath finds the program as a shell would, by the command's own PATH.
func lookPath(request *Start) (string, error) {
	name := request.Args[0]
	if strings.Contains(name, "/") {
		return name, nil
	}
	var search string
	for _, entry := range request.Env {
		if value, ok := strings.CutPrefix(entry, "PATH="); ok {
			search = value
		}
	}
	failure := unix.ENOENT
	for dir := range strings.SplitSeq(search, ":") {
		if !path.IsAbs(dir) {
			dir = path.Join(request.Dir, dir)
		}
		candidate := dir + "/" + name
		var stat unix.Stat_t
		if unix.Stat(candidate, &stat) != nil || stat.Mode&unix.S_IFMT == unix.S_IFDIR {
			continue
		}
		if err := unix.Access(candidate, unix.X_OK); !errors.Is(err, unix.EACCES) {
			return candidate, nil
		}
		failure = unix.EACCES
	}
	return "", failure
}

func openTerminal(rows, cols uint16) (master, slave int, err error) {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	if master, err = unix.Open("/dev/pts/ptmx", flags|unix.O_NONBLOCK, 0); err != nil {
		return -1, -1, err
	}
	if err := unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0); err != nil {
		return master, -1, err
	}
	if err := unix.IoctlSetWinsize(master, unix.TIOCSWINSZ, &unix.Winsize{Row: rows, Col: cols}); err != nil {
		return master, -1, err
	}
	peer, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(master), unix.TIOCGPTPEER, flags)
	if errno != 0 {
		return master, -1, errno
	}
	return master, int(peer), nil
}
