package dns

import (
	"iter"
	"net/netip"
	"os"
	"strings"
	"sync"

	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

// System returns the host's name servers and search domains.
func System() (servers []netip.AddrPort, search []string) {
	for words := range entries("/etc/resolv.conf") {
		switch words[0] {
		case "nameserver":
			if server, err := policy.ParseResolver(words[1]); err == nil {
				servers = append(servers, server)
			}
		case "search", "domain":
			search = nil
			for _, word := range words[1:] {
				if domain, ok := policy.NormalName(word); ok {
					search = append(search, domain)
				}
			}
		}
	}
	if servers == nil { // as in libc
		servers = append(servers, netip.MustParseAddrPort("127.0.0.1:53"))
	}
	return servers, search
}

// hostsFile is the host's /etc/hosts, read when first needed.
type hostsFile struct {
	once  sync.Once
	addrs map[string][]netip.Addr
}

func (h *hostsFile) lookup(name string) []netip.Addr {
	h.once.Do(func() {
		h.addrs = map[string][]netip.Addr{}
		for words := range entries("/etc/hosts") {
			addr, err := netip.ParseAddr(words[0])
			for _, word := range words[1:] {
				if name, ok := policy.NormalName(word); ok && err == nil {
					h.addrs[name] = append(h.addrs[name], addr)
				}
			}
		}
	})
	return h.addrs[name]
}

// entries yields the words of each line that has several. To libc, a file that
// cannot be read is an empty one.
func entries(path string) iter.Seq[[]string] {
	return func(yield func([]string) bool) {
		data, _ := os.ReadFile(path)
		for line := range strings.Lines(strings.TrimPrefix(string(data), "\ufeff")) {
			if comment := strings.IndexAny(line, "#;"); comment >= 0 {
				line = line[:comment]
			}
			if words := strings.Fields(line); len(words) > 1 && !yield(words) {
				return
			}
		}
	}
}
