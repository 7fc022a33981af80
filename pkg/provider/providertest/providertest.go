// Package providertest checks that a provider does what it claims.
//
//	func TestConformance(t *testing.T) {
//		providertest.Run(t, myProvider, providertest.Python())
//	}
//
// The provider must give each program an empty working directory, if any.
package providertest

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/provider"
)

// Run runs the conformance suite. Each budget and egress mode that p claims must
// hold, and each that it does not claim must be refused.
func Run(t *testing.T, p provider.Provider, programs Programs) {
	s := suite{p, programs}
	t.Run("values", s.values)
	t.Run("output", s.output)
	t.Run("failures", s.failures)
	t.Run("host calls", s.hostCalls)
	t.Run("deadline", s.deadline)
	t.Run("call budget", s.callBudget)
	t.Run("byte budget", s.byteBudget)
	t.Run("memory budget", s.memoryBudget)
	t.Run("cancellation", s.cancellation)
	t.Run("no shared state", s.noSharedState)
	t.Run("egress", s.egress)
}

type suite struct {
	provider provider.Provider
	Programs
}

type (
	request = provider.Request
	budget  = provider.Budget
)

func functions(f provider.Func) map[string]provider.Func { return map[string]provider.Func{"f": f} }

func echo(_ context.Context, argument json.RawMessage) (any, error) { return argument, nil }

func (s suite) exec(t *testing.T, req request) provider.Outcome {
	t.Helper()
	req.Language = s.Language
	outcome, err := s.provider.Exec(t.Context(), req)
	require.NoError(t, err)
	require.Equal(t, outcome.OK, outcome.Err == nil, "Err is set unless OK")
	return outcome
}

func (s suite) succeeds(t *testing.T, req request, wantJSON string) provider.Outcome {
	t.Helper()
	outcome := s.exec(t, req)
	require.Nil(t, outcome.Err, "%s\n%s", req.Program, outcome.Detail.Stderr)
	assert.JSONEq(t, wantJSON, string(outcome.Value), req.Program)
	return outcome
}

func (s suite) fails(t *testing.T, req request, want provider.Kind) provider.Outcome {
	t.Helper()
	outcome := s.exec(t, req)
	require.NotNil(t, outcome.Err, "%s\ngave %.100s", req.Program, outcome.Value)
	assert.Equal(t, want, outcome.Err.Kind, "%s\n%s", req.Program, outcome.Err.Message)
	assert.NotEmpty(t, outcome.Err.Message)
	assert.Nil(t, outcome.Value)
	return outcome
}

// claims reports whether the provider claims req, and checks that it refuses req
// if it does not.
func (s suite) claims(t *testing.T, req request) bool {
	t.Helper()
	if provider.Check(s.provider, provider.LevelNone, req) == nil {
		return true
	}
	_, err := s.provider.Exec(t.Context(), req)
	assert.Error(t, err, "Exec must refuse what the provider does not claim")
	return false
}

func (s suite) values(t *testing.T) {
	const awkward = `{"text": "\"'\\\n\u0000 世界 😀 ${x}", "list": [1.5, true, null, {}]}`
	s.succeeds(t, request{Program: s.Echo, Args: json.RawMessage(awkward)}, awkward)
	s.succeeds(t, request{Program: s.NoValue}, "null")
	large := strings.Repeat("é", 1<<19)
	s.succeeds(t, request{Program: s.Call, Args: large, Functions: functions(echo)}, `"`+large+`"`)
	for program, want := range s.Idioms {
		s.succeeds(t, request{Program: program}, want)
	}
}

func (s suite) output(t *testing.T) {
	detail := s.succeeds(t, request{Program: s.Print}, "null").Detail
	assert.Equal(t, "out\n", detail.Stdout)
	assert.Equal(t, "err\n", detail.Stderr)
}

func (s suite) failures(t *testing.T) {
	outcome := s.fails(t, request{Program: s.BadSyntax, Functions: functions(echo)}, provider.KindSyntax)
	assert.Zero(t, outcome.Detail.Calls, "none of the program ran")
	assert.Contains(t, s.fails(t, request{Program: s.Throw}, provider.KindRuntime).Err.Message, "boom")
	for _, program := range append([]string{s.Recurse, s.Cycle}, s.Faults...) {
		s.fails(t, request{Program: program}, provider.KindRuntime)
	}
}

