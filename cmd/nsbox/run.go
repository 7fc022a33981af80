package main

import (
	"context"
	"errors"

	"github.com/spf13/pflag"

	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

var runCommand = command{
	name:       "run",
	usage:      "[flags] [--] CMD [ARG...]",
	summary:    "Run one command in a fresh sandbox",
	flagsFirst: true,
	details: `The command sees the host's system directories read-only, an empty workspace and
no network. nsbox exits with the command's code, 128+N after signal N, 124 after
a time limit, 125 if nsbox itself failed, 126 if the command is not executable
and 127 if it is not found.

Examples:
  nsbox run -- python3 -c 'print(6*7)'
  nsbox run -w . --memory 256M --cpu 0.5 --timeout 30s -- make test
  nsbox run --ro ./data:/data --result result.json -- wc -l /data/input.csv
  nsbox run --allow api.example.org:443 -- curl https://api.example.org
  nsbox run -t -- bash`,
	define: func(flags *pflag.FlagSet) func([]string) error {
		settings := config.NewFlags(flags)
		foreground := newForeground(flags)
		return func(args []string) error {
			cfg, err := settings.Config(args)
			if err != nil {
				return err
			}
			if cfg.StartCmd == "" && len(cfg.StartArgs) == 0 && cfg.Runtime.Language == "" && cfg.Image == "" && cfg.From == "" {
				return errors.New("no command to run; for example: nsbox run -- python3 -c 'print(6*7)'")
			}
			return foreground.run(cfg, func(ctx context.Context) *nsbox.Cmd {
				cmd := nsbox.Command(ctx, cfg, "")
				cmd.KeepChanges = true
				return cmd
			})
		}
	},
}
