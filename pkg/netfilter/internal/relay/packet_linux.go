package relay

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

// A Flow is the two ends of a connection.
type Flow struct{ From, To netip.AddrPort }

func (f Flow) reversed() Flow { return Flow{f.To, f.From} }

// A Packet is an IP packet that the sandbox's kernel built.
type Packet struct {
	Flow
	Proto policy.Proto

	// Segment starts with the transport header.
	Segment []byte
}

// Parse reads a TCP, UDP or ping packet that has no IPv6 extension header.
func Parse(data []byte) (p Packet, ok bool) {
	var from, to netip.Addr
	switch {
	case len(data) >= 20 && data[0]>>4 == 4:
		from, to = netip.AddrFrom4([4]byte(data[12:])), netip.AddrFrom4([4]byte(data[16:]))
		p.Proto, p.Segment = policy.Proto(data[9]), data[min(int(data[0]&15)*4, len(data)):]
	case len(data) >= 40 && data[0]>>4 == 6:
		from, to = netip.AddrFrom16([16]byte(data[8:])), netip.AddrFrom16([16]byte(data[24:]))
		p.Proto, p.Segment = policy.Proto(data[6]), data[40:]
	}
	var ports [2]uint16
	switch {
	case p.Proto == unix.IPPROTO_ICMP, p.Proto == unix.IPPROTO_ICMPV6:
		p.Proto = policy.Ping
	case p.Proto == policy.TCP && len(p.Segment) >= 20, p.Proto == policy.UDP && len(p.Segment) >= 8:
		ports = [2]uint16{binary.BigEndian.Uint16(p.Segment), binary.BigEndian.Uint16(p.Segment[2:])}
	default:
		return p, false
	}
	p.Flow = Flow{netip.AddrPortFrom(from, ports[0]), netip.AddrPortFrom(to, ports[1])}
	return p, true
}

func datagram(flow Flow, payload []byte) Packet {
	segment := make([]byte, 8, 8+len(payload))
	binary.BigEndian.PutUint16(segment, flow.From.Port())
	binary.BigEndian.PutUint16(segment[2:], flow.To.Port())
	binary.BigEndian.PutUint16(segment[4:], uint16(8+len(payload)))
	return Packet{flow, policy.UDP, append(segment, payload...)}
}

// unreachable returns the error by which a closed port answers a datagram.
func unreachable(flow Flow) Packet {
	p := Packet{flow.reversed(), unix.IPPROTO_ICMPV6, []byte{1, 4, 7: 0}}
	if flow.To.Addr().Is4() {
		p.Proto, p.Segment = unix.IPPROTO_ICMP, []byte{3, 3, 7: 0}
	}
	p.Segment = append(p.Segment, datagram(flow, nil).encode()...)
	return p
}

// encode returns the packet with its checksum, which lo leaves unfinished. The
// kernel fills in IPv4's own length and checksum.
func (p Packet) encode() []byte {
	const hops = 64
	size := len(p.Segment)
	data := make([]byte, 0, 40+size)
	if p.To.Addr().Is4() {
		data = append(data, 0x45, 0, 0, 0, 0, 0, 0, 0, hops, byte(p.Proto), 0, 0)
	} else {
		data = append(data, 0x60, 0, 0, 0, byte(size>>8), byte(size), byte(p.Proto), hops)
	}
	addrsAt := len(data)
	data = append(append(data, p.From.Addr().AsSlice()...), p.To.Addr().AsSlice()...)
	data = append(data, p.Segment...)
	segment := data[len(data)-size:]

	sum, rest, checksum := uint64(p.Proto)+uint64(size), data[addrsAt:], segment[2:4]
	switch p.Proto {
	case unix.IPPROTO_TCP:
		checksum = segment[16:18]
	case unix.IPPROTO_UDP:
		checksum = segment[6:8]
	case unix.IPPROTO_ICMP:
		sum, rest = 0, segment
	}
	clear(checksum)
	for ; len(rest) >= 2; rest = rest[2:] {
		sum += uint64(binary.BigEndian.Uint16(rest))
	}
	if len(rest) == 1 {
		sum += uint64(rest[0]) << 8
	}
	// The result is never 0, which in UDP would mean that there is none.
	binary.BigEndian.PutUint16(checksum, uint16(0xffff-sum%0xffff))
	return data
}

func sockaddr(ap netip.AddrPort) unix.Sockaddr {
	if ap.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: ap.Addr().As4(), Port: int(ap.Port())}
	}
	return &unix.SockaddrInet6{Addr: ap.Addr().As16(), Port: int(ap.Port())}
}

func addrPort(sa unix.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(sa.Addr), uint16(sa.Port))
	}
	return netip.AddrPort{}
}
