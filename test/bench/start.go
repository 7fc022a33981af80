//go:build linux

package main

import (
	"slices"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

func init() { register(Suite{Name: "start", Run: benchStart}) }

// benchStart times one command in a fresh sandbox, from before its creation to
// after its end, with limits and seccomp on.
func benchStart(b *Bench) error {
	flags := []string{b.Binary("nsbox"), "run", "--memory", "256M", "--cpu", "2", "--pids", "1024", "--"}
	for _, work := range []struct {
		title           string
		args            []string
		rounds          int
		cli, viaPackage float64
	}{
		{"/bin/true", []string{"/bin/true"}, 200, 1.2, 0.8},
		{"Python printing a line", []string{"/usr/bin/python3", "-c", "print(1)"}, 60, 1.5, 1},
		{"Node printing a line", []string{"/usr/bin/node", "-e", "console.log(1)"}, 40, 1.5, 1},
	} {
		viaPackage := Case{
			Name:   "nsbox package",
			Run:    func() error { return nsbox.Command(b.Context, limited, work.args[0], work.args[1:]...).Run() },
			Target: Target{Baseline: BubblewrapName, AtMost: work.viaPackage},
		}
		err := b.Compare(Comparison{
			Title: "Cold start, " + work.title, Rounds: work.rounds, Idle: true, Chart: len(work.args) == 1,
			Cases: []Case{
				Bare(work.args...),
				viaPackage,
				b.withLeanInit(viaPackage),
				{
					Name:   "nsbox run",
					Run:    Command(slices.Concat(flags, work.args)...),
					Target: Target{Baseline: BubblewrapName, AtMost: work.cli},
				},
				Bubblewrap(work.args...),
				b.Crun(work.args...),
			},
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// withLeanInit returns c with nsbox as init, in place of this large program with its C library.
func (b *Bench) withLeanInit(c Case) Case {
	c.Name += ", lean init"
	c.Before = func() error { return nsbox.SetInitProgram(b.Binary("nsbox")) }
	c.After = func() error { return nsbox.SetInitProgram("/proc/self/exe") }
	return c
}
