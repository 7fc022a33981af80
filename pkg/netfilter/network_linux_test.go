package netfilter

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/netfilter/internal/relay"
	"github.com/nsbox/nsbox/pkg/netfilter/policy"
	"github.com/nsbox/nsbox/test/testnet"
)

func echo(conn net.Conn) { _, _ = io.Copy(conn, conn) }

// lookUp resolves a name from inside, as Go's own client does.
func (b *box) lookUp(name string) ([]netip.Addr, error) {
	resolver := net.Resolver{PreferGo: true, Dial: func(_ context.Context, network, _ string) (net.Conn, error) {
		return b.dial(network, policy.ResolverAddr().String()+":53")
	}}
	return resolver.LookupNetIP(context.Background(), "ip", name+".")
}

func (b *box) reaches(address string) bool {
	conn, err := b.dial("tcp", address)
	return err == nil && conn.Close() == nil
}

func roundTrip(t *testing.T, conn net.Conn) {
	t.Helper()
	require.NoError(t, conn.SetDeadline(time.Now().Add(10*time.Second)))
	_, err := conn.Write([]byte("x"))
	require.NoError(t, err)
	_, err = conn.Read(make([]byte, 1))
	require.NoError(t, err)
}

func TestANameOpensItsAddressesForItsTTL(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	grace = 300 * time.Millisecond
	world.Serve(t, "203.0.113.5:80", echo)
	world.Serve(t, "203.0.113.6:80", echo)
	world.DNS.Set("short.example.org", "203.0.113.5")
	world.DNS.Set("long.example.org", "203.0.113.6")
	eachUplink(t, func(t *testing.T, uplink string) {
		b := start(t, Config{AllowList: []string{"*.example.org"}, Uplink: uplink})
		require.False(t, b.reaches("203.0.113.5:80"))
		for _, query := range []struct {
			name string
			ttl  uint32
		}{{"long", 0}, {"long", 300}, {"short", 0}} {
			world.DNS.SetTTL(query.ttl)
			_, err := b.lookUp(query.name + ".example.org")
			require.NoError(t, err)
		}
		kept, err := b.dial("tcp", "203.0.113.5:80")
		require.NoError(t, err)
		defer kept.Close()
		require.Eventually(t, func() bool { return !b.reaches("203.0.113.5:80") }, 10*time.Second, 50*time.Millisecond)
		roundTrip(t, kept)
		assert.True(t, b.reaches("203.0.113.6:80"), "a later answer extends the time")
	})
}

func TestInterceptTakesOverOneName(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	for _, address := range []string{"203.0.113.5:443", "203.0.113.5:80", "203.0.113.5:22", testnet.LAN + ":443"} {
		world.Serve(t, address, func(conn net.Conn) { _, _ = io.WriteString(conn, "server") })
	}
	world.DNS.Set("api.example.org", "203.0.113.5")
	world.DNS.Set("www.example.org", "203.0.113.5")
	world.DNS.Set("rebound.example.org", testnet.LAN)
	eachUplink(t, func(t *testing.T, uplink string) {
		network := make(chan *Network, 1)
		b := start(t, Config{AllowList: []string{"*.example.org:80-443"}, Uplink: uplink, Intercept: Intercept{
			Hosts: []string{"API.example.org"},
			Handle: func(conn *net.TCPConn, host string) {
				if upstream, err := (<-network).Dial(t.Context(), host, 443); assert.NoError(t, err) {
					defer upstream.Close()
					_, _ = io.Copy(conn, io.MultiReader(strings.NewReader(host+" via "), upstream))
				}
			},
		}})
		network <- b.Network
		fetch := func(name string, port uint16) string {
			addrs, err := b.lookUp(name)
			require.NoError(t, err)
			conn, err := b.dial("tcp", netip.AddrPortFrom(addrs[0].Unmap(), port).String())
			if err != nil {
				return err.Error()
			}
			defer conn.Close()
			reply, _ := io.ReadAll(conn)
			return string(reply)
		}
		assert.Equal(t, "api.example.org via server", fetch("api.example.org", 443))
		assert.Equal(t, "server", fetch("www.example.org", 443))
		assert.Equal(t, "server", fetch("api.example.org", 80))
		assert.Equal(t, "connection refused", fetch("api.example.org", 22))
		for _, name := range []string{"rebound.example.org", "other.test"} {
			_, err := b.Dial(t.Context(), name, 443)
			require.ErrorIs(t, err, ErrDenied)
		}
		assert.NotContains(t, world.DNS.Asked(), "other.test")
	})
}

func TestTheRelayCarriesStreamsFaithfully(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	world.Serve(t, "203.0.113.5:7", echo)
	world.Serve(t, "203.0.113.5:9", func(conn net.Conn) {
		_, _ = conn.Read(make([]byte, 1))
		tcp, _ := conn.(*net.TCPConn)
		_ = tcp.SetLinger(0)
	})
	b := start(t, Config{AllowInternet: true, Uplink: UplinkRelay})

	// More streams than there are pipes or wide buffers, each ended by a half-close.
	data := make([]byte, 2<<20)
	_, _ = rand.Read(data)
	var streams sync.WaitGroup
	for range 40 {
		conn, err := b.dial("tcp", "203.0.113.5:7")
		require.NoError(t, err)
		tcp, _ := conn.(*net.TCPConn)
		streams.Go(func() {
			_, _ = tcp.Write(data)
			_ = tcp.CloseWrite()
		})
		streams.Go(func() {
			defer conn.Close()
			back, err := io.ReadAll(conn)
			assert.NoError(t, err)
			assert.True(t, bytes.Equal(data, back))
		})
	}
	streams.Wait()

	conn, err := b.dial("tcp", "203.0.113.5:9")
	require.NoError(t, err)
	defer conn.Close()
	_, _ = conn.Write([]byte("x"))
	_, err = conn.Read(make([]byte, 1))
	assert.ErrorIs(t, err, unix.ECONNRESET, "a reset is not an orderly end")
}

