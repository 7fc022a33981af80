// Package policy parses network rules and decides what they let through. It
// makes no system calls; the kernel's rules are compiled from it and tested
// against it.
package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// HostName is the name by which a rule opens a port of the host's loopback.
const HostName = "host.nsbox.internal"

// MaxRules bounds the two lists together.
const MaxRules = 1_000_000

// A Policy decides which destinations a sandbox may reach. The zero Policy
// refuses all of them.
type Policy struct {
	Internet, Local bool
	Allow, Block    List
}

// A List holds parsed rules, sorted by what they match.
type List struct {
	// Addresses are the rules with a Prefix.
	Addresses []Rule

	// AnyPublic are the rules with no host.
	AnyPublic []Service

	// Names maps each Rule.Name to its rules.
	Names map[string][]Service
}

// New parses the rules of a policy.
func New(internet, local bool, allow, block []string) (*Policy, error) {
	if n := len(allow) + len(block); n > MaxRules {
		return nil, fmt.Errorf("%d network rules are more than the limit of %d", n, MaxRules)
	}
	p := &Policy{Internet: internet, Local: local}
	for _, text := range allow {
		rule, err := ParseAllowed(text)
		if err != nil {
			return nil, err
		}
		p.Allow.add(rule)
	}
	for _, text := range block {
		rule, err := ParseRule(text)
		if err != nil {
			return nil, err
		}
		p.Block.add(rule)
	}
	return p, nil
}

// ParseAllowed is like [ParseRule], and refuses a rule that would allow nothing.
func ParseAllowed(text string) (Rule, error) {
	rule, err := ParseRule(text)
	if rule.isLoopback() || rule.Name == HostName && rule.LastPort == 0 {
		service := rule.Service.String()
		if rule.LastPort == 0 {
			service = ":PORT" + service
		}
		return Rule{}, fmt.Errorf("bad network rule %q: the sandbox's own loopback is always open; for the host's, write %s%s", text, HostName, service)
	}
	return rule, err
}

func (l *List) add(rule Rule) {
	switch {
	case rule.Prefix.IsValid():
		l.Addresses = append(l.Addresses, rule)
	case rule.Name == "":
		l.AnyPublic = append(l.AnyPublic, rule.Service)
	default:
		if l.Names == nil {
			l.Names = map[string][]Service{}
		}
		l.Names[rule.Name] = append(l.Names[rule.Name], rule.Service)
	}
}

// ForNames returns the services of the rules that match any of the normal names.
func (l *List) ForNames(names ...string) (services []Service) {
	for _, name := range names {
		services = append(services, l.Names[name]...)
		for _, parent, ok := strings.Cut(name, "."); ok; _, parent, ok = strings.Cut(parent, ".") {
			services = append(services, l.Names["*."+parent]...)
		}
	}
	return services
}

// Closed reports whether nothing at all can pass.
func (p *Policy) Closed() bool {
	return !p.Internet && !p.Local && len(p.Allow.Addresses)+len(p.Allow.AnyPublic)+len(p.Allow.Names) == 0
}

// A Dest is where a packet is going.
type Dest struct {
	Addr  netip.Addr
	Port  uint16
	Proto Proto

	// Names are the normal names that resolved to Addr, aliases included.
	Names []string
}

func (d Dest) in(services []Service) bool {
	return slices.ContainsFunc(services, func(s Service) bool { return s.Matches(d.Proto, d.Port) })
}

func (d Dest) inRules(rules []Rule) bool {
	addr := Canonical(d.Addr)
	return slices.ContainsFunc(rules, func(r Rule) bool { return r.Prefix.Contains(addr) && r.Matches(d.Proto, d.Port) })
}

// Blocks reports whether the block list matches d.
func (p *Policy) Blocks(host Host, d Dest) bool {
	return d.inRules(p.Block.Addresses) || d.in(p.Block.ForNames(d.Names...)) ||
		d.in(p.Block.AnyPublic) && host.Classify(d.Addr) == Public
}

// Allows reports whether a new flow to d passes.
func (p *Policy) Allows(host Host, d Dest) bool {
	if d.Addr == HostAddr() {
		return d.in(p.Allow.Names[HostName]) && !d.in(p.Block.ForNames(HostName))
	}
	class := host.Classify(d.Addr)
	switch {
	case class == Unreachable || p.Blocks(host, d):
		return false
	case d.inRules(p.Allow.Addresses):
		return true
	case class == Public:
		return p.Internet || d.in(p.Allow.AnyPublic) || d.in(p.Allow.ForNames(d.Names...))
	}
	return class == Local && p.Local
}

// BlocksName reports whether the block list leaves nothing of the normal name open.
func (p *Policy) BlocksName(name string) bool {
	return slices.Contains(p.Block.ForNames(name), Service{})
}

// Resolves reports whether a query for the normal name may leave the machine,
// whose search domains are given. A query carries data, so address rules let
// none out, and Local only those for names that a local network would use.
func (p *Policy) Resolves(name string, search []string) bool {
	blocked := p.Block.ForNames(name)
	open := func(s Service) bool { return !slices.ContainsFunc(blocked, s.within) }
	if p.Internet || p.Local && IsLocalName(name, search) {
		return open(Service{})
	}
	return slices.ContainsFunc(p.Allow.AnyPublic, open) || slices.ContainsFunc(p.Allow.ForNames(name), open)
}

func (s Service) within(outer Service) bool {
	return outer.Matches(s.Proto, s.FirstPort) && outer.Matches(s.Proto, s.LastPort)
}

// IsLocalName reports whether the normal name is of a kind that local networks use.
func IsLocalName(name string, search []string) bool {
	under := func(domain string) bool { return strings.HasSuffix(name, "."+domain) }
	return !strings.Contains(name, ".") || slices.ContainsFunc(search, under) ||
		slices.ContainsFunc([]string{"local", "localdomain", "lan", "internal", "home", "home.arpa", "corp"}, under)
}

// ResolvConf returns the sandbox's /etc/resolv.conf. The host's search domains
// are shown only to a sandbox that may use its local network.
func (p *Policy) ResolvConf(search []string) string {
	text := "nameserver " + ResolverAddr().String() + "\n"
	if p.Local && len(search) > 0 {
		text += "search " + strings.Join(search, " ") + "\n"
	}
	return text + "options edns0\n"
}

// Hosts returns lines for the sandbox's /etc/hosts.
func (p *Policy) Hosts() string {
	if p.Closed() {
		return ""
	}
	return HostAddr().String() + "\t" + HostName + "\n"
}
