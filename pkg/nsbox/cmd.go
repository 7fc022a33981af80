package nsbox

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"path"
	"slices"
	"syscall"
	"time"
)

// A Cmd is a command in a sandbox, prepared by [Sandbox.Command], [Command] or
// [Pool.Command]. It runs once. Signal, Kill and Resize may be called during Wait.
type Cmd struct {
	// Args holds the program, which is looked up on the sandbox's PATH, and its
	// arguments.
	Args []string

	// Env holds KEY=VALUE entries on top of the sandbox's, taken literally.
	Env []string

	// Dir is the working directory, absolute or relative to the sandbox's. If
	// empty, it is the sandbox's.
	Dir string

	// A nil stream is /dev/null. The command gets pipes, never these themselves.
	// Wait does not wait for a Read of Stdin that outlasts the command, nor for
	// what background processes write after it.
	Stdin          io.Reader
	Stdout, Stderr io.Writer

	// ExtraFiles become descriptors 3, 4 and so on. The workload gets all the
	// access that they carry, so pass pipes and sockets rather than host files.
	ExtraFiles []*os.File

	// Terminal, if not nil, gives the command a new terminal of that size for
	// all three streams. All its output goes to Stdout.
	Terminal *WindowSize

	// These take the place of the sandbox's Limits of the same meaning, unless
	// zero. They can only be tighter.
	Timeout, CPUTime time.Duration
	MaxOutput        int64

	// KeepChanges is for a command in a sandbox of its own with [Config.Overlay].
	// If it changes the workspace, Wait keeps that sandbox as a [Detached] one
	// that has ended, and names it in [Result.Sandbox].
	KeepChanges bool

	// Result is set by Wait.
	Result *Result

	ctx context.Context
	box *Sandbox

	// open, if set, yields a sandbox for this command alone.
	open func(context.Context) (*Sandbox, error)

	// buffered says that output is kept in memory, so needs a bound.
	buffered bool

	// err is why the command cannot start, if that was known when it was prepared.
	err error

	// program is set by Program, and unarmed for an interpreter that waits for one.
	program *programRun
	unarmed bool

	process    process
	stopCancel func() bool
	waited     bool

	// pipes are our ends of those that the Pipe methods made.
	pipes []io.Closer
}

// A WindowSize is a terminal's size in characters.
type WindowSize struct{ Rows, Cols uint16 }

// A process is a started command, as the platform runs it.
type process interface {
	signal(syscall.Signal) error
	kill() error
	resize(WindowSize) error

	// wait returns an error only if a stream failed.
	wait() (*Result, error)
}

// Command prepares a command in the sandbox. When ctx is done, the command is
// killed with all that it started. Processes that it leaves in the background
// by ending normally go on.
func (s *Sandbox) Command(ctx context.Context, name string, args ...string) *Cmd {
	return &Cmd{Args: append([]string{name}, args...), ctx: ctx, box: s}
}

// Command prepares a command in a fresh sandbox of its own, which Start creates
// and Wait closes. If name is empty, it is the config's main command.
func Command(ctx context.Context, config Config, name string, args ...string) *Cmd {
	open := func(ctx context.Context) (*Sandbox, error) {
		// An overlay is asked for its layers before the command starts.
		return (&Sandbox{hurried: !config.Overlay}).create(ctx, config)
	}
	return oneShot(ctx, open, name, args)
}

func oneShot(ctx context.Context, open func(context.Context) (*Sandbox, error), name string, args []string) *Cmd {
	cmd := &Cmd{ctx: ctx, open: open}
	if name != "" {
		cmd.Args = append([]string{name}, args...)
	}
	return cmd
}

// Main prepares the config's main command: StartCmd with StartArgs. On an image
// they follow its entrypoint, and default to its command. With a runtime and no
// StartCmd, StartArgs go to the interpreter.
func (s *Sandbox) Main(ctx context.Context) *Cmd {
	return &Cmd{Args: s.mainArgs(), ctx: ctx, box: s}
}

func (s *Sandbox) mainArgs() []string {
	if s.config.StartCmd == "" && s.runtime != nil {
		return append([]string{s.runtime.Executable}, s.config.StartArgs...)
	}
	args := s.config.StartArgs
	if s.config.StartCmd != "" {
		args = append([]string{s.config.StartCmd}, args...)
	}
	if len(args) == 0 {
		args = s.defaultArgs
	}
	return slices.Concat(s.entrypoint, args)
}

// Start starts the command, and returns once its program is executing. The
// error is an [*ExecError] if it could not be. After success, call Wait.
func (c *Cmd) Start() (err error) {
	if c.process != nil {
		return errors.New("the command was already started")
	}
	defer func() {
		if err != nil {
			_ = c.cleanUp()
		}
	}()
	if err := c.validate(); err != nil {
		return err
	}
	if c.open != nil {
		if c.box, err = c.open(c.ctx); err != nil {
			return err
		}
		if len(c.Args) == 0 {
			c.Args = c.box.mainArgs()
		}
		if c.keeps() {
			if err := c.box.holdLayers(c.ctx); err != nil {
				return err
			}
		}
	}
	if len(c.Args) == 0 {
		return invalid("command", "there is none to run")
	}
	if c.process, err = c.box.launch(c); err != nil {
		c.diagnose(err)
		return err
	}
	c.stopCancel = context.AfterFunc(c.ctx, func() { _ = c.Kill() })
	return nil
}

