// Nsboxd holds the parts of nsbox that would slow every start if they were
// linked into it. Nsbox executes it for those commands.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/pflag"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/secret"
)

type command struct {
	name, summary string

	// run's context ends on SIGINT or SIGTERM.
	run func(ctx context.Context, args []string) error
}

var commands = []command{
	{"serve", "Serve the HTTP API", runServe},
	{"mcp", "Serve one sandbox to an agent over MCP", runMCP},
	{"image", "Pull, import, list and remove OCI images", runImage},
	{secret.ChildCommand, "", runSecretProxy},
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the process.
	if err := dispatch(ctx, "nsbox", commands, os.Args[1:]); err != nil && !errors.Is(err, pflag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "nsbox:", strings.ReplaceAll(err.Error(), "\n", "; "))
		os.Exit(nsbox.ExitFailure)
	}
}

// dispatch runs the command of a table that the first argument names.
func dispatch(ctx context.Context, prefix string, table []command, args []string) error {
	usage := func(out io.Writer) {
		fmt.Fprintf(out, "Usage: %s COMMAND [flags]\n\n", prefix)
		for _, c := range table {
			if c.summary != "" { // else only nsbox calls it
				fmt.Fprintf(out, "  %-8s %s\n", c.name, c.summary)
			}
		}
	}
	if len(args) == 0 {
		usage(os.Stderr)
		return errors.New("no command given")
	}
	if args[0] == "help" || args[0] == "-h" || args[0] == "--help" {
		usage(os.Stdout)
		return nil
	}
	for _, c := range table {
		if c.name == args[0] {
			return c.run(ctx, args[1:])
		}
	}
	return fmt.Errorf("unknown command %q; see %s --help", args[0], prefix)
}

// newFlags returns the flags of the command that synopsis shows after "nsbox".
func newFlags(synopsis string) *pflag.FlagSet {
	flags := pflag.NewFlagSet(synopsis, pflag.ContinueOnError)
	flags.SortFlags = false
	flags.Usage = func() { fmt.Printf("Usage: nsbox %s\n\n%s", synopsis, flags.FlagUsages()) }
	return flags
}

// parse parses flags and checks the number of other arguments.
func parse(flags *pflag.FlagSet, args []string, least, most int) error {
	if err := flags.Parse(args); err != nil {
		return err
	}
	if flags.NArg() < least || flags.NArg() > most {
		return fmt.Errorf("usage: nsbox %s", flags.Name())
	}
	return nil
}
