package nsbox

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nsbox/nsbox/pkg/runtimes"
)

// The longest that an interpreter may take to import its modules, and to say
// whether it takes a program.
const (
	preloadTimeout = 2 * time.Minute
	answerTimeout  = 5 * time.Second
)

// A warmInterpreter is a running command that waits for its program. Its streams
// lead nowhere until another Cmd adopts it.
type warmInterpreter struct {
	protocol *runtimes.Warm
	process  process
	channel  *os.File
	env      environment // the sandbox's, when it started

	stdin          lateReader
	stdout, stderr lateWriter
}

// warmUp starts the runtime's interpreter, and returns once it has imported
// modules. Where a language has no warm form, programs start cold.
func (s *Sandbox) warmUp(ctx context.Context, modules []string) error {
	language, err := s.config.language()
	switch {
	case err != nil:
		return err
	case language == nil:
		return invalid("pool", "a warm interpreter needs a runtime")
	case language.Warm == nil:
		return nil
	}
	if err := rejectNUL(modules); err != nil {
		return err
	}
	w := &warmInterpreter{protocol: language.Warm, env: s.env}
	w.stdin.set, w.stdout.ready, w.stderr.ready = make(chan struct{}), make(chan struct{}), make(chan struct{})
	if err := w.start(ctx, s); err != nil {
		return err
	}
	s.onClose(func() error {
		if s.warm.Swap(nil) != nil {
			w.dismiss()
		}
		return nil
	})

	ctx, cancel := context.WithTimeoutCause(ctx, preloadTimeout, errors.New("it took over "+preloadTimeout.String()))
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = w.channel.Close() })
	_, err = w.channel.Write(runtimes.Message(modules...))
	if err != nil || !w.await(ctx) || !stop() {
		result := w.dismiss()
		err = errors.New(printable(strings.TrimSpace(w.stderr.early.String())) + " (" + result.String() + ")")
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return &SetupError{Step: "warm up the interpreter", Err: err}
	}
	s.warm.Store(w)
	return nil
}

func (w *warmInterpreter) start(ctx context.Context, s *Sandbox) error {
	dir := "/tmp/.warm-" + strconv.FormatUint(rand.Uint64(), 36)
	script := dir + "/" + w.protocol.ScriptName
	if err := errors.Join(s.Mkdir(dir, 0o700), s.WriteFile(script, []byte(w.protocol.Script), 0o600)); err != nil {
		return err
	}
	ours, theirs, err := warmChannel()
	if err != nil {
		return err
	}
	defer theirs.Close()
	args, env := w.protocol.Start(script, func(name string) (string, bool) { return s.env.get(name), s.env.index(name) >= 0 })
	cmd := s.Interpreter(ctx, args...)
	cmd.Env, cmd.ExtraFiles, cmd.unarmed = env, []*os.File{theirs}, true
	cmd.Stdin, cmd.Stdout, cmd.Stderr = &w.stdin, &w.stdout, &w.stderr
	if w.process, err = s.start(cmd); err != nil {
		return errors.Join(err, ours.Close())
	}
	w.channel = ours
	return nil
}

