package policy

import (
	"net/netip"
	"slices"
	"sync"
)

// A Class says which rules can open an address.
type Class uint8

// The classes of address.
const (
	Public      Class = iota // opened by AllowInternet, a name or an address
	Local                    // opened by AllowLocalNetwork or an address
	Restricted               // opened only by an address
	Unreachable              // never opened
)

// A Range is a block of addresses that is not public.
type Range struct {
	Prefix netip.Prefix
	Class  Class
}

// Ranges returns the fixed blocks that are not public. The first match counts.
func Ranges() []Range { return ranges() }

var ranges = sync.OnceValue(func() (all []Range) {
	add := func(class Class, prefixes ...string) {
		for _, prefix := range prefixes {
			all = append(all, Range{netip.MustParsePrefix(prefix), class})
		}
	}
	// Loopback, mapped and multicast addresses, and those that nsbox itself uses.
	add(Unreachable, "0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/4", "255.255.255.255/32", "::/64", "ff00::/8", "fe80::/10")
	all = append(all, Range{ServiceRange(), Unreachable}, Range{SandboxRange6(), Unreachable})
	// Link-local addresses, the metadata services that lie outside them, and
	// tunnels that wrap an IPv4 address.
	add(Restricted, "169.254.0.0/16", "192.0.0.0/24", "100.100.100.200/32", "168.63.129.16/32", "fd00:ec2::/32", "fd20:ce::254/128",
		"2001::/32", "2002::/16")
	add(Local, "10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "198.18.0.0/15", "240.0.0.0/4", "fc00::/7", "fec0::/10")
	// The rest of what lies outside global unicast, 2000::/3.
	add(Restricted, "::/3", "4000::/2", "8000::/1")
	return all
})

// ServiceRange holds the addresses at which a sandbox finds its owner's services.
func ServiceRange() netip.Prefix { return netip.PrefixFrom(serviceAddr(0), 24) }

// RelayAddr is the own address of a sandbox whose IPv4 is relayed.
func RelayAddr() netip.Addr { return serviceAddr(1) }

// HostAddr is what [HostName] resolves to.
func HostAddr() netip.Addr { return serviceAddr(2) }

// ResolverAddr is the sandbox's name server.
func ResolverAddr() netip.Addr { return serviceAddr(3) }

// MaxIntercepted bounds the names whose connections the owner takes over.
const MaxIntercepted = 200

// InterceptAddr is what the i-th of those names resolves to.
func InterceptAddr(i int) netip.Addr { return serviceAddr(byte(16 + i)) }

func serviceAddr(n byte) netip.Addr { return netip.AddrFrom4([4]byte{198, 19, 191, n}) }

// SandboxRange6 holds the IPv6 addresses of all sandboxes.
func SandboxRange6() netip.Prefix { return netip.MustParsePrefix("fd6e:7362:6f78::/48") }

// NAT64 is the well-known prefix under which a gateway offers IPv4 addresses.
func NAT64() netip.Prefix {
	return netip.PrefixFrom(netip.AddrFrom16([16]byte{0, 0x64, 0xff, 0x9b}), 96)
}

// Canonical returns the IPv4 address that addr stands for, if it is a mapped or
// a NAT64 one, and otherwise addr.
func Canonical(addr netip.Addr) netip.Addr {
	if raw := addr.As16(); NAT64().Contains(addr) {
		return netip.AddrFrom4([4]byte(raw[12:]))
	}
	return addr.Unmap().WithZone("")
}

// A Host holds the facts about a machine that verdicts depend on.
type Host struct {
	// Own are the machine's addresses, which are local even when public.
	Own []netip.Prefix

	// Sandboxes are the ranges from which sandboxes get their addresses.
	Sandboxes []netip.Prefix
}

// Classify returns the class of addr on this host.
func (h Host) Classify(addr netip.Addr) Class {
	addr = Canonical(addr)
	contains := func(p netip.Prefix) bool { return p.Contains(addr) }
	if !addr.IsValid() || slices.ContainsFunc(h.Sandboxes, contains) {
		return Unreachable
	}
	for _, r := range ranges() {
		if contains(r.Prefix) {
			return r.Class
		}
	}
	if slices.ContainsFunc(h.Own, contains) {
		return Local
	}
	return Public
}
