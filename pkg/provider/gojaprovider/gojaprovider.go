// Package gojaprovider runs JavaScript in the host's own process, with goja.
//
// The program has no files, network or processes. But nothing bounds its memory,
// and exhausting that or Go's stack ends the host. For code that may be hostile,
// ask for [provider.LevelOS].
package gojaprovider

import (
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"

	"github.com/dop251/goja"
	"github.com/dop251/goja/parser"

	"github.com/nsbox/nsbox/pkg/provider"
)

const maxCallDepth = 10_000

//go:embed prelude.js
var preludeSource string

var prelude = sync.OnceValue(func() *goja.Program { return goja.MustCompile("<host>", preludeSource, true) })

// A Provider gives each program a new goja runtime.
type Provider struct{}

// New returns the provider.
func New() *Provider { return new(Provider) }

// ID returns "goja".
func (*Provider) ID() string { return "goja" }

// Level returns [provider.LevelProcess].
func (*Provider) Level() provider.Level { return provider.LevelProcess }

// Supports admits that memory cannot be limited.
func (*Provider) Supports(b provider.Budget) bool { return provider.SupportsBasic(b) }

// EgressMode returns [provider.EgressDenied]: the runtime has no way to connect.
func (*Provider) EgressMode() provider.EgressMode { return provider.EgressDenied }

// Accepts takes JavaScript that needs no directory.
func (*Provider) Accepts(req provider.Request) error {
	if req.Language != "" && !strings.EqualFold(req.Language, provider.JavaScript) {
		return fmt.Errorf("runs %s, not %s", provider.JavaScript, req.Language)
	}
	if req.Dir != "" {
		return errors.New("has no files, so takes no Dir")
	}
	return nil
}

// Exec runs a program. It returns at the deadline even if the program is inside
// a built-in or a host function, which then goes on until it returns.
func (p *Provider) Exec(ctx context.Context, req provider.Request) (provider.Outcome, error) {
	run, err := provider.Begin(ctx, p, req)
	if err != nil {
		return provider.Outcome{}, err
	}
	vm := goja.New()
	vm.SetMaxCallStackSize(maxCallDepth)
	// A sourceMappingURL comment would have the parser read a host file.
	vm.SetParserOptions(parser.WithDisableSourceMaps)

	var value json.RawMessage
	done := make(chan error, 1)
	go func() {
		var err error
		defer func() {
			if fault := recover(); fault != nil {
				err = runtimeFailure(fmt.Sprint("the interpreter panicked: ", fault))
			}
			done <- err
		}()
		value, err = evaluate(vm, run, req.Program)
	}()
	select {
	case err := <-done:
		return run.Finish(value, err)
	case <-run.Context().Done():
		vm.Interrupt(nil)
		return run.Finish(nil, nil)
	}
}

func evaluate(vm *goja.Runtime, run *provider.Run, source string) (json.RawMessage, error) {
	program, err := compile(source)
	if err != nil {
		return nil, &provider.Failure{Kind: provider.KindSyntax, Message: err.Error()}
	}
	setUp, err := vm.RunProgram(prelude())
	if err != nil {
		return nil, err
	}
	var value json.RawMessage
	failure := runtimeFailure("the program's promise never settled")
	callSetUp, _ := goja.AssertFunction(setUp)
	settle, err := callSetUp(nil, vm.ToValue(map[string]any{
		"args": string(run.Args),
		"call": func(name, argument string) []any {
			result, err := run.Call(run.Context(), name, json.RawMessage(argument))
			if err != nil {
				return []any{false, err.Error()}
			}
			return []any{true, string(result)}
		},
		"stdout":  func(text string) { _, _ = io.WriteString(run.Stdout(), text) },
		"stderr":  func(text string) { _, _ = io.WriteString(run.Stderr(), text) },
		"succeed": func(text string) { value, failure = json.RawMessage(text), nil },
		"fail":    func(text string) { failure = runtimeFailure(text) },
	}))
	if err != nil {
		return nil, err
	}

	unhandled := map[*goja.Promise]bool{}
	vm.SetPromiseRejectionTracker(func(promise *goja.Promise, operation goja.PromiseRejectionOperation) {
		if unhandled[promise] = true; operation == goja.PromiseRejectionHandle {
			delete(unhandled, promise)
		}
	})
	callSettle, _ := goja.AssertFunction(settle)
	completion, err := vm.RunProgram(program)
	if err == nil {
		_, err = callSettle(nil, completion)
	}
	if _, ok := errors.AsType[*goja.StackOverflowError](err); ok {
		return nil, runtimeFailure("RangeError: Maximum call stack size exceeded")
	}
	if err != nil {
		return nil, runtimeFailure(err.Error())
	}
	for promise := range unhandled {
		return nil, runtimeFailure("unhandled rejection: " + promise.Result().String())
	}
	return value, failure
}

// compile reads source as a script or, if it has a top-level return or await, as
// the body of an async function.
func compile(source string) (*goja.Program, error) {
	parse := func(source string) (*goja.Program, error) {
		tree, err := goja.Parse("<program>", source, parser.WithDisableSourceMaps)
		if err != nil {
			return nil, err
		}
		return goja.CompileAST(tree, false)
	}
	program, err := parse(source)
	if err != nil {
		if body, bodyErr := parse("(async () => {" + source + "\n})()"); bodyErr == nil {
			return body, nil
		}
	}
	return program, err
}

func runtimeFailure(message string) error {
	return &provider.Failure{Kind: provider.KindRuntime, Message: message}
}
