package testnet

import (
	"errors"
	"flag"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// Well-known addresses and names of the sealed network.
const (
	HostPublic   = "198.51.100.2"
	HostPublic6  = "2001:db8:1::2"
	HostLAN      = "192.168.77.1"
	LAN          = "192.168.77.10"
	LAN6         = "fd00:77::10"
	LinkLocal    = "169.254.77.10"
	PublicDNS    = "203.0.113.53" // answers as the host's stub does
	SearchDomain = "office.test"
)

// A World is the sealed network, seen from its host.
type World struct {
	DNS *DNS

	mu     sync.Mutex
	keeper int
	sites  int
	ca     authority
}

// Enter returns the sealed network if the test is running inside one.
// Otherwise it runs the test in a fresh one, reports the outcome to t and
// returns nil. Call it first, in a top-level test.
func Enter(t *testing.T) *World {
	t.Helper()
	if os.Getenv(insideEnv) != "" {
		world, err := Inside()
		require.NoError(t, err)
		return world
	}
	pattern := "^" + regexp.QuoteMeta(t.Name()) + "$"
	if _, subtests, ok := strings.Cut(flag.Lookup("test.run").Value.String(), "/"); ok {
		pattern += "/" + subtests
	}
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self, "-test.run="+pattern, "-test.v", "-test.timeout="+flag.Lookup("test.timeout").Value.String(),
		fmt.Sprint("-test.short=", testing.Short()))
	Seal(cmd)
	out, err := cmd.CombinedOutput()
	// Indented, so that tools which read test output do not take it for ours.
	report := "\n| " + strings.ReplaceAll(strings.TrimSpace(string(out)), "\n", "\n| ")
	switch {
	case err == nil && strings.Contains(report, "--- SKIP: "+t.Name()+" ("):
		t.Skip(report)
	case err == nil && strings.Contains(report, "--- PASS: "+t.Name()+" ("):
		t.Log(report)
	default:
		t.Fatalf("in the sealed network: %v%s", err, report)
	}
	return nil
}

// Inside returns the network of a process that was started through [Seal].
func Inside() (*World, error) { return inside() }

var inside = sync.OnceValues(func() (*World, error) {
	fd, err := strconv.Atoi(os.Getenv(insideEnv))
	if err != nil {
		return nil, errors.New("testnet: not inside a sealed network")
	}
	unix.CloseOnExec(fd)
	w := &World{keeper: fd, DNS: newDNS()}
	return w, errors.Join(w.DNS.serve(w, "127.0.0.53:53"), w.DNS.serve(w, PublicDNS+":53"))
})

// placeOf says who owns addr.
func placeOf(addr netip.Addr) place {
	in := func(cidr string) bool { return netip.MustParsePrefix(cidr).Contains(addr) }
	switch {
	case in("203.0.113.0/24"), in("2001:db8:2::/64"), in(nat64), in("198.51.100.1/32"):
		return internet
	case in(LAN + "/32"), in("192.168.77.128/25"), in(LAN6 + "/128"), in(LinkLocal + "/32"):
		return lan
	}
	return host
}

// socket returns one that is bound to address, in its owner's namespace.
func (w *World) socket(address string, kind int) (*os.File, error) {
	local, err := netip.ParseAddrPort(address)
	if err != nil {
		return nil, err
	}
	domain := byte(unix.AF_INET6)
	if local.Addr().Is4() {
		domain = unix.AF_INET
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	request, oob := []byte{byte(placeOf(local.Addr())), domain, byte(kind)}, make([]byte, unix.CmsgSpace(4))
	if _, err := unix.Write(w.keeper, request); err != nil {
		return nil, err
	}
	if _, _, _, _, err := unix.Recvmsg(w.keeper, request, oob, unix.MSG_CMSG_CLOEXEC); err != nil {
		return nil, err
	}
	header, data, _, err := unix.ParseOneSocketControlMessage(oob)
	if err != nil {
		return nil, err
	}
	fds, err := unix.ParseUnixRights(&unix.SocketControlMessage{Header: header, Data: data})
	if err != nil {
		return nil, err
	}
	if err := errors.Join(unix.SetsockoptInt(fds[0], unix.SOL_SOCKET, unix.SO_REUSEADDR, 1), unix.Bind(fds[0], sockaddr(local))); err != nil {
		return nil, errors.Join(fmt.Errorf("bind %s: %w", address, err), unix.Close(fds[0]))
	}
	return os.NewFile(uintptr(fds[0]), address), nil
}

func sockaddr(ap netip.AddrPort) unix.Sockaddr {
	if ap.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: ap.Addr().As4(), Port: int(ap.Port())}
	}
	return &unix.SockaddrInet6{Addr: ap.Addr().As16(), Port: int(ap.Port())}
}

// Listen listens for TCP on ADDR:PORT, on whichever test host owns ADDR.
func (w *World) Listen(address string) (net.Listener, error) {
	file, err := w.socket(address, unix.SOCK_STREAM)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if err := unix.Listen(int(file.Fd()), unix.SOMAXCONN); err != nil {
		return nil, err
	}
	return net.FileListener(file)
}

// ListenPacket is like Listen, for UDP.
func (w *World) ListenPacket(address string) (net.PacketConn, error) {
	file, err := w.socket(address, unix.SOCK_DGRAM)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return net.FilePacketConn(file)
}

// DialFrom connects to ADDR:PORT from the test host that owns source, and
// gives up after 300 ms.
func (w *World) DialFrom(source, address string) (net.Conn, error) {
	remote, err := netip.ParseAddrPort(address)
	if err != nil {
		return nil, err
	}
	file, err := w.socket(net.JoinHostPort(source, "0"), unix.SOCK_STREAM)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	fd := int(file.Fd())
	err = errors.Join(
		unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &unix.Timeval{Usec: 300_000}),
		unix.Connect(fd, sockaddr(remote)),
	)
	if err != nil {
		return nil, err
	}
	return net.FileConn(file)
}

// Serve calls handle for each TCP connection to address, and closes the
// connection afterwards, until the test ends.
func (w *World) Serve(t testing.TB, address string, handle func(net.Conn)) {
	t.Helper()
	listener, err := w.Listen(address)
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go acceptAll(listener, handle)
}

func acceptAll(listener net.Listener, handle func(net.Conn)) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			handle(conn)
		}()
	}
}
