package dns

import (
	"iter"
	"net/netip"
	"os"
	"strings"
	"sync"

	"github.com/nsbox/nsbox/internal/shortage"
	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

// System returns the host's name servers and search domains.
func System() (servers []netip.AddrPort, search []string, err error) {
	text, err := os.ReadFile("/etc/resolv.conf") // to libc, one that cannot be read is empty
	for words := range entries(text) {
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
	return servers, search, shortage.Only(err)
}

// hostsFile is the host's /etc/hosts, read when first needed.
type hostsFile struct {
	mu    sync.Mutex
	addrs map[string][]netip.Addr
}

func (h *hostsFile) lookup(name string) []netip.Addr {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.addrs == nil {
		text, err := os.ReadFile("/etc/hosts")
		if shortage.Is(err) {
			return nil
		}
		h.addrs = map[string][]netip.Addr{}
		for words := range entries(text) {
			addr, err := netip.ParseAddr(words[0])
			for _, word := range words[1:] {
				if name, ok := policy.NormalName(word); ok && err == nil {
					h.addrs[name] = append(h.addrs[name], addr)
				}
			}
		}
	}
	return h.addrs[name]
}

// entries yields the words of each line that has several.
func entries(data []byte) iter.Seq[[]string] {
	return func(yield func([]string) bool) {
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
