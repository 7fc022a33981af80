package nsbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"syscall"
	"time"

	"github.com/nsbox/nsbox/internal/reexec"
)

// briefRequest bounds the wait for details that a caller can do without.
const briefRequest = 2 * time.Second

// Status returns the sandbox's present status, with its usage while it runs.
func (d *Detached) Status(ctx context.Context) (Status, error) {
	r, err := d.load()
	if err != nil || r.State != StateRunning {
		return r.Status, err
	}
	brief, cancel := context.WithTimeout(ctx, briefRequest)
	defer cancel()
	usage, err := d.usage(brief)
	switch {
	case err == nil:
		r.Usage = &usage
	case ctx.Err() != nil:
		return r.Status, context.Cause(ctx)
	case errors.Is(err, ErrClosed):
		r, err = d.load()
		return r.Status, err
	default:
		r.Error = "ask the supervisor for usage: " + err.Error()
	}
	return r.Status, nil
}

func (d *Detached) usage(ctx context.Context) (usage Usage, err error) {
	_, err = d.ask(ctx, opUsage, nil, &usage)
	return usage, err
}

// Wait waits until the sandbox has ended, and returns its main command's result.
// A result that is no success is no error.
func (d *Detached) Wait(ctx context.Context) (*Result, error) {
	for {
		r, err := d.load()
		switch {
		case err != nil:
			return nil, err
		case r.State == StateUnknown:
			return nil, errors.New(r.Error)
		case r.State == StateLost:
			return r.Result, r.Init.End(ctx) // it is ending already
		case r.State == StateEnded:
			return r.Result, nil
		}
		if _, err := d.ask(ctx, opWait, nil, nil); err != nil && !errors.Is(err, ErrClosed) {
			return nil, err
		}
		if d.state().Live() { // the supervisor is on its way in or out
			time.Sleep(time.Millisecond)
		}
	}
}

// A signalRequest is for the main command, if Job is empty.
type signalRequest struct {
	Job    string
	Signal syscall.Signal
}

// Signal sends a signal to the main command. SIGKILL, and without a main command
// also SIGTERM, SIGINT and SIGQUIT, end the sandbox. After any of those four,
// [Restore] does not start it again.
func (d *Detached) Signal(ctx context.Context, signal syscall.Signal) error {
	_, err := d.ask(ctx, opSignal, signalRequest{Signal: signal}, nil)
	return err
}

// Kill ends the sandbox, and returns once no process of it is left. If it has
// ended already, Kill only keeps [Restore] from starting it again.
func (d *Detached) Kill(ctx context.Context) error {
	const patience = 5 * time.Second
	r, err := d.load()
	// A supervisor answers only once it has built the sandbox.
	for ; err == nil && r.State == StateStarting && ctx.Err() == nil; r, err = d.load() {
		time.Sleep(time.Millisecond)
	}
	if err != nil {
		return err
	}
	if !r.State.Live() && r.State != StateUnknown {
		return d.markKilled(ctx)
	}
	brief, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	err = d.Signal(brief, syscall.SIGKILL)
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case brief.Err() != nil, errors.Is(err, reexec.ErrVersion):
		// The supervisor is stuck or cannot understand us.
		if r, err = d.read(); err == nil && r.Supervisor.Pid == 0 {
			err = fmt.Errorf("sandbox %s does not answer", d.ID())
		}
		if err == nil {
			err = r.Supervisor.End(ctx)
		}
	case errors.Is(err, ErrClosed):
		err = nil
	}
	if err == nil && r.State == StateUnknown {
		return d.awaitRelease(ctx)
	}
	if err == nil {
		_, err = d.Wait(ctx)
	}
	if err != nil {
		return err
	}
	return d.markKilled(ctx)
}

// markKilled covers the sandboxes whose supervisors could not record a kill.
func (d *Detached) markKilled(ctx context.Context) error {
	err := d.whileEnded(ctx, func(r *sandboxRecord) error {
		if !r.AutoStart || r.EndedBy == EndedByKill || r.EndedBy == EndedByIdle {
			return nil
		}
		r.EndedBy = EndedByKill
		return d.store(r)
	})
	if errors.Is(err, ErrRunning) { // restarted meanwhile
		return d.Kill(ctx)
	}
	return err
}

// awaitRelease waits for a supervisor that is known to be exiting.
func (d *Detached) awaitRelease(ctx context.Context) error {
	for d.state().Live() {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		time.Sleep(time.Millisecond)
	}
	return nil
}

// whileEnded calls change once no process of the sandbox is left, and keeps it
// from being removed or restarted meanwhile. If it lives, it gives [ErrRunning].
func (d *Detached) whileEnded(ctx context.Context, change func(*sandboxRecord) error) error {
	exclusion, err := d.state().Exclude()
	if errors.Is(err, fs.ErrNotExist) {
		return noSandbox(d.ID())
	}
	if err != nil {
		return err
	}
	defer func() { _ = exclusion.Close() }()
	r, err := d.load()
	if err != nil {
		return err
	}
	if r.State.Live() || r.State == StateUnknown && d.state().Live() {
		return fmt.Errorf("sandbox %s is %w", d.ID(), ErrRunning)
	}
	if err := d.awaitRelease(ctx); err != nil {
		return err
	}
	// Init goes last, after a killed supervisor and after the workload.
	if r.State == StateLost {
		if err := r.Init.End(ctx); err != nil {
			return err
		}
	}
	return change(&r)
}

// Remove deletes all that is kept about the sandbox, except for logs in its
// ProjectDir. If it has not ended, the error is [ErrRunning].
func (d *Detached) Remove(ctx context.Context) error {
	return d.whileEnded(ctx, func(*sandboxRecord) error { return d.releasing(d.state().Remove) })
}
