// Package python runs cells of Python in a sandbox, as a notebook does:
// variables persist, and a cell yields its last expression and its figures.
//
// The interpreter is a background process of the sandbox, so it outlasts a
// [Session], and the program that made one. It needs python3, 3.8 or later, on
// the sandbox's PATH, and only the standard library.
package python

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// A Cell is code to run.
type Cell struct {
	Code string

	// Timeout takes the place of the sandbox's, unless zero. It can only be tighter.
	Timeout time.Duration
}

// A Result is what a cell produced.
type Result struct {
	// Stdout and Stderr include what subprocesses wrote, and what threads wrote
	// since the cell before.
	Stdout, Stderr []byte

	// Value is the repr of the last expression. It is nil if there is none, or
	// that is None.
	Value *string

	// Images are PNG files.
	Images [][]byte

	// Error is nil if the cell ran to its end.
	Error *Error

	// Count is the cell's number in its interpreter, from 1. It is 0 if unknown.
	Count int

	// StateLost says that the variables of earlier cells are gone: either this
	// cell ended the interpreter, or it ran in a new one.
	StateLost bool

	// Truncated says that something was dropped at the sandbox's output limit.
	Truncated bool

	Wall time.Duration
}

// A Reason says why a cell did not run to its end.
type Reason string

// The reasons for which a cell fails.
const (
	ReasonException Reason = "exception"
	ReasonTimeout   Reason = "timeout"
	ReasonCPUTime   Reason = "cpu_time"
	ReasonOOM       Reason = "oom"
	ReasonCrashed   Reason = "crashed"
)

// An Error is a cell's failure.
type Error struct {
	Reason Reason `json:"reason"`

	// Name is the class of the exception, or one that stands for the Reason.
	Name    string `json:"name"`
	Message string `json:"message"`

	// Traceback is as Python prints it, and always ends with Name and Message.
	Traceback string `json:"traceback"`
}

func (e *Error) Error() string { return e.Name + ": " + e.Message }

// A Session runs cells in a sandbox's one interpreter. It is safe for concurrent
// use, and cells take turns. A cell of another Session on the same sandbox
// interrupts this one's.
type Session struct {
	box *nsbox.Sandbox

	// turn guards link, and unlike a mutex can be given up on.
	turn  chan struct{}
	link  *link
	state atomic.Pointer[string]
}

// New returns a session on box. The first cell starts the interpreter, or finds
// the one that is there.
func New(box *nsbox.Sandbox) *Session { return Resume(box, "") }

// Resume is like [New] for a caller that ran cells before, and kept
// [Session.State]. If that interpreter is gone, the next result says so.
func Resume(box *nsbox.Sandbox, state string) *Session {
	s := &Session{box: box, turn: make(chan struct{}, 1)}
	s.state.Store(&state)
	return s
}

// State names the interpreter that holds the session's variables. It is empty
// if there are none.
func (s *Session) State() string { return *s.state.Load() }

func (s *Session) await(ctx context.Context) error {
	select {
	case s.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (s *Session) yield() { <-s.turn }

// Run runs a cell. The cell's own failure is in the result, and is no error.
// When ctx is done, the cell is interrupted as on a timeout.
func (s *Session) Run(ctx context.Context, cell Cell) (*Result, error) {
	if cell.Timeout < 0 {
		return nil, fmt.Errorf("%w timeout: it must not be negative", nsbox.ErrInvalid)
	}
	if err := s.await(ctx); err != nil {
		return nil, err
	}
	defer s.yield()
	limits := s.box.Config().Limits
	if cell.Timeout > 0 && (limits.Timeout <= 0 || cell.Timeout < limits.Timeout) {
		limits.Timeout = cell.Timeout
	}
	limits.Output = cmp.Or(max(limits.Output, 0), nsbox.DefaultOutput)

	began := time.Now()
	if err := s.send(ctx, encodeRequest(cell.Code, limits)); err != nil {
		return nil, err
	}
	answer, err := s.link.receive(ctx, limits)
	if err != nil {
		s.detach()
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		// The keeper is dead or stuck, and no cell may run on unwatched.
		if err := launch(ctx, s.box, "stop"); errors.Is(err, nsbox.ErrClosed) {
			return nil, err
		}
		answer = &reply{Death: &Error{Reason: ReasonCrashed, Message: "the interpreter was killed"}}
		if errors.Is(err, os.ErrDeadlineExceeded) && limits.Timeout > 0 {
			answer.Limit = ReasonTimeout
		}
	}
	result := answer.result(limits)
	result.Wall = time.Since(began)
	if answer.Death != nil {
		answer.State = ""
	}
	before := *s.state.Swap(&answer.State)
	result.StateLost = answer.Death != nil || before != "" && before != answer.State
	return result, nil
}

// send attaches anew if the keeper has let go, in which case it read nothing.
func (s *Session) send(ctx context.Context, request []byte) (err error) {
	if s.link != nil && s.link.send(ctx, request) == nil {
		return nil
	}
	s.detach()
	if s.link, err = attach(ctx, s.box); err == nil {
		err = s.link.send(ctx, request)
	}
	if err != nil {
		s.detach()
	}
	return err
}

func (s *Session) detach() {
	if s.link != nil {
		s.link.close()
		s.link = nil
	}
}

// Reset ends the interpreter, so that the next cell starts afresh.
func (s *Session) Reset(ctx context.Context) error {
	if err := s.await(ctx); err != nil {
		return err
	}
	defer s.yield()
	s.detach()
	err := launch(ctx, s.box, "stop")
	if err == nil {
		s.state.Store(new(""))
	}
	return err
}

// Close waits for a running cell and frees the session's descriptors. The
// interpreter and its variables stay in the sandbox.
func (s *Session) Close() error {
	s.turn <- struct{}{}
	defer s.yield()
	s.detach()
	return nil
}
