package reexec

import (
	"cmp"
	"errors"
	"runtime"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	_ "github.com/nsbox/nsbox/internal/reexec/early" // calls run
	"github.com/nsbox/nsbox/pkg/mount"
	"github.com/nsbox/nsbox/pkg/rootfs"
)

// Capabilities is the set, within the sandbox's own user namespace, that init
// needs: to mount, to act for overlays, to change user, to set the network and
// sysctls up, and to see which command a process belongs to.
const Capabilities = 1<<unix.CAP_SYS_ADMIN |
	1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_DAC_READ_SEARCH | 1<<unix.CAP_FOWNER |
	1<<unix.CAP_SETUID | 1<<unix.CAP_SETGID | 1<<unix.CAP_SETPCAP |
	1<<unix.CAP_NET_ADMIN | 1<<unix.CAP_NET_RAW | 1<<unix.CAP_SYS_RESOURCE | 1<<unix.CAP_SYS_PTRACE | 1<<unix.CAP_SYS_NICE

var sysctls = []string{
	// Seccomp cannot read clone3's flags, so this is what stops nested namespaces.
	"user/max_user_namespaces=0",
	"net/ipv4/ip_unprivileged_port_start=0",
	"net/ipv4/ping_group_range=1000 1000",
}

// run is init's main function.
//
//go:linkname run github.com/nsbox/nsbox/internal/reexec/early.runInit
func run() {
	var setup Setup
	if err := Receive(lifelineFD, &setup); err != nil {
		die("read the set-up", err)
	}
	s := &server{setup: &setup, spawned: make(chan struct{}, 1), watched: map[int]func(){}}
	err := s.prepare()
	if Send(lifelineFD, replyTo(err)) != nil || err != nil {
		unix.Exit(1)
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

// prepare builds the sandbox around this process.
func (s *server) prepare() (err error) {
	setup := s.setup
	// Before mounting, so that all that init creates belongs to the workload.
	if err := becomeUser(setup); err != nil {
		return failed("change to the sandbox's user", "", err)
	}
	// After the change of user, which resets it.
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return failed("hide init's memory", "", err)
	}
	// After the change of user too, which signals every thread.
	resetSignals()
	unix.Umask(0o022)
	if s.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return failed("create epoll", "", err)
	}
	confined := make(chan error, 1)
	s.entered.Add(1)
	go s.spawn(confined)
	root, err := mount.Build(setup.Plan)
	// Before the pivot, because the other thread needs the old /proc.
	if err := cmp.Or(<-confined, err); err != nil {
		return err
	}
	setup.Plan, setup.Filter = nil, nil
	if s.layers, err = root.Enter(); err == nil {
		s.entered.Done()
	}
	return err
}

// spawn sets the namespaces up while the root is built, and then starts
// commands for ever, on a thread that holds what they must inherit.
func (s *server) spawn(confined chan<- error) {
	// Threads that the runtime starts from now on do not inherit this one's filter.
	runtime.LockOSThread()
	err := configureNamespaces(s.setup)
	if err == nil {
		serveEarlySockets()
		err = s.confineThread()
	}
	confined <- err
	if err == nil {
		s.acceptStarts()
	}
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

func configureNamespaces(setup *Setup) error {
	if err := unix.Sethostname([]byte(rootfs.Hostname)); err != nil {
		return failed("set the host name", "", err)
	}
	// A fresh procfs, because a container's own has /proc/sys read-only.
	proc, err := mount.NewProc()
	if err != nil {
		return failed("mount", "/proc", err)
	}
	defer CloseAll(proc)
	// The runtime's first thread is its monitor, which would wake every 20 µs for
	// a process that has nothing to preempt. This only saves time, so may fail.
	_ = writeFile(proc, "2/timerslack_ns", "2000000")
	for _, sysctl := range append(sysctls, setup.Sysctls...) {
		name, value, _ := strings.Cut(sysctl, "=")
		if err := writeFile(proc, "sys/"+name, value); err != nil {
			return failed("write", "/proc/sys/"+name, err)
		}
	}
	return failed("bring up", "lo", loopbackUp())
}

func writeFile(dir int, name, value string) error {
	fd, err := unix.Openat(dir, name, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer CloseAll(fd)
	_, err = unix.Write(fd, []byte(value))
	return err
}

func loopbackUp() error {
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer CloseAll(socket)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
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
