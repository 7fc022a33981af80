package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// A Proto is an IP protocol number.
type Proto uint8

// The protocols that can leave a sandbox. Ping is an echo request of either family.
const (
	Ping Proto = 1
	TCP  Proto = 6
	UDP  Proto = 17
)

func (p Proto) String() string {
	switch p {
	case TCP:
		return "tcp"
	case UDP:
		return "udp"
	case Ping:
		return "icmp"
	}
	return strconv.Itoa(int(p))
}

// A Service is the part of a rule that follows the host. The zero Service
// matches everything.
type Service struct {
	// Proto is TCP, UDP or zero for any.
	Proto Proto

	// FirstPort and LastPort are both zero for any port.
	FirstPort, LastPort uint16
}

// Matches reports whether s covers the port. A ping has port 0.
func (s Service) Matches(proto Proto, port uint16) bool {
	return (s.Proto == 0 || s.Proto == proto) && (s.LastPort == 0 || s.FirstPort <= port && port <= s.LastPort)
}

func (s Service) String() (text string) {
	if s.LastPort != 0 {
		text = ":" + strconv.Itoa(int(s.FirstPort))
	}
	if s.LastPort != s.FirstPort {
		text += "-" + strconv.Itoa(int(s.LastPort))
	}
	if s.Proto != 0 {
		text += "/" + s.Proto.String()
	}
	return text
}

// A Rule is a parsed HOST[:PORT[-PORT]][/tcp|/udp]. With neither Prefix nor
// Name it stands for any public address.
type Rule struct {
	Prefix netip.Prefix

	// Name is in lower case, with no final dot. It starts with "*." for subdomains.
	Name string

	Service
}

// String returns the rule's one normal spelling.
func (r Rule) String() string {
	host := r.Name
	if r.Prefix.IsValid() {
		host = r.Prefix.Addr().String()
		if r.Prefix.Addr().Is6() {
			host = "[" + host + "]"
		}
		if !r.Prefix.IsSingleIP() {
			host += "/" + strconv.Itoa(r.Prefix.Bits())
		}
	}
	return host + r.Service.String()
}

// ParseRule parses and normalises one rule.
func ParseRule(text string) (Rule, error) {
	rule, err := parseRule(strings.ToLower(strings.TrimSpace(text)))
	if err != nil {
		return Rule{}, fmt.Errorf("bad network rule %.300q: %w", text, err)
	}
	return rule, nil
}

func parseRule(text string) (rule Rule, err error) {
	switch {
	case text == "":
		return rule, errors.New("it is empty")
	case strings.Contains(text, "://"):
		return rule, urlError(text)
	case strings.ContainsAny(text, ", \t\n"):
		return rule, errors.New("give each rule separately")
	}
	if rest, ok := strings.CutSuffix(text, "/tcp"); ok {
		text, rule.Proto = rest, TCP
	} else if rest, ok := strings.CutSuffix(text, "/udp"); ok {
		text, rule.Proto = rest, UDP
	}
	host := text
	// The colons of a bare IPv6 address do not start a port.
	if i := strings.LastIndexByte(text, ':'); i > strings.LastIndexAny(text, "]/") &&
		(strings.Count(text, ":") == 1 || strings.ContainsAny(text, "]/")) {
		host = text[:i]
		if rule.FirstPort, rule.LastPort, err = parsePorts(text[i+1:]); err != nil {
			return rule, err
		}
	}
	if host == "" {
		return rule, nil
	}
	base, _, hasSlash := strings.Cut(host, "/")
	if looksNumeric(base) {
		rule.Prefix, err = parsePrefix(host)
		return rule, err
	}
	if hasSlash {
		return rule, fmt.Errorf("only /tcp or /udp may follow a name; a rule covers every path of %.300q", base)
	}
	rule.Name, err = parsePattern(host)
	return rule, err
}

func parsePorts(text string) (first, last uint16, err error) {
	from, to, isRange := strings.Cut(text, "-")
	if !isRange {
		to = from
	}
	if first, err = parsePort(from); err != nil {
		return 0, 0, err
	}
	if last, err = parsePort(to); err == nil && last < first {
		err = fmt.Errorf("the ports run backwards; write %d-%d", last, first)
	}
	return first, last, err
}

func parsePort(text string) (uint16, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port == 0 {
		return 0, fmt.Errorf("%.20q is not a port from 1 to 65535", text)
	}
	return uint16(port), nil
}

