package nsbox

import (
	"context"
	"net/netip"

	"github.com/nsbox/nsbox/internal/launch"
)

// An attachment is what a client needs, beside init's sockets, to act as a Sandbox.
type attachment struct {
	Config        Config
	Env, Enforced []string
	CPUTimeErr    *wireError

	// Interpreter is empty without a runtime.
	Interpreter string

	Networked bool
	Listening []netip.AddrPort
	Uplink    string

	// detached reaches the supervisor, for what only the owner knows.
	detached *Detached
}

func (s *Sandbox) attachment() attachment {
	a := attachment{
		Config: s.config, Env: s.env, Enforced: s.enforced, CPUTimeErr: flatten(s.cpuTimeErr),
		Networked: s.network != nil, Listening: s.Listening(), Uplink: s.Uplink(),
	}
	if s.runtime != nil {
		a.Interpreter = s.runtime.Executable
	}
	return a
}

// Connect returns the running sandbox, for commands and files. They go straight
// to it, and a command ends if its caller does; see [Detached.StartJob]. Close
// only disconnects, and until then the IdleTimeout is held off. ctx bounds only
// the connecting. If the sandbox has ended, the error is [ErrClosed].
func (d *Detached) Connect(ctx context.Context) (*Sandbox, error) { return d.connect(ctx, true) }

// ConnectPassive is like Connect, but does not count as use, so the sandbox can
// expire while it is open.
func (d *Detached) ConnectPassive(ctx context.Context) (*Sandbox, error) {
	return d.connect(ctx, false)
}

func (d *Detached) connect(ctx context.Context, active bool) (*Sandbox, error) {
	conn, err := d.request(ctx, opConnect, active)
	if err != nil {
		return nil, err
	}
	a := &attachment{detached: d}
	files, err := receiveReply(ctx, conn, a)
	if err == nil && len(files) != 2 {
		err = errOtherVersion
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	s := &Sandbox{config: a.Config, env: a.Env, enforced: a.Enforced}
	s.client, s.attached, s.cpuTimeErr = launch.NewClient(files[0], files[1]), a, a.CPUTimeErr.revive()
	if a.Interpreter != "" {
		s.runtime = &resolvedRuntime{Executable: a.Interpreter}
	}
	s.onClose(func() error {
		s.client.Close()
		conn.Close()
		return nil
	})
	return s, nil
}

// watchDenials collects what the policy refuses until stop is called. For a
// client, the supervisor does so.
func (s *Sandbox) watchDenials(ctx context.Context) (stop func() []Denial) {
	if s.attached == nil || !s.attached.Networked {
		return s.network.watchDenials()
	}
	// Without a supervisor the command cannot start either, which tells the caller.
	conn, err := s.attached.detached.request(ctx, opDenials, nil)
	if err != nil {
		return func() []Denial { return nil }
	}
	_, err = receiveReply(ctx, conn, nil)
	return func() (denials []Denial) {
		defer conn.Close()
		if err == nil && conn.Send(frame(opDenials, nil)) == nil {
			brief, cancel := context.WithTimeout(context.Background(), briefRequest)
			defer cancel()
			_, _ = receiveReply(brief, conn, &denials)
		}
		return denials
	}
}
