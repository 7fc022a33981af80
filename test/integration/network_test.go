//go:build linux

package integration

import (
	"bufio"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/netfilter/policy"
	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/test/testnet"
)

func TestNetworkRules(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	const (
		public   = "203.0.113.5:80 203.0.113.5:80/udp [2001:db8:2::5]:80 [2001:db8:2::5]:80/udp [::ffff:203.0.113.5]:80 "
		local    = "192.168.77.10:80 192.168.77.10:80/udp [fd00:77::10]:80 [::ffff:192.168.77.10]:80 192.168.77.1:80 198.51.100.2:80 [2001:db8:1::2]:80 "
		neither  = "169.254.77.10:80 169.254.77.10:80/udp 127.0.0.1:80 host.nsbox.internal:80 host.nsbox.internal:80/udp "
		noServer = "203.0.113.5:9 203.0.113.5:9/udp [2001:db8:2::5]:9 [2001:db8:2::5]:9/udp "
	)
	for _, host := range strings.Fields("203.0.113.5 203.0.113.6 2001:db8:2::5 192.168.77.10 fd00:77::10 192.168.77.1 " +
		"198.51.100.2 2001:db8:1::2 169.254.77.10 127.0.0.1") {
		serveEcho(t, world, net.JoinHostPort(host, "80"), net.JoinHostPort(host, "81"))
	}
	for name, values := range map[string]string{
		"api.example.org": "203.0.113.5", "six.example.org": "2001:db8:2::5", "example.org": "203.0.113.6",
		"www.example.org": "a.cdn.test", "a.cdn.test": "b.cdn.test", "b.cdn.test": "203.0.113.6",
		"lan.example.org": testnet.LAN, "self.example.org": testnet.HostPublic, "near.example.org": testnet.LinkLocal,
		"nas.office.test": testnet.LAN,
	} {
		world.DNS.Set(name, values)
	}
	eachUplink(t, func(t *testing.T, uplink string) {
		cases := []struct{ rules, open, refused string }{
			{"internet -203.0.113.6", public + "api.example.org:80", local + neither + noServer + "203.0.113.6:80 example.org:80/udp"},
			{"+203.0.113.5:80/tcp +169.254.77.10:81", "203.0.113.5:80 169.254.77.10:81", local + neither + "203.0.113.5:81 203.0.113.5:80/udp 203.0.113.6:80"},
			{"+*.example.org:80", "api.example.org:80 api.example.org:80/udp six.example.org:80 www.example.org:80",
				"api.example.org:81 example.org:80 b.cdn.test:80 lan.example.org:80 self.example.org:80 near.example.org:80"},
			{"", "", public + local + neither},
			{"local", local + "nas:80", public + neither},
			{"internet local -:81 -api.example.org:80/udp", local + "192.168.77.10:81 api.example.org:80", neither + "203.0.113.6:81 api.example.org:80/udp"},
			{"+host.nsbox.internal:80", "host.nsbox.internal:80 host.nsbox.internal:80/udp", public + local + "host.nsbox.internal:81"},
			{"internet -a.cdn.test", "example.org:80", "www.example.org:80"},
		}
		if inGuest() {
			cases = cases[:scaled(3, len(cases))]
		}
		for _, c := range cases {
			t.Run(c.rules, func(t *testing.T) { expectReach(t, networkedBox(t, c.rules, uplink), c.open, c.refused) })
		}
	})
	requireCleanHost(t)
}

func randomRule(random *rand.Rand, addrs []netip.Addr) string {
	var rule policy.Rule
	addr := policy.Canonical(addrs[random.IntN(len(addrs))])
	switch random.IntN(8) {
	case 0:
		rule.Proto = policy.TCP // any public address
	case 1:
		rule.Name = []string{"a.test", "b.a.test", "*.a.test", "*.test"}[random.IntN(4)]
	case 2, 3:
		rule.Prefix = netip.PrefixFrom(addr, random.IntN(addr.BitLen()+1)).Masked()
	default:
		rule.Prefix = netip.PrefixFrom(addr, addr.BitLen()-random.IntN(4)).Masked()
	}
	if random.IntN(3) > 0 {
		rule.FirstPort = uint16(254 + random.IntN(4))
		rule.LastPort = rule.FirstPort + uint16(random.IntN(3))
	}
	if random.IntN(3) == 0 {
		rule.Proto = []policy.Proto{policy.TCP, policy.UDP}[random.IntN(2)]
	}
	return rule.String()
}

