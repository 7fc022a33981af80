// Package relay carries a sandbox's connections through its owner's sockets.
//
// The firewall has already judged whatever arrives here. It logs a SYN and
// drops it; the relay dials the server and then sends the same SYN again, with
// a mark that either hands it to the relay's transparent listener or refuses it.
package relay

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/netfilter/internal/firewall"
	"github.com/nsbox/nsbox/pkg/netfilter/internal/kernel"
)

// What a relay holds for one sandbox at most.
const (
	MaxConnections = 1024 // one more is refused
	MaxUDPFlows    = 512  // one more evicts the least recently used
	maxQueries     = 256  // one more is dropped
)

// A Router says where flows go.
type Router interface {
	// RouteTCP returns a connection to the server, or a function that is the server.
	RouteTCP(ctx context.Context, to netip.AddrPort) (*net.TCPConn, func(*net.TCPConn), error)

	// RouteUDP returns the server's address, or a function that answers each
	// datagram, or neither to refuse. It does not block.
	RouteUDP(to netip.AddrPort) (netip.AddrPort, func(context.Context, []byte) []byte)
}

// A Relay serves one sandbox.
type Relay struct {
	router Router
	ctx    context.Context // ends when no new flow is wanted
	cancel context.CancelFunc

	raw4, raw6 *os.File // apart, since one family is in use while the other is attached
	listeners  []net.Listener
	datagrams  []*kernel.Reader

	connections, wide, queries semaphore
	pipes                      pipePool
	sending                    sync.WaitGroup // flows that may still hold data from the sandbox
	progress                   atomic.Int64

	mu      sync.Mutex
	waiting map[Flow]*handshake
	udp     map[Flow]*udpFlow
	open    map[*net.TCPConn]bool // nil once closed
}

type semaphore chan struct{}

func (s semaphore) tryAcquire() bool {
	select {
	case s <- struct{}{}:
		return true
	default:
		return false
	}
}

func (s semaphore) release() { <-s }

// New returns a relay that carries nothing yet.
func New(router Router) *Relay {
	r := &Relay{
		router:      router,
		connections: make(semaphore, MaxConnections),
		wide:        make(semaphore, maxWide),
		queries:     make(semaphore, maxQueries),
		waiting:     map[Flow]*handshake{},
		udp:         map[Flow]*udpFlow{},
		open:        map[*net.TCPConn]bool{},
	}
	r.ctx, r.cancel = context.WithCancel(context.Background())
	return r
}

// Context ends when the relay takes no more flows.
func (r *Relay) Context() context.Context { return r.ctx }

// Kinds lists the sockets that [Relay.Attach] takes for addr's family.
func Kinds(addr netip.Addr) [][3]int {
	domain := int(kernel.FamilyOf(addr))
	return [][3]int{{domain, unix.SOCK_RAW, unix.IPPROTO_RAW}, {domain, unix.SOCK_STREAM, 0}, {domain, unix.SOCK_DGRAM, 0}}
}

// Attach takes over the sandbox's sockets for addr's family, and serves them.
func (r *Relay) Attach(addr netip.Addr, fds []int) error {
	raw, stream, dgram := fds[0], fds[1], fds[2]
	level, transparent, origDst := unix.SOL_IPV6, unix.IPV6_TRANSPARENT, unix.IPV6_RECVORIGDSTADDR
	if addr.Is4() {
		level, transparent, origDst = unix.SOL_IP, unix.IP_TRANSPARENT, unix.IP_RECVORIGDSTADDR
	}
	local := sockaddr(netip.AddrPortFrom(firewall.Loopback(addr), firewall.RelayPort))
	err := errors.Join(
		unix.SetsockoptInt(stream, level, transparent, 1),
		unix.SetsockoptInt(dgram, level, transparent, 1),
		unix.SetsockoptInt(dgram, level, origDst, 1),
		unix.SetsockoptInt(dgram, unix.SOL_SOCKET, unix.SO_RCVBUF, 1<<20),
		unix.Bind(stream, local),
		unix.Bind(dgram, local),
		unix.Listen(stream, MaxConnections),
	)
	*r.rawFor(addr) = os.NewFile(uintptr(raw), "raw socket")

	reader, readErr := kernel.NewReader(dgram, r.readDatagram)
	if readErr == nil {
		r.datagrams = append(r.datagrams, reader)
	}
	file := os.NewFile(uintptr(stream), "relay listener")
	listener, listenErr := net.FileListener(file)
	if listenErr == nil {
		r.serve(listener, r.accepted)
	}
	return errors.Join(err, readErr, listenErr, file.Close())
}

// serve takes over listener.
func (r *Relay) serve(listener net.Listener, handle func(*net.TCPConn)) {
	r.listeners = append(r.listeners, listener)
	go func() {
		for {
			conn, err := listener.Accept()
			if tcp, ok := conn.(*net.TCPConn); ok {
				handle(tcp)
			} else if errors.Is(err, net.ErrClosed) {
				return
			} else {
				time.Sleep(50 * time.Millisecond) // out of descriptors, for now
			}
		}
	}()
}

func (r *Relay) rawFor(addr netip.Addr) **os.File {
	if addr.Is4() {
		return &r.raw4
	}
	return &r.raw6
}

// inject sends a packet into the sandbox's stack. Like any packet it may be lost.
func (r *Relay) inject(p Packet, mark uint32) {
	raw, err := (*r.rawFor(p.To.Addr())).SyscallConn()
	if err != nil {
		return
	}
	// A message that passes one descriptor has the size and layout of a mark's.
	control := unix.UnixRights(int(mark))
	binary.NativeEndian.PutUint32(control[unix.SizeofCmsghdr-4:], unix.SO_MARK)
	_ = raw.Control(func(fd uintptr) {
		_ = unix.Sendmsg(int(fd), p.encode(), control, sockaddr(netip.AddrPortFrom(p.To.Addr(), 0)), unix.MSG_DONTWAIT)
	})
}

// Drain passes on what the workload sent before it ended, and takes no new
// flows. It gives up on a peer that has stopped reading.
func (r *Relay) Drain() {
	for _, reader := range r.datagrams {
		reader.Flush()
	}
	r.mu.Lock()
	r.cancel()
	r.mu.Unlock()
	done := make(chan struct{})
	go func() {
		r.sending.Wait()
		close(done)
	}()
	for range 10 {
		before := r.progress.Load()
		select {
		case <-done:
			return
		case <-time.After(time.Second):
			if r.progress.Load() == before {
				return
			}
		}
	}
}

// Close ends every flow.
func (r *Relay) Close() {
	r.cancel()
	for _, reader := range r.datagrams {
		reader.Close()
	}
	for _, listener := range r.listeners {
		_ = listener.Close()
	}
	for _, file := range []*os.File{r.raw4, r.raw6} {
		_ = file.Close()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for conn := range r.open {
		_ = conn.Close()
	}
	r.open = nil
	for _, flow := range r.udp {
		_ = flow.conn.Close()
	}
	r.pipes.close()
}
