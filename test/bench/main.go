//go:build linux

// Command bench times nsbox beside its peers and prints Markdown tables.
//
//	go run ./test/bench [-only NAME,...] [-quick] [-svg FILE] [-strict]
//
// A suite is one file that calls register from its init function.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/nsbox/nsbox/test/testnet"
)

// A Suite measures one area of the product.
type Suite struct {
	Name string
	Run  func(b *Bench) error

	// OwnNetwork runs the suite in a process of its own, inside a sealed network;
	// see [testnet.Inside].
	OwnNetwork bool
}

var suites = map[string]Suite{}

func register(suite Suite) { suites[suite.Name] = suite }

// ownNetworkVariable marks the process that an OwnNetwork suite runs in.
const ownNetworkVariable = "NSBOX_BENCH_OWN_NETWORK"

type options struct {
	only, svg     string
	quick, strict bool
}

func main() {
	var opts options
	names := slices.Sorted(maps.Keys(suites))
	flag.StringVar(&opts.only, "only", strings.Join(names, ","), "run only these `suites`")
	flag.StringVar(&opts.svg, "svg", "", "draw the headline comparisons in this `file`")
	flag.BoolVar(&opts.quick, "quick", false, "take a tenth of the samples")
	flag.BoolVar(&opts.strict, "strict", false, "fail if a target is missed")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, opts, names)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, opts options, known []string) error {
	selected := strings.Split(opts.only, ",")
	for _, name := range selected {
		if !slices.Contains(known, name) {
			return fmt.Errorf("no suite %q; there are %s", name, strings.Join(known, ", "))
		}
	}
	b, err := newBench(ctx, opts.quick)
	if err != nil {
		return err
	}
	defer os.RemoveAll(b.dir)

	inOwnNetwork := os.Getenv(ownNetworkVariable) != ""
	if !inOwnNetwork {
		fmt.Printf("%s\n\n", describeMachine())
	}
	var failures []error
	for _, name := range selected {
		if suites[name].OwnNetwork && !inOwnNetwork {
			err = runInOwnNetwork(name, opts)
		} else {
			err = b.runSuite(suites[name])
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", name, err))
		}
	}
	if opts.svg != "" {
		failures = append(failures, os.WriteFile(opts.svg, drawChart(b.charted), 0o644))
	}
	if opts.strict && b.missed > 0 {
		failures = append(failures, fmt.Errorf("%d targets missed", b.missed))
	}
	return errors.Join(failures...)
}

func runInOwnNetwork(name string, opts options) error {
	cmd := exec.Command("/proc/self/exe", "-only", name, fmt.Sprint("-quick=", opts.quick), fmt.Sprint("-strict=", opts.strict))
	cmd.Env = append(os.Environ(), ownNetworkVariable+"=1")
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	testnet.Seal(cmd)
	return cmd.Run()
}
