package netfilter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/netfilter/internal/dns"
	"github.com/nsbox/nsbox/pkg/netfilter/internal/firewall"
	"github.com/nsbox/nsbox/pkg/netfilter/internal/kernel"
	"github.com/nsbox/nsbox/pkg/netfilter/internal/relay"
	"github.com/nsbox/nsbox/pkg/netfilter/internal/uplink"
	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

// A Namespace is a sandbox's network namespace, in which lo is up.
type Namespace interface {
	// Sockets makes a socket in it for each domain, type and protocol. Their
	// maker holds CAP_NET_ADMIN and CAP_NET_RAW there; the caller closes them.
	Sockets(kinds ...[3]int) ([]int, error)
}

// A Network is a plan in force. It is safe for concurrent use.
type Network struct {
	plan      *Plan
	host      atomic.Pointer[policy.Host]
	listening []netip.AddrPort
	denials   denialLog
	resolver  *dns.Resolver
	relay     *relay.Relay
	closing   sync.Once

	// These are nil where they are not needed.
	firewall  *firewall.Firewall
	veth      *uplink.Veth
	log       *kernel.Reader
	hostWatch *kernel.Reader
}

// Start puts the plan in force in ns, which the process pid is in. Nothing
// untrusted may run there until it returns.
func (p *Plan) Start(ns Namespace, pid int) (*Network, error) {
	n := &Network{plan: p}
	n.relay = relay.New(router{n})
	err := n.publish(ns)
	if err == nil && !p.policy.Closed() {
		err = n.connect(ns, pid)
	}
	if err != nil {
		n.Close()
		return nil, err
	}
	return n, nil
}

func (n *Network) publish(ns Namespace) error {
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	for _, listen := range n.plan.listens {
		network := "tcp6"
		if listen.Host.Addr().Is4() {
			network = "tcp4"
		}
		listener, err := config.Listen(context.Background(), network, listen.Host.String())
		if errno := unix.Errno(0); errors.As(err, &errno) {
			return &HostError{fmt.Errorf("listen on %s: %w", listen.Host, errno), fmt.Sprint("pick another with --listen [ADDR:]HOSTPORT:", listen.Port)}
		} else if err != nil {
			return err
		}
		addr, _ := listener.Addr().(*net.TCPAddr)
		n.listening = append(n.listening, addr.AddrPort())
		n.relay.Publish(listener, listen.Port, func(domain int) (int, error) {
			fds, err := ns.Sockets([3]int{domain, unix.SOCK_STREAM, 0})
			if err != nil {
				return -1, err
			}
			return fds[0], nil
		})
	}
	return nil
}

var maxFlows = uplink.ShareOfFlows

func (n *Network) connect(ns Namespace, pid int) error {
	program, err := firewall.Compile(n.plan.policy)
	if err != nil {
		return err
	}
	// A change between the survey and the loading of the rules must not be lost.
	loaded := make(chan struct{})
	defer close(loaded)
	if n.hostWatch, err = uplink.WatchAddrs(func() { <-loaded; n.surveyAgain() }); err != nil {
		return fmt.Errorf("watch the host's addresses: %w", err)
	}
	survey, err := uplink.Look()
	if err != nil {
		return err
	}
	n.host.Store(&survey.Host)
	var sockets socketQueue
	var socketsErr error
	var asking sync.WaitGroup
	asking.Go(func() { sockets, socketsErr = ns.Sockets(socketKinds(survey.IPv6)...) })
	addrs, err := n.chooseUplink(survey, pid)
	var rules *firewall.Ruleset
	if err == nil {
		var own []netip.Addr
		for _, a := range addrs {
			own = append(own, a.Addr)
		}
		flows := 0
		if n.veth != nil {
			flows = maxFlows()
		}
		rules = program.Encode(survey.Host, own, flows)
	}
	asking.Wait()
	defer sockets.closeRest()
	if err = cmp.Or(err, unsupported("open sockets in the sandbox", socketsErr)); err != nil {
		return err
	}
	if err := n.enter(&sockets, rules, addrs); err != nil {
		return err
	}
	if n.veth != nil {
		return n.veth.AwaitCarrier()
	}
	return nil
}

func (n *Network) chooseUplink(survey *uplink.Survey, pid int) (addrs []uplink.Address, err error) {
	switch n.plan.uplink {
	case UplinkVeth:
		if os.Geteuid() != 0 {
			return nil, &HostError{fmt.Errorf("the veth uplink needs root: %w", os.ErrPermission), "use --uplink relay"}
		}
		if n.veth, err = uplink.NewVeth(survey, pid); err != nil {
			return nil, &HostError{fmt.Errorf("the veth uplink: %w", err), "use --uplink relay"}
		}
	case UplinkAuto:
		if uplink.Obstacle(survey) == "" {
			n.veth, _ = uplink.NewVeth(survey, pid) // the relay enforces the same policy
		}
	}
	if n.veth != nil {
		return n.veth.Addrs, nil
	}
	return uplink.Relayed(survey.IPv6), nil
}

