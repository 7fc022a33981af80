//go:build linux

// Package server is the HTTP API: a thin layer over package nsbox that adds
// access rules and bounds on load.
//
// One table in routes.go drives the mux, the access checks and the OpenAPI document.
package server

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"golang.org/x/net/netutil"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// The bounds that no option changes.
const (
	maxConnections = 4096
	maxHeader      = 64 << 10
	headerTimeout  = 10 * time.Second
	keepAlive      = 2 * time.Minute
)

// Options configure a [Server]. None has a default here.
type Options struct {
	// Ceiling is the default for requests, and their bound.
	Ceiling nsbox.Config

	// Timeout bounds a command or cell that a request waits for, if the ceiling
	// has no bound. Zero means none.
	Timeout time.Duration

	// Trust, if set, makes Ceiling and Timeout mere defaults. It is then the only
	// check on a request's config.
	Trust func(nsbox.Config) error

	// Preload names modules for the ceiling's runtime to import ahead of a run.
	Preload []string

	// Token is the operator's. With TokenOptional, a request that has none is the operator's too.
	Token         string
	TokenOptional bool

	// Hosts are the names, beside localhost, that a Host header may have. With
	// TokenOptional any will do, as no browser can reach such a listener.
	Hosts, Origins []string

	// Images and Snapshots are patterns of the names that requests may use.
	Images, Snapshots []string

	PoolSize, MaxActive, MaxQueue, MaxSandboxes int
	MaxBody, MaxUpload                          int64

	QueueTimeout, KeepEnded, DrainDelay, DrainTimeout time.Duration

	Log *slog.Logger
}

// A Server answers the API's requests.
type Server struct {
	Options

	gate      *gate
	pools     *pools
	sandboxes *registry
	meters    *meters
	mcp       *mcpEndpoints

	draining atomic.Bool

	// watching ends once no new request is taken, and with it those that only wait.
	watching    context.Context
	endWatching context.CancelCauseFunc
}

// New returns a server with a sandbox ready, so a ceiling that cannot work fails
// here. It takes over the long-lived sandboxes that its instance made before.
func New(ctx context.Context, instance *Instance, options Options) (_ *Server, err error) {
	s := &Server{Options: options, gate: newGate(options.MaxActive, options.MaxQueue, options.QueueTimeout)}
	if err := s.checkPatterns(); err != nil {
		return nil, err
	}
	if s.pools, err = newPools(ctx, &s.Options); err != nil {
		return nil, err
	}
	if s.sandboxes, err = newRegistry(instance, &s.Options); err != nil {
		s.pools.close()
		return nil, err
	}
	s.watching, s.endWatching = context.WithCancelCause(context.Background())
	s.meters = newMeters(s)
	s.mcp = newMCPEndpoints(s)
	return s, nil
}

// Serve answers on listener until ctx is done, then drains and frees all that
// the server holds.
func (s *Server) Serve(ctx context.Context, listener net.Listener) error {
	requests, endRequests := context.WithCancelCause(context.Background())
	defer endRequests(nil)
	server := &http.Server{
		Handler:           s.handler(),
		BaseContext:       func(net.Listener) context.Context { return requests },
		ReadHeaderTimeout: headerTimeout,
		IdleTimeout:       keepAlive,
		MaxHeaderBytes:    maxHeader,
		ErrorLog:          slog.NewLogLogger(s.Log.Handler(), slog.LevelWarn),
	}
	if local, ok := listener.(*net.UnixListener); ok && s.Trust != nil {
		listener = callerListener{local}
	}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(netutil.LimitListener(listener, maxConnections)) }()

	var err error
	select {
	case err = <-failed:
	case <-ctx.Done():
		s.draining.Store(true)
		s.Log.Info("draining")
		// Balancers need time to see /readyz fail. Until then their requests are served.
		time.Sleep(s.DrainDelay)
	}
	s.endWatching(errDraining)
	// Commands that are killed at the deadline still get their replies out.
	const lastWords = 5 * time.Second
	defer time.AfterFunc(s.DrainTimeout, func() { endRequests(errDraining) }).Stop()
	deadline, cancel := context.WithTimeout(context.Background(), s.DrainTimeout+lastWords)
	defer cancel()
	if server.Shutdown(deadline) != nil {
		_ = server.Close()
	}
	s.mcp.close()
	s.pools.close()
	s.sandboxes.close()
	return err
}

type health struct {
	Status string `json:"status"`
}

func (s *Server) healthy(*call, none) (health, error) { return health{"ok"}, nil }

func (s *Server) ready(*call, none) (health, error) {
	if s.draining.Load() {
		return health{}, errDraining
	}
	return health{"ok"}, nil
}
