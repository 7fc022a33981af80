package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"github.com/nsbox/nsbox/internal/notation"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

// oneSandbox returns the sandbox that is a command's only argument.
func oneSandbox(args []string) (*nsbox.Detached, error) {
	if len(args) != 1 {
		return nil, errors.New("name one sandbox, by its id or name; nsbox ps -a lists them")
	}
	return nsbox.Fetch(args[0])
}

// eachSandbox goes on after a failure, and reports each.
func eachSandbox(args []string, act func(*nsbox.Detached) error) (failure error) {
	if len(args) == 0 {
		return errors.New("name a sandbox, by its id or name; nsbox ps -a lists them")
	}
	for _, reference := range args {
		box, err := nsbox.Fetch(reference)
		if err == nil {
			err = act(box)
		}
		if err != nil {
			warn("%v", explainEnded(reference, err))
			failure = exitStatus(nsbox.ExitFailure)
		}
	}
	return failure
}

func jobFlag(flags *pflag.FlagSet) *string {
	var job string
	flags.Func("job", "act on the job with this `ID`, from exec --detach", func(id string) error {
		// An unset shell variable must not mean the whole sandbox.
		if job = id; id == "" {
			return errors.New("it is empty")
		}
		return nil
	})
	return &job
}

var waitCommand = command{
	name:    "wait",
	usage:   "[flags] BOX",
	summary: "Wait for a sandbox to end, and exit with its status",
	details: "If --timeout passes first, nsbox exits with 124 and the sandbox goes on.",
	define: func(flags *pflag.FlagSet) func([]string) error {
		var timeout time.Duration
		durationFlag(flags, &timeout, "timeout", "give up after this `TIME`")
		asJSON := flags.Bool("json", false, "print the result as JSON")
		job := jobFlag(flags)
		return func(args []string) error {
			box, err := oneSandbox(args)
			if err != nil {
				return err
			}
			ctx := context.Background()
			if timeout > 0 {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeout(ctx, timeout)
				defer cancel()
			}
			var result *nsbox.Result
			if *job != "" {
				result, err = box.WaitJob(ctx, *job)
			} else {
				result, err = box.Wait(ctx)
			}
			if errors.Is(err, context.DeadlineExceeded) {
				warn("it is still running after %v", timeout)
				return exitStatus(nsbox.ExitTimeout)
			}
			if err == nil && *asJSON {
				err = printJSON(result)
			}
			if err != nil {
				return err
			}
			explain(result)
			return exitStatus(result.ExitCode)
		}
	},
}

var killCommand = command{
	name:    "kill",
	usage:   "[flags] BOX...",
	summary: "End sandboxes, or signal their commands",
	details: "Without --signal, nsbox returns once no process of the sandbox is left.",
	define: func(flags *pflag.FlagSet) func([]string) error {
		signal := syscall.SIGKILL
		flags.FuncP("signal", "s", "send `SIG`, such as TERM or 15, to the main command", func(text string) (err error) {
			signal, err = notation.ParseSignal(text)
			return err
		})
		job := jobFlag(flags)
		return func(args []string) error {
			ctx := context.Background()
			return eachSandbox(args, func(box *nsbox.Detached) error {
				switch {
				case *job != "":
					err := box.SignalJob(ctx, *job, signal)
					if err == nil && signal == syscall.SIGKILL {
						_, err = box.WaitJob(ctx, *job)
					}
					return err
				case signal == syscall.SIGKILL:
					return box.Kill(ctx)
				}
				return box.Signal(ctx, signal)
			})
		}
	},
}

var rmCommand = command{
	name:    "rm",
	usage:   "[-f] BOX...",
	summary: "Remove sandboxes that have ended",
	details: "The workspace on the host stays, with the logs in it. Changes under --overlay that\nwere not committed go.",
	define: func(flags *pflag.FlagSet) func([]string) error {
		force := flags.BoolP("force", "f", false, "kill those that still run")
		return func(args []string) error {
			ctx := context.Background()
			return eachSandbox(args, func(box *nsbox.Detached) error {
				if *force {
					return box.Destroy(ctx)
				}
				err := box.Remove(ctx)
				if errors.Is(err, nsbox.ErrRunning) {
					return fmt.Errorf("%w; kill it first, or use rm -f", err)
				}
				return err
			})
		}
	},
}

var logsCommand = command{
	name:    "logs",
	usage:   "[flags] BOX",
	summary: "Print the output of a sandbox's command",
	define: func(flags *pflag.FlagSet) func([]string) error {
		follow := flags.BoolP("follow", "f", false, "go on until the command has ended")
		job := jobFlag(flags)
		return func(args []string) error {
			box, err := oneSandbox(args)
			if err != nil {
				return err
			}
			if status := box.Recorded(); *job == "" && status.LogDir == "" && status.State != nsbox.StateStarting {
				warn("sandbox %s keeps no logs, as it has no command or was started with --no-log", box.ID())
			}
			return box.Logs(context.Background(), nsbox.LogOptions{Job: *job, Stdout: os.Stdout, Stderr: os.Stderr, Follow: *follow})
		}
	},
}

var restoreCommand = command{
	name:    "restore",
	summary: "After a crash or reboot, mark what died and start --auto-start sandboxes",
	details: `It prints a line for each sandbox that it adopted, marked as lost or started.
Secrets are never stored, so their values come from restore's own environment.`,
	define: func(*pflag.FlagSet) func([]string) error {
		return func(args []string) error {
			if len(args) > 0 {
				return errors.New("restore takes no arguments; it covers every sandbox")
			}
			report, err := nsbox.Restore(withProgress(context.Background()))
			var failure error
			for _, entry := range report {
				if entry.Err != nil {
					warn("restore %s: %v", entry.Sandbox.ID(), entry.Err)
					failure = exitStatus(nsbox.ExitFailure)
				} else {
					fmt.Println(strings.TrimSpace(fmt.Sprint(entry.Sandbox.ID(), " ", entry.Outcome, " ", entry.Sandbox.Name())))
				}
			}
			return cmp.Or(err, failure)
		}
	},
}
