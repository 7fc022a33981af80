package config

import (
	"net"
	"net/netip"
	"slices"

	"github.com/nsbox/nsbox/pkg/netfilter/policy"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

// rulesWithin returns why not, unless all that rules open is open in ceiling.
func rulesWithin(rules []string, ceiling nsbox.Network) string {
	allowed, err := policy.New(ceiling.AllowInternet, ceiling.AllowLocalNetwork, ceiling.AllowList, nil)
	if err != nil {
		return "the operator's own rules are invalid"
	}
	own, err := ownAddresses()
	if err != nil {
		return "the host's addresses cannot be listed"
	}
	ranges := map[netip.Prefix][]policy.Service{}
	for _, rule := range allowed.Allow.Addresses {
		ranges[rule.Prefix] = append(ranges[rule.Prefix], rule.Service)
	}
	return unlisted(rules, func(text string) bool {
		rule, err := policy.ParseRule(text)
		return err == nil && opens(allowed, ranges, own, rule)
	})
}

// opens takes the services of allowed's address rules in ranges.
func opens(allowed *policy.Policy, ranges map[netip.Prefix][]policy.Service, own []netip.Addr, rule policy.Rule) bool {
	spans := func(outer policy.Service) bool {
		return outer.Matches(rule.Proto, rule.FirstPort) && outer.Matches(rule.Proto, rule.LastPort)
	}
	public := allowed.Internet || slices.ContainsFunc(allowed.Allow.AnyPublic, spans)
	switch {
	case rule.Name == policy.HostName:
		return slices.ContainsFunc(allowed.Allow.Names[policy.HostName], spans)
	case !rule.Prefix.IsValid():
		return public || slices.ContainsFunc(allowed.Allow.ForNames(rule.Name), spans)
	}
	inside := func(outer netip.Prefix) bool {
		return outer.Bits() <= rule.Prefix.Bits() && outer.Contains(rule.Prefix.Addr())
	}
	for bits := rule.Prefix.Bits(); bits >= 0; bits-- {
		if slices.ContainsFunc(ranges[netip.PrefixFrom(rule.Prefix.Addr(), bits).Masked()], spans) {
			return true
		}
	}
	// An address rule opens addresses of any class, so each class that it
	// touches has to be open already.
	for _, r := range policy.Ranges() {
		if !r.Prefix.Overlaps(rule.Prefix) {
			continue
		}
		if r.Class == policy.Restricted || r.Class == policy.Local && !allowed.Local {
			return false
		}
		if inside(r.Prefix) {
			return r.Class == policy.Local
		}
	}
	return public && (allowed.Local || !slices.ContainsFunc(own, rule.Prefix.Contains))
}

func ownAddresses() ([]netip.Addr, error) {
	networks, err := net.InterfaceAddrs()
	var own []netip.Addr
	for _, network := range networks {
		if prefix, err := netip.ParsePrefix(network.String()); err == nil {
			own = append(own, prefix.Addr())
		}
	}
	return own, err
}
