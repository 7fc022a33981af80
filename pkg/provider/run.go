package provider

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"runtime/debug"
	"strings"
	"sync"
	"time"
	"unicode/utf8"
)

// MaxFailureMessage is the length in bytes at which a failure's message is cut.
const MaxFailureMessage = 64 << 10

// A Run holds one program to its budget of time, calls and bytes. It is for
// implementers of [Provider]: Exec calls [Begin], routes the program's host calls
// and output through the Run, stops the program when Context ends, and returns
// what Finish does. It is safe for concurrent use.
type Run struct {
	// Args is the request's Args as JSON.
	Args json.RawMessage

	req    Request
	start  time.Time
	ctx    context.Context
	cancel context.CancelCauseFunc
	timer  *time.Timer

	mu             sync.Mutex
	detail         Detail
	overrun        *Failure
	stdout, stderr strings.Builder
}

// Begin starts the clock. It refuses a request that goes beyond p's claims, so
// that calling Exec directly is as safe as calling [Execute].
func Begin(ctx context.Context, p Provider, req Request) (*Run, error) {
	if err := cmp.Or(ctx.Err(), req.validate()); err != nil {
		return nil, err
	}
	if err := Check(p, LevelNone, req); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoProvider, err)
	}
	args, err := json.Marshal(req.Args)
	if err != nil {
		return nil, fmt.Errorf("provider: Args: %w", err)
	}
	if size := len(req.Program) + len(args); size > MaxMessage {
		return nil, fmt.Errorf("provider: Program and Args are %d bytes, and the limit is %d", size, MaxMessage)
	}
	if !utf8.ValidString(req.Program) {
		return nil, errors.New("provider: Program is not UTF-8")
	}
	req.Budget.WallClock = cmp.Or(req.Budget.WallClock, DefaultWallClock)
	req.Budget.MaxBytes = cmp.Or(req.Budget.MaxBytes, DefaultMaxBytes)

	r := &Run{Args: args, req: req, start: time.Now(), detail: Detail{Provider: p.ID(), Level: p.Level()}}
	r.ctx, r.cancel = context.WithCancelCause(ctx)
	r.timer = time.AfterFunc(req.Budget.WallClock, func() {
		r.Fail(KindDeadline, fmt.Sprintf("ran for more than %v", req.Budget.WallClock))
	})
	return r, nil
}

// Context ends when the budget is spent, the caller gives up, or Finish is called.
func (r *Run) Context() context.Context { return r.ctx }

// Fail ends the run. Only the first reason for its end counts.
func (r *Run) Fail(kind Kind, message string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.fail(kind, message)
}

func (r *Run) fail(kind Kind, message string) {
	if r.ctx.Err() == nil {
		r.overrun = &Failure{Kind: kind, Message: message}
		r.cancel(r.overrun)
	}
}

// spend counts n bytes, and returns how many of them the budget covers.
func (r *Run) spend(n int) int {
	left := r.req.Budget.MaxBytes - r.detail.Bytes
	if int64(n) > left {
		n = int(left)
		r.fail(KindBytes, fmt.Sprintf("moved more than %d bytes", r.req.Budget.MaxBytes))
	}
	r.detail.Bytes += int64(n)
	return n
}

// spendMessage counts one message, and returns an error if the run has ended.
func (r *Run) spendMessage(n int) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if n > MaxMessage {
		r.fail(KindBytes, fmt.Sprintf("a message of %d bytes is over the limit of %d", n, MaxMessage))
	} else {
		r.spend(n)
	}
	return context.Cause(r.ctx)
}

// Call calls a host function with ctx, which is Context or derives from it. The
// error's text is for the program.
func (r *Run) Call(ctx context.Context, name string, argument json.RawMessage) (json.RawMessage, error) {
	r.mu.Lock()
	if limit := r.req.Budget.MaxCalls; limit > 0 && r.detail.Calls == limit {
		r.fail(KindCalls, fmt.Sprintf("made more than %d host calls", limit))
	} else {
		r.detail.Calls++
	}
	r.mu.Unlock()
	if err := r.spendMessage(len(argument)); err != nil {
		return nil, err
	}

	result, err := r.invoke(ctx, name, argument)
	size := len(result)
	if err != nil {
		size = len(err.Error())
	}
	if err := r.spendMessage(size); err != nil {
		return nil, err
	}
	return result, err
}

func (r *Run) invoke(ctx context.Context, name string, argument json.RawMessage) (result json.RawMessage, err error) {
	f := r.req.Functions[name]
	if f == nil {
		return nil, fmt.Errorf("no host function %.100q", name)
	}
	if !isJSON(argument) {
		return nil, fmt.Errorf("%s: the argument is not JSON", name)
	}
	defer func() {
		if value := recover(); value != nil {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.detail.Panic = cmp.Or(r.detail.Panic, fmt.Sprintf("%s: %v\n%s", name, value, debug.Stack()))
			result, err = nil, fmt.Errorf("%s: the host function panicked", name)
		}
	}()
	value, err := f(ctx, argument)
	if err != nil {
		// Error is the host's code too, so it runs where a panic is caught.
		return nil, errors.New(err.Error())
	}
	return json.Marshal(value)
}

func isJSON(data []byte) bool { return json.Valid(data) && utf8.Valid(data) }

// Stdout returns the writer for the program's standard output.
func (r *Run) Stdout() io.Writer { return output{r, &r.stdout} }

// Stderr returns the writer for the program's standard error.
func (r *Run) Stderr() io.Writer { return output{r, &r.stderr} }

type output struct {
	run  *Run
	text *strings.Builder
}

func (o output) Write(data []byte) (int, error) {
	o.run.mu.Lock()
	defer o.run.mu.Unlock()
	o.text.Write(data[:o.run.spend(len(data))])
	return len(data), nil
}

// Finish ends the run with the program's value, which is nil for none, or with
// err: a [*Failure] of the program's or a fault of the provider's. A budget that
// was spent first overrides either, and so does the end of the caller's context.
func (r *Run) Finish(value json.RawMessage, err error) (Outcome, error) {
	r.timer.Stop()
	if err == nil && r.spendMessage(len(value)) == nil && value != nil && !isJSON(value) {
		err = &Failure{Kind: KindRuntime, Message: "the value is not JSON, or is nested too deeply"}
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.overrun != nil {
		err = r.overrun
	} else if r.ctx.Err() != nil {
		// Not the cause: that of an enclosing run would pass for this one's.
		err = r.ctx.Err()
	}
	r.cancel(nil)

	outcome := Outcome{Detail: r.detail}
	outcome.Detail.Stdout, outcome.Detail.Stderr, outcome.Detail.Wall = r.stdout.String(), r.stderr.String(), time.Since(r.start)
	if failure, ok := errors.AsType[*Failure](err); ok {
		message := failure.Message[:min(len(failure.Message), MaxFailureMessage)]
		outcome.Err = &Failure{Kind: failure.Kind, Message: strings.ToValidUTF8(message, "")}
		return outcome, nil
	}
	if err != nil {
		return outcome, err
	}
	if value == nil {
		value = json.RawMessage("null")
	}
	outcome.OK, outcome.Value = true, value
	return outcome, nil
}
