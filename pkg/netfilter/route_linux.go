package netfilter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/nsbox/nsbox/pkg/netfilter/internal/dns"
	"github.com/nsbox/nsbox/pkg/netfilter/internal/firewall"
	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

// ErrDenied is the error of a dial that the policy refuses.
var ErrDenied = errors.New("refused by the network policy")

// grace keeps an address open past its TTL, for clients that cache for longer.
var grace = 2 * time.Minute

const dnsPort = 53

func (n *Network) newResolver() *dns.Resolver {
	fixed := map[string]netip.Addr{policy.HostName: policy.HostAddr()}
	for addr, name := range n.plan.intercepted {
		fixed[name] = addr
	}
	return &dns.Resolver{Servers: n.plan.servers, Fixed: fixed, Permit: n.permit, Admit: n.admit}
}

func (n *Network) permit(name string, isAddress bool) bool {
	permitted := n.plan.policy.Resolves(name, n.plan.search)
	if !permitted && isAddress {
		n.denials.record(KindDNS, name)
	}
	return permitted
}

func (n *Network) admit(answer dns.Answer) (bool, error) {
	p := n.plan.policy
	if i := slices.IndexFunc(answer.Names, p.BlocksName); i >= 0 {
		n.denials.record(KindDNS, answer.Names[i])
		return false, nil
	}
	// A denial goes by the name only where a rule for that name would lift it.
	host := *n.host.Load()
	for _, addr := range answer.Addrs {
		if host.Classify(addr) == policy.Public && !p.Blocks(host, policy.Dest{Addr: addr}) {
			n.denials.name(addr, answer.Names[0])
		}
	}
	return true, n.firewall.Learn(answer.Names, answer.Addrs, answer.TTL+grace)
}

// router judges the owner's own services. The kernel has judged the rest.
type router struct{ *Network }

func (r router) RouteTCP(ctx context.Context, to netip.AddrPort) (*net.TCPConn, func(*net.TCPConn), error) {
	var conn *net.TCPConn
	err := ErrDenied
	switch name, intercepted := r.plan.intercepted[to.Addr()]; {
	case to == netip.AddrPortFrom(policy.ResolverAddr(), dnsPort):
		return nil, func(conn *net.TCPConn) { r.resolver.ServeTCP(r.relay.Context(), conn) }, nil
	case intercepted && to.Port() == interceptPort:
		return nil, func(conn *net.TCPConn) { r.plan.intercept(conn, name) }, nil
	case intercepted:
		conn, err = r.Dial(ctx, name, to.Port())
	case !policy.ServiceRange().Contains(to.Addr()):
		conn, err = dialFirst(ctx, to.Port(), to.Addr())
	case r.opensHost(to, policy.TCP):
		conn, err = dialFirst(ctx, to.Port(), firewall.Loopback(to.Addr()), netip.IPv6Loopback())
	}
	return conn, nil, err
}

func (r router) RouteUDP(to netip.AddrPort) (netip.AddrPort, func(context.Context, []byte) []byte) {
	switch {
	case to == netip.AddrPortFrom(policy.ResolverAddr(), dnsPort):
		return netip.AddrPort{}, r.resolver.AnswerUDP
	case !policy.ServiceRange().Contains(to.Addr()):
		return to, nil
	case r.opensHost(to, policy.UDP):
		return netip.AddrPortFrom(firewall.Loopback(to.Addr()), to.Port()), nil
	}
	return netip.AddrPort{}, nil
}

// opensHost reports whether to is an allowed port of the host's loopback.
func (r router) opensHost(to netip.AddrPort, proto policy.Proto) bool {
	if to.Addr() != policy.HostAddr() {
		return false
	}
	allowed := r.plan.policy.Allows(policy.Host{}, policy.Dest{Addr: to.Addr(), Port: to.Port(), Proto: proto})
	if !allowed {
		r.denials.record(KindNetwork, fmt.Sprintf("%s:%d/%s", policy.HostName, to.Port(), proto))
	}
	return allowed
}

// Dial connects the owner to a host name as the sandbox could: only to those
// of its addresses that the policy allows. Otherwise it fails with [ErrDenied].
func (n *Network) Dial(ctx context.Context, host string, port uint16) (*net.TCPConn, error) {
	name, ok := policy.NormalName(host)
	if !ok {
		return nil, fmt.Errorf("dial %q: not a host name", host)
	}
	err := ErrDenied
	if n.resolver != nil && (n.resolver.Fixed[name].IsValid() || n.plan.policy.Resolves(name, n.plan.search)) {
		var conn *net.TCPConn
		if conn, err = n.dialName(ctx, name, port); err == nil {
			return conn, nil
		}
	}
	if errors.Is(err, ErrDenied) {
		n.denials.record(KindNetwork, fmt.Sprintf("%s:%d/tcp", name, port))
	}
	return nil, fmt.Errorf("dial %s:%d: %w", name, port, err)
}

func (n *Network) dialName(ctx context.Context, name string, port uint16) (*net.TCPConn, error) {
	var failed, denied error
	for _, ipv6 := range []bool{false, true} {
		answer, err := n.resolver.Lookup(ctx, name, ipv6)
		var addrs []netip.Addr
		for _, addr := range answer.Addrs {
			dest := policy.Dest{Addr: addr, Port: port, Proto: policy.TCP, Names: answer.Names}
			if addr != policy.HostAddr() && n.plan.policy.Allows(*n.host.Load(), dest) {
				addrs = append(addrs, addr)
			} else {
				denied = ErrDenied
			}
		}
		if err == nil && addrs != nil {
			var conn *net.TCPConn
			if conn, err = dialFirst(ctx, port, addrs...); err == nil {
				return conn, nil
			}
		}
		failed = cmp.Or(failed, err)
	}
	return nil, cmp.Or(failed, denied, errors.New("no such host"))
}

// dialFirst tries each address in turn, and waits long only for the last.
func dialFirst(ctx context.Context, port uint16, addrs ...netip.Addr) (conn *net.TCPConn, err error) {
	for i, addr := range addrs {
		var dialer net.Dialer
		if i < len(addrs)-1 {
			dialer.Timeout = 3 * time.Second
		}
		if conn, err = dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, netip.AddrPortFrom(addr.Unmap(), port)); err == nil {
			break
		}
	}
	return conn, err
}
