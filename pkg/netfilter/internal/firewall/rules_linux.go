package firewall

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/netfilter/internal/kernel"
	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

// What the rules and the owner agree on. Setting a mark takes a capability
// that the workload lacks.
const (
	GroupDenied  = 0 // logs the first packet of a refused flow
	GroupConnect = 1 // logs a SYN, which waits for the owner's word

	MarkAccept = 1 // on a SYN that the owner sends again: hand it to the relay
	MarkRefuse = 2 // on such a SYN: answer as a closed port does

	// RelayPort is where the relay listens. It is unassigned, and one that
	// ordinary programs cannot bind outside a sandbox either.
	RelayPort = 4
)

const (
	priorityMangle = -150

	source4, dest4 = 12, 16
	source6, dest6 = 8, 24
)

// A view is one place where a packet holds its destination.
type view struct {
	chain  string
	ipv6   bool // of the address, which under NAT64 is not that of the packet
	offset uint32
}

type compiler struct {
	kernel.Batch
	*Program
	host policy.Host
	own  []netip.Addr

	maxFlows int
}

func accept() kernel.Exprs { return kernel.Verdict(expr.VerdictAccept) }
func deny() kernel.Exprs   { return kernel.Goto("deny") }
func refuse() kernel.Exprs { return kernel.Goto("refuse") }
func drop() kernel.Exprs   { return kernel.Verdict(expr.VerdictDrop) }
func tcp() kernel.Exprs    { return kernel.Proto(unix.IPPROTO_TCP) }
func udp() kernel.Exprs    { return kernel.Proto(unix.IPPROTO_UDP) }
func notSYN() kernel.Exprs { return kernel.Not(kernel.Header(13, 0x12, 0x02)) }

func to(prefix netip.Prefix) kernel.Exprs {
	if prefix.Addr().Is4() {
		return slices.Concat(kernel.Family(prefix.Addr()), kernel.In(dest4, prefix))
	}
	return slices.Concat(kernel.Family(prefix.Addr()), kernel.In(dest6, prefix))
}

func notFrom(prefix netip.Prefix) kernel.Exprs {
	if prefix.Addr().Is4() {
		return kernel.Not(kernel.In(source4, prefix))
	}
	return kernel.Not(kernel.In(source6, prefix))
}

func loopbackRange(addr netip.Addr) netip.Prefix {
	if addr.Is4() {
		return netip.PrefixFrom(Loopback(addr), 8).Masked()
	}
	return single(Loopback(addr))
}