func TestNetworkKernelAgreesWithPolicy(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	host := policy.Host{Own: []netip.Prefix{netip.MustParsePrefix(testnet.HostPublic + "/32"), netip.MustParsePrefix(testnet.HostPublic6 + "/128")}}
	records := map[string][]string{"a.test": {"203.0.113.7", "2001:db8:2::7", testnet.LAN}, "b.a.test": {"203.0.113.8", testnet.HostPublic}}
	for name, values := range records {
		world.DNS.Set(name, values...)
	}
	var addrs []netip.Addr
	dests := map[string]policy.Dest{}
	for _, text := range []string{
		"203.0.113.7", "203.0.113.8", "203.0.113.200", "64:ff9b::203.0.113.7", "2001:db8:2::7", "2001:db8:2::8000:1",
		testnet.LAN, testnet.LAN6, testnet.LinkLocal, testnet.HostPublic, testnet.HostPublic6,
	} {
		addrs = append(addrs, netip.MustParseAddr(text))
		for port := uint16(255); port <= 257; port++ {
			to := netip.AddrPortFrom(netip.MustParseAddr(text), port)
			serveEcho(t, world, to.String())
			dests[to.String()] = policy.Dest{Addr: to.Addr(), Port: port, Proto: policy.TCP}
			dests[to.String()+"/udp"] = policy.Dest{Addr: to.Addr(), Port: port, Proto: policy.UDP}
		}
	}
	rounds := scaled(20, 500)
	if inGuest() {
		rounds = scaled(2, 20)
	}
	eachUplink(t, func(t *testing.T, uplink string) {
		for seed := range uint64(rounds) {
			random := rand.New(rand.NewPCG(seed, 0))
			network := nsbox.Network{AllowInternet: random.IntN(3) == 0, AllowLocalNetwork: random.IntN(3) == 0, Uplink: uplink}
			for range 1 + random.IntN(8) {
				network.AllowList = append(network.AllowList, randomRule(random, addrs))
			}
			for range random.IntN(5) {
				network.BlockList = append(network.BlockList, randomRule(random, addrs))
			}
			pure, err := policy.New(network.AllowInternet, network.AllowLocalNetwork, network.AllowList, network.BlockList)
			require.NoError(t, err)
			want, targets := map[string]string{}, []string{}
			for target, dest := range dests {
				for name, values := range records {
					if pure.Resolves(name, nil) && slices.Contains(values, policy.Canonical(dest.Addr).String()) {
						dest.Names = append(dest.Names, name)
					}
				}
				want[target] = map[bool]string{true: "open", false: "refused"}[pure.Allows(host, dest)]
				targets = append(targets, target)
			}
			box := newBox(t, nsbox.Config{Network: network})
			probe(t, box, "a.test:9", "b.a.test:9") // resolves the names
			require.Equal(t, want, probe(t, box, targets...), "seed %d: %+v", seed, network)
			require.NoError(t, box.Close())
		}
	})
}

func TestNetworkResolver(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	var many []string
	for i := range 120 {
		many = append(many, fmt.Sprint("203.0.113.", 100+i))
	}
	world.DNS.Set("many.example.org", many...)
	world.DNS.Set("leak.test", "203.0.113.5")
	serveEcho(t, world, "203.0.113.219:80")
	eachUplink(t, func(t *testing.T, uplink string) {
		box := networkedBox(t, "+many.example.org +203.0.113.5", uplink)
		assert.Equal(t, "120", shell(t, box, "getent ahostsv4 many.example.org | grep -c STREAM"), "the answer needs TCP, on both legs")
		expectReach(t, box, "203.0.113.219:80", "leak.test:80 x.many.example.org:80 "+testnet.PublicDNS+":53/udp")
		expectReach(t, networkedBox(t, "local", uplink), "", "leak.test:80")
	})
	assert.Equal(t, []string{"many.example.org"}, slices.Compact(slices.DeleteFunc(world.DNS.Asked(), func(name string) bool {
		return strings.HasSuffix(name, testnet.SearchDomain)
	})))

	assert.Contains(t, runShell(t, "getent hosts leak.test", "--allow", "leak.test", "--dns", testnet.PublicDNS).ok(t), "203.0.113.5")
	assert.NotZero(t, runShell(t, "getent hosts leak.test", "--allow", "leak.test", "--dns", "203.0.113.54:5353").code)
}

