// Package proxy swaps secrets into a sandbox's HTTPS requests; see package secret.
// A program that imports it needs no nsboxd for that:
//
//	import _ "github.com/nsbox/nsbox/pkg/secret/proxy"
package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nsbox/nsbox/pkg/secret"
)

// What one sandbox can make its proxy hold, which lies outside its limits.
const (
	maxConnections = 512
	maxRequests    = 512
	maxHeaderBytes = 64 << 10
	patience       = 30 * time.Second
)

func init() { secret.Link(New) }

type proxy struct {
	ca          []byte
	certificate tls.Certificate
	bindings    map[string][]secret.Binding
	server      *http.Server
	upstream    *http.Transport

	accepted              chan net.Conn
	connections, requests chan struct{}
	lifetime              context.Context
	end                   context.CancelFunc
}

// New starts a proxy in this process. It verifies hosts against the system's roots.
func New(bindings []secret.Binding, dial secret.Dial) (secret.Proxy, error) {
	p := &proxy{
		bindings:    map[string][]secret.Binding{},
		accepted:    make(chan net.Conn),
		connections: make(chan struct{}, maxConnections),
		requests:    make(chan struct{}, maxRequests),
	}
	for _, binding := range bindings {
		p.bindings[binding.Host] = append(p.bindings[binding.Host], binding)
	}
	var err error
	if p.ca, p.certificate, err = issue(slices.Sorted(maps.Keys(p.bindings))); err != nil {
		return nil, err
	}
	p.lifetime, p.end = context.WithCancel(context.Background())
	p.upstream = &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			conn, err := dial(ctx, strings.TrimSuffix(address, ":443"))
			if err != nil {
				return nil, refusal(err.Error())
			}
			return conn, nil
		},
		ForceAttemptHTTP2:      true,
		TLSHandshakeTimeout:    patience,
		IdleConnTimeout:        patience,
		MaxIdleConnsPerHost:    64,
		MaxConnsPerHost:        maxRequests,
		MaxResponseHeaderBytes: 4 * maxHeaderBytes,
	}
	p.server = &http.Server{
		Handler:           p,
		BaseContext:       func(net.Listener) context.Context { return p.lifetime },
		ReadHeaderTimeout: patience,
		MaxHeaderBytes:    maxHeaderBytes,
		ErrorLog:          silence,
	}
	go func() { _ = p.server.Serve(listener{p}) }()
	return p, nil
}

// silence takes the libraries' logs, which quote what peers send.
var silence = log.New(io.Discard, "", 0)

func (p *proxy) CA(context.Context) ([]byte, error) { return p.ca, nil }

func (p *proxy) Serve(conn *net.TCPConn, host string) {
	defer conn.Close()
	select {
	case p.connections <- struct{}{}:
		defer func() { <-p.connections }()
	default:
		return
	}
	ctx, closed := context.WithCancel(p.lifetime)
	defer closed()
	secure := tls.Server(watchedConn{conn, closed}, &tls.Config{
		NextProtos: []string{"h2", "http/1.1"},
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			if !strings.EqualFold(hello.ServerName, host) {
				return nil, errors.New("the server name is not the host that was dialled")
			}
			return &p.certificate, nil
		},
		SessionTicketsDisabled: true, // so that no handshake skips that check
	})
	select {
	case p.accepted <- secure:
		<-ctx.Done()
	case <-ctx.Done():
	}
}

func (p *proxy) Close() error {
	p.end()
	p.upstream.CloseIdleConnections()
	return p.server.Close()
}

type watchedConn struct {
	net.Conn
	closed func()
}

func (c watchedConn) Close() error {
	defer c.closed()
	return c.Conn.Close()
}

// A listener hands the server the connections that Serve is given.
type listener struct{ *proxy }

func (l listener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.accepted:
		return conn, nil
	case <-l.lifetime.Done():
		return nil, net.ErrClosed
	}
}

func (listener) Addr() net.Addr { return &net.TCPAddr{} }
func (listener) Close() error   { return nil }

// buffers spares each reply an allocation of 32 KiB.
type buffers struct{}

const bufferSize = 32 << 10

var bufferPool = sync.Pool{New: func() any { return new([bufferSize]byte) }}

func (buffers) Get() []byte       { return bufferPool.Get().(*[bufferSize]byte)[:] }
func (buffers) Put(buffer []byte) { bufferPool.Put((*[bufferSize]byte)(buffer)) }
