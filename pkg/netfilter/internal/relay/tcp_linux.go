package relay

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/netfilter/internal/firewall"
	"github.com/nsbox/nsbox/pkg/netfilter/internal/kernel"
	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

const (
	// dialTimeout frees the slot of a client that gave up. One that still
	// waits sends its SYN again, which starts another dial.
	dialTimeout = 20 * time.Second

	acceptTimeout = 3 * time.Second
)

// A handshake is a connection that the sandbox has begun.
type handshake struct {
	syn      Packet
	admitted bool
	accepted chan *net.TCPConn
}

// admit reserves a connection's slot; its holder calls sent, then releases it.
// The caller holds r.mu.
func (r *Relay) admit() (sent func(), ok bool) {
	if r.ctx.Err() != nil || !r.connections.tryAcquire() {
		return nil, false
	}
	r.sending.Add(1)
	return sync.OnceFunc(r.sending.Done), true
}

// Connect handles a SYN that the firewall held back.
func (r *Relay) Connect(data []byte) {
	syn, ok := Parse(data)
	if !ok || syn.Proto != policy.TCP {
		return
	}
	syn.Segment = slices.Clone(syn.Segment)
	r.mu.Lock()
	defer r.mu.Unlock()
	if h := r.waiting[syn.Flow]; h != nil {
		if h.syn = syn; h.admitted {
			r.inject(syn, firewall.MarkAccept)
		}
		return
	}
	sent, ok := r.admit()
	if !ok {
		r.inject(syn, firewall.MarkRefuse)
		return
	}
	h := &handshake{syn: syn, accepted: make(chan *net.TCPConn, 1)}
	r.waiting[syn.Flow] = h
	go func() {
		defer r.connections.release()
		defer sent()
		r.carry(syn.Flow, h, sent)
	}()
}

func (r *Relay) carry(flow Flow, h *handshake, sent func()) {
	ctx, cancel := context.WithTimeout(r.ctx, dialTimeout)
	outside, serve, err := r.router.RouteTCP(ctx, flow.To)
	cancel()

	r.mu.Lock()
	syn := h.syn
	if h.admitted = err == nil; !h.admitted {
		delete(r.waiting, flow)
	}
	r.mu.Unlock()
	if err != nil {
		if timeout := net.Error(nil); !errors.As(err, &timeout) || !timeout.Timeout() {
			r.inject(syn, firewall.MarkRefuse)
		}
		return
	}
	r.inject(syn, firewall.MarkAccept)
	inside := r.await(flow, h)
	switch {
	case inside == nil && outside != nil:
		abort(outside)
	case inside == nil:
	case outside != nil:
		r.join(inside, outside, sent)
	default:
		sent()
		r.holding(func() { serve(inside) }, inside)
	}
}

// await returns the sandbox's end, or nil if the client has gone.
func (r *Relay) await(flow Flow, h *handshake) *net.TCPConn {
	select {
	case conn := <-h.accepted:
		return conn
	case <-time.After(acceptTimeout):
	case <-r.ctx.Done():
		// The workload may have connected, written and ended just now.
		select {
		case conn := <-h.accepted:
			return conn
		case <-time.After(100 * time.Millisecond):
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.waiting[flow] != h {
		return <-h.accepted
	}
	delete(r.waiting, flow)
	return nil
}

func (r *Relay) accepted(conn *net.TCPConn) {
	from, _ := conn.RemoteAddr().(*net.TCPAddr)
	to, _ := conn.LocalAddr().(*net.TCPAddr)
	flow := Flow{from.AddrPort(), to.AddrPort()}
	r.mu.Lock()
	defer r.mu.Unlock()
	if h := r.waiting[flow]; h != nil && h.admitted {
		delete(r.waiting, flow)
		h.accepted <- conn
	} else {
		abort(conn)
	}
}

// holding runs use, during which Close can end conns, and then closes them.
func (r *Relay) holding(use func(), conns ...*net.TCPConn) {
	r.mu.Lock()
	closed := r.open == nil
	for _, conn := range conns {
		if !closed {
			r.open[conn] = true
		}
	}
	r.mu.Unlock()
	if !closed {
		use()
	}
	r.mu.Lock()
	for _, conn := range conns {
		delete(r.open, conn)
	}
	r.mu.Unlock()
	for _, conn := range conns {
		_ = conn.Close()
	}
}

// abort resets conn, so that its peer cannot take the end for an orderly one.
func abort(conn *net.TCPConn) {
	_ = conn.SetLinger(0)
	_ = conn.Close()
}

// Publish takes over listener, and carries its connections to a port on the
// sandbox's loopback. The socket function makes a TCP socket in the sandbox.
func (r *Relay) Publish(listener net.Listener, port uint16, socket func(domain int) (int, error)) {
	r.serve(listener, func(outside *net.TCPConn) {
		r.mu.Lock()
		sent, ok := r.admit()
		r.mu.Unlock()
		if !ok {
			abort(outside)
			return
		}
		go func() {
			defer r.connections.release()
			defer sent()
			// A server on "localhost" may have bound either address.
			for _, family := range []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
				if inside, err := r.dialInside(netip.AddrPortFrom(firewall.Loopback(family), port), socket); err == nil {
					r.join(inside, outside, sent)
					return
				}
			}
			abort(outside)
		}()
	})
}

func (r *Relay) dialInside(to netip.AddrPort, socket func(domain int) (int, error)) (*net.TCPConn, error) {
	fd, err := socket(int(kernel.FamilyOf(to.Addr())))
	if err != nil {
		return nil, err
	}
	err = unix.SetNonblock(fd, true)
	file := os.NewFile(uintptr(fd), "sandbox socket")
	defer file.Close()
	defer context.AfterFunc(r.ctx, func() { _ = file.SetDeadline(time.Now()) })()
	raw, rawErr := file.SyscallConn()
	if err = errors.Join(err, rawErr); err != nil {
		return nil, err
	}
	waitErr := raw.Write(func(fd uintptr) bool {
		err = unix.Connect(int(fd), sockaddr(to))
		return !errors.Is(err, unix.EINPROGRESS) && !errors.Is(err, unix.EALREADY)
	})
	if err = errors.Join(err, waitErr); err != nil {
		return nil, err
	}
	conn, err := net.FileConn(file)
	tcp, _ := conn.(*net.TCPConn)
	return tcp, err
}
