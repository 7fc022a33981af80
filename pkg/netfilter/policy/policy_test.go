package policy_test

import (
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

var normalForms = map[string]string{
	"192.0.2.7":                 "192.0.2.7",
	" 192.0.2.7/32:80/TCP\r":    "192.0.2.7:80/tcp",
	"10.0.0.0/8:1-1024/udp":     "10.0.0.0/8:1-1024/udp",
	"2001:DB8::7":               "[2001:db8::7]",
	"[2001:db8::7]:443":         "[2001:db8::7]:443",
	"2001:db8::/32":             "[2001:db8::]/32",
	"2001:db8::/32:443":         "[2001:db8::]/32:443",
	"[2001:db8::/32]:443":       "[2001:db8::]/32:443",
	"[::ffff:10.0.0.1]:22":      "10.0.0.1:22",
	"::ffff:10.0.0.0/104":       "10.0.0.0/8",
	"64:ff9b::192.0.2.7":        "192.0.2.7",
	"API.Example.org.:443-443":  "api.example.org:443",
	"*.example.org/udp":         "*.example.org/udp",
	"_srv.3com.xn--fiqs8s:8080": "_srv.3com.xn--fiqs8s:8080",
	":443":                      ":443",
	"/udp":                      "/udp",
}

var malformed = map[string]string{
	"":                                 "empty",
	"https://api.example.org/v1?x=1":   "write api.example.org:443",
	"http://[2001:db8::7]:8080/":       "write [2001:db8::7]:8080",
	"postgres://me@db.example.org/app": "write db.example.org:5432",
	"http://localhost:11434":           "write host.nsbox.internal:11434",
	"file:///etc":                      "not a URL",
	"example.org/v1":                   "every path",
	"example.org:":                     "not a port",
	"example.org:0":                    "not a port",
	"example.org:65536":                "not a port",
	"example.org:https":                "not a port",
	"example.org:90-80":                "write 80-90",
	"a.org,b.org":                      "separately",
	"10.0.0.1/8":                       "write 10.0.0.0/8",
	"10.0.0.0/33":                      "prefix length",
	"10.0.0.1/sctp":                    "/tcp or /udp",
	"010.0.0.1":                        "not an address",
	"0x7f.0x1":                         "not an address",
	"2130706433":                       "not an address",
	"443":                              "not an address",
	"[fe80::1%eth0]":                   "not an address",
	"[2001:db8::7":                     "not an address",
	"*":                                "--allow-internet",
	"api.*.org":                        "*.example.org",
	".example.org":                     "*.example.org",
	"例子.example":                       "xn--",
	"a..b":                             "labels",
	"a\x00b":                           "labels",
	strings.Repeat("a", 64) + ".org":   "labels",
}

func TestParseRule(t *testing.T) {
	for text, want := range normalForms {
		rule, err := policy.ParseRule(text)
		require.NoError(t, err)
		assert.Equal(t, want, rule.String())
	}
	for text, want := range malformed {
		_, err := policy.ParseRule(text)
		require.ErrorContains(t, err, strconv.Quote(text))
		assert.ErrorContains(t, err, want)
	}
}

func FuzzParseRule(f *testing.F) {
	for _, seeds := range []map[string]string{normalForms, malformed} {
		for text := range seeds {
			f.Add(text)
		}
	}
	f.Fuzz(func(t *testing.T, text string) {
		rule, err := policy.ParseRule(text)
		if err != nil {
			require.NotContains(t, err.Error(), "\n")
			return
		}
		require.NotZero(t, rule, "the zero rule would match everything")
		require.False(t, rule.Prefix.Addr().Is4In6())
		again, err := policy.ParseRule(rule.String())
		require.NoError(t, err)
		require.Equal(t, rule, again)
	})
}

func TestLoopbackRulesPointToTheHostName(t *testing.T) {
	for text, want := range map[string]string{
		"localhost:5432": ":5432", "127.0.0.1:80/tcp": ":80/tcp", "[::1]": ":PORT", policy.HostName: ":PORT",
	} {
		_, err := policy.New(false, false, []string{text}, nil)
		assert.ErrorContains(t, err, "write "+policy.HostName+want)
	}
	_, err := policy.New(true, false, nil, []string{"127.0.0.0/8"})
	assert.NoError(t, err, "published block lists hold loopback")
}

// parse reads "internet local +allowed -blocked".
func parse(t *testing.T, text string) *policy.Policy {
	lists := map[byte][]string{}
	for _, word := range strings.Fields(text) {
		lists[word[0]] = append(lists[word[0]], word[1:])
	}
	p, err := policy.New(lists['i'] != nil, lists['l'] != nil, lists['+'], lists['-'])
	require.NoError(t, err)
	return p
}

func TestAllows(t *testing.T) {
	host := policy.Host{
		Own:       []netip.Prefix{netip.MustParsePrefix("198.51.100.2/32")},
		Sandboxes: []netip.Prefix{netip.MustParsePrefix("198.19.192.0/18")},
	}
	// Each destination is ADDR:PORT, over TCP, and may have a name after "=".
	for _, c := range []struct{ rules, open, shut string }{
		{"", "", "203.0.113.1:80 10.0.0.1:80"},
		{"internet", "203.0.113.1:80 [2001:db8::1]:80 [64:ff9b::203.0.113.1]:80 [::ffff:203.0.113.1]:80",
			"10.0.0.1:80 172.31.0.1:80 100.64.0.1:80 198.51.100.2:80 [fd00::1]:80 [::ffff:10.0.0.1]:80 [64:ff9b::10.0.0.1]:80 [2002:a00:1::]:80"},
		{"local", "10.0.0.1:80 192.168.0.1:80 198.51.100.2:80 [fd00::1]:80", "203.0.113.1:80"},
		{"internet local", "", "169.254.169.254:80 [::ffff:169.254.169.254]:80 [64:ff9b::169.254.169.254]:80 [fd00:ec2::254]:80 " +
			"100.100.100.200:80 168.63.129.16:80 127.0.0.1:80 0.0.0.0:80 [::1]:80 [fe80::1]:80 198.19.192.9:80 198.19.191.2:80"},
		{"+0.0.0.0/0 +::/0", "169.254.7.7:80 10.0.0.1:80", "127.0.0.1:80 198.19.192.9:80 198.19.191.2:80 224.0.0.1:80 [fd6e:7362:6f78::5]:80"},
		{"+203.0.113.0/24:80-81 -203.0.113.7", "203.0.113.1:80 203.0.113.1:81", "203.0.113.1:82 203.0.113.7:80 [64:ff9b::203.0.113.7]:80"},
		{"+203.0.113.1/udp", "", "203.0.113.1:80"},
		{"+:443", "203.0.113.1:443", "203.0.113.1:80 10.0.0.1:443 198.51.100.2:443"},
		{"internet local -:25", "10.0.0.1:25 203.0.113.1:80", "203.0.113.1:25"},
		{"+api.example.org:443", "203.0.113.1:443=api.example.org",
			"203.0.113.1:443 203.0.113.1:80=api.example.org 10.0.0.1:443=api.example.org 169.254.169.254:443=api.example.org 203.0.113.1:443=xapi.example.org"},
		{"+*.example.org -bad.example.org", "203.0.113.1:80=a.example.org 203.0.113.1:80=a.b.example.org",
			"203.0.113.1:80=example.org 203.0.113.1:80=badexample.org 203.0.113.1:80=bad.example.org 203.0.113.1:80=example.org.evil.test"},
		{"+host.nsbox.internal:5432", "198.19.191.2:5432", "198.19.191.2:22 127.0.0.1:5432"},
		{"+*.internal", "", "198.19.191.2:22=host.nsbox.internal"},
	} {
		for want, dests := range map[bool]string{true: c.open, false: c.shut} {
			for _, dest := range strings.Fields(dests) {
				address, name, _ := strings.Cut(dest, "=")
				to := netip.MustParseAddrPort(address)
				d := policy.Dest{Addr: to.Addr(), Port: to.Port(), Proto: policy.TCP, Names: strings.Fields(name)}
				assert.Equal(t, want, parse(t, c.rules).Allows(host, d), "%s under %q", dest, c.rules)
			}
		}
	}
}

func TestResolves(t *testing.T) {
	for _, c := range []struct{ rules, open, shut string }{
		{"+203.0.113.1 +0.0.0.0/0", "", "example.org"},
		{"internet -bad.org -mail.org:25", "example.org mail.org", "bad.org"},
		{"+:443 -a.org:400-500 -b.org:443/udp", "example.org b.org", "a.org"},
		{"+*.example.org:443 -bad.example.org", "a.example.org", "example.org bad.example.org other.org"},
		{"local", "nas nas.lan db.office.test", "example.org xoffice.test"},
	} {
		for want, names := range map[bool]string{true: c.open, false: c.shut} {
			for _, name := range strings.Fields(names) {
				assert.Equal(t, want, parse(t, c.rules).Resolves(name, []string{"office.test"}), "%s under %q", name, c.rules)
			}
		}
	}
}

func TestParseListen(t *testing.T) {
	for text, want := range map[string]string{
		"8000": "127.0.0.1:8000", "9000:8000": "127.0.0.1:9000", "0:8000/tcp": "127.0.0.1:0",
		"0.0.0.0:80:8000": "0.0.0.0:80", "[::1]:80:8000": "[::1]:80", "localhost:80:8000": "127.0.0.1:80",
	} {
		listen, err := policy.ParseListen(text)
		require.NoError(t, err)
		assert.Equal(t, policy.Listen{Host: netip.MustParseAddrPort(want), Port: 8000}, listen)
	}
	for _, text := range []string{"", "0", "http", ":80", "0.0.0.0:8000", "example.org:80:80", "70000:80", "53/udp"} {
		_, err := policy.ParseListen(text)
		assert.ErrorContains(t, err, strconv.Quote(text))
	}
}

func TestParseResolver(t *testing.T) {
	for text, want := range map[string]string{
		"192.0.2.53": "192.0.2.53:53", "192.0.2.53:5353": "192.0.2.53:5353", "2001:db8::53": "[2001:db8::53]:53", "[::1]": "[::1]:53",
	} {
		server, err := policy.ParseResolver(text)
		require.NoError(t, err)
		assert.Equal(t, want, server.String())
	}
	_, err := policy.ParseResolver("dns.example.org")
	assert.ErrorContains(t, err, `"dns.example.org"`)
}

func FuzzParseListen(f *testing.F) {
	for _, seed := range []string{"80", "0:80", "localhost:8080:80/TCP", "[::ffff:1.2.3.4]:1:2", "[fe80::1%eth0]:1:2", "53/udp", ":", "1:2:3:4"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		listen, err := policy.ParseListen(text)
		if err != nil {
			require.NotContains(t, err.Error(), "\n")
			return
		}
		require.NotZero(t, listen.Port)
		again, err := policy.ParseListen(listen.Host.String() + ":" + strconv.Itoa(int(listen.Port)))
		require.NoError(t, err)
		require.Equal(t, listen, again)
	})
}

func TestTooManyRulesAreRefusedUnread(t *testing.T) {
	_, err := policy.New(false, false, make([]string, policy.MaxRules), []string{"example.org"})
	require.ErrorContains(t, err, strconv.Itoa(policy.MaxRules))
}
