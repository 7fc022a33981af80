package nsbox

import (
	"cmp"
	"context"
	"errors"
	"os"
	"runtime"
	"slices"
	"syscall"

	"github.com/nsbox/nsbox/internal/launch"
	"github.com/nsbox/nsbox/internal/reexec"
	"github.com/nsbox/nsbox/internal/stream"
)

// A confinedProcess is a command that a sandbox's init runs.
type confinedProcess struct {
	box      *Sandbox
	session  *launch.Session
	relay    *stream.Relay
	terminal *os.File
	last     bool
	denials  func() []Denial
}

func (s *Sandbox) start(c *Cmd) (process, error) {
	limits := c.limits()
	if limits.CPUTime > 0 && s.cpuTimeErr != nil {
		return nil, s.cpuTimeErr
	}
	relay, err := stream.New(stream.Streams{Stdin: c.Stdin, Stdout: c.Stdout, Stderr: c.Stderr}, c.Terminal != nil)
	if err != nil {
		return nil, &SetupError{Step: "create the command's streams", Err: err}
	}
	request := &reexec.Start{
		Args:   c.Args,
		Env:    c.environment(),
		Dir:    s.resolve(c.Dir),
		Files:  slices.Clone(relay.Child[:]),
		Clocks: reexec.Clocks{Wall: limits.Timeout, CPU: limits.CPUTime},
		Last:   c.open != nil && s.attached == nil,
	}
	for _, file := range c.ExtraFiles {
		request.Files = append(request.Files, int(file.Fd()))
	}
	if c.Terminal != nil {
		request.Terminal, request.Rows, request.Cols = true, c.Terminal.Rows, c.Terminal.Cols
	}
	p := &confinedProcess{box: s, relay: relay, last: request.Last, denials: s.watchDenials(c.ctx)}
	p.session, err = s.client.Start(request)
	runtime.KeepAlive(c.ExtraFiles)
	relay.CloseChild()
	if s.hurried { // the request was queued, to spare a round trip
		s.sweep()
		s.hurried, err = false, cmp.Or(s.awaitInit(c.ctx), err)
	}
	if err == nil {
		p.terminal, err = p.session.Started(c.ctx)
	}
	if err != nil {
		p.session.Close()
		relay.Abort()
		p.denials()
		return nil, startError(err)
	}
	relay.Start(p.terminal, limits.Output, func() { _ = p.kill() })
	return p, nil
}

func startError(err error) error {
	if failure, ok := errors.AsType[*launch.Error](err); ok && failure.Step == reexec.StepExecute {
		return &ExecError{Name: failure.Path, Err: failure.Err}
	}
	return publicError(err)
}

func (p *confinedProcess) signal(signal syscall.Signal) error {
	action := reexec.SignalProcess
	if slices.Contains(groupSignals, signal) {
		action = reexec.SignalGroup
	}
	return p.control(reexec.Control{Action: action, Signal: signal})
}

func (p *confinedProcess) kill() error { return p.control(reexec.Control{Action: reexec.KillTree}) }

// rearm restarts the command's clocks and usage, under c's limits. It waits for
// init, or a short program could be over before its clocks began.
func (p *confinedProcess) rearm(c *Cmd) error {
	limits := c.limits()
	if limits.CPUTime > 0 && p.box.cpuTimeErr != nil {
		return p.box.cpuTimeErr
	}
	p.relay.SetLimit(limits.Output)
	p.denials()
	p.denials = p.box.network.watchDenials()
	err := p.control(reexec.Control{Action: reexec.Rearm, Clocks: reexec.Clocks{Wall: limits.Timeout, CPU: limits.CPUTime}})
	if err == nil {
		_, err = p.session.Started(c.ctx)
	}
	if err != nil {
		p.session.Close() // its Exit may have come in place of the Reply
	}
	return err
}

func (p *confinedProcess) control(message reexec.Control) error {
	err := p.session.Control(message)
	if errors.Is(err, launch.ErrGone) {
		return os.ErrProcessDone
	}
	return err
}

func (p *confinedProcess) resize(size WindowSize) error { return resizeTerminal(p.terminal, size) }

func (p *confinedProcess) wait() (*Result, error) {
	defer p.session.Close()
	exit, lost := p.session.Wait()
	if lost == nil && p.last {
		p.box.empty.Store(true)
	}
	open, err := p.relay.Finish()
	p.box.discard(open)
	result := &Result{Reason: ReasonLost, ExitCode: ExitFailure}
	if lost == nil {
		result = resultOf(exit, p.relay.Exceeded())
	}
	result.Enforced, result.Denied = p.box.Enforced(), p.denials()
	if p.last && !result.Success() {
		result.Denied = append(result.Denied, p.box.unrouted()...)
	}
	return result, err
}

// discard leaves init to drain the outputs that background processes still hold.
func (s *Sandbox) discard(outputs []*os.File) {
	for _, output := range outputs {
		if raw, err := output.SyscallConn(); err == nil && !s.empty.Load() {
			_ = raw.Control(func(fd uintptr) {
				_, _ = s.client.Call(context.Background(), reexec.Call{Op: reexec.Discard, FDs: []int{int(fd)}})
			})
		}
		_ = output.Close()
	}
}
