package spawn

import (
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Start clones the child, and returns once it has executed a program or ended.
// Unless the failed step is StepClone, the caller must reap it, with __WALL or by Reap.
func (p *Process) Start() *Error { return p.StartBeside(nil) }

// StartBeside is Start, and calls meanwhile while the child runs its steps.
func (p *Process) StartBeside(meanwhile func()) *Error {
	failure := p.run(meanwhile)
	if failure != nil && failure.Errno == unix.ECANCELED && failure.Index >= p.heldSteps {
		return nil // it was killed on the way, as its status will tell
	}
	return failure
}

// Run is Start for a child that executes no program. If it is killed, the step
// that it had reached fails with ECANCELED.
func (p *Process) Run() *Error { return p.run(nil) }

// Hold clones the child now, to run the steps so far and then wait. Start lets it
// go on with up to room further steps, of which Files must be one.
func (p *Process) Hold(room int) *Error {
	release, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if errno, failed := err.(syscall.Errno); failed { //nolint:errorlint // It is bare.
		return &Error{Step: StepClone, Errno: errno}
	}
	p.args.flags |= unix.CLONE_FILES
	p.Call("hold the process for", unix.SYS_READ, uintptr(release), Pointer(p, new(uint64)), 8)
	// Unlike append, make leaves the unused pages untouched.
	p.steps = append(make([]step, 0, len(p.steps)+room+1), p.steps...)
	if failure := p.clone(); failure != nil {
		_ = unix.Close(release)
		return failure
	}
	p.heldSteps, p.release = len(p.steps), release
	return nil
}

func (p *Process) run(meanwhile func()) *Error {
	p.Call("exit", unix.SYS_EXIT_GROUP)
	if p.heldSteps > 0 {
		defer unix.Close(p.release)
		if _, err := unix.Write(p.release, []byte{0: 1, 7: 0}); err != nil {
			panic(err) // the child would wait for ever
		}
	} else {
		if meanwhile == nil {
			p.args.flags |= unix.CLONE_VFORK
		}
		if failure := p.clone(); failure != nil {
			return failure
		}
	}
	p.await(meanwhile)
	for i := range len(p.steps) - 1 {
		if s := &p.steps[i]; s.failure() != 0 {
			stopped := s.result < 0 && s.tolerated == 0 && s.failure() != unix.ECANCELED
			return &Error{p.names[i], s.failure(), i, stopped}
		}
	}
	return nil
}

func (p *Process) clone() *Error {
	p.sharing.Store(1)
	if result := clone(&p.args, unsafe.Sizeof(p.args), &p.steps[0]); result < 0 {
		return &Error{Step: StepClone, Errno: syscall.Errno(-result)}
	}
	return nil
}

// await returns once the child has no more use for the steps, even if meanwhile panics.
func (p *Process) await(meanwhile func()) {
	defer func() {
		const futexWait = 0
		for p.sharing.Load() != 0 {
			_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&p.sharing)), futexWait, 1, 0, 0, 0)
		}
	}()
	if meanwhile != nil {
		meanwhile()
	}
}

// Result returns what the step with this index returned: for a failure, or if it
// did not run, a negative number.
func (p *Process) Result(index int) int64 { return p.steps[index].result }

// Reap waits for the end of the child, if there is one.
func (p *Process) Reap() {
	for err := error(unix.EINTR); p.Pid() > 0 && err == unix.EINTR; {
		_, err = unix.Wait4(p.Pid(), nil, unix.WALL, nil)
	}
}

// Pid is the child's id, or 0 before it exists. It may be called during Start.
func (p *Process) Pid() int { return int(atomic.LoadInt32(&p.pid)) }

// PidFD is the descriptor that CLONE_PIDFD asked for.
func (p *Process) PidFD() int { return int(p.pidfd) }
