// Package firewall compiles a policy into the nftables rules of a sandbox's
// own namespace, where neither the workload nor the host's firewall can reach
// them.
//
// Every address that a rule, a name or the host contributes is a key in a
// hash set. Entries that differ only in address and port share a shape, and each
// shape costs one lookup, so a long list is as fast as a short one.
package firewall

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

// MaxShapes bounds the combinations of prefix length, protocol and port range.
const MaxShapes = 4096

// A role says what a match on an entry means.
type role uint8

const (
	blocked role = iota
	blockedIfPublic
	allowed
	allowedIfPublic
	blockedByName
	allowedByName
	hostsOwn
)

// The entries that rules spell out never change; those of names and the host do.
const fixedSet, changingSet = "fixed", "changing"

func (r role) set() string {
	if r < blockedByName {
		return fixedSet
	}
	return changingSet
}

type shape struct {
	role role
	ipv6 bool
	bits int

	// keyedPort says that the key holds the port. Otherwise service does.
	keyedPort bool
	service   policy.Service
}

// A key holds a shape's number, a port and a masked address, as the rules load
// them into registers.
type key [24]byte

type entry struct {
	role    role
	prefix  netip.Prefix
	service policy.Service
}

func (e entry) shape() shape {
	s := shape{role: e.role, ipv6: e.prefix.Addr().Is6(), bits: e.prefix.Bits(), service: e.service}
	if port := e.service.FirstPort; port != 0 && port == e.service.LastPort {
		s.keyedPort, s.service.FirstPort, s.service.LastPort = true, 0, 0
	}
	return s
}

// shapes numbers each shape by its place in order.
type shapes struct {
	order   []shape
	numbers map[shape]uint32
}

func (t *shapes) declare(e entry) {
	s := e.shape()
	if _, known := t.numbers[s]; !known {
		t.numbers[s] = uint32(len(t.order))
		t.order = append(t.order, s)
	}
}

// key returns e's key, if its shape has a rule.
func (t *shapes) key(e entry) (k key, ok bool) {
	s := e.shape()
	number, ok := t.numbers[s]
	binary.BigEndian.PutUint32(k[:], number)
	if s.keyedPort {
		binary.BigEndian.PutUint16(k[4:], e.service.FirstPort)
	}
	copy(k[8:], e.prefix.Addr().AsSlice())
	return k, ok
}

func single(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

// A Program is a policy's fixed entries, and the shapes of those to come.
type Program struct {
	policy *policy.Policy
	shapes shapes
	keys   [][]byte
}

// Compile sorts a policy's rules into shapes.
func Compile(p *policy.Policy) (*Program, error) {
	program := &Program{policy: p, shapes: shapes{numbers: map[shape]uint32{}}}
	add := func(e entry) {
		program.shapes.declare(e)
		k, _ := program.shapes.key(e)
		program.keys = append(program.keys, k[:])
	}
	for _, list := range []struct {
		policy.List
		addresses, anyPublic, names role
	}{
		{p.Block, blocked, blockedIfPublic, blockedByName},
		{p.Allow, allowed, allowedIfPublic, allowedByName},
	} {
		for _, rule := range list.Addresses {
			add(entry{list.addresses, rule.Prefix, rule.Service})
		}
		for _, family := range []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
			for _, service := range list.AnyPublic {
				add(entry{list.anyPublic, netip.PrefixFrom(family, 0), service})
			}
			for _, services := range list.Names {
				for _, service := range services {
					program.shapes.declare(entry{list.names, single(family), service})
				}
			}
			program.shapes.declare(entry{role: hostsOwn, prefix: single(family)})
		}
	}
	if n := len(program.shapes.order); n > MaxShapes {
		return nil, fmt.Errorf("the network rules use %d combinations of prefix length, protocol and port range; the limit is %d", n, MaxShapes)
	}
	return program, nil
}
