package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
)

// A Listen makes a TCP port of the sandbox reachable from the host.
type Listen struct {
	// Host is where the owner listens. Port 0 asks for any free one.
	Host netip.AddrPort
	Port uint16
}

// ParseListen parses [[ADDR:]HOSTPORT:]PORT.
func ParseListen(text string) (Listen, error) {
	listen, err := parseListen(strings.TrimSuffix(strings.ToLower(strings.TrimSpace(text)), "/tcp"))
	if err != nil {
		return Listen{}, fmt.Errorf("bad port to listen on %.100q: %w; write [[ADDR:]HOSTPORT:]PORT", text, err)
	}
	return listen, nil
}

func parseListen(text string) (Listen, error) {
	if strings.HasSuffix(text, "/udp") {
		return Listen{}, errors.New("only TCP is forwarded")
	}
	i := strings.LastIndexByte(text, ':')
	port, err := parsePort(text[i+1:])
	if err != nil {
		return Listen{}, err
	}
	outside := text
	if i >= 0 {
		outside = strings.TrimPrefix(text[:i], "localhost:")
	}
	full := outside
	if !strings.Contains(outside, ":") {
		full = "127.0.0.1:" + outside
	}
	host, err := netip.ParseAddrPort(full)
	if err != nil {
		return Listen{}, fmt.Errorf("%.60q is neither HOSTPORT nor ADDR:HOSTPORT", outside)
	}
	return Listen{netip.AddrPortFrom(host.Addr().Unmap(), host.Port()), port}, nil
}

// ParseResolver parses ADDR[:PORT].
func ParseResolver(text string) (netip.AddrPort, error) {
	text = strings.TrimSpace(text)
	for _, form := range []string{text, text + ":53", "[" + text + "]:53"} {
		if server, err := netip.ParseAddrPort(form); err == nil && server.Port() != 0 {
			return server, nil
		}
	}
	return netip.AddrPort{}, fmt.Errorf("bad DNS server %.100q: write ADDR[:PORT], as in 192.0.2.53 or [2001:db8::53]:5353", text)
}
