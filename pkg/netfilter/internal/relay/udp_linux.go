package relay

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const udpIdleTimeout = 2 * time.Minute

type udpFlow struct {
	Flow
	conn *net.UDPConn
	used atomic.Int64
}

func (f *udpFlow) touch() { f.used.Store(time.Now().UnixNano()) }

func (r *Relay) readDatagram(fd int) error {
	buf := getBuffer()
	defer buffers.Put(buf)
	var control [64]byte
	n, controlSize, _, from, err := unix.Recvmsg(fd, buf[:], control[:], 0)
	if err != nil {
		return err
	}
	messages, err := unix.ParseSocketControlMessage(control[:controlSize])
	if err != nil || len(messages) != 1 {
		return err
	}
	to, err := unix.ParseOrigDstAddr(&messages[0])
	// What is addressed to the relay's own port has not been judged.
	if flow := (Flow{addrPort(from), addrPort(to)}); err == nil && !flow.To.Addr().IsLoopback() {
		r.forward(flow, buf[:n])
	}
	return err
}

func (r *Relay) forward(flow Flow, payload []byte) {
	r.mu.Lock()
	known := r.udp[flow]
	r.mu.Unlock()
	if known == nil {
		server, answer := r.router.RouteUDP(flow.To)
		if answer == nil {
			known = r.openUDP(flow, server)
		} else {
			if r.queries.tryAcquire() {
				query := slices.Clone(payload)
				go func() {
					defer r.queries.release()
					if reply := answer(r.ctx, query); reply != nil {
						r.inject(datagram(flow.reversed(), reply), 0)
					}
				}()
			}
			return
		}
	}
	if known == nil || errors.Is(known.send(payload), unix.ECONNREFUSED) {
		r.inject(unreachable(flow), 0)
	}
}

// send drops the datagram rather than wait, which would hold up other flows.
func (f *udpFlow) send(payload []byte) error {
	f.touch()
	raw, err := f.conn.SyscallConn()
	if err == nil {
		_ = raw.Control(func(fd uintptr) { _, err = unix.Write(int(fd), payload) })
	}
	return err
}

func (r *Relay) openUDP(flow Flow, server netip.AddrPort) *udpFlow {
	if !server.IsValid() {
		return nil
	}
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(server))
	if err != nil {
		return nil
	}
	f := &udpFlow{Flow: flow, conn: conn}
	f.touch()
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.udp) >= MaxUDPFlows {
		oldest := f
		for _, other := range r.udp {
			if oldest == f || other.used.Load() < oldest.used.Load() {
				oldest = other
			}
		}
		r.forget(oldest)
	}
	r.udp[flow] = f
	go func() {
		r.returnReplies(f)
		r.mu.Lock()
		defer r.mu.Unlock()
		r.forget(f)
	}()
	return f
}

func (r *Relay) forget(f *udpFlow) {
	_ = f.conn.Close()
	if r.udp[f.Flow] == f {
		delete(r.udp, f.Flow)
	}
}

func (r *Relay) returnReplies(f *udpFlow) {
	raw, err := f.conn.SyscallConn()
	for err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		idleAt := time.Unix(0, f.used.Load()).Add(udpIdleTimeout)
		if time.Now().After(idleAt) || f.conn.SetReadDeadline(idleAt) != nil {
			return
		}
		err = raw.Read(func(fd uintptr) bool {
			buf := getBuffer()
			defer buffers.Put(buf)
			n, err := unix.Read(int(fd), buf[:])
			if err == nil {
				f.touch()
				r.inject(datagram(f.reversed(), buf[:n]), 0)
			} else if errors.Is(err, unix.ECONNREFUSED) {
				r.inject(unreachable(f.Flow), 0)
			}
			return !errors.Is(err, unix.EAGAIN)
		})
	}
}
