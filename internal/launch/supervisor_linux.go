package launch

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/reexec"
	"github.com/nsbox/nsbox/internal/spawn"
)

// SupervisorName is the argv[0] that makes a process a supervisor.
const SupervisorName = "nsbox-supervisor"

// A Supervisor is a detached sandbox's owner, as the process that started it sees it.
type Supervisor struct {
	*Conn
	pidfd *os.File
	ended chan struct{}
}

// StartSupervisor runs init's program as a supervisor, in a session of its own.
// Its first message is order, and it inherits no files but stderr, lock and listener.
func StartSupervisor(order []byte, env []string, stderr, lock, listener *os.File) (*Supervisor, error) {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return nil, err
	}
	defer func() { _ = null.Close() }()
	ours, theirs, err := newPair(false)
	if err != nil {
		return nil, err
	}
	defer reexec.CloseAll(theirs)
	p := &Supervisor{Conn: &Conn{ours}, ended: make(chan struct{})}
	// Sent first, so that no supervisor is left without one if we die.
	if err = p.Send(order); err == nil {
		err = withFDs([]*os.File{null, null, stderr, lock, listener}, nil, func(fds []int) error { return p.clone(append(fds, theirs), env) })
	}
	if err != nil {
		p.Close()
		return nil, err
	}
	go func() {
		reapAndClose(p.pidfd)
		close(p.ended)
	}()
	return p, nil
}

func (p *Supervisor) clone(fds []int, env []string) error {
	program.Lock()
	executable, err := os.OpenFile(programLink(), unix.O_PATH, 0)
	program.Unlock()
	if err != nil {
		return err
	}
	defer func() { _ = executable.Close() }()
	fds = append(fds, int(executable.Fd()))
	last := uintptr(len(fds) - 1)
	const step = "start the supervisor"
	const usualSteps = 16
	child := spawn.New(unix.CLONE_PIDFD, usualSteps)
	child.Call(step, unix.SYS_SETSID)
	child.Files(fds)
	child.Call(step, unix.SYS_FCNTL, last, unix.F_SETFD, unix.FD_CLOEXEC)
	child.Call(step, unix.SYS_EXECVEAT, last, child.String(""),
		child.Strings([]string{SupervisorName}), child.Strings(env), unix.AT_EMPTY_PATH)
	failure := child.Start()
	runtime.KeepAlive(executable)
	if failure != nil {
		if failure.Step != spawn.StepClone {
			child.Reap()
			reexec.CloseAll(child.PidFD())
		}
		return &Error{Step: step, Err: failure.Errno}
	}
	p.pidfd = pidFile(child, "supervisor")
	return nil
}

// Kill ends the supervisor at once, and waits until it has gone.
func (p *Supervisor) Kill() {
	sendKill(p.pidfd)
	<-p.ended
}

// Ended is closed once the supervisor has exited.
func (p *Supervisor) Ended() <-chan struct{} { return p.ended }

// An Inheritance is what [StartSupervisor] hands to a supervisor.
type Inheritance struct {
	Starter        *Conn
	Lock, Listener *os.File
}

// Inherited returns nil unless this process was started as a supervisor.
func Inherited() *Inheritance {
	if len(os.Args) != 1 || os.Args[0] != SupervisorName {
		return nil
	}
	const lock, listener, starter = 3, 4, 5
	for _, fd := range []int{lock, listener, starter} {
		unix.CloseOnExec(fd)
	}
	return &Inheritance{NewConn(starter), os.NewFile(lock, "lock"), os.NewFile(listener, "listener")}
}
