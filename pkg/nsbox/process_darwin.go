package nsbox

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/reexec"
	"github.com/nsbox/nsbox/internal/stream"
	"github.com/nsbox/nsbox/pkg/seatbelt"
)

// A seatbeltProcess is a command that leads a session of its own.
type seatbeltProcess struct {
	box      *Sandbox
	relay    *stream.Relay
	terminal *os.File
	process  *os.Process
	done     chan struct{}

	mu     sync.Mutex
	exit   reexec.Exit
	reaped bool
	lost   bool
}

func (s *Sandbox) start(c *Cmd) (process, error) {
	limits := c.limits()
	if err := refuseBeyondSeatbelt(Config{}, limits); err != nil {
		return nil, err
	}
	relay, err := stream.New(stream.Streams{Stdin: c.Stdin, Stdout: c.Stdout, Stderr: c.Stderr}, c.Terminal != nil)
	if err != nil {
		return nil, &SetupError{Step: "create the command's streams", Err: err}
	}
	p := &seatbeltProcess{box: s, relay: relay, done: make(chan struct{})}

	s.mu.Lock()
	defer s.mu.Unlock()
	started := time.Now()
	if err = ErrClosed; !s.stopped {
		err = p.launch(c)
	}
	relay.CloseChild()
	if err != nil {
		relay.Abort()
		_ = p.terminal.Close()
		return nil, err
	}
	s.running[p] = true
	s.ended.Go(func() { p.reap(started, limits.Timeout) })
	relay.Start(p.terminal, limits.Output, func() { _ = p.kill() })
	return p, nil
}

func (p *seatbeltProcess) launch(c *Cmd) error {
	env, dir, policy := c.environment(), p.box.resolve(c.Dir), p.box.policy
	program, err := findProgram(c.Args[0], dir, env.get("PATH"))
	if err != nil {
		return &ExecError{Name: c.Args[0], Err: err}
	}
	standard, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if c.Terminal != nil && err == nil {
		_ = standard.Close()
		standard, err = p.openTerminal(*c.Terminal)
	}
	if err != nil {
		return &SetupError{Step: "create the command's streams", Err: err}
	}
	defer standard.Close()
	if c.Terminal != nil {
		policy.Terminal = standard.Name()
	}

	attributes := &syscall.ProcAttr{Dir: dir, Env: env, Sys: &syscall.SysProcAttr{Setsid: true, Setctty: c.Terminal != nil}}
	for _, fd := range p.relay.Child {
		if fd < 0 {
			fd = int(standard.Fd())
		}
		attributes.Files = append(attributes.Files, uintptr(fd))
	}
	for _, file := range c.ExtraFiles {
		attributes.Files = append(attributes.Files, file.Fd())
	}
	if attributes.Files, err = closingOthers(attributes.Files); err != nil {
		return &SetupError{Step: "list the open descriptors", Err: err}
	}
	args, err := policy.Args(append([]string{program}, c.Args[1:]...)...)
	if err != nil {
		return err
	}
	pid, err := syscall.ForkExec(seatbelt.Launcher, append([]string{seatbelt.Launcher}, args...), attributes)
	runtime.KeepAlive(c.ExtraFiles)
	if err != nil {
		return &SetupError{Step: "start the command in", Path: dir, Err: err}
	}
	p.process, err = os.FindProcess(pid)
	return err
}

// closingOthers extends files so that the child closes each further descriptor
// that it would inherit. Seatbelt does not check those that are already open.
func closingOthers(files []uintptr) ([]uintptr, error) {
	dir, err := os.Open("/dev/fd")
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(-1)
	for _, name := range names {
		fd, _ := strconv.Atoi(name)
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err == nil && flags&unix.FD_CLOEXEC == 0 {
			for len(files) <= fd {
				files = append(files, ^uintptr(0))
			}
		}
	}
	return files, err
}

// findProgram searches the sandbox's PATH, where exec.LookPath would search ours.
func findProgram(name, dir, searchPath string) (string, error) {
	directories := filepath.SplitList(searchPath)
	if strings.Contains(name, "/") {
		directories = []string{""}
	}
	var failure error = unix.ENOENT
	for _, directory := range directories {
		program := filepath.Join(directory, name)
		if !filepath.IsAbs(program) {
			program = filepath.Join(dir, program)
		}
		if info, err := os.Stat(program); err == nil {
			if info.Mode().IsRegular() && unix.Access(program, unix.X_OK) == nil {
				return program, nil
			}
			failure = unix.EACCES
		}
	}
	return "", failure
}

// openTerminal keeps a new terminal's master, and returns the command's end.
func (p *seatbeltProcess) openTerminal(size WindowSize) (*os.File, error) {
	blocking, tty, err := pty.Open()
	if err != nil {
		return nil, err
	}
	defer blocking.Close()
	// The relay needs deadlines, which only a file that starts non-blocking has.
	fd, err := unix.FcntlInt(blocking.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err == nil {
		err = unix.SetNonblock(fd, true)
		p.terminal = os.NewFile(uintptr(fd), "terminal")
	}
	if err = cmp.Or(err, p.resize(size)); err != nil {
		return nil, errors.Join(err, tty.Close())
	}
	return tty, nil
}

func (p *seatbeltProcess) reap(started time.Time, timeout time.Duration) {
	defer close(p.done)
	if timeout > 0 {
		defer time.AfterFunc(timeout, func() { _ = p.end(reexec.TimedOut) }).Stop()
	}
	state, err := p.process.Wait()

	p.mu.Lock()
	// Later the group's number could be another's, so its other members end now.
	_ = unix.Kill(-p.process.Pid, unix.SIGKILL)
	p.reaped, p.lost, p.exit.Wall = true, err != nil, time.Since(started)
	if err == nil {
		p.exit.Status = uint32(state.Sys().(syscall.WaitStatus))
		p.exit.CPU = state.UserTime() + state.SystemTime()
		p.exit.PeakMemory = state.SysUsage().(*syscall.Rusage).Maxrss
	}
	p.mu.Unlock()

	p.box.mu.Lock()
	defer p.box.mu.Unlock()
	delete(p.box.running, p)
}

func (p *seatbeltProcess) signal(signal syscall.Signal) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.reaped:
		return os.ErrProcessDone
	case slices.Contains(groupSignals, signal):
		return unix.Kill(-p.process.Pid, signal)
	}
	return p.process.Signal(signal)
}

func (p *seatbeltProcess) kill() error { return p.end(reexec.Killed) }

func (p *seatbeltProcess) end(verdict reexec.Verdict) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.reaped {
		return os.ErrProcessDone
	}
	p.exit.Verdict = cmp.Or(p.exit.Verdict, verdict)
	return unix.Kill(-p.process.Pid, unix.SIGKILL)
}

func (p *seatbeltProcess) resize(size WindowSize) error { return resizeTerminal(p.terminal, size) }

func (p *seatbeltProcess) wait() (*Result, error) {
	<-p.done
	open, err := p.relay.Finish()
	for _, output := range open {
		_ = output.Close()
	}
	result := &Result{Reason: ReasonLost, ExitCode: ExitFailure}
	if !p.lost {
		result = resultOf(p.exit, p.relay.Exceeded())
	}
	result.Enforced = p.box.Enforced()
	return result, err
}
