//go:build linux

package main

import (
	"bytes"
	"errors"
	"fmt"
	"os/exec"
	"time"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

func init() {
	register(Suite{Name: "venv", Run: benchVenv})
	register(Suite{Name: "warm", Run: benchWarm})
}

func systemRuntime(language string) nsbox.Config {
	return nsbox.Config{Runtime: nsbox.Runtime{Language: language, Version: "system"}}
}

// benchVenv times sandboxes that differ only in their runtime. A venv's size does
// not matter once it is built, so this one is empty.
func benchVenv(b *Bench) error {
	project, err := b.TempDir()
	if err != nil {
		return err
	}
	start := func(runtime nsbox.Runtime) (float64, error) {
		began := time.Now()
		err := nsbox.Command(b.Context, nsbox.Config{ProjectDir: project, Runtime: runtime}, "/bin/true").Run()
		return float64(time.Since(began)) / float64(time.Millisecond), err
	}
	added := func(runtime nsbox.Runtime) func() (float64, error) {
		turn := 0
		return func() (float64, error) {
			var times [2]float64
			var errs [2]error
			turn++
			for i := range 2 { // the second pays for the first's teardown, so they take turns
				which := (i + turn) % 2
				times[which], errs[which] = start([]nsbox.Runtime{{}, runtime}[which])
			}
			return times[1] - times[0], errors.Join(errs[:]...)
		}
	}
	return b.Compare(Comparison{Title: "Time that a runtime adds to a cold start", Cases: []Case{
		{Name: "the system's Python", Measure: added(nsbox.Runtime{Language: "python", Version: "system"})},
		{Name: "the system's Python and a cached venv", Target: Target{AtMost: 1},
			Measure: added(nsbox.Runtime{Language: "python", Version: "system", Venv: "bench"})},
		{Name: "the first Python on PATH and a cached venv", Measure: added(nsbox.Runtime{Language: "python", Venv: "bench"})},
	}})
}

const groupBy = `import pandas as pd
frame = pd.DataFrame({"city": ["a", "b", "a", "c"], "sales": [1, 2, 3, 4]})
print(frame.groupby("city")["sales"].sum().to_dict())`

func benchWarm(b *Bench) error {
	const python, node = "/usr/bin/python3", "node"
	quarter := Target{Baseline: BareName, AtMost: 0.25}
	// Debian reaches its BLAS through links in /etc.
	confined := []string{"--ro-bind-try", "/etc/alternatives", "/etc/alternatives", python, "-c", groupBy}
	for _, each := range []struct {
		title, language, code string
		preload               []string
		rounds                int
		peers                 []Case
		target                Target
	}{
		{"Python printing one line", "python", "print(1)", nil, 100, []Case{Bare(python, "-c", "print(1)")}, quarter},
		{"Node printing one line", "node", "console.log(1)", nil, 60, []Case{Bare(node, "-e", "console.log(1)")}, quarter},
		{"A small pandas group-by", "python", groupBy, []string{"pandas"}, 20, []Case{Bubblewrap(confined...)},
			Target{Baseline: BubblewrapName, AtMost: 0.033}},
	} {
		warm := Case{Name: "nsbox, warm", Unavailable: "pandas is not installed", Target: each.target}
		if each.preload != nil && exec.Command(python, "-c", "import pandas").Run() != nil {
			each.peers = nil
		} else {
			var err error
			if warm, err = b.warmCase(each.language, each.code, each.preload); err != nil {
				return err
			}
			warm.Target = each.target
		}
		err := b.Compare(Comparison{Title: each.title + ", warm", Rounds: each.rounds, Idle: true, Cases: append(each.peers, warm)})
		if err != nil {
			return err
		}
	}
	return nil
}

// warmCase times a program from taking its sandbox until it has exited and the
// sandbox is closed.
func (b *Bench) warmCase(language, code string, preload []string) (Case, error) {
	const size = 2
	pool, err := nsbox.NewPool(b.Context, systemRuntime(language), nsbox.PoolOptions{Size: size, Warm: true, Preload: preload})
	if err != nil {
		return Case{}, err
	}
	b.Cleanup(func() { _ = pool.Close() })
	// The refill must not slow the peer that is sampled next.
	settle := func() error {
		for stats := pool.Stats(); (stats.Ready < size || stats.Active > 0) && b.Context.Err() == nil; stats = pool.Stats() {
			time.Sleep(time.Millisecond)
		}
		return nil
	}
	return Case{Name: "nsbox, warm", Before: settle, After: settle, Run: func() error {
		cmd := pool.Program(b.Context, nsbox.Program{Code: code})
		output, err := cmd.CombinedOutput()
		if err != nil || !cmd.Warm() || !bytes.Contains(output, []byte("\n")) {
			return errors.Join(fmt.Errorf("warm: %t, output: %q", cmd.Warm(), output), err)
		}
		return nil
	}}, nil
}
