package nsboxprovider

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/provider"
	"github.com/nsbox/nsbox/pkg/provider/internal/hostcall"
)

const (
	// startTimeout bounds an interpreter's start, with its preloads.
	startTimeout = 2 * time.Minute

	// frameAllowance is room in a frame for what no budget counts: a
	// function's name, or a failure's message.
	frameAllowance = 2 * provider.MaxFailureMessage
)

// A runner is an interpreter in a sandbox that waits for its one program.
type runner struct {
	cmd            *nsbox.Cmd
	conn           *net.UnixConn
	stdout, stderr redirect

	// exited is closed once cmd has ended, with exitErr.
	exited  chan struct{}
	exitErr error

	claimed atomic.Bool
}

// claim reports whether the caller now owns conn: the program gets it, unless
// the runner has died while waiting.
func (r *runner) claim() bool { return !r.claimed.Swap(true) }

func startRunner(ctx context.Context, box *nsbox.Sandbox, executable string, args []string) (*runner, error) {
	conn, theirs, err := socketPair()
	if err != nil {
		return nil, err
	}
	r := &runner{conn: conn, exited: make(chan struct{})}
	// The runner outlives ctx, and ends with its sandbox.
	lifetime := context.WithoutCancel(ctx)
	if r.cmd = box.Command(lifetime, executable, args...); box.Config().Runtime.Language != "" {
		r.cmd = box.Interpreter(lifetime, args...)
	}
	r.cmd.Stdout, r.cmd.Stderr, r.cmd.ExtraFiles = &r.stdout, &r.stderr, []*os.File{theirs}
	err = r.cmd.Start()
	_ = theirs.Close()
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	go func() {
		r.exitErr = r.cmd.Wait()
		// A process that it left behind may hold the other end open.
		_ = conn.CloseRead()
		close(r.exited)
		if r.claim() {
			_ = conn.Close()
		}
	}()

	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = r.cmd.Kill() })
	_, err = conn.Read(make([]byte, 1))
	if err == nil && stop() {
		return r, nil
	}
	<-r.exited
	return nil, fmt.Errorf("start the interpreter: %w: %s", cmp.Or(context.Cause(ctx), r.exitErr, err), r.stderr.lastLines())
}

// execute returns the program's value, or else its failure or a fault of the sandbox.
func (r *runner) execute(run *provider.Run, req provider.Request) (json.RawMessage, error) {
	defer r.conn.Close()
	r.stdout.to(run.Stdout())
	r.stderr.to(run.Stderr())
	defer context.AfterFunc(run.Context(), func() { _ = r.cmd.Kill() })()
	calls, endCalls := context.WithCancel(run.Context())
	defer endCalls()
	go func() {
		<-r.exited
		endCalls()
	}()

	// If this fails the runner is dead, and its result says why.
	program := hostcall.Frame{Type: hostcall.Program, Payload: slices.Concat(run.Args, []byte("\n"+req.Program))}
	_, _ = r.conn.Write(program.Encode())
	limit := min(cmp.Or(req.Budget.MaxBytes, provider.MaxMessage), provider.MaxMessage) + frameAllowance
	last, err := hostcall.Serve(calls, r.conn, int(limit), run.Call)
	if errors.Is(err, hostcall.ErrTooLarge) {
		run.Fail(provider.KindBytes, err.Error())
	} else if err != nil {
		run.Fail(provider.KindProtocol, err.Error())
	}
	<-r.exited
	return r.judge(last)
}

var failureKinds = map[hostcall.Type]provider.Kind{
	hostcall.SyntaxFailure:  provider.KindSyntax,
	hostcall.RuntimeFailure: provider.KindRuntime,
	hostcall.MemoryFailure:  provider.KindMemory,
}

var limitKinds = map[nsbox.Reason]provider.Kind{
	nsbox.ReasonOOM:         provider.KindMemory,
	nsbox.ReasonCPUTime:     provider.KindDeadline,
	nsbox.ReasonOutputLimit: provider.KindBytes,
}

// judge believes the kernel first, and then the runner.
func (r *runner) judge(last hostcall.Frame) (json.RawMessage, error) {
	result := r.cmd.Result
	switch {
	case result.Reason == nsbox.ReasonKilled || result.Reason == nsbox.ReasonLost:
		return nil, nsbox.ErrClosed
	case limitKinds[result.Reason] != "":
		return nil, &provider.Failure{Kind: limitKinds[result.Reason], Message: "the program " + result.String()}
	case failureKinds[last.Type] != "":
		return nil, &provider.Failure{Kind: failureKinds[last.Type], Message: string(last.Payload)}
	case result.Signal == "SIGABRT" && bytes.Contains(r.stderr.lastLines(), []byte("heap out of memory")):
		return nil, &provider.Failure{Kind: provider.KindMemory, Message: "the program filled the JavaScript heap"}
	case !result.Success():
		return nil, &provider.Failure{Kind: provider.KindRuntime, Message: "the program " + result.String()}
	}
	return last.Payload, nil
}

// A redirect is an output stream that gets its destination after it has started.
type redirect struct {
	mu          sync.Mutex
	destination io.Writer
	tail        []byte
}

func (d *redirect) to(destination io.Writer) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.destination = destination
	_, _ = destination.Write(d.tail) // what the preloads printed
}

func (d *redirect) Write(data []byte) (int, error) {
	const tailSize = 8 << 10
	d.mu.Lock()
	defer d.mu.Unlock()
	d.tail = append(d.tail, data[max(len(data)-tailSize, 0):]...)
	d.tail = d.tail[max(len(d.tail)-tailSize, 0):]
	if d.destination == nil {
		return len(data), nil
	}
	return d.destination.Write(data)
}

func (d *redirect) lastLines() []byte {
	d.mu.Lock()
	defer d.mu.Unlock()
	return bytes.TrimSpace(d.tail)
}
