//go:build linux

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

func init() { register(Suite{Name: "density", Run: benchDensity}) }

func benchDensity(b *Bench) error {
	starts := make([]float64, b.Scale(1000))
	for i := range starts {
		start := time.Now()
		box, err := nsbox.New(b.Context, limited)
		if err != nil {
			return err
		}
		b.Cleanup(func() { _ = box.Close() })
		if err := box.Command(b.Context, "/bin/true").Run(); err != nil {
			return err
		}
		starts[i] = Milliseconds(time.Since(start))
	}
	tenth := len(starts) / 10
	const first = "start, median of the first tenth"
	return b.Figures(fmt.Sprintf("%d sandboxes alive, each idle after one command", len(starts)),
		Figure{Name: "PSS of each", Value: childrenPSS() / float64(len(starts)), Unit: "MiB", Target: Target{AtMost: 1.5}},
		Figure{Name: first, Value: Percentile(starts[:tenth], 50), Unit: "ms"},
		Figure{Name: "start, median of the last tenth", Value: Percentile(starts[len(starts)-tenth:], 50), Unit: "ms", Target: Target{Baseline: first, AtMost: 1.5}})
}

// childrenPSS adds up this process's children's proportional memory, in MiB.
func childrenPSS() (total float64) {
	lists, _ := filepath.Glob("/proc/self/task/*/children")
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		for child := range strings.FieldsSeq(string(children)) {
			rollup, _ := os.ReadFile("/proc/" + child + "/smaps_rollup")
			_, rest, _ := strings.Cut(string(rollup), "\nPss:")
			var kibibytes float64
			_, _ = fmt.Sscan(rest, &kibibytes)
			total += kibibytes / 1024
		}
	}
	return total
}