func (c *Cmd) validate() error {
	if c.ctx == nil {
		return invalid("command", "make it with a Command function or method")
	}
	if c.err != nil {
		return c.err
	}
	if c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	limits := Limits{Timeout: c.Timeout, CPUTime: c.CPUTime, Output: c.MaxOutput}
	return cmp.Or(rejectNUL(c.Args), rejectNUL([]string{c.Dir}), validateEnv(c.Env), limits.validate())
}

// limits returns the Timeout, CPUTime and Output that hold. Zero means none.
func (c *Cmd) limits() Limits {
	if c.unarmed {
		return Limits{}
	}
	box := c.box.config.Limits
	limits := Limits{
		Timeout: tighter(c.Timeout, box.Timeout),
		CPUTime: tighter(c.CPUTime, box.CPUTime),
		Output:  tighter(c.MaxOutput, box.Output),
	}
	if c.buffered && c.MaxOutput == 0 && box.Output == 0 {
		limits.Output = DefaultOutput
	}
	return limits
}

// tighter returns the lower of two limits, where one that is not positive is none.
func tighter[T ~int | ~int64 | ~float64](a, b T) T {
	if a <= 0 || b <= 0 {
		return max(a, b, 0)
	}
	return min(a, b)
}

func (c *Cmd) environment() environment {
	env := c.box.env
	if c.Terminal != nil && env.index("TERM") < 0 {
		env = env.with("TERM=xterm-256color")
	}
	if len(c.Env) > 0 {
		env = env.with(c.Env...)
	}
	return env
}

// resolve makes a path absolute without cleaning it, since ".." after a link
// means something else.
func (s *Sandbox) resolve(name string) string {
	switch {
	case path.IsAbs(name):
		return name
	case name == "":
		return s.config.WorkDir
	}
	return s.config.WorkDir + "/" + name
}

// Wait waits for the command to end and its output to be delivered, and sets
// Result. The error is an [*ExitError] if the command did not succeed.
func (c *Cmd) Wait() error {
	if c.process == nil || c.waited {
		return errors.New("the command is not running")
	}
	c.waited = true
	result, streamErr := c.process.wait()
	cancelled := !c.stopCancel()
	c.narrowHints(result.Denied)
	c.Result = result
	var keepErr error
	if c.keeps() {
		result.Sandbox, keepErr = c.box.keepChanges(c)
	}
	closeErr := c.cleanUp()
	if keepErr != nil {
		return keepErr
	}
	if result.Success() {
		return cmp.Or(streamErr, closeErr)
	}
	failure := &ExitError{Result: result, cause: streamErr}
	if cancelled {
		failure.cause = context.Cause(c.ctx)
	}
	return failure
}

func (c *Cmd) keeps() bool { return c.KeepChanges && c.open != nil && c.box.config.Overlay }

func (c *Cmd) cleanUp() error {
	for _, pipe := range c.pipes {
		_ = pipe.Close()
	}
	if c.open != nil && c.box != nil {
		return c.box.Close()
	}
	return nil
}

// Run starts the command and waits for it.
func (c *Cmd) Run() error {
	if err := c.Start(); err != nil {
		return err
	}
	return c.Wait()
}

// Output runs the command and returns its standard output, also with an error.
// If Stderr is nil, an [*ExitError] holds what was written there.
func (c *Cmd) Output() ([]byte, error) {
	if c.Stdout != nil {
		return nil, errors.New("the command's Stdout is already set")
	}
	var stdout, stderr bytes.Buffer
	c.Stdout, c.buffered = &stdout, true
	if c.Stderr == nil {
		c.Stderr = &stderr
	}
	err := c.Run()
	if failure, ok := errors.AsType[*ExitError](err); ok {
		failure.Stderr = stderr.Bytes()
	}
	return stdout.Bytes(), err
}

// CombinedOutput runs the command and returns its standard output and error,
// in the order in which they were written.
func (c *Cmd) CombinedOutput() ([]byte, error) {
	if c.Stdout != nil || c.Stderr != nil {
		return nil, errors.New("the command's Stdout or Stderr is already set")
	}
	var output bytes.Buffer
	c.Stdout, c.Stderr, c.buffered = &output, &output, true
	err := c.Run()
	return output.Bytes(), err
}

// StdinPipe returns a writer to the command's input. Closing it ends the input.
func (c *Cmd) StdinPipe() (io.WriteCloser, error) {
	if c.Stdin != nil || c.process != nil {
		return nil, errors.New("the command's Stdin is already set")
	}
	reader, writer := io.Pipe()
	c.Stdin, c.pipes = reader, append(c.pipes, reader)
	return writer, nil
}

// Signal sends a signal to the command. Those that a terminal would send, and
// SIGSTOP and SIGCONT, go to its whole process group.
func (c *Cmd) Signal(signal syscall.Signal) error {
	if c.process == nil {
		return errNotStarted
	}
	return c.process.signal(signal)
}

// Kill ends the command and all that it started, with [ReasonKilled].
func (c *Cmd) Kill() error {
	if c.process == nil {
		return errNotStarted
	}
	return c.process.kill()
}

// Resize changes the size of the command's terminal.
func (c *Cmd) Resize(size WindowSize) error {
	if c.process == nil {
		return errNotStarted
	}
	return c.process.resize(size)
}

var errNotStarted = errors.New("the command has not been started")
