//go:build linux

package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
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
	added := func(name string, plain, run func() error) Case {
		plainFirst := false
		return Case{Name: name, Target: Target{AtMost: 1}, Measure: func() (float64, error) {
			// Taking turns, so that neither always meets the other's teardown.
			plainFirst = !plainFirst
			first, second, sign := plain, run, 1.0
			if !plainFirst {
				first, second, sign = run, plain, -1
			}
			a, errFirst := (&Case{Run: first}).sample("ms", 0)
			z, errSecond := (&Case{Run: second}).sample("ms", 0)
			return sign * (z - a), errors.Join(errFirst, errSecond)
		}}
	}
	return b.Compare(Comparison{Title: "Added to a plain start of /bin/true", Cases: []Case{
		added("nsbox run --overlay, "+tree, viaCLI(), viaCLI("-w", large, "--overlay")),
		added("nsbox run --from, "+tree, viaCLI(), viaCLI("--from", "large")),
		added("nsbox run --image", viaCLI(), viaCLI("--image", "bench")),
		added("Go, Overlay", viaGo(nsbox.Config{}), viaGo(nsbox.Config{ProjectDir: large, Overlay: true})),
		added("Go, From", viaGo(nsbox.Config{}), viaGo(nsbox.Config{From: "large"})),
		added("Go, Image", viaGo(nsbox.Config{}), viaGo(nsbox.Config{Image: "bench"})),
	}})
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
