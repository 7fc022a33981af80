// Command nsbox runs code that nobody trusts in a sandbox.
//
// It lives too briefly to follow changes of its CPU quota.
//
//go:debug updatemaxprocs=0
package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// A command is one of nsbox's subcommands.
type command struct {
	name    string
	usage   string // what follows the name
	summary string
	details string // more help, with examples

	// define adds the command's flags, and returns what runs after they are parsed.
	define func(flags *pflag.FlagSet) func(args []string) error

	// flagsFirst leaves all from the first argument on as it is, for a command line to run.
	flagsFirst bool

	// external says that nsboxd is the command, and takes all its arguments.
	external bool
}

// commands lists them in the order of the help.
func commands() []command {
	return slices.Concat([]command{
		runCommand,
		startCommand, execCommand, psCommand, statusCommand, waitCommand, killCommand, rmCommand, logsCommand, cpCommand, restoreCommand,
	}, changeCommands(), []command{
		{name: "serve", summary: "Serve the HTTP API", external: true},
		{name: "mcp", summary: "Serve one sandbox to an agent over MCP", external: true},
		{name: "image", summary: "Pull, import, list and remove OCI images", external: true},

		doctorCommand,
		completionCommand(),
		versionCommand,
	})
}

func main() {
	err := dispatch(os.Args[1:])
	var status exitStatus
	if errors.As(err, &status) {
		os.Exit(int(status))
	}
	if err != nil {
		warn("%v", err)
	}
	os.Exit(nsbox.ExitCode(err))
}

// An exitStatus ends nsbox with that code and no message.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

// warn writes one line to stderr.
func warn(format string, args ...any) {
	fmt.Fprintln(os.Stderr, "nsbox:", strings.ReplaceAll(fmt.Sprintf(format, args...), "\n", "; "))
}

func dispatch(args []string) error {
	if len(args) == 0 {
		printOverview(os.Stderr)
		return exitStatus(nsbox.ExitFailure)
	}
	name, args := args[0], args[1:]
	switch name {
	case "--version":
		name = "version"
	case "help", "--help", "-h":
		if len(args) == 0 {
			printOverview(os.Stdout)
			return nil
		}
		name, args = args[0], []string{"--help"}
	}
	all := commands()
	i := slices.IndexFunc(all, func(c command) bool { return c.name == name })
	if i < 0 {
		return fmt.Errorf("unknown command %q; to run a program, use: nsbox run -- CMD; see nsbox --help", name)
	}
	return all[i].execute(args)
}

func (c command) flags() (*pflag.FlagSet, func([]string) error) {
	flags := pflag.NewFlagSet(c.name, pflag.ContinueOnError)
	flags.SortFlags = false
	flags.SetInterspersed(!c.flagsFirst)
	flags.Usage = func() {}
	if c.external {
		return flags, nil
	}
	return flags, c.define(flags)
}

func (c command) execute(args []string) error {
	if c.external {
		return executeDaemon(c.name, args)
	}
	flags, run := c.flags()
	err := flags.Parse(args)
	if errors.Is(err, pflag.ErrHelp) {
		c.printHelp(flags)
		return nil
	}
	if err != nil {
		return flagError(flags, err)
	}
	return run(flags.Args())
}