func TestNetworkDenials(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	world.DNS.Set("api.example.org", "203.0.113.5")
	serveEcho(t, world, "203.0.113.5:443")
	const script = "exec 2>/dev/null; for to in 203.0.113.6/22 203.0.113.6/22 api.example.org/443; do true </dev/tcp/$to; done"
	eachUplink(t, func(t *testing.T, uplink string) {
		run := func(rule, script string) (outcome, nsbox.Result) {
			return runResult(t, "--uplink", uplink, "--allow", rule, "--", "bash", "-c", script)
		}
		failed, result := run("api.example.org:80", script)
		assert.Equal(t, "nsbox: blocked 203.0.113.6:22; allow it with --allow 203.0.113.6:22\n"+
			"nsbox: blocked api.example.org:443; allow it with --allow api.example.org:443\n", failed.stderr)
		require.Len(t, result.Denied, 2)
		assert.Equal(t, nsbox.Denial{Kind: "network", Target: "203.0.113.6:22/tcp", Count: 2, Hint: result.Denied[0].Hint}, result.Denied[0])

		passed, result := run("api.example.org:443", script)
		assert.Equal(t, outcome{}, passed, "a run that succeeds gets no hint")
		assert.Len(t, result.Denied, 1)

		unresolved, _ := run("other.example.org", script)
		assert.Contains(t, unresolved.stderr, "blocked api.example.org; allow it with --allow api.example.org\n")

		const connect = `exec 2>/dev/null; to=api.example.org:443; true </dev/tcp/${to/://}`
		unresolved, _ = run("other.example.org", connect)
		assert.Equal(t, "nsbox: blocked api.example.org; allow it with --allow api.example.org:443\n", unresolved.stderr)
		followed, _ := run("api.example.org:443", connect)
		followed.ok(t)
	})
	assert.Contains(t, runShell(t, "getent hosts api.example.org").stderr, "the sandbox has no network; allow a host with --allow")
	assert.Equal(t, outcome{code: 1}, runShell(t, "getent ahosts localhost $(hostname) >/dev/null; false"), "it did not try")
	runShell(t, "true", "--allow", "https://api.example.org/v1").refused(t, `"https://api.example.org/v1"`, "write api.example.org:443")
	runShell(t, "true", "--block", "10.0.0.0/33").refused(t, `"10.0.0.0/33"`)
	if !isRoot() {
		runShell(t, "true", "--allow-internet", "--uplink", "veth").refused(t, "needs root", "--uplink relay")
	}
}

func TestNetworkDoctor(t *testing.T) {
	if testnet.Enter(t) == nil {
		return
	}
	report := cli(t, "doctor").stdout
	assert.Contains(t, report, "--allow and --block are enforced")
	if !isRoot() {
		assert.Contains(t, report, "relay, since a veth needs root")
		return
	}
	assert.Regexp(t, `uplink\s+veth`, report)
	onSealedHost(t, dockerFirewall)
	assert.Regexp(t, "relay, since .*chain FORWARD of table filter", cli(t, "doctor").stdout)
	requireCleanHost(t)
}

func TestNetworkListen(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	const server = `import socket
servers = [socket.create_server(a, family=f) for a, f in
           ((("127.0.0.1", 8000), socket.AF_INET), (("::1", 8001), socket.AF_INET6), (("", 8002), socket.AF_INET), (("", 53), socket.AF_INET))]
print("ready", flush=True)
import select
while True:
    with select.select(servers, [], [])[0][0].accept()[0] as conn:
        conn.sendall(b"%d" % conn.getsockname()[1])`
	greeting := func(conn net.Conn, err error) string {
		if err != nil {
			return ""
		}
		defer conn.Close()
		reply, _ := io.ReadAll(conn)
		return string(reply)
	}
	for _, network := range []nsbox.Network{{}, {AllowInternet: true}} {
		network.AllowListen = []string{"8000", "0:8001", "0.0.0.0:9000:8000"}
		box := newBox(t, nsbox.Config{Network: network})
		cmd := box.Command(t.Context(), "python3", "-Sc", server)
		output, writer := io.Pipe()
		cmd.Stdout, cmd.Stderr = writer, writer
		require.NoError(t, cmd.Start())
		line, _ := bufio.NewReader(output).ReadString('\n')
		require.Equal(t, "ready\n", line)

		assert.Equal(t, "8000", greeting(net.Dial("tcp", "127.0.0.1:8000")))
		assert.Equal(t, "8001", greeting(net.Dial("tcp", box.Listening()[1].String())))
		assert.Equal(t, "8000", greeting(world.DialFrom(testnet.LAN, testnet.HostLAN+":9000")))
		assert.Empty(t, greeting(world.DialFrom(testnet.LAN, testnet.HostLAN+":8000")), "the default is loopback")
		assert.Empty(t, greeting(net.Dial("tcp", "127.0.0.1:8002")), "not listed")
		runShell(t, "echo ran", "--listen", "8000").refused(t, "127.0.0.1:8000", "address already in use")
		require.NoError(t, box.Close())
		require.Error(t, cmd.Wait())
	}
}

