package uplink

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/netfilter/internal/kernel"
	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

// An Address is one of a sandbox's own.
type Address struct {
	netip.Addr

	// Link is the index of the link by which its family leaves: lo for the relay.
	Link int
}

// Relayed returns the addresses of a sandbox that has no veth.
func Relayed(ipv6 bool) []Address {
	addrs := []Address{{policy.RelayAddr(), kernel.LoopbackIndex}}
	if ipv6 {
		addrs = append(addrs, Address{policy.SandboxRange6().Addr().Next(), kernel.LoopbackIndex})
	}
	return addrs
}

// Configure sets up addresses and routes in the namespace of socket.
func Configure(socket kernel.Netlink, addrs []Address) error {
	var messages []byte
	for _, a := range addrs {
		if a.Is4() && a.Link != kernel.LoopbackIndex {
			messages = append(messages, linkUp(a.Link)...)
		}
		messages = slices.Concat(messages, a.assign(), a.routes())
	}
	return socket.Send(messages)
}

// linkUp turns ARP and neighbour discovery off. Both ends of a veth have one
// hardware address, so packets arrive without them, and nothing has to settle.
func linkUp(index int) []byte {
	link := nl.NewIfInfomsg(unix.AF_UNSPEC)
	link.Index, link.Flags, link.Change = int32(index), unix.IFF_UP|unix.IFF_NOARP, unix.IFF_UP|unix.IFF_NOARP
	return kernel.Message(unix.RTM_NEWLINK, 0, link)
}

func (a Address) assign() []byte {
	header := nl.NewIfAddrmsg(int(kernel.FamilyOf(a.Addr)))
	header.Index, header.Prefixlen, header.Flags = uint32(a.Link), uint8(a.BitLen()), unix.IFA_F_NODAD
	return kernel.Message(unix.RTM_NEWADDR, unix.NLM_F_CREATE, header, nl.NewRtAttr(unix.IFA_LOCAL, a.AsSlice()))
}

func (a Address) routes() []byte {
	everything := netip.PrefixFrom(a.Addr, 0).Masked()
	switch {
	case a.Link == kernel.LoopbackIndex:
		return a.route(everything, netip.Addr{})
	case a.Is4():
		// Any gateway will do, as none is ever asked for its hardware address.
		return append(a.route(everything, netip.AddrFrom4([4]byte{169, 254, 0, 1})), a.route(policy.ServiceRange(), netip.Addr{})...)
	}
	// The kernel adds its own route for the address a moment later, which
	// could be too late for the first reply.
	return append(a.route(everything, netip.MustParseAddr("fe80::1")), a.route(netip.PrefixFrom(a.Addr, 128), netip.Addr{})...)
}

// route leads through gateway on a's link, or without one to lo.
func (a Address) route(to netip.Prefix, gateway netip.Addr) []byte {
	header := nl.NewRtMsg()
	header.Family, header.Dst_len = kernel.FamilyOf(a.Addr), uint8(to.Bits())
	parts := []nl.NetlinkRequestData{header, nl.NewRtAttr(unix.RTA_DST, to.Addr().AsSlice())}
	link := kernel.LoopbackIndex
	if gateway.IsValid() {
		link = a.Link
		parts = append(parts, nl.NewRtAttr(unix.RTA_GATEWAY, gateway.AsSlice()))
	}
	switch {
	case a.Is4() && gateway.IsValid():
		header.Flags = unix.RTNH_F_ONLINK
	case a.Is4():
		parts = append(parts, nl.NewRtAttr(unix.RTA_PREFSRC, a.AsSlice()))
	case !gateway.IsValid():
		header.Type = unix.RTN_LOCAL // IPv6 makes any other route to lo a refusal
	}
	return kernel.Message(unix.RTM_NEWROUTE, unix.NLM_F_CREATE, append(parts, nl.NewRtAttr(unix.RTA_OIF, nl.Uint32Attr(uint32(link))))...)
}
