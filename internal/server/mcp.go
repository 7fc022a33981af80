//go:build linux

package server

import (
	"bytes"
	"context"
	"crypto/rand"
	"io"
	"net/http"
	"slices"
	"sync"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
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

	calls sync.Map // of mcpCall, by callHeader

	mu      sync.Mutex
	targets map[*mcp.ServerSession]*sessionTarget
}

// A sessionTarget is made by the first tool call that needs it.
type sessionTarget struct {
	sync.Mutex
	mcptools.Target
}

// callHeader leads from a tool call back to its HTTP request, which the SDK does
// not pass on.
const callHeader = "Nsbox-Call"

// An mcpCall is an open request. A tool call ends with it, as any run does.
type mcpCall struct {
	ctx context.Context

	// target is nil where it is the session's.
	target *mcptools.Target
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
	m.sessions = mcptools.NewServer(mcptools.Options{Config: &s.Ceiling, Timeout: s.Timeout, Use: m.use})
	m.sessionHandler = handler(m.sessions, false)
	m.plainHandler = handler(mcptools.NewServer(mcptools.Options{Timeout: s.Timeout, Use: m.use}), true)
	return m
}

func (m *mcpEndpoints) serveSession(c *call, _ none) (written, error) {
	message, brief, err := readBrief(c)
	if err != nil {
		return written{}, err
	}
	if !brief {
		if err := m.server.gate.enter(c.ctx); err != nil {
			return written{}, err
		}
		defer m.server.gate.leave()
	}
	if c.request.Header.Get("Mcp-Session-Id") == "" && len(slices.Collect(m.sessions.Sessions())) >= m.server.MaxSandboxes {
		return written{}, busy("the limit of %d MCP sessions is reached", m.server.MaxSandboxes)
	}
	return m.handOver(c, m.sessionHandler, nil, message)
}

// readBrief reads the start of the body, and reports whether it asks for no work.
// A cancellation must not wait for the slot of the call that it would end.
func readBrief(c *call) (start []byte, brief bool, err error) {
	const maxBrief = 4 << 10
	start, err = io.ReadAll(io.LimitReader(c.body, maxBrief))
	if err != nil || len(start) == maxBrief {
		return start, false, err
	}
	message, _ := jsonrpc.DecodeMessage(start)
	request, ok := message.(*jsonrpc.Request)
	return start, len(start) == 0 || ok && (request.Method == "notifications/cancelled" || request.Method == "ping"), nil
}

func (m *mcpEndpoints) serveSandbox(c *call, box *nsbox.Sandbox, _ none) (written, error) {
	runCell := func(ctx context.Context, cell python.Cell) (*python.Result, error) {
		return c.sandbox.kernel.run(ctx, box, cell)
	}
	return m.handOver(c, m.plainHandler, &mcptools.Target{Box: box, RunCell: runCell}, nil)
}

func (m *mcpEndpoints) handOver(c *call, handler http.Handler, target *mcptools.Target, start []byte) (written, error) {
	message, err := io.ReadAll(io.MultiReader(bytes.NewReader(start), c.body))
	if err != nil {
		return written{}, err
	}
	if bytes.HasPrefix(bytes.TrimSpace(message), []byte("[")) { // it would pass the gate as one
		return written{}, invalid("send one JSON-RPC message a request, not a batch")
	}
	id := rand.Text()
	m.calls.Store(id, mcpCall{c.ctx, target})
	defer m.calls.Delete(id)
	request := c.request.Clone(c.ctx)
	request.Header.Set(callHeader, id)
	request.Body = io.NopCloser(bytes.NewReader(message))
	handler.ServeHTTP(c, request)
	c.WriteHeader(http.StatusOK)
	return written{}, nil
}

func (m *mcpEndpoints) use(ctx context.Context, request *mcp.CallToolRequest, use func(context.Context, mcptools.Target) error) error {
	stored, open := m.calls.Load(request.Extra.Header.Get(callHeader))
	if !open {
		return context.Canceled
	}
	call := stored.(mcpCall)
	ctx, stop := either(ctx, call.ctx)
	defer stop()
	if call.target != nil {
		return use(ctx, *call.target)
	}
	target, err := m.targetOf(request.Session)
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
