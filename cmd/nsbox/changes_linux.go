package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"unicode"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/nsbox/nsbox/internal/notation"
	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/overlay"
	"github.com/nsbox/nsbox/pkg/snapshot"
)

func changeCommands() []command { return []command{diffCommand, commitCommand, snapshotCommand} }

var diffCommand = command{
	name:    "diff",
	usage:   "[flags] BOX",
	summary: "List what a sandbox changed in its --overlay workspace",
	define: func(flags *pflag.FlagSet) func([]string) error {
		asPatch := flags.BoolP("patch", "p", false, "print a patch in git's format")
		asJSON := flags.Bool("json", false, "print a JSON array of changes")
		return func(args []string) error {
			if *asPatch && *asJSON {
				return errors.New("give --patch or --json, not both")
			}
			box, err := oneSandbox(args)
			if err != nil {
				return err
			}
			warnOfTrouble(box)
			if *asPatch {
				return printPatch(box)
			}
			changes, err := box.Diff(context.Background())
			if err != nil {
				return err
			}
			if *asJSON {
				return printJSON(changes)
			}
			return printChanges(changes)
		}
	},
}

// warnOfTrouble keeps a restarted sandbox whose earlier writes are lost from passing for one that made none.
func warnOfTrouble(box *nsbox.Detached) {
	if status := box.Recorded(); status.Error != "" && status.Restarts > 0 {
		warn("%s", status.Error)
	}
}

func printChanges(changes []overlay.Change) error {
	out := bufio.NewWriter(os.Stdout)
	for _, change := range changes {
		fmt.Fprintln(out, change)
	}
	return out.Flush()
}

func printPatch(box *nsbox.Detached) error {
	if !term.IsTerminal(1) {
		return box.Patch(context.Background(), os.Stdout)
	}
	patch, writer := io.Pipe()
	go func() { writer.CloseWithError(box.Patch(context.Background(), writer)) }()
	return copyVisibly(os.Stdout, patch)
}

// copyVisibly escapes what would let a file hide its lines from a reviewer, or
// take over the terminal.
func copyVisibly(dst io.Writer, src io.Reader) error {
	in, out := bufio.NewReader(src), bufio.NewWriter(dst)
	for {
		r, _, err := in.ReadRune()
		switch {
		case errors.Is(err, io.EOF):
			return out.Flush()
		case err != nil:
			return errors.Join(err, out.Flush())
		case r == '\n' || r == '\t' || unicode.IsGraphic(r):
			_, _ = out.WriteRune(r) // Flush reports it.
		default:
			_, _ = out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
}

var commitCommand = command{
	name:    "commit",
	usage:   "[flags] BOX",
	summary: "Apply a sandbox's changes to the host directory",
	details: `It lists what it applied. If the host changed one of the same files meanwhile,
nothing is applied. After an interruption, run it again.`,
	define: func(flags *pflag.FlagSet) func([]string) error {
		var options overlay.CommitOptions
		flags.BoolVar(&options.Git, "git", false, "also apply git hooks and configuration, which git will run on the host")
		flags.BoolVar(&options.Force, "force", false, "overwrite what the host changed meanwhile")
		asJSON := flags.Bool("json", false, "print what was applied and what was left out as JSON")
		return func(args []string) error {
			box, err := oneSandbox(args)
			if err != nil {
				return err
			}
			ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
			defer stop()
			warnOfTrouble(box)
			report, err := box.Commit(ctx, options)
			if _, ok := errors.AsType[*overlay.ConflictError](err); ok {
				return fmt.Errorf("nothing was applied; %w; --force overwrites that", err)
			} else if err != nil && len(report.Applied) > 0 {
				return fmt.Errorf("stopped after %d changes: %w; commit again to finish", len(report.Applied), err)
			} else if err != nil {
				return err
			}
			if *asJSON {
				return printJSON(report)
			}
			defer explainHeld(report.Held)
			return printChanges(report.Applied)
		}
	},
}

func explainHeld(held []overlay.Change) {
	git := false
	for _, change := range held {
		warn("%v", change)
		git = git || change.Held == overlay.HoldGit
	}
	if git {
		warn("git on the host would act on those by itself; read them with diff -p, and apply them with commit --git")
	}
}

var snapshotCommand = command{
	name:    "snapshot",
	usage:   "BOX NAME | --list [--json] | --rm NAME...",
	summary: "Keep a sandbox's files for --from, or list or remove snapshots",
	details: "A snapshot holds the workspace, the home directory and, with --image, the root.",
	define: func(flags *pflag.FlagSet) func([]string) error {
		list := flags.BoolP("list", "l", false, "list the snapshots")
		remove := flags.Bool("rm", false, "remove the named snapshots")
		asJSON := flags.Bool("json", false, "print JSON")
		return func(args []string) (err error) {
			switch {
			case *list && !*remove && len(args) == 0:
				return listSnapshots(*asJSON)
			case *remove && !*list && len(args) > 0:
				for _, name := range args {
					err = errors.Join(err, snapshot.Remove(name))
				}
				return err
			case *list || *remove || len(args) != 2:
				return errors.New("use one of: nsbox snapshot BOX NAME, nsbox snapshot --list, nsbox snapshot --rm NAME")
			}
			box, err := nsbox.Fetch(args[0])
			if err != nil {
				return err
			}
			ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
			defer stop()
			info, err := box.Snapshot(ctx, args[1])
			if err == nil && *asJSON {
				return printJSON(info)
			}
			return err
		}
	},
}

func listSnapshots(asJSON bool) error {
	infos, err := snapshot.List()
	if err != nil {
		return err
	}
	if asJSON {
		return printJSON(infos)
	}
	var table table
	table.add("NAME", "SIZE", "AGE", "IMAGE")
	for _, info := range infos {
		table.add(info.Name, notation.Size(info.Size), age(info.Created), info.Image)
	}
	return table.print()
}
