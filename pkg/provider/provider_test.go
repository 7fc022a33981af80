package provider

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// silent declares nothing but its level.
type silent struct {
	id    string
	level Level
	err   error
}

func (s silent) ID() string   { return s.id }
func (s silent) Level() Level { return s.level }
func (s silent) Exec(context.Context, Request) (Outcome, error) {
	return Outcome{OK: s.err == nil}, s.err
}

type declared struct {
	silent
	CapableFunc
	egress EgressMode
}

func (d declared) EgressMode() EgressMode { return d.egress }

func TestExecutePicksTheWeakestThatMeetsTheRequest(t *testing.T) {
	registry, err := NewRegistry(
		declared{silent{id: "vm", level: LevelMachine}, SupportsAll, EgressDenied},
		silent{id: "quiet", level: LevelOS},
		declared{silent{id: "jail", level: LevelOS}, SupportsAll, EgressProxy},
		declared{silent{id: "script", level: LevelProcess}, SupportsBasic, EgressDenied},
	)
	require.NoError(t, err)
	memory := Budget{MaxMemory: 1}
	for _, c := range []struct {
		level Level
		req   Request
		want  string
	}{
		{LevelNone, Request{}, "script"},
		{LevelProcess, Request{Egress: EgressProxy}, "script"},
		{LevelOS, Request{Budget: Budget{MaxCalls: 1}}, "quiet"},
		{LevelNone, Request{Budget: memory}, "jail"},
		{LevelOS, Request{Egress: EgressProxy}, "jail"},
		{LevelNone, Request{Budget: memory, Egress: EgressDenied}, "vm"},
		{LevelMachine, Request{}, "vm"},
	} {
		outcome, err := Execute(t.Context(), registry, c.level, c.req)
		require.NoError(t, err)
		assert.Equal(t, c.want, outcome.Detail.Provider, "%v %+v", c.level, c.req)
	}
}

func TestNoProviderSaysWhy(t *testing.T) {
	registry, err := NewRegistry()
	require.NoError(t, err)
	_, err = Execute(t.Context(), registry, LevelNone, Request{})
	assert.ErrorIs(t, err, ErrNoProvider)

	require.NoError(t, registry.Register(silent{id: "quiet", level: LevelOS}))
	require.NoError(t, registry.Register(declared{silent{id: "script", level: LevelProcess}, nil, EgressDenied}))
	_, err = Execute(t.Context(), registry, LevelOS, Request{Budget: Budget{MaxCalls: 1, MaxMemory: 1}, Egress: EgressDenied})
	assert.ErrorIs(t, err, ErrNoProvider)
	assert.EqualError(t, err, "provider: none meets the request: "+
		"quiet: cannot enforce MaxMemory, egress is unrestricted, not denied; "+
		"script: level process is below os, cannot enforce MaxMemory")
}

func TestExecuteTriesNoSecondProvider(t *testing.T) {
	broken := errors.New("broken")
	registry, err := NewRegistry(silent{"first", LevelOS, broken}, silent{id: "second", level: LevelOS})
	require.NoError(t, err)
	_, err = Execute(t.Context(), registry, LevelOS, Request{})
	assert.ErrorIs(t, err, broken)
}

func TestRegistryRefuses(t *testing.T) {
	_, err := NewRegistry(silent{id: "a"}, silent{id: "a", level: LevelOS})
	assert.ErrorIs(t, err, ErrDuplicateProvider)
	_, err = NewRegistry(nil)
	assert.ErrorContains(t, err, "needs an ID")
	_, err = NewRegistry(silent{id: "a", level: 9})
	assert.ErrorContains(t, err, "unknown level(9)")
}

func TestNames(t *testing.T) {
	var settings struct {
		Level  Level
		Egress EgressMode
	}
	require.NoError(t, json.Unmarshal([]byte(`{"Level": " OS\r\n", "Egress": "Denied"}`), &settings))
	text, err := json.Marshal(settings)
	require.NoError(t, err)
	assert.JSONEq(t, `{"Level": "os", "Egress": "denied"}`, string(text))

	for _, name := range []string{"", "container", "2"} {
		level, err := ParseLevel(name)
		assert.ErrorContains(t, err, "none, process, os, machine")
		assert.Greater(t, level, LevelMachine, "an ignored error must not weaken the request")
	}
}

func TestBeginRefusesBadRequests(t *testing.T) {
	for cause, req := range map[string]Request{
		"negative budget":        {Budget: Budget{MaxCalls: -1}},
		"unknown egress mode(7)": {Egress: 7},
		`"f" is nil`:             {Functions: map[string]Func{"f": nil}},
		"Args: json":             {Args: func() {}},
		"not UTF-8":              {Program: "\xff"},
		"the limit is":           {Program: strings.Repeat(" ", MaxMessage)},
	} {
		_, err := Begin(t.Context(), silent{}, req)
		assert.ErrorContains(t, err, cause)
	}
}

func TestFunctionsSeeOnlyJSON(t *testing.T) {
	called := 0
	count := func(context.Context, json.RawMessage) (any, error) {
		called++
		return called, nil
	}
	run, err := Begin(t.Context(), silent{}, Request{Functions: map[string]Func{"f": count}})
	require.NoError(t, err)
	for _, argument := range []string{"", "{", "\"\xff\"", strings.Repeat("[", 20000) + strings.Repeat("]", 20000)} {
		_, err := run.Call(run.Context(), "f", json.RawMessage(argument))
		assert.ErrorContains(t, err, "not JSON")
	}
	result, err := run.Call(run.Context(), "f", json.RawMessage("{}"))
	require.NoError(t, err)
	assert.Equal(t, "1", string(result))

	outcome, err := run.Finish(json.RawMessage("{"), nil)
	require.NoError(t, err)
	assert.Equal(t, KindRuntime, outcome.Err.Kind)
	_, err = run.Call(run.Context(), "f", json.RawMessage("{}"))
	assert.ErrorIs(t, err, context.Canceled)
	assert.Equal(t, 1, called, "nothing runs after the end")
}

func TestAnEnclosingRunsFailureIsNotTheInnerOnes(t *testing.T) {
	outer, err := Begin(t.Context(), silent{}, Request{})
	require.NoError(t, err)
	inner, err := Begin(outer.Context(), silent{}, Request{})
	require.NoError(t, err)
	outer.Fail(KindCalls, "spent")

	_, err = inner.Finish(nil, nil)
	assert.ErrorIs(t, err, context.Canceled)
	outcome, err := outer.Finish(nil, nil)
	require.NoError(t, err)
	assert.EqualError(t, outcome.Decode(new(any)), "calls: spent")
}
