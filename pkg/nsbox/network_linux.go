package nsbox

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/nsbox/nsbox/internal/shortage"
	"github.com/nsbox/nsbox/pkg/netfilter"
)

// A sandboxNetwork is a sandbox's way out and in, if it has one.
type sandboxNetwork struct {
	*netfilter.Network
	plan *netfilter.Plan

	// started is closed once Network or err is set.
	started chan struct{}
	err     error
}

func (s *Sandbox) planNetwork(b *blueprint) error {
	n := s.config.Network
	plan, err := netfilter.NewPlan(netfilter.Config{
		AllowInternet: n.AllowInternet, AllowLocalNetwork: n.AllowLocalNetwork,
		AllowList: n.AllowList, BlockList: n.BlockList, AllowListen: n.AllowListen,
		DNS: n.DNS, Uplink: n.Uplink, Intercept: b.intercept,
	})
	if shortage.Is(err) {
		return &SetupError{Step: "plan the network", Err: err}
	}
	if err != nil {
		return fmt.Errorf("%w network: %w", ErrInvalid, err)
	}
	if !plan.Empty() {
		s.network = &sandboxNetwork{plan: plan, started: make(chan struct{})}
	}
	b.root.ResolvConf, b.root.Hosts = plan.ResolvConf(), b.root.Hosts+plan.Hosts()
	return nil
}

// startNetwork works in the background, while init builds the root.
func (s *Sandbox) startNetwork(*blueprint) error {
	n := s.network
	if n == nil {
		return nil
	}
	go func() {
		defer close(n.started)
		n.Network, n.err = n.plan.Start(s.init, s.init.Pid)
	}()
	s.onClose(func() error {
		if <-n.started; n.err == nil {
			n.Close()
		}
		return nil
	})
	return nil
}

// await returns once the policy is in force, which must precede every command.
func (n *sandboxNetwork) await(ctx context.Context) error {
	if n == nil {
		return nil
	}
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-n.started:
	}
	if n.err == nil {
		return nil
	}
	failure := &SetupError{Step: "set up the network", Err: n.err}
	if obstacle, ok := errors.AsType[*netfilter.HostError](n.err); ok {
		failure.Err, failure.Fix = obstacle.Err, obstacle.Fix
	}
	return failure
}

// watchDenials collects what the policy refuses until stop is called.
func (n *sandboxNetwork) watchDenials() (stop func() []Denial) {
	if n == nil {
		return func() []Denial { return nil }
	}
	end := n.WatchDenials()
	return func() (denials []Denial) {
		for _, d := range end() {
			denials = append(denials, Denial{Kind: d.Kind, Target: d.Target, Count: d.Count, Hint: n.plan.Hint(d)})
		}
		return denials
	}
}

// unrouted sums up the attempts to leave a sandbox that has no way out, and so
// no rules to report them. The count covers the sandbox's whole life.
func (s *Sandbox) unrouted() []Denial {
	if s.init == nil || s.Uplink() != "" {
		return nil
	}
	count := netfilter.Unrouted(s.init.Pid)
	if count == 0 {
		return nil
	}
	const hint = "the sandbox has no network; allow a host with --allow HOST:PORT, or use --allow-internet"
	return []Denial{{Kind: netfilter.KindNetwork, Target: "*", Count: count, Hint: hint}}
}

// Listening returns the host's address for each entry of [Network.AllowListen],
// which tells the port that a HOSTPORT of 0 got.
func (s *Sandbox) Listening() []netip.AddrPort {
	if s.attached != nil {
		return slices.Clone(s.attached.Listening)
	}
	if s.network == nil {
		return nil
	}
	return s.network.Listening()
}

// Uplink returns "veth" or "relay", or "" if nothing may leave the sandbox.
func (s *Sandbox) Uplink() string {
	if s.attached != nil {
		return s.attached.Uplink
	}
	if s.network == nil {
		return ""
	}
	return s.network.Uplink()
}
