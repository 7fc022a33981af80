//go:build linux

package integration

import (
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/test/testnet"
)

const (
	publicEcho  = "203.0.113.5:80"
	publicEcho6 = "[2001:db8:2::5]:80"
	lanEcho     = testnet.LAN + ":80"
)

// dockerFirewall is what Docker's forward policy amounts to.
const dockerFirewall = `nft 'add table ip filter; add chain ip filter FORWARD { type filter hook forward priority 0; policy drop; }'`

func addressesOf(t *testing.T, box *nsbox.Sandbox) []string {
	t.Helper()
	return strings.Fields(shell(t, box, "hostname -I"))
}

func TestNetworkAutoPicksWhatWorks(t *testing.T) {
	world := enterAsRoot(t)
	if world == nil {
		return
	}
	serveEcho(t, world, publicEcho, publicEcho6)
	for _, c := range []struct{ change, uplink string }{
		{"true", "veth"},
		{"echo 0 >/proc/sys/net/ipv6/conf/all/forwarding", "veth"},
		{dockerFirewall, "relay"},
		{"nft delete table ip filter; echo 0 >/proc/sys/net/ipv4/ip_forward", "relay"},
	} {
		onSealedHost(t, c.change)
		box := networkedBox(t, "internet", "")
		assert.Equal(t, c.uplink, box.Uplink(), c.change)
		expectReach(t, box, publicEcho+" "+publicEcho6, "")
	}
}

func TestNetworkOutlastsAFirewallFlush(t *testing.T) {
	world := enterAsRoot(t)
	if world == nil {
		return
	}
	serveEcho(t, world, publicEcho, lanEcho, "203.0.113.6:80")
	eachUplink(t, func(t *testing.T, uplink string) {
		box := networkedBox(t, "internet -203.0.113.6", uplink)
		onSealedHost(t, "nft flush ruleset")
		expectReach(t, box, "", lanEcho+" 203.0.113.6:80")
		eventually(t, "NAT to be back", func() bool { return uplink == "relay" || onSealedHost(t, "nft list tables") != "" })
		expectReach(t, box, publicEcho, "")
	})
}

func TestNetworkForwardingIsGuardedAndUndone(t *testing.T) {
	world := enterAsRoot(t)
	if world == nil {
		return
	}
	serveEcho(t, world, publicEcho, publicEcho6)
	routesForLAN := func() bool {
		conn, err := world.DialFrom(testnet.LAN, publicEcho)
		return err == nil && conn.Close() == nil
	}
	eventually(t, "a router to route", routesForLAN)
	onSealedHost(t, "cd /proc/sys/net; echo 0 >ipv4/ip_forward; echo 0 >ipv6/conf/all/forwarding")
	const settings = "cd /proc/sys/net; grep . ipv?/conf/all/forwarding ipv?/conf/?an0/forwarding ipv6/conf/wan0/accept_ra"
	before := onSealedHost(t, settings)

	first, second := networkedBox(t, "internet", "veth"), networkedBox(t, "internet", "veth")
	require.NoError(t, first.Close())
	onSealedHost(t, "nft flush ruleset")
	eventually(t, "the guard to be back", func() bool { return onSealedHost(t, "nft list tables") != "" })
	expectReach(t, second, publicEcho+" "+publicEcho6, "")
	assert.False(t, routesForLAN())
	require.NoError(t, second.Close())
	assert.Equal(t, before, onSealedHost(t, settings))
	requireCleanHost(t)

	marker := uniqueSleep()
	killed := cliCommand(t, "run", "--allow-internet", "--uplink", "veth", "--", "sh", "-c", "exec sleep "+marker)
	require.NoError(t, killed.Start())
	eventually(t, "the workload to start", func() bool { return processesWith(marker) > 0 })
	require.NoError(t, killed.Process.Kill())
	require.Error(t, killed.Wait())
	require.NotEqual(t, before, onSealedHost(t, settings))
	assert.False(t, routesForLAN())
	runShell(t, "true").ok(t)
	assert.Equal(t, before, onSealedHost(t, settings))
	requireCleanHost(t)
}

func TestNetworkKeepsSandboxesApart(t *testing.T) {
	if enterAsRoot(t) == nil {
		return
	}
	const everything = "internet local +0.0.0.0/0 +::/0"
	server := networkedBox(t, everything, "veth")
	shell(t, server, `python3 -Sc '
import os, socket
server = socket.create_server(("::", 80), family=socket.AF_INET6, dualstack_ipv6=True)
while os.fork() == 0:
    server.accept()[0].send(b"x")'`)
	var targets []string
	for _, addr := range addressesOf(t, server) {
		targets = append(targets, net.JoinHostPort(addr, "80"))
	}
	require.Len(t, targets, 2)
	eachUplink(t, func(t *testing.T, uplink string) {
		expectReach(t, networkedBox(t, everything, uplink), "", strings.Join(targets, " "))
	})
	for _, target := range targets {
		_, err := net.Dial("tcp", target)
		assert.ErrorContains(t, err, "refused", "from the host")
	}
	expectReach(t, server, strings.Join(targets, " "), "")
}

func TestNetworkFitsTheHost(t *testing.T) {
	world := enterAsRoot(t)
	if world == nil {
		return
	}
	serveEcho(t, world, publicEcho)
	usual := addressesOf(t, networkedBox(t, "internet", "veth"))[0]
	taken := netip.PrefixFrom(netip.MustParseAddr(usual), 15).Masked()
	onSealedHost(t, "ip link set wan0 mtu 1400; ip route add "+taken.String()+" via "+testnet.LAN)
	box := networkedBox(t, "internet", "veth")
	assert.False(t, taken.Contains(netip.MustParseAddr(addressesOf(t, box)[0])))
	assert.Contains(t, shell(t, box, "ip link show eth0"), "mtu 1400")
	expectReach(t, box, publicEcho, "")
}

func TestNetworkSeesNewHostAddresses(t *testing.T) {
	world := enterAsRoot(t)
	if world == nil {
		return
	}
	serveEcho(t, world, "203.0.113.9:80")
	world.Serve(t, "0.0.0.0:80", func(conn net.Conn) { _, _ = conn.Write([]byte("x")) })
	eachUplink(t, func(t *testing.T, uplink string) {
		box := networkedBox(t, "internet", uplink)
		for _, step := range []struct{ change, verdict string }{{"add", "refused"}, {"del", "open"}} {
			onSealedHost(t, "ip address "+step.change+" 203.0.113.9/32 dev lan0")
			eventually(t, "the address to be "+step.verdict, func() bool { return probe(t, box, "203.0.113.9:80")["203.0.113.9:80"] == step.verdict })
		}
	})
}

func TestNetworkPing(t *testing.T) {
	if testnet.Enter(t) == nil {
		return
	}
	const ping = `import socket
for host in "203.0.113.5", "203.0.113.6":
    s = socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP)
    try:
        s.sendto(b"\10\0\0\0\0\0\0\1", (host, 0))
        print(s.recv(9)[0] == 0)
    except OSError:
        print(False)`
	eachUplink(t, func(t *testing.T, uplink string) {
		want := map[string]string{"veth": "True\nFalse", "relay": "False\nFalse"}[uplink]
		assert.Equal(t, want, runPython(t, ping, "--uplink", uplink, "--allow", "203.0.113.5", "--allow", "203.0.113.6:1-65535").ok(t))
	})
}
