// Package spawn starts a process that runs a prepared list of system calls.
//
// The child shares the caller's memory until it executes a program, so the
// cost does not grow with the caller's size, even into a new user namespace,
// where os/exec copies the page tables. It runs no Go code and touches no stack.
package spawn

import (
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

	// tolerated, unless zero, lets the next step follow a failure. Start still
	// reports any but this one.
	tolerated uint64
}

const anyErrno = ^uint64(0)

// failure returns zero unless the step has failed in a way that matters.
func (s *step) failure() syscall.Errno {
	switch {
	case s.result < 0 && s.tolerated != anyErrno && s.tolerated != uint64(-s.result):
		return syscall.Errno(-s.result)
	case s.trap == unix.SYS_WRITE && s.result > 0 && s.result < int64(s.args[2]):
		return unix.ENOSPC
	}
	return 0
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

// WorkingDirectory is AT_FDCWD as an argument for a step.
const WorkingDirectory = ^uintptr(-unix.AT_FDCWD - 1)

// An Error names the step that failed.
type Error struct {
	Step  string
	Errno syscall.Errno

	// Index counts the steps before it, and Stopped says that it took no effect and
	// that none ran after it.
	Index   int
	Stopped bool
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

	// sharing is cleared by the kernel when the child lets go of our memory.
	sharing atomic.Uint32

	// After Hold, the child waits to read release at the last of its heldSteps.
	heldSteps, release int
}

// New prepares a child that is cloned with these further flags.
func New(flags uint64, usualSteps int) *Process {
	p := &Process{pidfd: -1}
	p.steps, p.names = make([]step, 0, usualSteps), make([]string, 0, usualSteps)
	// Without handlers, no signal can run Go code on the shared stack.
	p.args.flags = flags | unix.CLONE_VM | unix.CLONE_CLEAR_SIGHAND | unix.CLONE_PARENT_SETTID | unix.CLONE_CHILD_CLEARTID
	p.args.parentTID = uint64(Pointer(p, &p.pid))
	p.args.childTID = uint64(Pointer(p, &p.sharing))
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
	if p.heldSteps > 0 && len(p.steps) == cap(p.steps) {
		panic("spawn: no room for a step where the child would find it")
	}
	s := step{trap: trap, result: -int64(unix.ECANCELED)}
	copy(s.args[:], args)
	p.steps = append(p.steps, s)
	p.names = append(p.names, name)
}

// Len returns the number of steps so far.
func (p *Process) Len() int { return len(p.steps) }

// Try adds a system call whose failure does not matter.
func (p *Process) Try(trap uintptr, args ...uintptr) {
	p.Call("", trap, args...)
	p.steps[len(p.steps)-1].tolerated = anyErrno
}

// Tolerate lets the last step fail with errno. Later steps run after any failure
// of it, so they must not rely on it.
func (p *Process) Tolerate(errno syscall.Errno) { p.steps[len(p.steps)-1].tolerated = uint64(errno) }

// WriteFile adds the steps that write text to path. Descriptor 0 must be free.
func (p *Process) WriteFile(name, path string, flags, mode uintptr, text string) {
	p.Call(name, unix.SYS_OPENAT, WorkingDirectory, p.String(path), unix.O_WRONLY|flags, mode)
	p.Call(name, unix.SYS_WRITE, 0, p.String(text), uintptr(len(text)))
	p.Call(name, unix.SYS_CLOSE, 0)
}

// Files adds the steps that make fds the child's descriptors 0, 1, 2 and so on,
// and close every other.
func (p *Process) Files(fds []int) {
	const name, lastFD = "pass descriptors", 1<<32 - 1
	spare := len(fds)
	for _, fd := range fds {
		spare = max(spare, fd+1)
	}
	// The child starts out with our table, so as to copy no more of it than it needs.
	p.args.flags |= unix.CLONE_FILES
	p.Call(name, unix.SYS_CLOSE_RANGE, uintptr(spare), lastFD, unix.CLOSE_RANGE_UNSHARE)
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
	p.Call(name, unix.SYS_CLOSE_RANGE, uintptr(len(fds)), lastFD)
}

// Capabilities adds a step that sets the child's capabilities.
func (p *Process) Capabilities(effective, permitted, inheritable uint32) {
	header := &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	data := &[2]unix.CapUserData{{Effective: effective, Permitted: permitted, Inheritable: inheritable}}
	p.Call("set capabilities", unix.SYS_CAPSET, Pointer(p, header), Pointer(p, data))
}
