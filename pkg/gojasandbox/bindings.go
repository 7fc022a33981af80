package gojasandbox

import (
	"context"
	"encoding/json"
	"errors"
	"math"
	"time"

	"github.com/dop251/goja"

	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

// MaxLog is how many bytes of each stream one call of logs returns.
const MaxLog = 1 << 20

// Install defines the global sandbox in vm. When ctx ends, calls that wait
// throw; the sandboxes go on.
func (m *Module) Install(ctx context.Context, vm *goja.Runtime) error {
	return vm.Set("sandbox", m.Exports(ctx, vm))
}

// Exports returns the module's object, for a host that has a require of its own.
func (m *Module) Exports(ctx context.Context, vm *goja.Runtime) *goja.Object {
	b := binding{m, ctx, vm}
	return b.object(map[string]method{"start": b.start, "fetch": b.fetch, "query": b.query})
}

// A binding joins a module to one runtime. It hands scripts only plain objects,
// because goja would expose every method of a Go value.
type binding struct {
	module *Module
	ctx    context.Context
	vm     *goja.Runtime
}

// A method returns a JavaScript value, or anything else to convert through JSON.
type method func(argument goja.Value) (any, error)

func (b binding) object(methods map[string]method) *goja.Object {
	object := b.vm.NewObject()
	for name, call := range methods {
		_ = object.DefineDataProperty(name, b.vm.ToValue(func(in goja.FunctionCall) goja.Value {
			result, err := call(in.Argument(0))
			if value, ok := result.(goja.Value); ok && err == nil {
				return value
			}
			var text []byte
			if err == nil {
				text, err = json.Marshal(result)
			}
			if err != nil {
				panic(b.exception(err))
			}
			return b.parse(text)
		}), goja.FLAG_FALSE, goja.FLAG_FALSE, goja.FLAG_FALSE)
	}
	return object
}

func (b binding) parse(text []byte) goja.Value {
	parse, ok := goja.AssertFunction(b.vm.Get("JSON").ToObject(b.vm).Get("parse"))
	if !ok {
		panic(b.vm.NewTypeError("JSON.parse is not a function"))
	}
	value, err := parse(nil, b.vm.ToValue(string(text)))
	if err != nil {
		panic(err)
	}
	return value
}

// exception returns an Error whose code says what a script can do about it.
func (b binding) exception(err error) *goja.Object {
	code := "failed"
	switch {
	case errors.As(err, new(*config.DeniedError)):
		code = "denied"
	case errors.As(err, new(*config.Error)), errors.Is(err, nsbox.ErrInvalid):
		code = "invalid"
	case errors.Is(err, nsbox.ErrBusy):
		code = "busy"
	case errors.Is(err, nsbox.ErrNotFound):
		code = "not_found"
	}
	thrown := b.vm.NewGoError(errors.New(err.Error()))
	_ = errors.Join(thrown.Delete("value"), thrown.Set("name", "SandboxError"), thrown.Set("code", code))
	return thrown
}

func (b binding) start(argument goja.Value) (any, error) {
	var request []byte
	if !goja.IsUndefined(argument) {
		object, ok := argument.(*goja.Object)
		if !ok {
			panic(b.vm.NewTypeError("sandbox.start takes a config object"))
		}
		var err error
		if request, err = object.MarshalJSON(); err != nil {
			panic(err)
		}
	}
	box, err := b.module.start(b.ctx, request)
	return b.handle(box), err
}

func (b binding) fetch(id goja.Value) (any, error) {
	box, err := b.module.fetch(b.text(id, "sandbox.fetch takes an id"))
	return b.handle(box), err
}

func (b binding) query(argument goja.Value) (any, error) {
	name := ""
	if !goja.IsUndefined(argument) {
		name = b.text(argument, "sandbox.query takes a name, or nothing for all")
	}
	boxes, err := b.module.query(name)
	handles := make([]any, len(boxes))
	for i, box := range boxes {
		handles[i] = b.handle(box)
	}
	return b.vm.NewArray(handles...), err
}

func (b binding) text(value goja.Value, usage string) string {
	if !goja.IsString(value) || value.String() == "" {
		panic(b.vm.NewTypeError("%s", usage))
	}
	return value.String()
}

func (b binding) handle(box *nsbox.Detached) goja.Value {
	if box == nil {
		return goja.Null()
	}
	object := b.object(map[string]method{
		"status": func(goja.Value) (any, error) { return box.Status(b.ctx) },
		"wait":   func(ms goja.Value) (any, error) { return b.wait(box, ms) },
		"kill":   func(goja.Value) (any, error) { return goja.Undefined(), box.Kill(b.ctx) },
		"logs":   func(goja.Value) (any, error) { return logs(b.ctx, box) },
		"remove": func(goja.Value) (any, error) { return goja.Undefined(), box.Destroy(b.ctx) },
	})
	for name, value := range map[string]string{"id": box.ID(), "name": box.Name()} {
		_ = object.DefineDataProperty(name, b.vm.ToValue(value), goja.FLAG_FALSE, goja.FLAG_FALSE, goja.FLAG_TRUE)
	}
	return object
}

// wait returns the result, or nil if the sandbox outlasts the time given.
func (b binding) wait(box *nsbox.Detached, ms goja.Value) (*nsbox.Result, error) {
	ctx := b.ctx
	if !goja.IsUndefined(ms) {
		nanoseconds := ms.ToFloat() * float64(time.Millisecond)
		if !goja.IsNumber(ms) || math.IsNaN(nanoseconds) || nanoseconds < 0 {
			panic(b.vm.NewTypeError("wait takes a number of milliseconds, or nothing for no limit"))
		}
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Duration(min(nanoseconds, math.MaxInt64/2)))
		defer cancel()
	}
	result, err := box.Wait(ctx)
	if err != nil && ctx.Err() != nil && b.ctx.Err() == nil {
		// wait(0) must still see a sandbox that has ended.
		status, err := box.Status(b.ctx)
		return status.Result, err
	}
	return result, err
}

func logs(ctx context.Context, box *nsbox.Detached) (any, error) {
	var stdout, stderr tail
	err := box.Logs(ctx, nsbox.LogOptions{Stdout: &stdout, Stderr: &stderr})
	return map[string]any{"stdout": string(stdout.data), "stderr": string(stderr.data), "truncated": stdout.cut || stderr.cut}, err
}

// A tail keeps the last MaxLog bytes that were written to it.
type tail struct {
	data []byte
	cut  bool
}

func (t *tail) Write(data []byte) (int, error) {
	if t.data = append(t.data, data...); len(t.data) > MaxLog {
		t.data, t.cut = t.data[len(t.data)-MaxLog:], true
	}
	return len(data), nil
}
