// Package spawn starts a process that runs a prepared list of system calls.
//
// The child shares the caller's memory until it executes a program, so the
// cost does not grow with the caller's size, even into a new user namespace,
// where os/exec copies the page tables. It runs no Go code and touches no stack.
package spawn

import (
	"runtime"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A step is one system call. The assembly knows this layout.
type step struct {
	trap   uintptr
	args   [6]uintptr
	result int64

	// optional, unless zero, lets the next step follow a failure.
	optional uint64
}

// cloneArgs is the kernel's struct clone_args.
//
//nolint:unused // The kernel reads every field.
type cloneArgs struct {
	flags, pidfd, childTID, parentTID, exitSignal uint64
	stack, stackSize, tls, setTID, setTIDSize     uint64
	cgroup                                        uint64
}

// clone returns the child's pid or a negated errno. The child runs steps until
// one fails, and then exits with 127.
func clone(args *cloneArgs, size uintptr, steps *step) int64

// StepClone is the Step of an [Error] after which no child exists.
const StepClone = "clone"

// An Error names the step that failed.
type Error struct {
	Step  string
	Errno syscall.Errno
}

func (e *Error) Error() string { return e.Step + ": " + e.Errno.Error() }
func (e *Error) Unwrap() error { return e.Errno }

// A Process is a list of steps, and after Start the child that ran them.
type Process struct {
	args  cloneArgs
	steps []step
	names []string
	keep  []unsafe.Pointer
	pid   int32
	pidfd int32
}

// New prepares a child that is cloned with these further flags.
func New(flags uint64) *Process {
	const usualSteps = 80
	p := &Process{steps: make([]step, 0, usualSteps), names: make([]string, 0, usualSteps), pidfd: -1}
	// Without handlers, no signal can run Go code on the shared stack.
	p.args.flags = flags | unix.CLONE_VM | unix.CLONE_VFORK | unix.CLONE_CLEAR_SIGHAND | unix.CLONE_PARENT_SETTID
	p.args.parentTID = uint64(Pointer(p, &p.pid))
	p.args.pidfd = uint64(Pointer(p, &p.pidfd))
	return p
}

// Pointer returns value's address as an argument for one of p's steps.
func Pointer[T any](p *Process, value *T) uintptr {
	p.keep = append(p.keep, unsafe.Pointer(value))
	return uintptr(unsafe.Pointer(value))
}

// String returns a C string as an argument for a step. s must hold no NUL.
func (p *Process) String(s string) uintptr {
	text := make([]byte, len(s)+1)
	copy(text, s)
	return Pointer(p, &text[0])
}

// Strings returns an argv or envp as an argument for a step.
func (p *Process) Strings(list []string) uintptr {
	pointers := make([]uintptr, len(list)+1)
	for i, s := range list {
		pointers[i] = p.String(s)
	}
	return Pointer(p, &pointers[0])
}

// IntoCgroup makes the child start in the v2 cgroup that dir refers to.
func (p *Process) IntoCgroup(dir int) {
	p.args.flags |= unix.CLONE_INTO_CGROUP
	p.args.cgroup = uint64(dir)
}

// Call adds a system call, under the name that its failure will carry.
func (p *Process) Call(name string, trap uintptr, args ...uintptr) {
	s := step{trap: trap}
	copy(s.args[:], args)
	p.steps = append(p.steps, s)
	p.names = append(p.names, name)
}

// Try adds a system call whose failure does not matter.
func (p *Process) Try(trap uintptr, args ...uintptr) {
	p.Call("", trap, args...)
	p.steps[len(p.steps)-1].optional = 1
}

// Files adds the steps that make fds the child's descriptors 0, 1, 2 and so on,
// and close every other.
func (p *Process) Files(fds []int) {
	const name = "pass descriptors"
	spare := len(fds)
	for _, fd := range fds {
		spare = max(spare, fd+1)
	}
	sources := make([]uintptr, len(fds))
	for i, fd := range fds {
		if fd < len(fds) { // in the way of a target
			p.Call(name, unix.SYS_DUP3, uintptr(fd), uintptr(spare))
			fd, spare = spare, spare+1
		}
		sources[i] = uintptr(fd)
	}
	for i, fd := range sources {
		p.Call(name, unix.SYS_DUP3, fd, uintptr(i))
	}
	p.Call(name, unix.SYS_CLOSE_RANGE, uintptr(len(fds)), ^uintptr(0)>>32)
}

// Capabilities adds a step that sets the child's capabilities.
func (p *Process) Capabilities(effective, permitted, inheritable uint32) {
	header := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	data := &[2]unix.CapUserData{{Effective: effective, Permitted: permitted, Inheritable: inheritable}}
	p.Call("set capabilities", unix.SYS_CAPSET, Pointer(p, header), Pointer(p, data))
}

// Start clones the child, and returns once it has executed a program or ended.
// Unless the failed step is StepClone, the caller must reap it, with __WALL.
func (p *Process) Start() *Error {
	p.Call("exit", unix.SYS_EXIT_GROUP)
	result := clone(&p.args, unsafe.Sizeof(p.args), &p.steps[0])
	runtime.KeepAlive(p)
	if result < 0 {
		return &Error{StepClone, syscall.Errno(-result)}
	}
	for i := range p.steps {
		if result := p.steps[i].result; result < 0 && p.steps[i].optional == 0 {
			return &Error{p.names[i], syscall.Errno(-result)}
		}
	}
	return nil
}

// Pid is the child's id, or 0 before it exists. It may be called during Start.
func (p *Process) Pid() int { return int(atomic.LoadInt32(&p.pid)) }

// PidFD is the descriptor that CLONE_PIDFD asked for.
func (p *Process) PidFD() int { return int(p.pidfd) }
