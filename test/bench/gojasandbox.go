//go:build linux

package main

import (
	"cmp"
	"errors"

	"github.com/dop251/goja"

	"github.com/nsbox/nsbox/pkg/gojasandbox"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

func init() { register(Suite{Name: "goja", Run: benchScriptModule}) }

func benchScriptModule(b *Bench) error {
	module, err := gojasandbox.New(gojasandbox.Options{Owner: "bench"})
	if err != nil {
		return err
	}
	vm := goja.New()
	if err := module.Install(b.Context, vm); err != nil {
		return err
	}
	inGo := func() error {
		box, err := nsbox.Start(b.Context, nsbox.Config{StartCmd: "/bin/true"})
		if err != nil {
			return err
		}
		result, err := box.Wait(b.Context)
		if err == nil && !result.Success() {
			err = errors.New(result.String())
		}
		return cmp.Or(err, box.Remove(b.Context))
	}
	inScript := func() error {
		_, err := vm.RunString(`{
			const box = sandbox.start({startCmd: "/bin/true"}), {exitCode} = box.wait();
			box.remove();
			if (exitCode !== 0) throw exitCode;
		}`)
		return err
	}
	return b.Compare(Comparison{Title: "Start, wait for and remove a detached /bin/true", Rounds: 60, Cases: []Case{
		{Name: "nsbox package", Run: inGo},
		{Name: "nsbox goja module", Run: inScript, Target: Target{Baseline: "nsbox package"}},
	}})
}
