package nsbox

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"

	"github.com/nsbox/nsbox/pkg/runtimes"
)

// RegisterRuntime makes a language available as [Runtime.Language], or replaces
// the one of that name. It panics if the name or the Command is not a plain word.
func RegisterRuntime(name string, language runtimes.Language) { runtimes.Register(name, language) }

type buildLogKey struct{}

// WithBuildLog returns a context under which the output of building a venv is
// copied to log. It comes from packages, which are not trusted.
func WithBuildLog(ctx context.Context, log io.Writer) context.Context {
	return context.WithValue(ctx, buildLogKey{}, log)
}

// A BuildError means that the installer of a venv failed.
type BuildError struct {
	Venv   string
	Result *Result

	// Output is the end of what the installer wrote.
	Output string

	offline bool
}

func (e *BuildError) Error() string {
	var text strings.Builder
	fmt.Fprintf(&text, "build the venv %s: the installer failed (%s)", printable(e.Venv), e.Result)
	if e.offline {
		text.WriteString("; it has no network, so allow its index with --allow HOST or --allow-internet")
	} else {
		for _, denial := range e.Result.Denied {
			text.WriteString("; refused " + printable(denial.Target))
		}
	}
	for line := range strings.Lines(e.Output) {
		if line = strings.TrimSpace(line); line != "" {
			text.WriteString("\n  " + printable(line))
		}
	}
	return text.String()
}

func (r Runtime) hasVenv() bool { return r.Venv != "" || len(r.Packages) > 0 }

// hasOwnRoot reports whether the interpreter is the root's rather than the host's.
func (c Config) hasOwnRoot() bool { return c.Rootfs != "" || c.Image != "" }

// language returns nil if the config has no runtime.
func (c Config) language() (*runtimes.Language, error) {
	r := c.Runtime
	if r.Language == "" {
		if r.Version != "" || r.hasVenv() {
			return nil, invalid("runtime", "a version, a venv or a package needs a language, such as --runtime python")
		}
		return nil, nil
	}
	language, err := runtimes.Lookup(r.Language)
	switch {
	case err != nil:
		return nil, invalid("runtime", err.Error())
	case c.hasOwnRoot() && (r.Version != "" || r.hasVenv()):
		return nil, invalid("runtime", "an image or rootfs brings its own interpreter and packages, so give no version, venv or package")
	case len(r.Packages) > 0 && language.Install == nil:
		return nil, invalid("runtime", r.Language+" has no installer for packages")
	}
	return language, rejectNUL(r.Packages)
}

func (c Config) executable(language *runtimes.Language) string {
	if c.hasOwnRoot() {
		return language.Command
	}
	return language.Executable()
}

// A resolvedRuntime is what a Runtime comes to on this host. It is plain data, so
// that a process in which the language is not registered can apply it.
type resolvedRuntime struct {
	Executable string

	// Interpreter is zero if it comes from the sandbox's own root.
	Interpreter runtimes.Interpreter

	// Venv is a host directory, or empty.
	Venv string

	Setup runtimes.Setup
}

// Interpreter prepares a command that runs the runtime's interpreter with args.
func (s *Sandbox) Interpreter(ctx context.Context, args ...string) *Cmd {
	if s.runtime == nil {
		return &Cmd{ctx: ctx, box: s, err: invalid("command", "the sandbox has no runtime")}
	}
	return s.Command(ctx, s.runtime.Executable, args...)
}

// A Program is source for the runtime's interpreter.
type Program struct {
	// Code runs as with python -c or node -e, and may be of any length.
	Code string

	// File is the path of a script inside the sandbox, to run in place of Code.
	File string

	// Args are the program's own arguments.
	Args []string
}

// Program prepares a command that runs p. It uses the sandbox's warm interpreter
// where one waits and the program could not tell; see [PoolOptions.Warm].
func (s *Sandbox) Program(ctx context.Context, p Program) *Cmd {
	cmd := &Cmd{ctx: ctx, box: s}
	cmd.setProgram(s.config, p)
	return cmd
}

// Program is like [Sandbox.Program] in a sandbox of its own from the pool, which
// Start takes and Wait closes.
func (p *Pool) Program(ctx context.Context, program Program) *Cmd {
	cmd := &Cmd{ctx: ctx, open: p.Get}
	cmd.setProgram(p.config, program)
	return cmd
}

// A programRun is a Program as one Cmd runs it.
type programRun struct {
	Program

	// coldArgs start a cold interpreter on it, once Code is written to spill.
	coldArgs []string
	spill    string

	warm bool
}

func (c *Cmd) setProgram(config Config, p Program) {
	language, err := config.language()
	switch {
	case err != nil:
		c.err = err
	case language == nil:
		c.err = invalid("program", "the sandbox has no runtime")
	case p.Code != "" && p.File != "":
		c.err = invalid("program", "give code or a file, not both")
	default:
		c.err = rejectNUL([]string{p.Code})
	}
	if c.err != nil {
		return
	}
	if strings.HasPrefix(p.File, "-") {
		p.File = "./" + p.File
	}
	p.Code = strings.TrimPrefix(p.Code, "\ufeff") // an interpreter skips it only in a file
	run := &programRun{Program: p}
	const longestArgument = 127 << 10
	args := []string{p.File}
	switch {
	case p.File != "":
	case language.CodeArgs != nil && len(p.Code) <= longestArgument:
		args = language.CodeArgs(p.Code)
	default:
		run.spill = "/tmp/program-" + strconv.FormatUint(rand.Uint64(), 36)
		if args = []string{run.spill}; language.CodeArgs != nil && language.Loader != nil {
			args = language.CodeArgs(language.Loader(run.spill))
		}
	}
	run.coldArgs = slices.Concat([]string{config.executable(language)}, args, p.Args)
	c.Args, c.program = slices.Clone(run.coldArgs), run
}

// Warm reports whether Start gave the program to a warm interpreter.
func (c *Cmd) Warm() bool { return c.program != nil && c.program.warm }

// launch starts c, in the warm interpreter if that will do.
func (s *Sandbox) launch(c *Cmd) (process, error) {
	if warm := s.warm.Swap(nil); warm != nil {
		if process := warm.adopt(c); process != nil {
			c.program.warm = true
			return process, nil
		}
		// It would hold memory, and blur the usage of what runs beside it.
		warm.dismiss()
	}
	if c.program != nil && c.program.spill != "" {
		c.pipes = append(c.pipes, removal{s, c.program.spill})
		if err := s.WriteFile(c.program.spill, []byte(c.program.Code), 0o600); err != nil {
			return nil, &SetupError{Step: "store the program", Err: err}
		}
	}
	return s.start(c)
}

// A removal deletes a file in a sandbox when it is closed.
type removal struct {
	box  *Sandbox
	name string
}

func (r removal) Close() error { return r.box.Remove(r.name) }
