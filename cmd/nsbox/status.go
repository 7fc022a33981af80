package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/spf13/pflag"

	"github.com/nsbox/nsbox/internal/notation"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

var psCommand = command{
	name:    "ps",
	usage:   "[flags]",
	summary: "List detached sandboxes",
	define: func(flags *pflag.FlagSet) func([]string) error {
		all := flags.BoolP("all", "a", false, "include those that have ended")
		name := flags.String("name", "", "list only those called `NAME`")
		quiet := flags.BoolP("quiet", "q", false, "print only ids")
		asJSON := flags.Bool("json", false, "print a JSON array of statuses")
		return func(args []string) error {
			// An unset shell variable must not select every sandbox.
			if len(args) > 0 || flags.Changed("name") && *name == "" {
				return errors.New("to choose sandboxes, give --name NAME; for one, use nsbox status BOX")
			}
			found, err := nsbox.Query(*name)
			if err != nil {
				return err
			}
			statuses := make([]nsbox.Status, 0, len(found))
			for _, box := range found {
				if status := box.Recorded(); *all || status.State.Live() || status.State == nsbox.StateUnknown {
					statuses = append(statuses, status)
				}
			}
			if *asJSON {
				return printJSON(statuses)
			}
			var table table
			if !*quiet {
				table.add("ID", "NAME", "STATE", "AGE", "COMMAND")
			}
			for _, s := range statuses {
				if *quiet {
					table.add(s.ID)
				} else {
					table.add(s.ID, s.Name, describeState(s), age(s.Created), commandLine(s.Command))
				}
			}
			return table.print()
		}
	},
}

var statusCommand = command{
	name:    "status",
	usage:   "[--json] BOX",
	summary: "Show a sandbox's state, limits, usage, jobs and result",
	define: func(flags *pflag.FlagSet) func([]string) error {
		asJSON := flags.Bool("json", false, "print it as JSON")
		return func(args []string) error {
			box, err := oneSandbox(args)
			if err != nil {
				return err
			}
			status, err := box.Status(context.Background())
			if err != nil {
				return err
			}
			jobs, err := box.Jobs()
			if err != nil {
				return err
			}
			if *asJSON {
				return printJSON(struct {
					nsbox.Status
					Jobs []nsbox.Job `json:"jobs,omitempty"`
				}{status, jobs})
			}
			return printStatus(status, jobs)
		}
	},
}

func printJSON(value any) error {
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

func printStatus(s nsbox.Status, jobs []nsbox.Job) error {
	var table table
	line := func(label, text string) {
		if text != "" {
			table.add(label+":", text)
		}
	}
	line("id", s.ID)
	line("name", s.Name)
	line("state", describeState(s))
	line("error", s.Error)
	line("command", commandLine(s.Command))
	if !s.Created.IsZero() {
		line("created", s.Created.Local().Format(time.DateTime)+", "+age(s.Created)+" ago")
	}
	if s.AutoStart {
		line("auto-start", fmt.Sprintf("yes, restarts so far: %d", s.Restarts))
	}
	line("workspace", s.ProjectDir)
	line("logs", s.LogDir)
	for _, address := range s.Listening {
		line("listening", address.String())
	}
	line("limits", describeLimits(s.Limits))
	line("enforced", strings.Join(s.Enforced, ", "))
	if u := s.Usage; u != nil {
		line("usage", fmt.Sprintf("cpu %v, memory %s, peak %s, pids %d", rounded(u.CPU), notation.Size(u.Memory), notation.Size(u.PeakMemory), u.Pids))
	}
	if r := s.Result; r != nil && r.Reason != nsbox.ReasonLost {
		line("result", fmt.Sprintf("%v; wall %v, cpu %v, peak %s", r, rounded(r.Wall), rounded(r.CPU), notation.Size(r.PeakMemory)))
	}
	for _, job := range jobs {
		line("job", job.ID+"  "+describeState(nsbox.Status{State: job.State, Result: job.Result})+"  "+commandLine(job.Command))
	}
	return table.print()
}

func describeState(s nsbox.Status) string {
	switch {
	case s.State != nsbox.StateEnded || s.Result == nil:
		return string(s.State)
	case s.EndedBy == nsbox.EndedByIdle:
		return "expired"
	case s.EndedBy == nsbox.EndedByShutdown:
		return "shut down"
	}
	return fmt.Sprintf("%s (%d)", s.Result.Reason, s.Result.ExitCode)
}

func describeLimits(l nsbox.StatusLimits) string {
	var parts []string
	add := func(name string, set bool, value any) {
		if set {
			parts = append(parts, fmt.Sprint(name, " ", value))
		}
	}
	add("cpu", l.CPU > 0, l.CPU)
	add("memory", l.Memory > 0, notation.Size(l.Memory))
	add("swap", l.Swap > 0, notation.Size(l.Swap))
	add("tmp", l.Tmp > 0, notation.Size(l.Tmp))
	add("shm", l.Shm > 0, notation.Size(l.Shm))
	add("disk", l.Disk > 0, notation.Size(l.Disk))
	add("pids", l.Pids > 0, l.Pids)
	add("timeout", l.Timeout > 0, l.Timeout)
	add("cpu-time", l.CPUTime > 0, l.CPUTime)
	add("max-output", l.Output > 0, notation.Size(l.Output))
	add("idle-timeout", l.IdleTimeout > 0, l.IdleTimeout)
	return strings.Join(parts, ", ")
}

func rounded(d nsbox.Duration) time.Duration { return time.Duration(d).Round(time.Millisecond) }

func age(since time.Time) string {
	const day = 24 * time.Hour
	switch d := max(time.Since(since), 0); {
	case since.IsZero():
		return ""
	case d >= 2*day:
		return fmt.Sprintf("%dd", d/day)
	case d >= 2*time.Hour:
		return fmt.Sprintf("%dh", d/time.Hour)
	case d >= 2*time.Minute:
		return fmt.Sprintf("%dm", d/time.Minute)
	default:
		return fmt.Sprintf("%ds", d/time.Second)
	}
}

func commandLine(args []string) string {
	const width = 60
	var words []string
	for _, arg := range args[:min(len(args), width)] {
		if arg == "" || strings.ContainsFunc(arg, unicode.IsSpace) {
			arg = fmt.Sprintf("%.*q", width, arg)
		}
		words = append(words, arg)
	}
	line := strings.Join(words, " ")
	if short := fmt.Sprintf("%.*s", width, line); short != line {
		return short + "..."
	}
	return line
}

// A table holds rows of text that may come from anyone.
type table [][]string

func (t *table) add(cells ...string) { *t = append(*t, slices.Clone(cells)) }

func (t table) print() error {
	buffered := bufio.NewWriter(os.Stdout)
	aligned := tabwriter.NewWriter(buffered, 0, 0, 2, ' ', 0)
	for _, row := range t {
		for i, cell := range row {
			row[i] = plainText(cell)
		}
		_, _ = fmt.Fprintln(aligned, strings.Join(row, "\t"))
	}
	return errors.Join(aligned.Flush(), buffered.Flush())
}

// plainText replaces what a terminal would act on.
func plainText(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsGraphic(r) {
			return r
		}
		return unicode.ReplacementChar
	}, text)
}
