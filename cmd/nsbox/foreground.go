package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// A foreground runs a command on the caller's streams, as a local process would run.
type foreground struct {
	resultPath string
	terminal   bool
}

func newForeground(flags *pflag.FlagSet) *foreground {
	f := &foreground{}
	flags.StringVar(&f.resultPath, "result", "", "write the result as JSON to `FILE`")
	flags.BoolVarP(&f.terminal, "tty", "t", false, "give the command a terminal (the default when all three streams are one)")
	return f
}

func (f *foreground) run(config nsbox.Config, prepare func(context.Context) *nsbox.Cmd) error {
	// Opened first: a bad path must not cost a run, nor a link that the workload plants redirect it.
	var resultFile *os.File
	if f.resultPath != "" {
		var err error
		if resultFile, err = openResult(f.resultPath, config); err != nil {
			return fmt.Errorf("--result: %w", err)
		}
		defer func() { _ = resultFile.Close() }()
	}
	ctx, cancel := context.WithCancelCause(context.Background())
	defer cancel(nil)
	cmd := prepare(withProgress(ctx))
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	if f.terminal || interactive() {
		cmd.Terminal = windowSize()
		if name, ok := os.LookupEnv("TERM"); ok {
			cmd.Env = append([]string{"TERM=" + name}, cmd.Env...)
		}
	}
	err := runAttached(cmd, cancel)
	if cmd.Result == nil {
		return err
	}
	explain(cmd.Result)
	if resultFile != nil {
		if err := writeResult(resultFile, cmd.Result); err != nil {
			return fmt.Errorf("--result: %w", err)
		}
	}
	// The command may well have failed because its output had nowhere to go.
	if stream, failed := errors.AsType[*fs.PathError](err); failed && !readerLeft(err) && errors.As(err, new(*nsbox.ExitError)) {
		return stream
	}
	if _, failed := errors.AsType[*nsbox.ExitError](err); failed || readerLeft(err) {
		return exitStatus(cmd.Result.ExitCode)
	}
	return err
}

func runAttached(cmd *nsbox.Cmd, interrupt context.CancelCauseFunc) error {
	started := forwardSignals(cmd, interrupt)
	if cmd.Terminal != nil && ownsTerminal() {
		// The command's terminal does the echoing and turns keys into signals.
		if cooked, err := term.MakeRaw(0); err == nil {
			defer func() { _ = term.Restore(0, cooked) }()
		}
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	started()
	return cmd.Wait()
}

// interactive reports whether a local process would have had the terminal to itself.
func interactive() bool {
	return ownsTerminal() && term.IsTerminal(1) && term.IsTerminal(2)
}

func windowSize() *nsbox.WindowSize {
	for fd := range 3 {
		if cols, rows, err := term.GetSize(fd); err == nil && cols > 0 {
			return &nsbox.WindowSize{Rows: uint16(rows), Cols: uint16(cols)}
		}
	}
	return &nsbox.WindowSize{Rows: 24, Cols: 80}
}

var limitFlags = map[nsbox.Reason]string{
	nsbox.ReasonTimeout:     "--timeout",
	nsbox.ReasonCPUTime:     "--cpu-time",
	nsbox.ReasonOOM:         "--memory",
	nsbox.ReasonOutputLimit: "--max-output",
}

// explain says on stderr what the command's own output cannot.
func explain(result *nsbox.Result) {
	if flag, ok := limitFlags[result.Reason]; ok {
		warn("%s: the command %v; see %s", result.Reason, result, flag)
	} else if result.Reason == nsbox.ReasonLost {
		warn("the sandbox died, so the command's outcome is unknown")
	}
	if !result.Success() {
		explainDenials(result.Denied)
	}
	if result.Sandbox != "" {
		warn("the changes are kept in sandbox %s; use nsbox diff, commit or rm on it", result.Sandbox)
	}
}

func explainDenials(denials []nsbox.Denial) {
	const shown = 3
	for _, denial := range denials[:min(len(denials), shown)] {
		warn("%s", denial.Hint)
	}
	if len(denials) > shown {
		warn("blocked %d more; --result lists them", len(denials)-shown)
	}
}
