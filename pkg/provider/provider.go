// Package provider lets an application say how strong a sandbox it needs, and
// find out at start-up that it cannot have one.
//
// Each [Provider] declares what it enforces. [Execute] runs a program on the
// weakest one that meets the request, and fails if none does. Providers are in
// the packages nsboxprovider and gojaprovider; providertest checks any provider
// against its own claims.
package provider

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"
)

// A Provider runs programs at one level of isolation. It is safe for concurrent
// use, and keeps nothing of one program for the next.
//
// It declares more by implementing [Capable], [EgressEnforcer] and [Selective].
type Provider interface {
	ID() string
	Level() Level

	// Exec runs a program. A program that fails is an Outcome; the error is for
	// a request that the provider cannot meet, a fault of its own, or the end
	// of ctx.
	Exec(ctx context.Context, req Request) (Outcome, error)
}

// The languages of the providers in this module.
const (
	Python     = "python"
	JavaScript = "javascript"
)

// A Request is one program to run.
type Request struct {
	// Program is source text. Its value is that of its last expression.
	Program string

	// Language is the program's. If empty, any provider will do, which suits a
	// registry that holds only one language.
	Language string

	// Args is encoded as JSON, and is the program's variable args.
	Args any

	// Dir is a host directory for the program to work in, read-write. If
	// empty, the provider's own setting holds.
	Dir string

	Budget Budget

	// Egress is the weakest network confinement that will do.
	Egress EgressMode

	// Functions are what the program can reach as host.call(name, argument).
	Functions map[string]Func
}

// A Func is a host function. The argument is valid JSON, and otherwise as
// untrusted as the program. The result is encoded as JSON. The text of an error
// goes to the program, as a HostError that it can catch.
//
// Calls may be concurrent. ctx ends when the program does.
type Func func(ctx context.Context, argument json.RawMessage) (any, error)

// TypedFunc returns a Func that decodes its argument for f.
func TypedFunc[In, Out any](f func(context.Context, In) (Out, error)) Func {
	return func(ctx context.Context, argument json.RawMessage) (any, error) {
		var in In
		if err := json.Unmarshal(argument, &in); err != nil {
			return nil, fmt.Errorf("bad argument: %w", err)
		}
		return f(ctx, in)
	}
}

// A Budget bounds one run. Going over any part of it ends the run, whatever
// errors the program catches.
type Budget struct {
	// WallClock includes the time in host functions, and any wait for a
	// sandbox. If zero, it is DefaultWallClock.
	WallClock time.Duration

	// MaxCalls counts host calls. Zero means no bound.
	MaxCalls int

	// MaxBytes counts the JSON of host calls in both directions, the program's
	// output and its value. If zero, it is DefaultMaxBytes.
	MaxBytes int64

	// MaxMemory is in bytes. Zero asks for no bound.
	MaxMemory int64
}

// Defaults and fixed limits.
const (
	DefaultWallClock = 30 * time.Second
	DefaultMaxBytes  = 64 << 20

	// MaxMessage bounds a program with its Args, its value, and each host
	// call's argument and result, in bytes of JSON.
	MaxMessage = 16 << 20
)

func (r *Request) validate() error {
	switch b := r.Budget; {
	case b.WallClock < 0 || b.MaxCalls < 0 || b.MaxBytes < 0 || b.MaxMemory < 0:
		return fmt.Errorf("provider: negative budget %+v", b)
	case r.Egress < EgressUnrestricted || r.Egress > EgressDenied:
		return fmt.Errorf("provider: unknown %v", r.Egress)
	}
	for name, f := range r.Functions {
		if f == nil {
			return fmt.Errorf("provider: host function %q is nil", name)
		}
	}
	return nil
}

// An Outcome says how a program ended.
type Outcome struct {
	OK bool

	// Value is the program's value if OK, and null if it had none.
	Value json.RawMessage

	// Err is set unless OK.
	Err *Failure

	Detail Detail
}

// Decode stores the value in v, or returns the failure.
func (o *Outcome) Decode(v any) error {
	if o.Err != nil {
		return o.Err
	}
	if !o.OK {
		return errors.New("provider: the program did not run")
	}
	return json.Unmarshal(o.Value, v)
}

// Detail says where a program ran and what it used.
type Detail struct {
	Provider string
	Level    Level

	Stdout, Stderr string

	Wall  time.Duration
	Calls int
	Bytes int64

	// Panic is the value and stack of the first host function to panic. The
	// program learns only that the call failed.
	Panic string
}

// A Failure is why a program has no value.
type Failure struct {
	Kind Kind

	// Message can hold text that the program chose.
	Message string
}

func (f *Failure) Error() string { return string(f.Kind) + ": " + f.Message }

// A Kind classifies a [Failure].
type Kind string

// The kinds of failure.
const (
	KindSyntax   Kind = "syntax"   // the program did not parse, and none of it ran
	KindRuntime  Kind = "runtime"  // it threw, crashed, exited non-zero, or its value is not JSON
	KindDeadline Kind = "deadline" // it went over WallClock
	KindCalls    Kind = "calls"    // it went over MaxCalls
	KindBytes    Kind = "bytes"    // it went over MaxBytes, or one message over MaxMessage
	KindMemory   Kind = "memory"   // it went over MaxMemory, or the provider's own bound
	KindProtocol Kind = "protocol" // it wrote something other than a message to the host's socket
)
