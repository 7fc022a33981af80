//go:build linux

package main

import (
	"os"
	"os/exec"
	"path/filepath"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

func init() { register(Suite{Name: "overhead", Run: benchOverhead}) }

// benchOverhead times real programs in a host directory, with and without a sandbox.
func benchOverhead(b *Bench) error {
	dir, err := b.TempDir()
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(dir, "probe.c"), []byte(netprobeSource), 0o644); err != nil {
		return err
	}
	for _, work := range [][2]string{
		{"Compiling and linking a C program ten times", "for i in 0 1 2 3 4 5 6 7 8 9; do cc -O2 -o probe probe.c; done"},
		{"Copying, byte-compiling and deleting Python's library", `cp -r "$(dirname "$(/usr/bin/python3 -c 'import os; print(os.__file__)')")" lib &&
			/usr/bin/python3 -m compileall -qqf -x '/test/|/tests/' lib; rm -r lib`},
	} {
		bare := func() error {
			cmd := exec.CommandContext(b.Context, "sh", "-c", work[1])
			cmd.Dir, cmd.Env = dir, []string{"PATH=/usr/local/bin:/usr/bin:/bin", "LANG=C.UTF-8"}
			return cmd.Run()
		}
		confined := func() error {
			return nsbox.Command(b.Context, nsbox.Config{ProjectDir: dir}, "sh", "-c", work[1]).Run()
		}
		err := b.Compare(Comparison{Title: work[0], Rounds: 9, Cases: []Case{
			{Name: BareName, Run: bare},
			{Name: "nsbox package", Run: confined, Target: Target{Baseline: BareName, AtMost: 1.03}},
		}})
		if err != nil {
			return err
		}
	}
	return nil
}