// Loopback returns the loopback address of addr's family.
func Loopback(addr netip.Addr) netip.Addr {
	if addr.Is4() {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.IPv6Loopback()
}

// chains adds each chain after those that it refers to.
func (c *compiler) chains() {
	c.AddChain("refuse", nil)
	c.AddRule("refuse", kernel.Invalid(), drop()) // a reset could end a healthy connection
	c.AddRule("refuse", tcp(), kernel.Exprs{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	c.AddRule("refuse", kernel.Exprs{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_PORT_UNREACH}})

	c.AddChain("deny", nil)
	c.AddRule("deny", tcp(), notSYN(), refuse())
	c.AddRule("deny", kernel.Exprs{&expr.Limit{Rate: 1000, Burst: 1000, Unit: expr.LimitTimeSecond}}, kernel.Log(GroupDenied))
	c.AddRule("deny", refuse())

	c.AddChain("inside", nil)
	c.AddRule("inside", to(loopbackRange(netip.IPv4Unspecified())), accept())
	c.AddRule("inside", to(loopbackRange(netip.IPv6Unspecified())), accept())
	for _, addr := range c.own {
		c.AddRule("inside", to(single(addr)), accept())
	}

	c.countFlows()
	c.outward()
	c.steer()

	c.AddChain("input", &kernel.Hook{Type: "filter", Number: unix.NF_INET_LOCAL_IN, Policy: expr.VerdictDrop})
	c.AddRule("input", kernel.Meta32(expr.MetaKeyIIF, kernel.LoopbackIndex), accept())
	c.AddRule("input", kernel.Established(), c.pass())
	c.AddRule("input", refuse())

	c.output()
}

func (c *compiler) output() {
	c.AddChain("output", &kernel.Hook{Type: "filter", Number: unix.NF_INET_LOCAL_OUT, Policy: expr.VerdictDrop})
	c.AddRule("output", kernel.Meta32(expr.MetaKeyMARK, MarkRefuse), refuse())
	// A socket that is bound to eth0 sends there whatever the routes say.
	for _, inside := range []netip.Prefix{loopbackRange(netip.IPv4Unspecified()), policy.ServiceRange()} {
		c.AddRule("output", to(inside), kernel.Not(kernel.Meta32(expr.MetaKeyOIF, kernel.LoopbackIndex)), drop())
	}
	c.AddRule("output", kernel.Established(), c.pass())
	// IP_FREEBIND needs no privilege. Any answer to a forged source, even a
	// refusal, would leave as a reply.
	for _, addr := range c.own {
		c.AddRule("output", kernel.Family(addr), kernel.New(), notFrom(single(addr)), notFrom(loopbackRange(addr)), drop())
	}
	c.AddRule("output", jump("inside"))
	c.AddRule("output", tcp(), kernel.Goto("outward"))
	c.AddRule("output", udp(), kernel.Goto("outward"))
	// The relay carries no pings, and the sandbox's own stack must not answer them.
	c.AddRule("output", kernel.Meta32(expr.MetaKeyOIF, kernel.LoopbackIndex), refuse())
	c.AddRule("output", kernel.Proto(unix.IPPROTO_ICMP), kernel.Header(0, 0xff, 8), kernel.Goto("outward"))
	c.AddRule("output", kernel.Proto(unix.IPPROTO_ICMPV6), kernel.Header(0, 0xff, 128), kernel.Goto("outward"))
	c.AddRule("output", refuse())
}

func jump(chain string) kernel.Exprs {
	return kernel.Exprs{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}}
}

// outward sends a new flow to the chain that judges its destination.
func (c *compiler) outward() {
	c.AddChain("outward", nil)
	c.AddRule("outward", to(policy.ServiceRange()), accept()) // the owner judges these
	for _, addr := range c.own {
		if addr.Is4() {
			c.AddRule("outward", kernel.Family(addr), c.judge(view{"ipv4", false, dest4}))
			continue
		}
		c.AddRule("outward", to(policy.NAT64()), c.judge(view{"nat64", false, dest6 + 12}))
		c.AddRule("outward", kernel.Family(addr), c.judge(view{"ipv6", true, dest6}))
	}
	c.AddRule("outward", refuse())
}

// judge adds a chain that mirrors [policy.Policy.Allows], and returns the way there.
func (c *compiler) judge(v view) kernel.Exprs {
	c.AddChain(v.chain, nil)
	for _, prefix := range c.host.Sandboxes {
		c.inRange(v.chain, v, prefix, deny())
	}
	for _, r := range policy.Ranges() {
		if r.Class == policy.Unreachable {
			c.inRange(v.chain, v, r.Prefix, deny())
		}
	}
	c.lookUp(v.chain, v, blocked, deny())
	c.lookUp(v.chain, v, blockedByName, deny())
	if len(c.policy.Block.AnyPublic) > 0 {
		chain, back := v.chain+"-public", kernel.Verdict(expr.VerdictReturn)
		c.AddChain(chain, nil)
		c.unlessPublic(chain, v, back, back)
		c.lookUp(chain, v, blockedIfPublic, deny())
		c.AddRule(v.chain, jump(chain))
	}
	c.lookUp(v.chain, v, allowed, c.pass())
	verdict := map[bool]kernel.Exprs{true: c.pass(), false: deny()}
	c.unlessPublic(v.chain, v, verdict[c.policy.Local], deny())
	c.lookUp(v.chain, v, allowedIfPublic, c.pass())
	c.lookUp(v.chain, v, allowedByName, c.pass())
	c.AddRule(v.chain, verdict[c.policy.Internet])
	return kernel.Goto(v.chain)
}

// unlessPublic adds rules that only public addresses get past.
func (c *compiler) unlessPublic(chain string, v view, local, restricted kernel.Exprs) {
	verdicts := map[policy.Class]kernel.Exprs{policy.Local: local, policy.Restricted: restricted}
	for _, r := range policy.Ranges() {
		if verdict := verdicts[r.Class]; verdict != nil {
			c.inRange(chain, v, r.Prefix, verdict)
		}
	}
	c.lookUp(chain, v, hostsOwn, local)
}

func (c *compiler) inRange(chain string, v view, prefix netip.Prefix, verdict kernel.Exprs) {
	if prefix.Addr().Is6() == v.ipv6 {
		c.AddRule(chain, kernel.In(v.offset, prefix), verdict)
	}
}

// lookUp adds a rule for each shape that has the role.
func (c *compiler) lookUp(chain string, v view, r role, verdict kernel.Exprs) {
	for number, s := range c.shapes.order {
		if s.role == r && s.ipv6 == v.ipv6 {
			c.AddRule(chain, s.match(uint32(number), v.offset), verdict)
		}
	}
}

func (s shape) match(number, offset uint32) (match kernel.Exprs) {
	const keyStart, keyPort, keyAddr = unix.NFT_REG32_00, unix.NFT_REG32_01, unix.NFT_REG32_02
	loadPort := func(register uint32) expr.Any {
		return &expr.Payload{DestRegister: register, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}
	}
	if s.service.Proto != 0 {
		match = kernel.Proto(byte(s.service.Proto))
	} else if s.keyedPort || s.service.LastPort != 0 {
		match = slices.Concat(kernel.Not(kernel.Proto(unix.IPPROTO_ICMP)), kernel.Not(kernel.Proto(unix.IPPROTO_ICMPV6)))
	}
	if s.service.LastPort != 0 {
		match = append(match, loadPort(1), &expr.Range{
			Register: 1,
			FromData: binary.BigEndian.AppendUint16(nil, s.service.FirstPort),
			ToData:   binary.BigEndian.AppendUint16(nil, s.service.LastPort),
		})
	}
	var blank key
	binary.BigEndian.PutUint32(blank[:], number)
	match = append(match, &expr.Immediate{Register: keyStart, Data: blank[:8]}, &expr.Immediate{Register: keyAddr, Data: blank[8:]})
	if s.keyedPort {
		match = append(match, loadPort(keyPort))
	}
	if s.bits > 0 {
		match = append(match, kernel.LoadPrefix(keyAddr, offset, s.bits)...)
	}
	return append(match, &expr.Lookup{SourceRegister: keyStart, SetName: s.role.set()})
}

// steer hands the relay what was routed to lo but is addressed elsewhere. A SYN
// is held back until the owner has reached the server, so that connect fails
// inside exactly when it fails outside.
func (c *compiler) steer() {
	c.AddChain("steer", &kernel.Hook{Type: "filter", Number: unix.NF_INET_PRE_ROUTING, Priority: priorityMangle, Policy: expr.VerdictDrop})
	c.AddRule("steer", kernel.Not(kernel.Meta32(expr.MetaKeyIIF, kernel.LoopbackIndex)), accept())
	c.AddRule("steer", tcp(), notSYN(), accept())
	c.AddRule("steer", jump("inside"))
	c.AddRule("steer", tcp(), kernel.Not(kernel.Meta32(expr.MetaKeyMARK, MarkAccept)), kernel.Log(GroupConnect), drop())
	for _, addr := range c.own {
		c.AddRule("steer", kernel.Family(addr), kernel.Exprs{
			&expr.Immediate{Register: 1, Data: Loopback(addr).AsSlice()},
			&expr.Immediate{Register: 2, Data: binary.BigEndian.AppendUint16(nil, RelayPort)},
			&expr.TProxy{Family: kernel.FamilyOf(addr), RegAddr: 1, RegPort: 2},
		}, accept())
	}
}