// socketKinds lists the sockets that enter takes, in its order.
func socketKinds(ipv6 bool) (kinds [][3]int) {
	netfilter := [3]int{unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_NETFILTER}
	kinds = append(kinds, netfilter)
	for _, addr := range uplink.Relayed(ipv6) {
		kinds = append(kinds, relay.Kinds(addr.Addr)...)
	}
	return append(kinds, netfilter, [3]int{unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_ROUTE})
}

type socketQueue []int

func (q *socketQueue) take(count int) (taken []int) {
	taken, *q = (*q)[:count], (*q)[count:]
	return taken
}

func (q *socketQueue) netlink() kernel.Netlink { return kernel.Netlink(q.take(1)[0]) }

func (q *socketQueue) closeRest() {
	for _, fd := range *q {
		_ = unix.Close(fd)
	}
}

// enter does the sandbox's side. Routes come last, so there is no way out
// before the rules are in force.
func (n *Network) enter(sockets *socketQueue, rules *firewall.Ruleset, addrs []uplink.Address) (err error) {
	if n.firewall, err = rules.Load(sockets.netlink()); err != nil {
		return unsupported("load the network rules", err)
	}
	n.resolver = n.newResolver()
	for _, a := range addrs {
		if err := n.relay.Attach(a.Addr, sockets.take(len(relay.Kinds(a.Addr)))); err != nil {
			return fmt.Errorf("start the relay: %w", err)
		}
	}
	handlers := []func([]byte){firewall.GroupDenied: n.denied, firewall.GroupConnect: n.relay.Connect}
	if n.log, err = kernel.ReadLog(sockets.netlink(), handlers...); err != nil {
		return unsupported("read the firewall's log", err)
	}
	routes := sockets.netlink()
	defer routes.Close()
	if err := uplink.Configure(routes, addrs); err != nil {
		return fmt.Errorf("configure the sandbox's addresses: %w", err)
	}
	return nil
}

// unsupported explains the errors by which a kernel says that it lacks a part of netfilter.
func unsupported(step string, err error) error {
	if err == nil {
		return nil
	}
	for _, errno := range []unix.Errno{unix.ENOENT, unix.EOPNOTSUPP, unix.EPROTONOSUPPORT} {
		if errors.Is(err, errno) {
			return &HostError{
				fmt.Errorf("%s: %w: the kernel lacks a part of nftables (%w)", step, errors.ErrUnsupported, errno),
				"as root, run: modprobe -a nf_tables nft_ct nft_limit nft_log nft_reject_inet nft_tproxy nfnetlink_log",
			}
		}
	}
	return fmt.Errorf("%s: %w", step, err)
}

func (n *Network) surveyAgain() {
	if n.firewall == nil {
		return
	}
	survey, err := uplink.Look()
	if err == nil {
		n.host.Store(&survey.Host)
		err = n.firewall.SetHostAddrs(survey.Own)
	}
	if err != nil {
		_ = n.firewall.Seal() // the host may now have an address that the rules take for public
	}
}

func (n *Network) denied(data []byte) {
	// Discovery protocols multicast all the time, and no rule could let them out.
	if p, ok := relay.Parse(data); ok && !p.To.Addr().IsMulticast() {
		n.denials.recordFlow(p.To, p.Proto)
	}
}

// Uplink returns UplinkVeth or UplinkRelay, or "" if nothing may leave.
func (n *Network) Uplink() string {
	switch {
	case n.veth != nil:
		return UplinkVeth
	case n.firewall != nil:
		return UplinkRelay
	}
	return ""
}

// Listening returns the host's address for each entry of AllowListen.
func (n *Network) Listening() []netip.AddrPort { return n.listening }

// WatchDenials collects denials until stop is called, which returns them in the
// order of their first occurrence.
func (n *Network) WatchDenials() (stop func() []Denial) {
	n.flushLog()
	end := n.denials.watch()
	return func() []Denial {
		n.flushLog()
		return end()
	}
}

func (n *Network) flushLog() {
	if n.log != nil {
		n.log.Flush()
	}
}

// Close first delivers what the workload sent, so call it once that has ended.
// The rules stay in force.
func (n *Network) Close() {
	n.closing.Do(func() {
		n.relay.Drain()
		for _, reader := range []*kernel.Reader{n.hostWatch, n.log} {
			if reader != nil {
				reader.Close()
			}
		}
		n.relay.Close()
		if n.firewall != nil {
			// Sockets that wait for a last reply would keep the link alive for
			// minutes, since NAT may be gone before that reply comes.
			if n.veth != nil && n.veth.Drain() {
				_ = n.firewall.Seal()
			}
			n.firewall.Close()
		}
		if n.veth != nil {
			n.veth.Close()
		}
	})
}

// Sweep removes what the veth uplink of a killed process left on the host. With
// nothing to remove, it takes a few microseconds.
func Sweep() { uplink.Sweep() }

// Uplink says which uplink auto would pick on this host, and why if that is the relay.
func Uplink() (name, why string, err error) {
	survey, err := uplink.Look()
	if err != nil {
		return "", "", err
	}
	if why = uplink.Obstacle(survey); why != "" {
		return UplinkRelay, why, nil
	}
	return UplinkVeth, "", nil
}
