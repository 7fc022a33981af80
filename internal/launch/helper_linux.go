package launch

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/reexec"
	"github.com/nsbox/nsbox/internal/spawn"
)

const stepEnter = "enter the sandbox"

// withHelper calls use with a process to run. That process shares our descriptors,
// and first joins init's user namespace, with every capability, and these others.
// It is in no sandbox's pid namespace, so no workload can see it.
func (p *Init) withHelper(namespaces uintptr, usualSteps int, use func(*spawn.Process) error) error {
	err := withFDs([]*os.File{p.pidfd}, nil, func(fds []int) error {
		helper := spawn.New(unix.CLONE_FILES, usualSteps)
		defer helper.Reap()
		helper.Call(stepEnter, unix.SYS_SETNS, uintptr(fds[0]), unix.CLONE_NEWUSER|namespaces)
		return use(helper)
	})
	failure, ok := errors.AsType[*spawn.Error](err)
	switch {
	case !ok:
		return err
	case failure.Step == stepEnter && failure.Errno == unix.ESRCH:
		return ErrGone
	case failure.Errno == unix.ECANCELED:
		return &Error{Step: stepEnter, Err: errors.New("the helper process was killed")}
	}
	return &Error{Step: failure.Step, Err: failure.Errno}
}

// Sockets makes sockets inside the sandbox's network namespace, with every
// capability there, and sees that lo is up. Each kind is a domain, a type and a
// protocol. It does not wait for init.
func (p *Init) Sockets(kinds ...[3]int) (fds []int, err error) {
	const step = "create a socket"
	err = p.withHelper(unix.CLONE_NEWNET, len(kinds)+3, func(helper *spawn.Process) error {
		first := helper.Len()
		for _, kind := range kinds {
			helper.Call(step, unix.SYS_SOCKET, uintptr(kind[0]), uintptr(kind[1])|unix.SOCK_CLOEXEC, uintptr(kind[2]))
		}
		failure := helper.Run()
		for i := range kinds {
			if fd := helper.Result(first + i); fd >= 0 {
				fds = append(fds, int(fd))
			}
		}
		if failure != nil {
			return failure
		}
		return nil
	})
	if err == nil && !p.loopbackUp.Load() { // stage may not have got that far
		err = unix.IoctlIfreq(fds[0], unix.SIOCSIFFLAGS, loopbackUp())
		p.loopbackUp.Store(err == nil)
	}
	if err != nil {
		reexec.CloseAll(fds...)
		return nil, err
	}
	return fds, nil
}

func loopbackUp() *unix.Ifreq {
	request, _ := unix.NewIfreq("lo") // fails only for a long name
	request.SetUint16(unix.IFF_UP)
	return request
}
