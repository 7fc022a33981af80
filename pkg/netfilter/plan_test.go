package netfilter

import (
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAPlanThatOpensNothingIsEmpty(t *testing.T) {
	for _, cfg := range []Config{{}, {BlockList: []string{"example.org"}, DNS: "192.0.2.53", Uplink: "VETH"}} {
		plan, err := NewPlan(cfg)
		require.NoError(t, err)
		assert.True(t, plan.Empty())
		assert.Empty(t, plan.Hosts())
	}
}

func TestBadConfigs(t *testing.T) {
	handle := func(*net.TCPConn, string) {}
	for want, cfg := range map[string]Config{
		`"bridge"`:                    {Uplink: "bridge"},
		`"a b"`:                       {BlockList: []string{"a b"}},
		`"http"`:                      {AllowListen: []string{"http"}},
		`"dns.example.org"`:           {DNS: "dns.example.org"},
		`"*.example.org"`:             {AllowInternet: true, Intercept: Intercept{[]string{"*.example.org"}, handle}},
		"--allow api.example.org:443": {Intercept: Intercept{[]string{"api.example.org"}, handle}},
	} {
		_, err := NewPlan(cfg)
		assert.ErrorContains(t, err, want)
	}
}

func TestHint(t *testing.T) {
	plan, err := NewPlan(Config{AllowList: []string{":53"}, BlockList: []string{"*.bad.test", "192.0.2.0/24", ":25"}})
	require.NoError(t, err)
	for target, want := range map[string]string{
		"api.example.org:443/tcp":    "blocked api.example.org:443; allow it with --allow api.example.org:443",
		"api.example.org":            "blocked api.example.org; allow it with --allow api.example.org",
		"[2001:db8::7]:123/udp":      "blocked [2001:db8::7]:123/udp; allow it with --allow [2001:db8::7]:123/udp",
		"10.0.0.1/icmp":              "blocked 10.0.0.1; allow it with --allow 10.0.0.1",
		"host.nsbox.internal:25/tcp": "blocked host.nsbox.internal:25; allow it with --allow host.nsbox.internal:25",
		"a.bad.test":                 "blocked a.bad.test, which is on the block list",
		"192.0.2.7:80/tcp":           "blocked 192.0.2.7:80, which is on the block list",
		"mail.example.org:25/tcp":    "blocked mail.example.org:25, which is on the block list",
		"198.19.191.9:80/tcp":        "blocked 198.19.191.9:80",
	} {
		assert.Equal(t, want, plan.Hint(Denial{Target: target}))
	}
	assert.Equal(t, "blocked db.corp; allow it with --allow db.corp, and its address too if that is private", plan.Hint(Denial{Kind: KindDNS, Target: "db.corp"}))
}
