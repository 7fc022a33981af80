// Package netfilter puts a network policy in force for one sandbox.
//
// [NewPlan] checks the rules and needs no sandbox. Starting the plan loads them
// into the sandbox's network namespace, as nftables rules, and connects an
// uplink: a veth with NAT, or a relay through the owner's own sockets. On both,
// the owner answers DNS, serves published ports and collects denials.
package netfilter

import (
	"fmt"
	"net"
	"net/netip"
	"strings"

	"github.com/nsbox/nsbox/pkg/netfilter/internal/dns"
	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

// The ways by which permitted traffic leaves.
const (
	UplinkAuto  = "auto"
	UplinkVeth  = "veth"
	UplinkRelay = "relay"
)

// Config says what a sandbox may reach. The zero Config is loopback only.
type Config struct {
	AllowInternet, AllowLocalNetwork bool

	// AllowList and BlockList hold rules; see [policy.ParseRule].
	AllowList, BlockList []string

	// AllowListen holds ports; see [policy.ParseListen].
	AllowListen []string

	// DNS is the upstream resolver as ADDR[:PORT]. If empty, it is the host's.
	DNS string

	// Uplink is UplinkAuto if empty.
	Uplink string

	Intercept Intercept
}

// Intercept takes over the sandbox's TCP connections to port 443 of some names.
// Inside, each name resolves to an address of its own that leads to the owner,
// so other names on the same server are left alone.
type Intercept struct {
	Hosts []string

	// Handle is called on a goroutine for each connection, which is closed when
	// it returns or the network closes. It reaches the server by [Network.Dial],
	// which is where the policy applies.
	Handle func(conn *net.TCPConn, host string)
}

// A HostError means that the host stands in a plan's way, and says what to do.
type HostError struct {
	Err error
	Fix string
}

func (e *HostError) Error() string { return e.Err.Error() + "; " + e.Fix }
func (e *HostError) Unwrap() error { return e.Err }

const interceptPort = 443

// A Plan is a checked Config.
type Plan struct {
	policy  *policy.Policy
	listens []policy.Listen
	uplink  string
	servers []netip.AddrPort
	search  []string

	intercept   func(*net.TCPConn, string)
	intercepted map[netip.Addr]string
}

// NewPlan checks cfg, and reads the host's resolver settings if it needs them.
func NewPlan(cfg Config) (plan *Plan, err error) {
	p := &Plan{uplink: strings.ToLower(cfg.Uplink)}
	switch p.uplink {
	case "":
		p.uplink = UplinkAuto
	case UplinkAuto, UplinkVeth, UplinkRelay:
	default:
		return nil, fmt.Errorf("bad uplink %q: it is auto, veth or relay", cfg.Uplink)
	}
	if p.policy, err = policy.New(cfg.AllowInternet, cfg.AllowLocalNetwork, cfg.AllowList, cfg.BlockList); err != nil {
		return nil, err
	}
	for _, text := range cfg.AllowListen {
		listen, err := policy.ParseListen(text)
		if err != nil {
			return nil, err
		}
		p.listens = append(p.listens, listen)
	}
	if !p.policy.Closed() {
		var err error
		if p.servers, p.search, err = dns.System(); err != nil {
			return nil, err
		}
	}
	if cfg.DNS != "" {
		server, err := policy.ParseResolver(cfg.DNS)
		if err != nil {
			return nil, err
		}
		p.servers = []netip.AddrPort{server}
	}
	if err := p.setIntercept(cfg.Intercept); err != nil {
		return nil, err
	}
	return p, nil
}

func (p *Plan) setIntercept(intercept Intercept) error {
	if len(intercept.Hosts) > policy.MaxIntercepted {
		return fmt.Errorf("at most %d hosts can be intercepted", policy.MaxIntercepted)
	}
	p.intercept, p.intercepted = intercept.Handle, map[netip.Addr]string{}
	for i, host := range intercept.Hosts {
		rule, err := policy.ParseRule(host)
		name, exact := policy.NormalName(host)
		switch {
		case err != nil || !exact || rule.Name != name || name == policy.HostName:
			return fmt.Errorf("cannot intercept %q: it is not the name of one host", host)
		case intercept.Handle == nil:
			return fmt.Errorf("cannot intercept %s without a handler", name)
		case p.policy.Closed() || p.policy.BlocksName(name):
			return fmt.Errorf("the network policy does not let %s through; allow it with --allow %[1]s:%d", name, interceptPort)
		}
		p.intercepted[policy.InterceptAddr(i)] = name
	}
	return nil
}

// Empty reports whether the sandbox has only its loopback, so that there is
// nothing to start.
func (p *Plan) Empty() bool { return p.policy.Closed() && len(p.listens) == 0 }

// ResolvConf returns the text of the sandbox's /etc/resolv.conf. Where nothing
// is allowed, the server that it names is unreachable like any other.
func (p *Plan) ResolvConf() string { return p.policy.ResolvConf(p.search) }

// Hosts returns lines to add to the sandbox's /etc/hosts.
func (p *Plan) Hosts() string { return p.policy.Hosts() }