func (s suite) hostCalls(t *testing.T) {
	call := func(f provider.Func) request { return request{Program: s.Call, Args: 21, Functions: functions(f)} }

	ended := make(chan struct{})
	double := provider.TypedFunc(func(ctx context.Context, n int) (int, error) {
		context.AfterFunc(ctx, func() { close(ended) })
		return 2 * n, nil
	})
	assert.Equal(t, 1, s.succeeds(t, call(double), "42").Detail.Calls)
	select {
	case <-ended:
	case <-time.After(10 * time.Second):
		t.Error("a host function's context must end with the program")
	}

	s.succeeds(t, call(func(context.Context, json.RawMessage) (any, error) { return nil, errors.New("no") }), `"caught: no"`)
	assert.Contains(t, string(s.exec(t, request{Program: s.Call}).Value), "caught: ", "an unknown function")

	outcome := s.exec(t, call(func(context.Context, json.RawMessage) (any, error) { panic("private") }))
	assert.Contains(t, string(outcome.Value), "caught: ")
	assert.NotContains(t, string(outcome.Value), "private")
	assert.Contains(t, outcome.Detail.Panic, "private")
}

func (s suite) deadline(t *testing.T) {
	short := budget{WallClock: 200 * time.Millisecond}
	if !s.claims(t, request{Budget: short}) {
		return
	}
	// On a slow machine, the deadline can pass before the program starts.
	for limit := short; ; limit.WallClock *= 2 {
		detail := s.fails(t, request{Program: s.Spin, Budget: limit}, provider.KindDeadline).Detail
		if detail.Stdout == "started\n" {
			break
		}
		require.Less(t, limit.WallClock, 10*time.Second, "output before the deadline must be kept")
	}

	ignoresContext := func(context.Context, json.RawMessage) (any, error) {
		<-t.Context().Done()
		return 0, nil
	}
	s.fails(t, request{Program: s.Call, Functions: functions(ignoresContext), Budget: short}, provider.KindDeadline)
}

func (s suite) callBudget(t *testing.T) {
	if !s.claims(t, request{Budget: budget{MaxCalls: 1}}) {
		return
	}
	s.succeeds(t, request{Program: s.Call, Functions: functions(echo), Budget: budget{MaxCalls: 1}}, "null")

	calls := make(chan struct{}, 100)
	count := func(context.Context, json.RawMessage) (any, error) {
		calls <- struct{}{}
		return 0, nil
	}
	s.fails(t, request{Program: s.CallForever, Functions: functions(count), Budget: budget{MaxCalls: 5}}, provider.KindCalls)
	assert.Len(t, calls, 5)
}

func (s suite) byteBudget(t *testing.T) {
	small := budget{MaxBytes: 1000}
	if !s.claims(t, request{Budget: small}) {
		return
	}
	exact := strings.Repeat("x", 998)
	s.succeeds(t, request{Program: s.Echo, Args: exact, Budget: small}, `"`+exact+`"`)
	s.fails(t, request{Program: s.Echo, Args: exact + "x", Budget: small}, provider.KindBytes)

	returning := func(result string) map[string]provider.Func {
		return functions(func(context.Context, json.RawMessage) (any, error) { return result, nil })
	}
	s.fails(t, request{Program: s.Call, Args: exact + "x", Functions: returning(""), Budget: small}, provider.KindBytes)
	s.fails(t, request{Program: s.CallForever, Functions: returning(exact[:300]), Budget: small}, provider.KindBytes)
	detail := s.fails(t, request{Program: s.PrintForever, Budget: small}, provider.KindBytes).Detail
	assert.Len(t, detail.Stdout, 1000)
}

func (s suite) memoryBudget(t *testing.T) {
	limit := budget{MaxMemory: 128 << 20}
	if !s.claims(t, request{Budget: limit}) {
		return
	}
	s.succeeds(t, request{Program: s.Allocate, Args: 16, Budget: limit}, "16777216")
	s.fails(t, request{Program: s.Allocate, Args: 160, Budget: limit}, provider.KindMemory)
	s.succeeds(t, request{Program: s.Allocate, Args: 160}, "167772160")
}

func (s suite) cancellation(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	stop := func(context.Context, json.RawMessage) (any, error) {
		cancel()
		return 0, nil
	}
	outcome, err := s.provider.Exec(ctx, request{Program: s.CallForever, Functions: functions(stop)})
	assert.ErrorIs(t, err, context.Canceled)
	assert.False(t, outcome.OK)
}

func (s suite) noSharedState(t *testing.T) {
	var runs sync.WaitGroup
	for range 3 {
		runs.Go(func() {
			for range 2 {
				outcome, err := s.provider.Exec(t.Context(), request{Program: s.Remember})
				assert.NoError(t, err)
				assert.Equal(t, "false", string(outcome.Value), outcome.Err)
			}
		})
	}
	runs.Wait()
}

func (s suite) egress(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	conn, err := net.Dial("tcp", listener.Addr().String())
	require.NoError(t, err, "the host can connect")
	require.NoError(t, conn.Close())

	for _, mode := range []provider.EgressMode{provider.EgressProxy, provider.EgressDenied} {
		req := request{Program: s.Connect, Args: listener.Addr().(*net.TCPAddr).Port, Egress: mode}
		if s.claims(t, req) {
			s.succeeds(t, req, "false")
		}
	}
}
