package main

import (
	"cmp"
	"context"
	"errors"
	"os"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/spf13/pflag"

	"github.com/nsbox/nsbox/internal/mcptools"
	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/python"
)

func runMCP(ctx context.Context, args []string) error {
	flags := newFlags("mcp [flags]")
	existing := flags.String("sandbox", "", "use `BOX`, from nsbox start, in place of a new sandbox")
	configFlags := config.NewFlags(flags)
	if err := parse(flags, args, 0, 0); err != nil {
		return err
	}
	cfg, timeout, err := readCeiling(configFlags)
	if err = errors.Join(err, useLeanInit()); err != nil {
		return err
	}
	var box *nsbox.Sandbox
	switch {
	case *existing != "":
		box, err = connect(ctx, *existing, flags)
	case cfg.Overlay:
		err = errors.New("an overlay's changes would end with this process; run nsbox start --overlay --name NAME, then nsbox mcp --sandbox NAME")
	default:
		box, err = nsbox.New(nsbox.WithBuildLog(ctx, os.Stderr), cfg)
	}
	if err != nil {
		return err
	}
	defer box.Close()

	target := mcptools.Target{Box: box, RunCell: python.New(box).Run}
	err = mcptools.NewServer(mcptools.Options{
		Config:  new(box.Config()),
		Timeout: cmp.Or(cfg.Limits.Timeout, timeout),
		Use: func(call context.Context, _ *mcp.CallToolRequest, use func(context.Context, mcptools.Target) error) error {
			call, cancel := context.WithCancel(call)
			defer cancel()
			defer context.AfterFunc(ctx, cancel)()
			return use(call, target)
		},
	}).Run(ctx, mcptools.Stdio())
	if ctx.Err() != nil {
		return nil
	}
	return err
}

func connect(ctx context.Context, reference string, flags *pflag.FlagSet) (_ *nsbox.Sandbox, err error) {
	flags.Visit(func(flag *pflag.Flag) {
		if flag.Name != "sandbox" && flag.Name != "timeout" {
			err = errors.New("--" + flag.Name + " cannot change a sandbox that exists; give it to nsbox start")
		}
	})
	if err != nil {
		return nil, err
	}
	detached, err := nsbox.Fetch(reference)
	if err != nil {
		return nil, err
	}
	return detached.Connect(ctx)
}
