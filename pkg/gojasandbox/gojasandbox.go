// Package gojasandbox gives the scripts of a goja runtime a sandbox module, with
// which they start and control detached sandboxes under a ceiling that the host
// sets.
//
//	const box = sandbox.start({startCmd: "python3", startArgs: ["-c", "print(6*7)"]});
//	box.wait(5000).exitCode; // 0
//	box.logs().stdout;       // "42\n"
//
// Every function is synchronous. Only programs that import this package link goja.
package gojasandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

// The values that apply where [Options] has a zero.
const (
	DefaultMaxRunning = 16
	DefaultMaxEnded   = 100
)

// ownerLabel marks the sandboxes that scripts started.
const ownerLabel = "gojasandbox.owner"

// Options say what scripts may do.
type Options struct {
	// Ceiling gives whatever a script's config leaves out, and bounds whatever
	// it sets; see [config.Narrow].
	Ceiling nsbox.Config

	// Owner names whose scripts these are, such as a tenant. A script sees
	// only the sandboxes that scripts of the same owner started, in this
	// process or an earlier one.
	Owner string

	// MaxRunning bounds the owner's live sandboxes.
	MaxRunning int

	// MaxEnded is how many ended sandboxes keep their status and logs. Each
	// start removes the oldest beyond that.
	MaxEnded int
}

// A Module is one owner's sandbox module. Any number of runtimes can share it.
type Module struct {
	options Options

	// starting makes the count of live sandboxes hold until a start has added to it.
	starting sync.Mutex
}

// New returns a module.
func New(options Options) (*Module, error) {
	if options.Owner == "" {
		return nil, errors.New("gojasandbox: Owner is empty; name the application or the tenant")
	}
	if options.MaxRunning < 0 || options.MaxEnded < 0 {
		return nil, errors.New("gojasandbox: MaxRunning and MaxEnded must not be negative")
	}
	options.MaxRunning = cmp.Or(options.MaxRunning, DefaultMaxRunning)
	options.MaxEnded = cmp.Or(options.MaxEnded, DefaultMaxEnded)
	return &Module{options: options}, nil
}

func (m *Module) start(ctx context.Context, request []byte) (*nsbox.Detached, error) {
	cfg, err := config.Narrow(m.options.Ceiling, request)
	if err != nil {
		return nil, err
	}
	m.starting.Lock()
	defer m.starting.Unlock()
	if err := m.makeRoom(ctx); err != nil {
		return nil, err
	}
	return nsbox.StartWith(ctx, cfg, nsbox.StartOptions{Labels: map[string]string{ownerLabel: m.options.Owner}})
}

func (m *Module) makeRoom(ctx context.Context) error {
	all, err := m.query("")
	if err != nil {
		return err
	}
	ended := slices.DeleteFunc(slices.Clone(all), func(box *nsbox.Detached) bool {
		state := box.Recorded().State
		return state == nsbox.StateStarting || state == nsbox.StateRunning
	})
	if len(all)-len(ended) >= m.options.MaxRunning {
		return fmt.Errorf("%w: the limit is %d; kill one first", nsbox.ErrBusy, m.options.MaxRunning)
	}
	for _, box := range ended[:max(len(ended)-m.options.MaxEnded, 0)] {
		if err := box.Remove(ctx); err != nil && !errors.Is(err, nsbox.ErrNotFound) {
			return err
		}
	}
	return nil
}

func (m *Module) owns(box *nsbox.Detached) bool { return box.Labels()[ownerLabel] == m.options.Owner }

// fetch returns nil for another owner's sandbox, as for one that does not exist.
func (m *Module) fetch(id string) (*nsbox.Detached, error) {
	box, err := nsbox.Fetch(id)
	if errors.Is(err, nsbox.ErrNotFound) || errors.Is(err, nsbox.ErrAmbiguous) || err == nil && (box.ID() != id || !m.owns(box)) {
		return nil, nil
	}
	return box, err
}

func (m *Module) query(name string) ([]*nsbox.Detached, error) {
	boxes, err := nsbox.Query(name)
	return slices.DeleteFunc(boxes, func(box *nsbox.Detached) bool { return !m.owns(box) }), err
}