// await reports whether the interpreter answered, and all that it wrote before
// has been dropped.
func (w *warmInterpreter) await(ctx context.Context) bool {
	if _, err := w.channel.Read(make([]byte, 1)); err != nil {
		return false
	}
	for _, output := range []*lateWriter{&w.stdout, &w.stderr} {
		select {
		case <-output.ready:
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// adopt hands c's program over and returns the process that runs it, or nil if
// nothing was run.
func (w *warmInterpreter) adopt(c *Cmd) process {
	request, ok := w.request(c)
	if !ok {
		return nil
	}
	armable, ok := w.process.(interface{ rearm(*Cmd) error })
	if !ok || armable.rearm(c) != nil {
		return nil
	}
	w.stdout.connect(c.Stdout)
	w.stderr.connect(c.Stderr)
	_ = w.channel.SetDeadline(time.Now().Add(answerTimeout))
	if _, err := w.channel.Write(request); err != nil {
		return nil
	}
	// Only an orderly end without the answer shows that the program never ran.
	// Otherwise it may have, so the process's own result stands.
	if _, err := w.channel.Read(make([]byte, 1)); errors.Is(err, io.EOF) {
		return nil
	}
	w.release(c.Stdin)
	return w.process
}

// request returns the message for c, unless c needs a cold interpreter.
func (w *warmInterpreter) request(c *Cmd) ([]byte, bool) {
	if c.program == nil || !slices.Equal(c.Args, c.program.coldArgs) || c.Terminal != nil || len(c.ExtraFiles) > 0 ||
		c.box.resolve(c.Dir) != c.box.config.WorkDir {
		return nil, false
	}
	if _, isFile := c.Stdin.(*os.File); isFile { // only a cold start leaves the unread part in it
		return nil, false
	}
	env := c.environment()
	for _, entry := range w.env {
		if name, _, _ := strings.Cut(entry, "="); env.index(name) < 0 {
			return nil, false
		}
	}
	request := runtimes.Request{
		File: c.program.File, Code: c.program.Code, Args: c.program.Args,
		Env: slices.DeleteFunc(slices.Clone(env), func(entry string) bool { return slices.Contains(w.env, entry) }),
	}
	for i, absent := range []bool{c.Stdin == nil, c.Stdout == nil, c.Stderr == nil} {
		if request.Streams[i] = runtimes.Pipe; absent {
			request.Streams[i] = runtimes.Null
		}
	}
	if c.Stdout != nil && sameDestination(c.Stdout, c.Stderr) {
		request.Streams[2] = runtimes.LikeStdout
	}
	return w.protocol.Encode(request)
}

func (w *warmInterpreter) release(stdin io.Reader) {
	_ = w.channel.Close()
	w.stdin.from = stdin
	close(w.stdin.set)
}

// dismiss ends an interpreter that was not adopted.
func (w *warmInterpreter) dismiss() *Result {
	w.stdout.connect(nil)
	w.stderr.connect(nil)
	_ = w.process.kill()
	w.release(nil)
	result, _ := w.process.wait()
	return result
}

// makeRoom dismisses a warm interpreter that would crowd a lower memory limit.
func (s *Sandbox) makeRoom(memory int64) {
	if s.warm.Load() == nil || memory <= 0 || memory == s.config.Limits.Memory {
		return
	}
	if usage, err := s.Usage(); err != nil || usage.Memory > memory/2 {
		s.warm.Swap(nil).dismiss()
	}
}

// A lateReader blocks until it has a source.
type lateReader struct {
	set  chan struct{}
	from io.Reader
}

func (r *lateReader) Read(p []byte) (int, error) {
	if <-r.set; r.from == nil {
		return 0, io.EOF
	}
	return r.from.Read(p)
}

// A lateWriter keeps the end of what precedes [runtimes.Ready], and drops the
// rest until it is connected.
type lateWriter struct {
	ready chan struct{}
	early tail
	past  bool

	mu sync.Mutex
	to io.Writer
}

func (w *lateWriter) connect(to io.Writer) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.to = to
}

func (w *lateWriter) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.to != nil {
		return w.to.Write(p)
	}
	if !w.past {
		if w.past = bytes.Contains(append(w.early.data, p...), []byte(runtimes.Ready)); w.past {
			close(w.ready)
		}
		_, _ = w.early.Write(p)
	}
	return len(p), nil
}

// A tail keeps the last lines that are written to it.
type tail struct {
	data []byte
	cut  bool
}

func (t *tail) Write(p []byte) (int, error) {
	const kept = 2 << 10
	if t.data = append(t.data, p...); len(t.data) > kept {
		t.data, t.cut = slices.Clone(t.data[len(t.data)-kept:]), true
	}
	return len(p), nil
}

func (t *tail) String() string {
	if _, whole, ok := bytes.Cut(t.data, []byte("\n")); ok && t.cut {
		return string(whole)
	}
	return string(t.data)
}
