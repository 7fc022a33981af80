package reexec

import (
	"cmp"
	"errors"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	_ "github.com/nsbox/nsbox/internal/reexec/early" // calls run
	"github.com/nsbox/nsbox/pkg/mount"
	"github.com/nsbox/nsbox/pkg/rootfs"
)

// Capabilities is the set, within the sandbox's own user namespace, that init
// needs: to mount, to act for overlays, to change user, and to see which command
// a process belongs to. It has no say over the network.
const Capabilities = 1<<unix.CAP_SYS_ADMIN |
	1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_DAC_READ_SEARCH | 1<<unix.CAP_FOWNER |
	1<<unix.CAP_SETUID | 1<<unix.CAP_SETGID | 1<<unix.CAP_SETPCAP |
	1<<unix.CAP_SYS_PTRACE | 1<<unix.CAP_SYS_NICE

// run is init's main function.
//
//go:linkname run github.com/nsbox/nsbox/internal/reexec/early.runInit
func run() {
	calmMonitor()
	var setup Setup
	if err := Receive(lifelineFD, &setup); err != nil {
		die("read the set-up", err)
	}
	s := &server{setup: &setup, spawned: make(chan struct{}, 1), watched: map[int]func(){}}
	if err := s.protect(); err != nil {
		_ = Send(lifelineFD, replyTo(err))
		unix.Exit(1)
	}
	entered := make(chan error, 1)
	go s.spawn(entered)
	err := s.enterRoot()
	if entered <- err; err != nil {
		select {} // spawn reports it, and exits
	}
	s.serve()
}

// die ends the sandbox. Anything unforeseen in init comes here, so that no
// workload runs on unsupervised.
func die(step string, err error) {
	_, _ = unix.Write(2, []byte(step+": "+err.Error()))
	unix.Exit(1)
}

// A stepError keeps what a Reply carries.
type stepError = mount.Error

func failed(step, path string, err error) error {
	if err == nil {
		return nil
	}
	return &stepError{Step: step, Path: path, Err: err}
}

func replyTo(err error, fds ...int) *Reply {
	if err == nil {
		return &Reply{FDs: fds}
	}
	reply := &Reply{Errno: unix.EINVAL}
	errors.As(err, &reply.Errno)
	if step := (*stepError)(nil); errors.As(err, &step) {
		reply.Step, reply.Path = step.Step, step.Path
	}
	return reply
}

// protect readies this process to live beside the workload.
func (s *server) protect() (err error) {
	// Before mounting, so that all that init creates belongs to the workload.
	if err := becomeUser(s.setup); err != nil {
		return failed("change to the sandbox's user", "", err)
	}
	// After the change of user, which resets it.
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return failed("hide init's memory", "", err)
	}
	// After the change of user too, which signals every thread.
	resetSignals()
	unix.Umask(0o022)
	// Until now, one processor kept the threads few. With one for each thread that
	// blocks, none waits for the scheduler to take one back.
	runtime.GOMAXPROCS(4)
	s.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	return failed("create epoll", "", err)
}

// enterRoot finishes the root that the owner has begun, and pivots into it.
func (s *server) enterRoot() error {
	var staged Staged
	if err := Receive(lifelineFD, &staged); err != nil {
		die("wait for the root", err)
	}
	root, err := mount.Build(s.setup.Plan, staged.Ops)
	if s.setup.Plan = nil; err == nil {
		s.layers, err = root.Enter()
	}
	return err
}

// spawn gives a thread what commands must inherit. Once the root is entered too,
// it answers the set-up and starts commands for ever.
func (s *server) spawn(entered <-chan error) {
	// Threads that the runtime starts from now on do not inherit this one's filter.
	runtime.LockOSThread()
	confineErr := s.confineThread()
	s.setup.Filter = nil
	err := cmp.Or(<-entered, confineErr)
	if Send(lifelineFD, replyTo(err)) != nil || err != nil {
		unix.Exit(1)
	}
	s.acceptStarts()
}

func becomeUser(setup *Setup) error {
	if setup.DropGroups {
		if err := syscall.Setgroups(nil); err != nil {
			return err
		}
	}
	if !setup.LeaveRoot {
		return nil
	}
	if err := syscall.Setresgid(rootfs.ID, rootfs.ID, rootfs.ID); err != nil {
		return err
	}
	return syscall.Setresuid(rootfs.ID, rootfs.ID, rootfs.ID)
}

// calmMonitor slows the runtime's first thread, which would wake every 20 µs for a
// process that has nothing to preempt. This only saves time, so may fail.
func calmMonitor() {
	if fd, err := unix.Open("/proc/2/timerslack_ns", unix.O_WRONLY|unix.O_CLOEXEC, 0); err == nil {
		_, _ = unix.Write(fd, []byte("2000000"))
		CloseAll(fd)
	}
}

// confineThread gives the calling thread what every command must inherit.
func (s *server) confineThread() error {
	if err := limitProcess(); err != nil {
		return failed("set rlimits", "", err)
	}
	if err := unix.PthreadSigmask(unix.SIG_SETMASK, &unix.Sigset_t{}, nil); err != nil {
		return failed("unblock signals", "", err)
	}
	for capability := uintptr(0); ; capability++ {
		err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0)
		if errors.Is(err, unix.EINVAL) { // past the last
			break
		}
		if err != nil {
			return failed("drop capabilities", "", err)
		}
	}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return failed("set no_new_privs", "", err)
	}
	return s.loadFilter(s.setup.Filter)
}

func bpfProgram(filter []byte) *unix.SockFprog {
	return &unix.SockFprog{Len: uint16(len(filter) / unix.SizeofSockFilter), Filter: (*unix.SockFilter)(unsafe.Pointer(&filter[0]))}
}

func limitProcess() error {
	// Go raised the soft limit to the hard one, which can be a billion, and
	// some programs close every possible descriptor.
	const openFiles = 1 << 16
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return err
	}
	limit.Cur = min(limit.Max, openFiles)
	if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return err
	}
	if err := unix.Getrlimit(unix.RLIMIT_CORE, &limit); err != nil {
		return err
	}
	// One byte, unlike none, also stops a dump from being piped to a host program.
	core := min(limit.Max, 1)
	return unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{Cur: core, Max: core})
}
