//go:build linux

package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

func init() {
	register(Suite{Name: "exec", Run: benchExec})
	register(Suite{Name: "cp", Run: benchCopy})
	register(Suite{Name: "ps", Run: benchListing})
}

// startIdle starts a detached sandbox through the CLI, which the suite's end removes.
func startIdle(b *Bench, name string, flags ...string) (*nsbox.Detached, error) {
	if err := Command(append([]string{b.Binary("nsbox"), "start", "--name", name}, flags...)...)(); err != nil {
		return nil, err
	}
	d, err := nsbox.Fetch(name)
	if err == nil {
		b.Cleanup(func() { _ = errors.Join(d.Kill(context.Background()), d.Remove(context.Background())) })
	}
	return d, err
}

func benchExec(b *Bench) error {
	d, err := startIdle(b, "exec")
	if err != nil {
		return err
	}
	box, err := d.Connect(b.Context)
	if err != nil {
		return err
	}
	defer box.Close()
	const plain = "os/exec"
	err = b.Compare(Comparison{Title: "/bin/true in a live sandbox", Idle: true, Cases: []Case{
		{Name: plain, Run: func() error { return exec.Command("/bin/true").Run() }},
		{
			Name:   "nsbox package",
			Run:    func() error { return box.Command(b.Context, "/bin/true").Run() },
			Target: Target{Baseline: plain, AtMost: 2},
		},
		{
			Name: "nsbox package, connecting each time",
			Run: func() error {
				box, err := d.Connect(b.Context)
				if err != nil {
					return err
				}
				return errors.Join(box.Command(b.Context, "/bin/true").Run(), box.Close())
			},
		},
		{Name: "nsbox exec", Run: Command(b.Binary("nsbox"), "exec", "exec", "/bin/true"), Target: Target{Baseline: BubblewrapName, AtMost: 0.75}},
		Bubblewrap("/bin/true"),
	}})
	if err != nil {
		return err
	}
	return b.Compare(Comparison{Title: "Starting a detached sandbox", Rounds: 100, Cases: []Case{
		{Name: "nsbox start", Run: Command(b.Binary("nsbox"), "start", "--name", "brief"), After: Command(b.Binary("nsbox"), "rm", "-f", "brief")},
		Bubblewrap("/bin/true"),
	}})
}

func benchCopy(b *Bench) error {
	dir, err := b.TempDir()
	if err != nil {
		return err
	}
	// On a tmpfs, as the sandbox's side is, so that cp does the same work.
	shared, err := os.MkdirTemp("/dev/shm", "nsbox-bench-")
	if err != nil {
		return err
	}
	b.Cleanup(func() { _ = errors.Join(os.RemoveAll(dir), os.RemoveAll(shared)) })
	size := int64(b.Scale(1024)) << 20
	source, copied := filepath.Join(dir, "source"), filepath.Join(dir, "copy")
	if err := writeRandom(source, size); err != nil {
		return err
	}
	if _, err := startIdle(b, "cp", "--rw", shared+":/shared"); err != nil {
		return err
	}
	removing := func(path string) func() error { return func() error { return os.Remove(path) } }
	compare := func(direction string, plain, ours []string, made string) error {
		return b.Compare(Comparison{Title: fmt.Sprintf("Copying %d MiB %s", size>>20, direction), Rounds: 5, Cases: []Case{
			{Name: "cp", Run: Command(append([]string{"cp"}, plain...)...), After: removing(made)},
			{Name: "nsbox cp", Run: Command(append([]string{b.Binary("nsbox"), "cp"}, ours...)...), After: removing(made), Target: Target{Baseline: "cp", AtMost: 2}},
		}})
	}
	if err := compare("in", []string{source, shared + "/file"}, []string{source, "cp:/shared/file"}, shared+"/file"); err != nil {
		return err
	}
	peak, err := peakOf(exec.Command(b.Binary("nsbox"), "cp", source, "cp:/shared/file"))
	if err != nil {
		return err
	}
	if err := compare("out", []string{shared + "/file", copied}, []string{"cp:/shared/file", copied}, copied); err != nil {
		return err
	}
	return b.Figures("Memory of a copy", Figure{Name: "nsbox cp, peak resident", Value: peak, Unit: "MiB", Target: Target{AtMost: 32}})
}

func writeRandom(path string, size int64) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	_, err = io.CopyN(file, rand.Reader, size)
	return errors.Join(err, file.Sync(), file.Close())
}

// peakOf polls for a process's peak in MiB. Its rusage would count ours too.
func peakOf(cmd *exec.Cmd) (peak float64, err error) {
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	for ; ; time.Sleep(time.Millisecond) {
		status, _ := os.ReadFile(fmt.Sprint("/proc/", cmd.Process.Pid, "/status"))
		_, rest, alive := strings.Cut(string(status), "VmHWM:")
		if !alive {
			return peak, cmd.Wait()
		}
		kib, _ := strconv.ParseFloat(strings.Fields(rest)[0], 64)
		peak = kib / 1024
	}
}

// benchListing makes most of its sandboxes end, since all alive would need
// gigabytes. A live one costs ps one more look, at its lock.
func benchListing(b *Bench) error {
	total, live := b.Scale(1000), b.Scale(200)
	for i := range total {
		var command []string
		if i >= live {
			command = []string{"/bin/true"}
		}
		if _, err := startIdle(b, "box-"+strconv.Itoa(i), command...); err != nil {
			return err
		}
	}
	program := b.Binary("nsbox")
	return b.Compare(Comparison{Title: fmt.Sprintf("%d detached sandboxes, %d of them live", total, live), Rounds: 30, Cases: []Case{
		{Name: "nsbox ps -a", Run: Command(program, "ps", "-a"), Target: Target{AtMost: 100}},
		{Name: "nsbox ps -a --json", Run: Command(program, "ps", "-a", "--json"), Target: Target{AtMost: 100}},
		{Name: "nsbox exec, by name", Run: Command(program, "exec", "box-1", "/bin/true")},
	}})
}
