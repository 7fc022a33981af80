package netfilter

import (
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

// The kinds of denial.
const (
	KindNetwork = "network" // the target is HOST:PORT/PROTO, or HOST/icmp
	KindDNS     = "dns"     // the target is a name
)

// MaxDenials bounds the targets that one watch keeps.
const MaxDenials = 64

// maxNamed bounds the addresses whose names are remembered for denials.
const maxNamed = 4096

// A Denial counts the refused attempts to reach one target.
type Denial struct {
	Kind   string
	Target string
	Count  int
}

type denialLog struct {
	mu      sync.Mutex
	watches map[*[]Denial]bool
	names   map[netip.Addr]string
}

func (l *denialLog) watch() (stop func() []Denial) {
	denials := new([]Denial)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.watches == nil {
		l.watches = map[*[]Denial]bool{}
	}
	l.watches[denials] = true
	return func() []Denial {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.watches, denials)
		return *denials
	}
}

func (l *denialLog) record(kind, target string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for denials := range l.watches {
		if i := slices.IndexFunc(*denials, func(d Denial) bool { return d.Kind == kind && d.Target == target }); i >= 0 {
			(*denials)[i].Count++
		} else if len(*denials) < MaxDenials {
			*denials = append(*denials, Denial{kind, target, 1})
		}
	}
}

// name remembers what the sandbox calls addr.
func (l *denialLog) name(addr netip.Addr, name string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.names == nil || len(l.names) >= maxNamed {
		l.names = map[netip.Addr]string{}
	}
	l.names[addr] = name
}

func (l *denialLog) recordFlow(to netip.AddrPort, proto policy.Proto) {
	rule := policy.Rule{Service: policy.Service{Proto: proto, FirstPort: to.Port(), LastPort: to.Port()}}
	l.mu.Lock()
	rule.Name = l.names[to.Addr()]
	l.mu.Unlock()
	if rule.Name == "" {
		rule.Prefix = netip.PrefixFrom(to.Addr(), to.Addr().BitLen())
	}
	l.record(KindNetwork, rule.String())
}

// Unrouted returns how many IPv4 packets have found no route in the network
// namespace of the process pid, or 0 if it has gone.
func Unrouted(pid int) int {
	data, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/net/snmp")
	names, values, _ := strings.Cut(string(data), "\n")
	i, fields := slices.Index(strings.Fields(names), "OutNoRoutes"), strings.Fields(values)
	if i < 0 || i >= len(fields) {
		return 0
	}
	count, _ := strconv.Atoi(fields[i])
	return count
}

// Hint says in one line what was refused, and which rule would allow it if one would.
func (p *Plan) Hint(d Denial) string {
	target := strings.TrimSuffix(strings.TrimSuffix(d.Target, "/tcp"), "/icmp")
	blocked := "blocked " + target
	rule, err := policy.ParseRule(target)
	if err != nil {
		return blocked
	}
	dest := policy.Dest{Addr: rule.Prefix.Addr(), Port: rule.FirstPort, Proto: max(rule.Proto, policy.TCP), Names: []string{rule.Name}}
	// Of all names, only the host's does not stand for a public address.
	named := rule.Name != "" && rule.Name != policy.HostName
	matches := func(s policy.Service) bool { return s.Matches(dest.Proto, dest.Port) }
	switch {
	case p.policy.Blocks(policy.Host{}, dest), named && slices.ContainsFunc(p.policy.Block.AnyPublic, matches):
		return blocked + ", which is on the block list"
	case rule.Name == "" && policy.Host{}.Classify(dest.Addr) == policy.Unreachable:
		return blocked
	case d.Kind == KindDNS && policy.IsLocalName(rule.Name, p.search):
		return blocked + "; allow it with --allow " + target + ", and its address too if that is private"
	}
	return blocked + "; allow it with --allow " + target
}
