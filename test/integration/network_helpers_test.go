//go:build linux

package integration

import (
	"io"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/test/testnet"
)

func eachUplink(t *testing.T, test func(t *testing.T, uplink string)) {
	t.Run("relay", func(t *testing.T) { test(t, "relay") })
	if isRoot() {
		t.Run("veth", func(t *testing.T) { test(t, "veth") })
	}
}

// enterAsRoot is testnet.Enter for what only root can do.
func enterAsRoot(t *testing.T) *testnet.World {
	t.Helper()
	if !isRoot() {
		t.Skip("this changes the sealed host, and runs in root's pass")
	}
	return testnet.Enter(t)
}

// onSealedHost runs a script as the sealed network's administrator.
func onSealedHost(t *testing.T, script string) string {
	t.Helper()
	_, err := testnet.Inside()
	require.NoError(t, err)
	return finish(t, hostCommand(t, "sh", "-ec", script)).ok(t)
}

// serveEcho answers TCP and UDP at each ADDR:PORT, so that only the policy
// stands between a probe and success.
func serveEcho(t *testing.T, world *testnet.World, addresses ...string) {
	t.Helper()
	for _, address := range addresses {
		world.Serve(t, address, func(conn net.Conn) { _, _ = io.Copy(conn, conn) })
		packets, err := world.ListenPacket(address)
		require.NoError(t, err)
		t.Cleanup(func() { _ = packets.Close() })
		go func() {
			for buf := make([]byte, 64<<10); ; {
				n, from, err := packets.ReadFrom(buf)
				if err != nil {
					return
				}
				_, _ = packets.WriteTo(buf[:n], from)
			}
		}()
	}
}

// probeScript tries each PROTO/HOST/PORT. It is bash, which starts quickly in the guest.
const probeScript = `for target; do
  { printf x >&3 && read -rn1 -t20 <&3; } 2>/dev/null 3<>"/dev/$target"
  case $? in 0) echo open ;; 1) echo refused ;; *) echo silent ;; esac
done`

// probe returns "open", "refused" or "silent" for each HOST:PORT[/udp].
func probe(t *testing.T, box *nsbox.Sandbox, targets ...string) map[string]string {
	t.Helper()
	args := []string{"-c", probeScript, "probe"}
	for _, target := range targets {
		address, proto, named := strings.Cut(target, "/")
		if !named {
			proto = "tcp"
		}
		host, port, err := net.SplitHostPort(address)
		require.NoError(t, err)
		args = append(args, proto+"/"+host+"/"+port)
	}
	cmd := box.Command(t.Context(), "bash", args...)
	cmd.Timeout = patience
	output, err := cmd.Output()
	require.NoError(t, err, "%s", output)
	verdicts := map[string]string{}
	for i, verdict := range strings.Fields(string(output)) {
		verdicts[targets[i]] = verdict
	}
	return verdicts
}

// expectReach checks which of the space-separated targets the box reaches.
func expectReach(t *testing.T, box *nsbox.Sandbox, open, refused string) {
	t.Helper()
	want := map[string]string{}
	for verdict, targets := range map[string]string{"open": open, "refused": refused} {
		for _, target := range strings.Fields(targets) {
			want[target] = verdict
		}
	}
	assert.Equal(t, want, probe(t, box, strings.Fields(open+" "+refused)...))
}

// networkOf reads "internet local +allowed -blocked".
func networkOf(rules, uplink string) nsbox.Network {
	network := nsbox.Network{Uplink: uplink}
	for _, word := range strings.Fields(rules) {
		switch word[0] {
		case 'i':
			network.AllowInternet = true
		case 'l':
			network.AllowLocalNetwork = true
		case '+':
			network.AllowList = append(network.AllowList, word[1:])
		case '-':
			network.BlockList = append(network.BlockList, word[1:])
		}
	}
	return network
}

func networkedBox(t *testing.T, rules, uplink string) *nsbox.Sandbox {
	t.Helper()
	return newBox(t, nsbox.Config{Network: networkOf(rules, uplink)})
}

func vethLinks(t *testing.T) (links []net.Interface) {
	all, err := net.Interfaces()
	require.NoError(t, err)
	for _, link := range all {
		if strings.HasPrefix(link.Name, "nsbox") {
			links = append(links, link)
		}
	}
	return links
}

// requireCleanHost checks that no link, route or table of nsbox remains.
func requireCleanHost(t *testing.T) {
	t.Helper()
	eventually(t, "the links to go", func() bool { return vethLinks(t) == nil })
	if isRoot() {
		require.NotContains(t, onSealedHost(t, "nft list tables; ip route; ip -6 route"), "nsbox")
	}
}
