//go:build linux

package server

import (
	"cmp"
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/nsbox/nsbox/internal/notation"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

// A sandboxStatus is an [nsbox.Status] without what is about the host.
type sandboxStatus struct {
	ID       string             `json:"id"`
	Token    string             `json:"token,omitempty" jsonschema:"works for this sandbox alone; given only on creation"`
	Name     string             `json:"name"`
	State    string             `json:"state" jsonschema:"running or ended"`
	Command  []string           `json:"command,omitempty"`
	Created  time.Time          `json:"created"`
	Ended    time.Time          `json:"ended,omitzero"`
	EndedBy  string             `json:"endedBy,omitempty" jsonschema:"kill, idle or shutdown, unless the main command ended it"`
	Limits   nsbox.StatusLimits `json:"limits"`
	Enforced []string           `json:"enforced,omitempty"`
	Usage    *nsbox.Usage       `json:"usage,omitempty"`
	Result   *nsbox.Result      `json:"result,omitempty"`
}

func statusOf(s nsbox.Status) sandboxStatus {
	return sandboxStatus{
		ID: s.ID, Name: s.Name, State: stateOf(s.State), Command: s.Command, Created: s.Created, Ended: s.Ended,
		EndedBy: s.EndedBy, Limits: s.Limits, Enforced: s.Enforced, Usage: s.Usage, Result: s.Result,
	}
}

// stateOf leaves it to the result's reason to say that something was lost.
func stateOf(state nsbox.State) string {
	if state.Live() {
		return "running"
	}
	return "ended"
}

func (s *Server) createSandbox(c *call, in configText) (sandboxStatus, error) {
	cfg, err := s.narrow(c, s.Ceiling, in)
	if err == nil && s.Trust == nil && s.Ceiling.Limits.Timeout == 0 {
		_, err = timeout(cfg.Limits.Timeout).within(s.Timeout)
	}
	if err != nil {
		return sandboxStatus{}, err
	}
	b, err := s.sandboxes.start(c.ctx, cfg)
	if err != nil {
		return sandboxStatus{}, err
	}
	c.sandbox = b
	status, err := s.getSandbox(c, none{})
	if err = cmp.Or(err, c.ctx.Err()); err != nil { // nobody will learn its id
		return status, errors.Join(err, destroy(context.WithoutCancel(c.ctx), b.Detached))
	}
	status.Token = b.token()
	return status, nil
}

type sandboxQuery struct {
	Name string `json:"name,omitempty"`
}

type sandboxList struct {
	Sandboxes []sandboxStatus `json:"sandboxes"`
}

func (s *Server) listSandboxes(_ *call, in sandboxQuery) (sandboxList, error) {
	own, err := s.sandboxes.instance.query(in.Name)
	list := sandboxList{[]sandboxStatus{}}
	for _, d := range own {
		list.Sandboxes = append(list.Sandboxes, statusOf(d.Recorded()))
	}
	return list, err
}

func (s *Server) getSandbox(c *call, _ none) (sandboxStatus, error) {
	status, err := c.sandbox.Status(c.ctx)
	if err == nil && !status.State.Live() { // so that a client who saw the end finds its place free
		s.sandboxes.forget(c.sandbox)
	}
	return statusOf(status), err
}

func (s *Server) removeSandbox(c *call, _ none) (none, error) {
	err := destroy(context.WithoutCancel(c.ctx), c.sandbox.Detached)
	if err == nil {
		s.sandboxes.forget(c.sandbox)
	}
	return none{}, err
}

type waitRequest struct {
	Timeout *timeout `json:"timeout,omitempty"`
}

// await calls wait, and takes it as no error if the time is up first.
func (in waitRequest) await(ctx context.Context, wait func(context.Context) (*nsbox.Result, error)) error {
	const usual, longest = timeout(30 * time.Second), timeout(24 * time.Hour)
	limit := *cmp.Or(in.Timeout, new(usual))
	if limit > longest {
		return invalid("timeout: a wait lasts at most %s", time.Duration(longest))
	}
	bounded, cancel := context.WithTimeout(ctx, time.Duration(limit))
	defer cancel()
	if _, err := wait(bounded); bounded.Err() == nil {
		return err
	}
	return context.Cause(ctx)
}

func (s *Server) waitSandbox(c *call, in waitRequest) (sandboxStatus, error) {
	if err := in.await(c.ctx, c.sandbox.Wait); err != nil {
		return sandboxStatus{}, err
	}
	return s.getSandbox(c, none{})
}

type killRequest struct {
	Signal string `json:"signal,omitempty" jsonschema:"such as SIGTERM; by default SIGKILL, which ends the whole tree and waits for that"`
}

func (in killRequest) signal() (syscall.Signal, error) {
	signal, err := notation.ParseSignal(cmp.Or(in.Signal, "KILL"))
	if err != nil {
		return 0, invalid("signal %.40q: %v", in.Signal, err)
	}
	return signal, nil
}

func (s *Server) killSandbox(c *call, in killRequest) (sandboxStatus, error) {
	signal, err := in.signal()
	switch {
	case err != nil:
	case signal == syscall.SIGKILL:
		err = c.sandbox.Kill(c.ctx)
	default:
		err = c.sandbox.Signal(c.ctx, signal)
	}
	if err != nil && !errors.Is(err, nsbox.ErrClosed) {
		return sandboxStatus{}, err
	}
	return s.getSandbox(c, none{})
}

type logQuery struct {
	Stream string `json:"stream,omitempty" jsonschema:"stdout, the default, or stderr"`
	Follow bool   `json:"follow,omitempty" jsonschema:"go on until the command has ended"`
}

// logs serves a background command's if the path has one, and else the main command's.
func (s *Server) logs(c *call, in logQuery) (written, error) {
	options := nsbox.LogOptions{Job: c.request.PathValue("command"), Follow: in.Follow}
	switch nsbox.Stream(in.Stream) {
	case "", nsbox.Stdout:
		options.Stdout = flushing{c}
	case nsbox.Stderr:
		options.Stderr = flushing{c}
	default:
		return written{}, invalid("stream: give stdout or stderr")
	}
	if options.Job != "" {
		if _, err := c.sandbox.Job(options.Job); err != nil {
			return written{}, err
		}
	}
	c.asDownload()
	c.Flush()
	return written{}, c.sandbox.Logs(c.ctx, options)
}

type flushing struct{ call *call }

func (f flushing) Write(p []byte) (int, error) {
	defer f.call.Flush()
	return f.call.Write(p)
}