// looksNumeric reports whether some resolver would read host as an address.
// Forms such as 0x7f.1 must then fail, and never pass as names.
func looksNumeric(host string) bool {
	if strings.ContainsAny(host, "[]:") {
		return true
	}
	host = strings.TrimSuffix(host, ".")
	last := host[strings.LastIndexByte(host, '.')+1:]
	if hex, ok := strings.CutPrefix(last, "0x"); ok {
		return strings.Trim(hex, "0123456789abcdef") == ""
	}
	return last != "" && strings.Trim(last, "0123456789") == ""
}

func parsePrefix(text string) (netip.Prefix, error) {
	// The bracket may close before or after the prefix length.
	if inner, ok := strings.CutPrefix(text, "["); ok {
		if before, after, closed := strings.Cut(inner, "]"); closed && (after == "" || after[0] == '/') {
			text = before + after
		}
	}
	base, _, isRange := strings.Cut(text, "/")
	addr, err := netip.ParseAddr(base)
	if err != nil || addr.Zone() != "" {
		return netip.Prefix{}, fmt.Errorf("%.60q is not an address such as 192.0.2.7 or [2001:db8::7]", base)
	}
	prefix := netip.PrefixFrom(addr, addr.BitLen())
	if isRange {
		if prefix, err = netip.ParsePrefix(text); err != nil {
			return prefix, fmt.Errorf("only a prefix length from 0 to %d, /tcp or /udp may follow an address", addr.BitLen())
		}
	}
	if masked := prefix.Masked(); masked != prefix {
		return prefix, fmt.Errorf("write %s for the range, or %s for the one address", Rule{Prefix: masked}, addr)
	}
	if plain := Canonical(addr); plain != addr {
		prefix = netip.PrefixFrom(plain, prefix.Bits()-96)
	}
	return prefix, nil
}

func parsePattern(text string) (string, error) {
	if text == "*" {
		return "", errors.New("for any public address leave the host out, as in :443, or use --allow-internet")
	}
	name, wild := strings.CutPrefix(text, "*.")
	normal, ok := NormalName(name)
	switch {
	case ok && wild:
		return "*." + normal, nil
	case ok:
		return normal, nil
	case strings.Contains(name, "*") || strings.HasPrefix(name, "."):
		return "", errors.New("subdomains are written as in *.example.org")
	case strings.ContainsFunc(name, func(r rune) bool { return r > '~' }):
		return "", errors.New("write an international name in its ASCII form, with xn--")
	}
	return "", errors.New("a name is at most 253 letters, digits, hyphens and underscores, in labels of 1 to 63")
}

// NormalName returns name in lower case with no final dot, if it is a valid one.
func NormalName(name string) (string, bool) {
	name = strings.TrimSuffix(name, ".")
	for label := range strings.SplitSeq(name, ".") {
		if label == "" || len(label) > 63 || strings.ContainsFunc(label, notInLabel) {
			return "", false
		}
	}
	return strings.ToLower(name), len(name) <= 253
}

func notInLabel(r rune) bool {
	return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && r != '-' && r != '_'
}

// urlError names the rule that a URL stands for.
func urlError(text string) error {
	scheme, host, _ := strings.Cut(text, "://")
	if end := strings.IndexAny(host, "/?#"); end >= 0 {
		host = host[:end]
	}
	rule, err := parseRule(host[strings.LastIndexByte(host, '@')+1:])
	if err != nil {
		return errors.New("a rule is HOST[:PORT], not a URL")
	}
	if rule.LastPort == 0 {
		port := map[string]uint16{
			"http": 80, "ws": 80, "https": 443, "wss": 443, "ssh": 22, "git": 9418, "postgres": 5432,
			"postgresql": 5432, "mysql": 3306, "redis": 6379, "mongodb": 27017, "amqp": 5672,
		}[strings.TrimPrefix(scheme, "git+")]
		rule.FirstPort, rule.LastPort = port, port
	}
	if scheme == "udp" {
		rule.Proto = UDP
	}
	if rule.isLoopback() {
		rule.Prefix, rule.Name = netip.Prefix{}, HostName
	}
	return fmt.Errorf("a rule is not a URL; write %s", rule)
}

func (r Rule) isLoopback() bool {
	return r.Name == "localhost" || r.Prefix.Addr().IsLoopback()
}
