package launch

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/reexec"
	"github.com/nsbox/nsbox/internal/reexec/early"
	"github.com/nsbox/nsbox/internal/shortage"
	"github.com/nsbox/nsbox/internal/spawn"
)

// initEnv is all of init's environment. It spares the runtime, and any C library,
// work that only a large process gains from.
var initEnv = []string{
	early.Marker + "=1", "GOTRACEBACK=none", "GOMAXPROCS=1", "GODEBUG=memprofilerate=0", "MALLOC_ARENA_MAX=1",
}

// An Init is a sandbox's first process, as its owner holds it.
type Init struct {
	*Client
	Pid int

	lifeline *socket
	pidfd    *os.File

	loopbackUp atomic.Bool

	watching sync.Once
	done     chan struct{}
	crash    string
}

// Start starts init, in the v2 cgroup cgroupDir unless that is -1, and calls
// meanwhile while the kernel makes the namespaces. Init then waits for MapUser
// and Setup. The caller must call Close.
func Start(cgroupDir int, meanwhile func()) (_ *Init, err error) {
	p := &Init{Client: &Client{}, done: make(chan struct{})}
	peers := [3]int{-1, -1, -1}
	defer func() {
		reexec.CloseAll(peers[:]...)
		if err != nil {
			p.lifeline.close()
			p.Client.Close()
		}
	}()
	var low [len(peers)]int
	for i, end := range []**socket{&p.lifeline, &p.starts, &p.calls} {
		if *end, peers[i], err = newPair(true); err != nil {
			return nil, err
		}
		var giveBack func()
		low[i], giveBack = lower(peers[i])
		defer giveBack()
	}
	files := []int{low[0], low[1], low[0], low[2]}
	meanwhile = sync.OnceFunc(meanwhile)
	path, direct := programPath()
	if direct {
		err = p.clone(cgroupDir, files, path, meanwhile)
	}
	// In its new user namespace, even root cannot enter another user's home.
	if step := (*Error)(nil); !direct || errors.As(err, &step) && step.Step == stepExecute && errors.Is(err, unix.EACCES) {
		var program int
		if program, err = sealedProgram(); err == nil {
			err = p.clone(cgroupDir, append(files, program), "", meanwhile)
		}
	}
	if err != nil {
		return nil, err
	}
	countInits(+1)
	return p, nil
}

const (
	stepProc    = "mount"
	stepExecute = "start init from"
)

// clone runs path, or if that is empty the last of files.
func (p *Init) clone(cgroupDir int, files []int, path string, meanwhile func()) error {
	const usualSteps = 32
	child := spawn.New(unix.CLONE_NEWUSER|unix.CLONE_NEWPID|unix.CLONE_PIDFD, usualSteps)
	if cgroupDir >= 0 {
		child.IntoCgroup(cgroupDir)
	}
	child.Call("create a session for", unix.SYS_SETSID)
	child.Files(files)
	// Not in the clone, which would keep the caller from its own work.
	child.Call(StepNamespaces, unix.SYS_UNSHARE, unix.CLONE_NEWNS|unix.CLONE_NEWNET|unix.CLONE_NEWIPC|unix.CLONE_NEWUTS)
	// Only a process of the pid namespace can make its procfs, and the stage is none.
	proc := child.String("proc")
	child.Call(stepProc, unix.SYS_MOUNT, proc, child.String("/proc"), proc, unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC)
	// Finding no cgroup, the Go runtime does not go on to parse every mount.
	child.Try(unix.SYS_MOUNT, child.String("/dev/null"), child.String("/proc/self/cgroup"), 0, unix.MS_BIND)
	// Init is not root in its namespace, so only ambient capabilities outlast exec.
	child.Capabilities(reexec.Capabilities, reexec.Capabilities, reexec.Capabilities)
	for capability := range uintptr(32) {
		if reexec.Capabilities>>capability&uint32(1) == 1 {
			child.Call("set capabilities", unix.SYS_PRCTL, unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_RAISE, capability)
		}
	}
	child.Call(stepExecute, unix.SYS_EXECVEAT, uintptr(len(files)-1), child.String(path),
		child.Strings([]string{"nsbox-init"}), child.Strings(initEnv), unix.AT_EMPTY_PATH)
	failure := child.StartBeside(meanwhile)
	if failure == nil {
		p.Pid, p.pidfd = child.Pid(), pidFile(child, "init")
		return nil
	}
	if failure.Step == spawn.StepClone {
		return &Error{Step: StepNamespaces, Err: failure.Errno}
	}
	child.Reap()
	reexec.CloseAll(child.PidFD())
	switch failure.Step {
	case stepProc:
		path = "/proc"
	case StepNamespaces:
		path = ""
	}
	return &Error{Step: failure.Step, Path: path, Err: failure.Errno}
}

// Setup makes init build the sandbox, and does what it can of that while init's
// runtime starts. The descriptors in setup may be closed on return. Ready waits
// for the outcome.
func (p *Init) Setup(setup *reexec.Setup) error {
	err := p.lifeline.send(setup)
	if err == nil {
		err = p.stage(setup)
	}
	if errors.Is(err, ErrGone) {
		return nil // Ready has init's last words
	}
	return err
}

// Ready waits until init has built the sandbox.
func (p *Init) Ready(ctx context.Context) error {
	_, err := p.lifeline.receiveReply(ctx)
	var text reexec.TextError
	if errors.As(err, &text) {
		p.crash = string(text)
	}
	p.watch()
	if text != "" || errors.Is(err, ErrGone) {
		p.kill()
		<-p.done
		return p.Err()
	}
	return err
}

// watch closes done when init lets go of the lifeline, and then reaps it.
func (p *Init) watch() {
	p.watching.Do(func() {
		go func() {
			const maxCrashReport = 1 << 10
			for {
				var text reexec.TextError
				err := p.lifeline.receive(&reexec.Reply{})
				if errors.As(err, &text) && len(p.crash) < maxCrashReport {
					p.crash += string(text)
				} else if shortage.Is(err) { // unwatched, it must not run on
					p.kill()
				} else if err != nil && text == "" {
					break
				}
			}
			countInits(-1)
			close(p.done)
			reapAndClose(p.pidfd)
			p.lifeline.close()
		}()
	})
}

// Done is closed once the sandbox has ended.
func (p *Init) Done() <-chan struct{} { return p.done }

// Err says why the sandbox ended. It is valid once Done is closed.
func (p *Init) Err() error {
	if p.crash == "" {
		return ErrGone
	}
	return &Error{Step: "init failed", Err: errors.New(strings.Join(strings.Fields(p.crash), " "))}
}

// Alive asks the kernel whether init still holds the lifeline.
func (p *Init) Alive() bool {
	alive := false
	_ = p.lifeline.raw.Control(func(fd uintptr) {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		alive = n == 0 || errors.Is(err, unix.EINTR) // which it returns only if nothing is ready
	})
	return alive
}

// Stop tells init to end every process, without waiting.
func (p *Init) Stop() {
	p.watch()
	_ = p.lifeline.raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_WR) })
	p.Client.Close()
}

// Close returns once no process of the workload is left. The kernel takes the
// namespaces apart afterwards.
func (p *Init) Close() {
	const patience = 3 * time.Second
	p.Stop()
	backstop := time.AfterFunc(patience, p.kill)
	defer backstop.Stop()
	<-p.done
}

func (p *Init) kill() { sendKill(p.pidfd) }