func openFiles(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(entries)
}

func TestTheRelayIsBounded(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	world.Serve(t, "203.0.113.5:7", func(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) })
	before := openFiles(t)
	b := start(t, Config{AllowInternet: true, Uplink: UplinkRelay})
	idle := openFiles(t)
	for port := range 2 * relay.MaxUDPFlows {
		conn, err := b.dial("udp", fmt.Sprint("203.0.113.5:", 1000+port))
		require.NoError(t, err)
		_, _ = conn.Write([]byte("x"))
		require.NoError(t, conn.Close())
	}
	require.Eventually(t, func() bool { return openFiles(t) == idle+relay.MaxUDPFlows }, 10*time.Second, 10*time.Millisecond)

	var conns []net.Conn
	for range relay.MaxConnections {
		conn, err := b.dial("tcp", "203.0.113.5:7")
		require.NoError(t, err)
		conns = append(conns, conn)
	}
	require.False(t, b.reaches("203.0.113.5:7"))
	for _, conn := range conns {
		require.NoError(t, conn.Close())
	}
	require.Eventually(t, func() bool { return b.reaches("203.0.113.5:7") }, 10*time.Second, 10*time.Millisecond)

	b.Close()
	const heldForInit = 2
	require.Eventually(t, func() bool { return openFiles(t) <= before+heldForInit }, 10*time.Second, 10*time.Millisecond)
}

func TestDenialsAreCountedAndBounded(t *testing.T) {
	if testnet.Enter(t) == nil {
		return
	}
	eachUplink(t, func(t *testing.T, uplink string) {
		b := start(t, Config{AllowList: []string{":9999"}, Uplink: uplink})
		require.False(t, b.reaches("203.0.113.9:1"), "before the watch")
		stop := b.WatchDenials()
		for port := range 2 * MaxDenials {
			require.False(t, b.reaches(fmt.Sprint("203.0.113.5:", 1+port)))
		}
		require.False(t, b.reaches("203.0.113.5:1"))
		denials := stop()
		require.Len(t, denials, MaxDenials)
		assert.Equal(t, []Denial{{KindNetwork, "203.0.113.5:1/tcp", 2}, {KindNetwork, "203.0.113.5:2/tcp", 1}}, denials[:2])
	})
}

// Binding a foreign address takes no privilege. Were its packets let through,
// even to the sandbox itself, the replies would leave unjudged.
func TestASandboxCannotForgeItsSource(t *testing.T) {
	if testnet.Enter(t) == nil {
		return
	}
	eachUplink(t, func(t *testing.T, uplink string) {
		b := start(t, Config{AllowList: []string{"2001:db8:2::5"}, Uplink: uplink})
		conn, err := b.dial("udp", "[2001:db8:2::5]:9")
		require.NoError(t, err)
		defer conn.Close()
		own := netip.MustParseAddrPort(conn.LocalAddr().String()).Addr()
		for _, to := range []netip.Addr{netip.MustParseAddr("2001:db8:2::5"), own} {
			for source, want := range map[string]error{"::": nil, "2001:db8:2::66": unix.EPERM} {
				fds, err := b.Sockets([3]int{unix.AF_INET6, unix.SOCK_DGRAM, 0})
				require.NoError(t, err)
				require.NoError(t, unix.SetsockoptInt(fds[0], unix.SOL_IPV6, unix.IPV6_FREEBIND, 1))
				require.NoError(t, unix.Bind(fds[0], &unix.SockaddrInet6{Addr: netip.MustParseAddr(source).As16()}))
				assert.Equal(t, want, unix.Sendto(fds[0], []byte("x"), 0, &unix.SockaddrInet6{Addr: to.As16(), Port: 9}), "%s to %s", source, to)
				require.NoError(t, unix.Close(fds[0]))
			}
		}
	})
}

// Binding to a link takes no privilege either, and overrides the routes.
func TestInsideAddressesStayInside(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only a veth has a link to leave by")
	}
	if testnet.Enter(t) == nil {
		return
	}
	b := start(t, Config{AllowInternet: true, Uplink: UplinkVeth})
	for to, want := range map[netip.Addr]error{
		netip.MustParseAddr("203.0.113.5"): nil, netip.MustParseAddr("127.0.0.1"): unix.EPERM, policy.HostAddr(): unix.EPERM,
	} {
		fds, err := b.Sockets([3]int{unix.AF_INET, unix.SOCK_DGRAM, 0})
		require.NoError(t, err)
		require.NoError(t, unix.BindToDevice(fds[0], "eth0"))
		assert.Equal(t, want, unix.Sendto(fds[0], []byte("x"), 0, &unix.SockaddrInet4{Addr: to.As4(), Port: 9}), to)
		require.NoError(t, unix.Close(fds[0]))
	}
}
