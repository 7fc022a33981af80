package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

var startCommand = command{
	name:       "start",
	usage:      "[flags] [--] [CMD [ARG...]]",
	summary:    "Start a detached sandbox and print its id",
	flagsFirst: true,
	details: `The sandbox ends with its command. Without one it idles until it is killed.

Examples:
  nsbox start --name chat -w ./work --idle-timeout 30m
  nsbox start --name web --listen 8000 --auto-start -- python3 -m http.server`,
	define: func(flags *pflag.FlagSet) func([]string) error {
		settings := config.NewFlags(flags)
		return func(args []string) error {
			cfg, err := settings.Config(args)
			if err != nil {
				return err
			}
			box, err := nsbox.Start(withProgress(context.Background()), cfg)
			if err != nil {
				return err
			}
			if trouble := box.Recorded().Error; trouble != "" {
				warn("%s", trouble)
			}
			_, err = fmt.Println(box.ID())
			return err
		}
	},
}

var execCommand = command{
	name:       "exec",
	usage:      "[flags] BOX [--] CMD [ARG...]",
	summary:    "Run a command in a detached sandbox",
	flagsFirst: true,
	details: `BOX is an id, a unique prefix of one, or a name. Streams, signals and exit codes
are those of nsbox run. A limit ends the command's whole tree and spares the
sandbox, whose own limits it can only tighten.

Examples:
  nsbox exec chat -- pip list
  nsbox exec --workdir src -e CI=1 --timeout 1m chat -- make test
  nsbox exec -d chat -- npm run dev`,
	define: func(flags *pflag.FlagSet) func([]string) error {
		var spec nsbox.JobSpec
		flags.StringVar(&spec.Dir, "workdir", "", "run in `DIR`, absolute or relative to the sandbox's")
		flags.FuncP("env", "e", "set a variable as `KEY=VALUE`; KEY alone passes the host's", func(text string) error {
			name, value, err := config.ParseEnv(text)
			spec.Env = append(spec.Env, name+"="+value)
			return err
		})
		durationFlag(flags, &spec.Timeout, "timeout", "wall `TIME` of the command's whole process tree")
		durationFlag(flags, &spec.CPUTime, "cpu-time", "CPU `TIME` of the command's whole process tree")
		flags.Func("max-output", "`SIZE` of stdout plus stderr", func(text string) (err error) {
			spec.MaxOutput, err = config.ParseSize(text)
			return err
		})
		foreground := newForeground(flags)
		detach := flags.BoolP("detach", "d", false, "run it as a job, with no input, and print its id for logs, wait and kill --job")
		return func(args []string) error {
			if len(args) > 1 && strings.HasPrefix(args[1], "-") { // more flags, or --
				if err := flags.Parse(args[1:]); err != nil {
					return flagError(flags, err)
				}
				args = append([]string{args[0]}, flags.Args()...)
			}
			if len(args) < 2 {
				return errors.New("name a sandbox and a command; for example: nsbox exec BOX -- ls")
			}
			if *detach && (foreground.terminal || foreground.resultPath != "") {
				return errors.New("--detach goes with neither --tty nor --result; use nsbox wait --job for the result")
			}
			if spec.Args = args[1:]; *detach {
				return explainEnded(args[0], startJob(args[0], spec))
			}
			var cfg nsbox.Config
			if foreground.resultPath != "" {
				var err error
				if cfg, err = configOf(args[0]); err != nil {
					return err
				}
			}
			return explainEnded(args[0], foreground.run(cfg, func(ctx context.Context) *nsbox.Cmd {
				cmd := nsbox.Exec(ctx, args[0], args[1], args[2:]...)
				cmd.Env, cmd.Dir = spec.Env, spec.Dir
				cmd.Timeout, cmd.CPUTime, cmd.MaxOutput = spec.Timeout, spec.CPUTime, spec.MaxOutput
				return cmd
			}))
		}
	},
}

func durationFlag(flags *pflag.FlagSet, value *time.Duration, name, usage string) {
	flags.Func(name, usage, func(text string) (err error) {
		*value, err = config.ParseDuration(text)
		return err
	})
}

func startJob(reference string, spec nsbox.JobSpec) error {
	box, err := nsbox.Fetch(reference)
	if err != nil {
		return err
	}
	job, err := box.StartJob(context.Background(), spec)
	if err != nil {
		return err
	}
	_, err = fmt.Println(job.ID)
	return err
}

// explainEnded says how a sandbox ended, if that is what err is about.
func explainEnded(reference string, err error) error {
	if !errors.Is(err, nsbox.ErrClosed) {
		return err
	}
	if box, fetchErr := nsbox.Fetch(reference); fetchErr == nil && box.Recorded().Result != nil {
		return fmt.Errorf("sandbox %s is not running: %s", box.ID(), describeState(box.Recorded()))
	}
	return err
}