func TestNetworkDeliversLastWords(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	received := make(chan int64)
	world.Serve(t, "203.0.113.5:9", func(conn net.Conn) {
		time.Sleep(200 * time.Millisecond) // until the workload has gone
		_ = conn.SetDeadline(time.Now().Add(20 * time.Second))
		n, _ := io.Copy(io.Discard, conn)
		received <- n
	})
	packets, err := world.ListenPacket("203.0.113.5:9")
	require.NoError(t, err)
	defer packets.Close()
	eachUplink(t, func(t *testing.T, uplink string) {
		const script = "head -c 1000000 /dev/zero >/dev/tcp/203.0.113.5/9; echo bye >/dev/udp/203.0.113.5/9"
		cli(t, "run", "--allow-internet", "--uplink", uplink, "--", "bash", "-c", script).ok(t)
		assert.EqualValues(t, 1_000_000, <-received)
		require.NoError(t, packets.SetDeadline(time.Now().Add(patience)))
		n, _, err := packets.ReadFrom(make([]byte, 9))
		require.NoError(t, err)
		assert.Equal(t, len("bye\n"), n)
	})
	requireCleanHost(t)
}

func TestNetworkLongBlockList(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	serveEcho(t, world, "203.0.113.5:80", "203.0.113.6:80", "203.0.113.7:80")
	network := nsbox.Network{AllowInternet: true, BlockList: []string{"203.0.113.6"}}
	for i := range 10_000 {
		network.BlockList = append(network.BlockList, fmt.Sprintf("11.%d.%d.0/%d:%d", i>>8, i&255, 24+i%9, 1+i), fmt.Sprint(i, ".ads.test"))
	}
	network.BlockList = append(network.BlockList, "203.0.113.7:80")
	eachUplink(t, func(t *testing.T, uplink string) {
		network.Uplink = uplink
		expectReach(t, newBox(t, nsbox.Config{Network: network}), "203.0.113.5:80", "203.0.113.6:80 203.0.113.7:80")
	})
}

// Each sandbox is a process of its own, and all are connected at one time.
func TestNetworkManyAtOnce(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	count := scaled(12, 200)
	eachUplink(t, func(t *testing.T, uplink string) {
		var arrived sync.WaitGroup
		arrived.Add(count)
		world.Serve(t, "203.0.113.5:80", func(conn net.Conn) {
			line, _ := bufio.NewReader(conn).ReadString('\n')
			arrived.Done()
			arrived.Wait()
			_, _ = io.WriteString(conn, line)
		})
		const script = `exec 3<>/dev/tcp/203.0.113.5/80; echo $0 >&3; read -r n <&3; echo $n $(hostname -I)`
		outputs := make([]string, count)
		var runs sync.WaitGroup
		for i := range count {
			cmd := cliCommand(t, "run", "--uplink", uplink, "--allow", "203.0.113.5", "--", "bash", "-c", script, strconv.Itoa(i))
			runs.Go(func() {
				output, err := cmd.CombinedOutput()
				assert.NoError(t, err, "%s", output)
				outputs[i] = string(output)
			})
		}
		runs.Wait()
		addrs := map[string]bool{}
		for i, output := range outputs {
			number, addr, _ := strings.Cut(strings.TrimSpace(output), " ")
			require.Equal(t, strconv.Itoa(i), number)
			addrs[addr] = true
		}
		if uplink == "veth" {
			assert.Len(t, addrs, count)
		}
		requireCleanHost(t)
	})
}
