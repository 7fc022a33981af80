//go:build linux

package server

import (
	"context"
	"net/http"
	"slices"
	"sync"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nsbox/nsbox/internal/mcptools"
	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/python"
)

// mcpEndpoints serve MCP in two ways. On /mcp each session has a sandbox, which
// ends with it. On a long-lived sandbox's route there is no session, so a
// client goes on across a restart.
type mcpEndpoints struct {
	server *Server

	sessions                     *mcp.Server
	sessionHandler, plainHandler http.Handler

	// lifetime bounds the sessions' sandboxes.
	lifetime context.Context
	abort    context.CancelFunc
	work     sync.WaitGroup

	mu      sync.Mutex
	targets map[*mcp.ServerSession]*sessionTarget
}

// A sessionTarget is made by the first tool call that needs it.
type sessionTarget struct {
	sync.Mutex
	mcptools.Target
}

type targetKey struct{}

// A boundTarget is the sandbox and the context of one HTTP request.
type boundTarget struct {
	mcptools.Target
	request context.Context
}

func newMCPEndpoints(s *Server) *mcpEndpoints {
	m := &mcpEndpoints{server: s, targets: map[*mcp.ServerSession]*sessionTarget{}}
	m.lifetime, m.abort = context.WithCancel(context.Background())
	handler := func(server *mcp.Server, stateless bool) http.Handler {
		return mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, &mcp.StreamableHTTPOptions{
			Stateless:      stateless,
			SessionTimeout: s.Ceiling.IdleTimeout,
			// The call has checked the Host, and bounds the body.
			DisableLocalhostProtection: true,
			MaxRequestBodyBytes:        -1,
		})
	}
	m.sessions = mcptools.NewServer(mcptools.Options{Config: &s.Ceiling, Timeout: s.Timeout, Use: m.useSession})
	m.sessionHandler = handler(m.sessions, false)
	m.plainHandler = handler(mcptools.NewServer(mcptools.Options{Timeout: s.Timeout, Use: useBound}), true)
	return m
}

func (m *mcpEndpoints) serveSession(c *call, _ none) (written, error) {
	if c.request.Header.Get("Mcp-Session-Id") == "" && len(slices.Collect(m.sessions.Sessions())) >= m.server.MaxSandboxes {
		return written{}, busy("the limit of %d MCP sessions is reached", m.server.MaxSandboxes)
	}
	return c.handOver(c.ctx, m.sessionHandler)
}

func (m *mcpEndpoints) serveSandbox(c *call, box *nsbox.Sandbox, _ none) (written, error) {
	runCell := func(ctx context.Context, cell python.Cell) (*python.Result, error) {
		return c.sandbox.kernel.run(ctx, box, cell)
	}
	bound := boundTarget{mcptools.Target{Box: box, RunCell: runCell}, c.ctx}
	return c.handOver(context.WithValue(c.ctx, targetKey{}, bound), m.plainHandler)
}

func (c *call) handOver(ctx context.Context, handler http.Handler) (written, error) {
	request := c.request.WithContext(ctx)
	request.Body = c.body
	handler.ServeHTTP(c, request)
	c.WriteHeader(http.StatusOK)
	return written{}, nil
}

func useBound(ctx context.Context, _ *mcp.ServerSession, use func(context.Context, mcptools.Target) error) error {
	bound := ctx.Value(targetKey{}).(boundTarget)
	ctx, stop := either(ctx, bound.request)
	defer stop()
	return use(ctx, bound.Target)
}

// useSession passes the gate, because in a session a tool call can outlast its request.
func (m *mcpEndpoints) useSession(ctx context.Context, session *mcp.ServerSession, use func(context.Context, mcptools.Target) error) error {
	ctx, stop := either(ctx, m.lifetime)
	defer stop()
	if err := m.server.gate.enter(ctx); err != nil {
		return err
	}
	defer m.server.gate.leave()
	target, err := m.targetOf(session)
	if err != nil {
		return err
	}
	return use(ctx, target)
}

func (m *mcpEndpoints) targetOf(session *mcp.ServerSession) (mcptools.Target, error) {
	m.mu.Lock()
	target := m.targets[session]
	if target == nil {
		target = &sessionTarget{}
		m.targets[session] = target
		m.work.Go(func() {
			_ = session.Wait()
			m.mu.Lock()
			defer m.mu.Unlock()
			delete(m.targets, session)
		})
	}
	m.mu.Unlock()

	target.Lock()
	defer target.Unlock()
	if target.Box != nil {
		return target.Target, nil
	}
	release, err := m.server.sandboxes.reserve()
	if err != nil {
		return mcptools.Target{}, err
	}
	box, err := nsbox.New(m.lifetime, m.server.Ceiling)
	if err != nil {
		release()
		return mcptools.Target{}, err
	}
	cells := python.New(box)
	m.work.Go(func() {
		defer release()
		_ = session.Wait()
		_ = box.Close()
		_ = cells.Close()
	})
	target.Target = mcptools.Target{Box: box, RunCell: cells.Run}
	return target.Target, nil
}

func (m *mcpEndpoints) close() {
	m.abort()
	for session := range m.sessions.Sessions() {
		_ = session.Close()
	}
	m.work.Wait()
}
