package python

import (
	"bytes"
	"cmp"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

var (
	//go:embed keeper.py
	keeperSource string

	//go:embed cells.py
	cellsSource string
)

// bootstrap keeps the workspace off the module path, where a json.py would break the keeper.
const bootstrap = `import sys; sys.path[:] = filter(None, sys.path); k, c = sys.stdin.read().split("\0"); ` +
	`exec(compile(k, "<nsbox>", "exec")); main(sys.argv[1], c)`

// patience is how long a keeper may overrun before it counts as stuck. It is
// well above the keeper's own GRACE.
const patience = 10 * time.Second

// launch runs the keeper's main function.
func launch(ctx context.Context, box *nsbox.Sandbox, action string, pipes ...*os.File) error {
	cmd := box.Command(ctx, "python3", "-c", bootstrap, action)
	cmd.Stdin, cmd.ExtraFiles = strings.NewReader(keeperSource+"\x00"+cellsSource), pipes
	cmd.Timeout = 6 * patience
	output, err := cmd.CombinedOutput()
	if _, exited := errors.AsType[*nsbox.ExitError](err); exited {
		output = bytes.TrimSpace(output)
		return fmt.Errorf("start Python: %w: %.200q", err, output[bytes.LastIndexByte(output, '\n')+1:])
	}
	return err
}

// A link is a session's pipes to the keeper. A socket would carry the host's
// network namespace in with it.
type link struct{ requests, replies *os.File }

func attach(ctx context.Context, box *nsbox.Sandbox) (*link, error) {
	theirRequests, requests, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer theirRequests.Close()
	replies, theirReplies, err := os.Pipe()
	if err != nil {
		return nil, errors.Join(err, requests.Close())
	}
	defer theirReplies.Close()
	l := &link{requests, replies}
	if err := launch(ctx, box, "attach", theirRequests, theirReplies); err != nil {
		l.close()
		return nil, err
	}
	return l, nil
}

func (l *link) close() {
	_ = l.requests.Close()
	_ = l.replies.Close()
}

// encodeRequest puts the limits first, so that the keeper need not parse the code.
func encodeRequest(code string, limits nsbox.Limits) []byte {
	quoted, _ := json.Marshal(code)
	return fmt.Appendf(nil, "[%g,%g,%d] %s\n", max(limits.Timeout, 0).Seconds(), max(limits.CPUTime, 0).Seconds(), limits.Output, quoted)
}

func (l *link) send(ctx context.Context, request []byte) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	_ = l.requests.SetWriteDeadline(time.Now().Add(patience))
	_, err := l.requests.Write(request)
	return err
}

// A reply is the keeper's account of a cell, and then the interpreter's. The
// workload can forge either, so both are bounded.
type reply struct {
	Stdout, Stderr []byte
	State          string
	Count          int
	Limit          Reason
	Death          *Error
	Truncated      bool

	outcome struct {
		Value     *string
		Images    [][]byte
		Error     *Error
		Truncated bool
	}
}

func (l *link) receive(ctx context.Context, limits nsbox.Limits) (*reply, error) {
	var deadline time.Time
	if limits.Timeout > 0 {
		deadline = time.Now().Add(limits.Timeout + patience)
	}
	_ = l.replies.SetReadDeadline(deadline)
	defer context.AfterFunc(ctx, l.close)()

	// Output and images are base64. Each of three texts has at most 12 bytes for a character.
	const maxText, slack, maxState = 1 << 20, 64 << 10, 64
	decoder := json.NewDecoder(io.LimitReader(l.replies, 3*limits.Output+36*min(limits.Output, maxText)+slack))
	var r reply
	if err := decoder.Decode(&r); err != nil {
		return nil, err
	}
	r.State = r.State[:min(len(r.State), maxState)]
	return &r, decoder.Decode(&r.outcome)
}

func (r *reply) result(limits nsbox.Limits) *Result {
	return &Result{
		Stdout: r.Stdout, Stderr: r.Stderr, Value: r.outcome.Value, Images: r.outcome.Images,
		Error: r.failure(limits), Count: r.Count, Truncated: r.Truncated || r.outcome.Truncated,
	}
}

func (r *reply) failure(limits nsbox.Limits) *Error {
	var failure Error
	switch {
	case r.Limit == ReasonCPUTime:
		failure = Error{Reason: r.Limit, Name: "TimeoutError", Message: "the cell used up its " + limits.CPUTime.String() + " of CPU time"}
	case r.Limit != "":
		failure = Error{Reason: ReasonTimeout, Name: "TimeoutError", Message: "the cell ran past its time limit of " + limits.Timeout.String()}
	case r.Death != nil && r.Death.Reason == ReasonOOM:
		failure = Error{Reason: ReasonOOM, Name: "MemoryError", Message: r.Death.Message}
	case r.Death != nil:
		failure = Error{Reason: ReasonCrashed, Name: "InterpreterCrash", Message: r.Death.Message}
	case r.outcome.Error != nil:
		r.outcome.Error.Reason = ReasonException
		return r.outcome.Error
	default:
		return nil
	}
	if r.Death != nil {
		failure.Message += "; its variables are lost"
	} else {
		failure.Message += "; it was interrupted, and the variables are kept"
	}
	// The interrupt's frames show where the time went.
	frames := cmp.Or(r.outcome.Error, &Error{}).Traceback
	failure.Traceback = strings.TrimSuffix(frames, "KeyboardInterrupt\n") + failure.Error() + "\n"
	return &failure
}
