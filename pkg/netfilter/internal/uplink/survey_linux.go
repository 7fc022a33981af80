// Package uplink gives a sandbox its addresses and routes, and for the veth
// uplink sets up the host's side.
package uplink

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/netfilter/internal/kernel"
	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

// routeProtocol marks the host's routes to sandboxes.
const routeProtocol = 110

const (
	poolBits = 18
	poolSize = 1 << (32 - poolBits)
)

// pools are the ranges that veth addresses may come from, the least likely to
// be in use first.
func pools() []netip.Prefix {
	return []netip.Prefix{
		netip.MustParsePrefix("198.19.192.0/18"), netip.MustParsePrefix("169.254.64.0/18"), netip.MustParsePrefix("10.251.192.0/18"),
	}
}

// A Survey is what the host's routes say about it.
type Survey struct {
	policy.Host

	// IPv6 says that the host can reach something over it.
	IPv6 bool

	// Pool is clear of the host's routes. It is invalid if none is.
	Pool netip.Prefix

	links    []int           // those that carry IPv4
	defaults []netlink.Route // the default routes, and a VPN's halves of them
}

// Look surveys the caller's network namespace.
func Look() (*Survey, error) {
	var routes []netlink.Route
	err := error(netlink.ErrDumpInterrupted)
	for tries := 0; errors.Is(err, netlink.ErrDumpInterrupted) && tries < 100; tries++ {
		routes, err = netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{}, netlink.RT_FILTER_TABLE)
	}
	if err != nil {
		return nil, fmt.Errorf("list the host's routes: %w", err)
	}
	s := new(Survey)
	var taken, ours []netip.Prefix
	for _, route := range routes {
		prefix, ok := destination(route)
		switch {
		case !ok || prefix.Addr().IsLoopback():
		case route.Protocol == routeProtocol:
			ours = append(ours, prefix)
		case route.Type == unix.RTN_LOCAL, route.Type == unix.RTN_BROADCAST, route.Type == unix.RTN_ANYCAST:
			// A transparent proxy's "local default" is not an address.
			if route.Table == unix.RT_TABLE_LOCAL && prefix.Bits() > 0 {
				taken = append(taken, prefix)
				s.Own = append(s.Own, prefix)
			}
		case route.Type == unix.RTN_UNICAST:
			s.addRoute(route, prefix)
			if prefix.Bits() >= 8 {
				taken = append(taken, prefix)
			}
		}
	}
	for _, pool := range pools() {
		if !s.Pool.IsValid() && !slices.ContainsFunc(taken, pool.Overlaps) {
			s.Pool = pool
		}
		if pool == s.Pool || slices.ContainsFunc(ours, pool.Overlaps) {
			s.Sandboxes = append(s.Sandboxes, pool)
		}
	}
	return s, nil
}

func destination(route netlink.Route) (netip.Prefix, bool) {
	if route.Dst == nil || route.Family != unix.AF_INET && route.Family != unix.AF_INET6 {
		return netip.Prefix{}, false
	}
	addr, ok := netip.AddrFromSlice(route.Dst.IP)
	if route.Family == unix.AF_INET {
		addr = addr.Unmap()
	}
	bits, _ := route.Dst.Mask.Size()
	return netip.PrefixFrom(addr, bits), ok
}

func (s *Survey) addRoute(route netlink.Route, prefix netip.Prefix) {
	for _, hop := range append(route.MultiPath, &netlink.NexthopInfo{LinkIndex: route.LinkIndex}) {
		if route.LinkIndex = hop.LinkIndex; hop.LinkIndex <= kernel.LoopbackIndex {
			continue
		}
		if prefix.Bits() <= 1 {
			s.defaults = append(s.defaults, route)
		}
		if prefix.Addr().Is6() {
			s.IPv6 = s.IPv6 || !prefix.Addr().IsLinkLocalUnicast() && !prefix.Addr().IsMulticast()
		} else if !slices.Contains(s.links, hop.LinkIndex) {
			s.links = append(s.links, hop.LinkIndex)
		}
	}
}

// mtu returns that of the narrowest way out.
func (s *Survey) mtu(handle *netlink.Handle) int {
	var mtus []int
	asked := map[int]bool{}
	for _, route := range s.defaults {
		if route.MTU > 0 {
			mtus = append(mtus, route.MTU)
		} else if !asked[route.LinkIndex] {
			asked[route.LinkIndex] = true
			if link, err := handle.LinkByIndex(route.LinkIndex); err == nil {
				mtus = append(mtus, link.Attrs().MTU)
			}
		}
	}
	if mtus == nil {
		return 1500
	}
	return min(slices.Min(mtus), 65535)
}

// WatchAddrs calls changed whenever the host gains or loses an address.
func WatchAddrs(changed func()) (*kernel.Reader, error) {
	return kernel.Watch(unix.NETLINK_ROUTE, unix.RTMGRP_IPV4_IFADDR|unix.RTMGRP_IPV6_IFADDR, changed)
}
