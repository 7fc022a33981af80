//go:build linux

package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/overlay"
	"github.com/nsbox/nsbox/test/testimage"
)

func init() { register(Suite{Name: "store", Run: benchStore}) }

const filesPerDirectory = 100

func benchStore(b *Bench) error {
	files := b.Scale(100_000)
	small, errSmall := makeTree(b, filesPerDirectory)
	large, errLarge := makeTree(b, files)
	if err := errors.Join(errSmall, errLarge, storeImage(b)); err != nil {
		return err
	}
	box, err := nsbox.New(b.Context, nsbox.Config{ProjectDir: large, Overlay: true})
	if err != nil {
		return err
	}
	start := time.Now()
	_, err = box.Snapshot(b.Context, "large")
	took := time.Since(start)
	if err := errors.Join(err, box.Close()); err != nil {
		return err
	}
	tree := fmt.Sprintf("%d files", files)
	copied, err := (&Case{Run: Command("sh", "-c", `cp -a "$0" "$0.copy" && sync -f "$0"`, large)}).sample("s", 0)
	if err != nil {
		return err
	}
	const peer = "cp -a and sync"
	err = b.Figures("A copy of "+tree, Figure{Name: peer, Value: copied, Unit: "s"},
		Figure{Name: "snapshot", Value: took.Seconds(), Unit: "s", Target: Target{Baseline: peer}})
	if err != nil {
		return err
	}
	if err := benchStoreStarts(b, large, tree); err != nil {
		return err
	}
	return benchReview(b, small, large, tree)
}

func makeTree(b *Bench, files int) (string, error) {
	root, err := b.TempDir()
	for i := 0; i < files && err == nil; i++ {
		dir := filepath.Join(root, fmt.Sprint("d", i/filesPerDirectory))
		err = errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(filepath.Join(dir, fmt.Sprint("f", i%filesPerDirectory)), []byte("text\n"), 0o644))
	}
	return root, err
}

func storeImage(b *Bench) error {
	programs, errPrograms := testimage.Programs("true")
	dir, err := b.TempDir()
	if err := errors.Join(errPrograms, err); err != nil {
		return err
	}
	image, err := testimage.New(v1.Config{}, programs)
	if err != nil {
		return err
	}
	if err := tarball.WriteToFile(dir+"/image.tar", name.MustParseReference("bench:latest"), image); err != nil {
		return err
	}
	return Command(b.Binary("nsbox"), "image", "import", dir+"/image.tar")()
}

// benchStoreStarts times each start beside a plain one, and reports the difference.
func benchStoreStarts(b *Bench, large, tree string) error {
	viaCLI := func(flags ...string) func() error {
		return Command(append(append([]string{b.Binary("nsbox"), "run"}, flags...), "/bin/true")...)
	}
	viaGo := func(config nsbox.Config) func() error {
		return func() error { return nsbox.Command(b.Context, config, "/bin/true").Run() }
	}
	// The first of each group is its plain start.
	groups := [][]Case{{
		{Name: "nsbox run", Run: viaCLI()},
		{Name: "nsbox run --overlay, " + tree, Run: viaCLI("-w", large, "--overlay")},
		{Name: "nsbox run --from, " + tree, Run: viaCLI("--from", "large")},
		{Name: "nsbox run --image", Run: viaCLI("--image", "bench")},
	}, {
		{Name: "Go", Run: viaGo(nsbox.Config{})},
		{Name: "Go, Overlay", Run: viaGo(nsbox.Config{ProjectDir: large, Overlay: true})},
		{Name: "Go, From", Run: viaGo(nsbox.Config{From: "large"})},
		{Name: "Go, Image", Run: viaGo(nsbox.Config{Image: "bench"})},
	}}
	samples := map[string][]float64{}
	var cases []Case
	for _, each := range slices.Concat(groups...) {
		cases = append(cases, Case{Name: each.Name, Measure: func() (float64, error) {
			value, err := each.sample("ms", 0)
			samples[each.Name] = append(samples[each.Name], value)
			return value, err
		}})
	}
	if err := b.Compare(Comparison{Title: "/bin/true on stored files", Cases: cases}); err != nil {
		return err
	}
	var added []Figure
	for _, group := range groups {
		plain := Percentile(samples[group[0].Name], 50)
		for _, each := range group[1:] {
			added = append(added, Figure{Name: each.Name, Value: Percentile(samples[each.Name], 50) - plain, Unit: "ms", Target: Target{AtMost: 1}})
		}
	}
	return b.Figures("Added to a plain start", added...)
}

func benchReview(b *Bench, small, large, tree string) error {
	var diffs, commits []Case
	baseline := fmt.Sprintf("%d files", filesPerDirectory)
	for _, each := range []struct {
		name, dir string
		target    Target
	}{{baseline, small, Target{}}, {tree, large, Target{Baseline: baseline, AtMost: 1.5}}} {
		box, err := nsbox.New(b.Context, nsbox.Config{ProjectDir: each.dir, Overlay: true})
		if err != nil {
			return err
		}
		b.Cleanup(func() { _ = box.Close() })
		edit := func() error {
			return box.Command(b.Context, "sh", "-c", "for f in d0/f?; do echo more >>$f; done").Run()
		}
		diffs = append(diffs, Case{Name: each.name, Target: each.target, Before: edit, Run: func() error {
			_, err := box.Diff(b.Context)
			return err
		}})
		commits = append(commits, Case{Name: each.name, Target: each.target, Before: edit, Run: func() error {
			_, err := box.Commit(b.Context, overlay.CommitOptions{})
			return err
		}})
	}
	if err := b.Compare(Comparison{Title: "Diff of 10 changed files in a tree of", Cases: diffs, Rounds: 100}); err != nil {
		return err
	}
	return b.Compare(Comparison{Title: "Commit of 10 changed files to a tree of", Cases: commits, Rounds: 50})
}
