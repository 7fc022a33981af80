//go:build linux

package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"time"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/provider"
	"github.com/nsbox/nsbox/pkg/provider/gojaprovider"
	"github.com/nsbox/nsbox/pkg/provider/nsboxprovider"
)

func init() { register(Suite{Name: "provider", Run: benchProviders}) }

const javaScriptCalls = "for (let i = 0; i < args; i++) host.call('echo', {i})"

func benchProviders(b *Bench) error {
	roundTrips := []Case{hostCallCase(b, "goja", gojaprovider.New(), javaScriptCalls)}
	for _, language := range []struct {
		title, runtime, print, calls string
		create                       func(context.Context, nsboxprovider.Options) (*nsboxprovider.Provider, error)
	}{
		{"Python", "python", "print(1)", "for i in range(args): host.call('echo', {'i': i})", nsboxprovider.NewPython},
		{"Node", "node", "console.log(1)", javaScriptCalls, nsboxprovider.NewNode},
	} {
		config := nsbox.Config{Runtime: nsbox.Runtime{Language: language.runtime, Version: "system"}}
		p, err := language.create(b.Context, nsboxprovider.Options{Config: config, Pool: nsbox.PoolOptions{Size: 1}})
		if err != nil {
			return err
		}
		b.Cleanup(func() { _ = p.Close() })
		if err := compareWithPool(b, language.title, p, config, language.print); err != nil {
			return err
		}
		roundTrips = append(roundTrips, hostCallCase(b, "nsbox, "+language.title, p, language.calls))
	}
	return b.Compare(Comparison{Title: "A host call's round trip", Unit: "µs", Rounds: 30, Cases: roundTrips})
}

func compareWithPool(b *Bench, title string, p *nsboxprovider.Provider, config nsbox.Config, program string) error {
	pool, err := nsbox.NewPool(b.Context, config, nsbox.PoolOptions{Size: 1, Warm: true})
	if err != nil {
		return err
	}
	defer pool.Close()
	registry, err := provider.NewRegistry(p)
	if err != nil {
		return err
	}
	runInPool := func() error {
		box, err := pool.Get(b.Context)
		if err != nil {
			return err
		}
		defer box.Close()
		cmd := box.Program(b.Context, nsbox.Program{Code: program})
		cmd.Stderr = io.Discard
		_, err = cmd.Output()
		return err
	}
	execute := func() error {
		outcome, err := provider.Execute(b.Context, registry, provider.LevelOS, provider.Request{Program: program})
		return cmp.Or(err, outcome.Decode(new(any)))
	}
	refilled := func() error { return awaitRefill(pool.Stats, p.Stats) }
	return b.Compare(Comparison{Title: "Execute, " + title + " printing a line", Rounds: 100, Cases: []Case{
		{Name: "warm pool", Before: refilled, Run: runInPool},
		{Name: "nsbox Execute", Before: refilled, Run: execute, Target: Target{Baseline: "warm pool", AtMost: 1.1}},
	}})
}

// awaitRefill waits until each pool has a sandbox ready, and none to tear down.
func awaitRefill(pools ...func() nsbox.PoolStats) error {
	deadline := time.Now().Add(time.Minute)
	for _, stats := range pools {
		for stats().Ready == 0 || stats().Active > 0 {
			if time.Now().After(deadline) {
				return errors.New("a pool did not refill")
			}
			time.Sleep(time.Millisecond)
		}
	}
	return nil
}

// hostCallCase reads the mean time from one call's arrival to the next one's.
func hostCallCase(b *Bench, name string, p provider.Provider, program string) Case {
	const calls = 2000
	return Case{Name: name, Target: Target{AtMost: 100}, Measure: func() (float64, error) {
		arrivals := make(chan time.Time, calls+1)
		echo := func(_ context.Context, argument json.RawMessage) (any, error) {
			arrivals <- time.Now()
			return argument, nil
		}
		outcome, err := p.Exec(b.Context, provider.Request{Program: program, Args: calls + 1, Functions: map[string]provider.Func{"echo": echo}})
		if err = cmp.Or(err, outcome.Decode(new(any))); err != nil {
			return 0, err
		}
		first := <-arrivals
		for range calls - 1 {
			<-arrivals
		}
		return float64((<-arrivals).Sub(first).Microseconds()) / calls, nil
	}}
}
