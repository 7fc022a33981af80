//go:build linux

package server

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nsbox/nsbox/internal/record"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

// maxEnded bounds the records of ended sandboxes that each sweep leaves.
const maxEnded = 1000

// A sandbox is a long-lived one, with what the server holds for it.
type sandbox struct {
	*nsbox.Detached
	connection connection
	kernel     kernel

	// calls counts the open requests of its own token.
	calls atomic.Int64
}

// A registry counts the instance's live sandboxes. Their records are the truth,
// so it can be rebuilt from those at any start.
type registry struct {
	instance *Instance
	options  *Options

	lifetime context.Context
	end      context.CancelFunc
	work     sync.WaitGroup

	mu       sync.Mutex
	live     map[string]*sandbox
	reserved int // places of sandboxes that are starting, or are not detached

	// lost holds when sweep first met each sandbox that has no time of its end.
	lost map[string]time.Time
}

func newRegistry(instance *Instance, options *Options) (*registry, error) {
	r := &registry{instance: instance, options: options, live: map[string]*sandbox{}, lost: map[string]time.Time{}}
	own, err := instance.query("")
	if err := errors.Join(err, os.MkdirAll(r.kernelNotes(), 0o700)); err != nil {
		return nil, err
	}
	r.lifetime, r.end = context.WithCancel(context.Background())
	for _, d := range own {
		r.adopt(d)
	}
	r.work.Go(r.keepTidy)
	return r, nil
}

func (r *registry) kernelNotes() string { return filepath.Join(r.instance.Dir, "python") }

func (r *registry) count() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.live) + r.reserved
}

// reserve takes a place under the bound on sandboxes.
func (r *registry) reserve() (release func(), err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.live)+r.reserved >= r.options.MaxSandboxes {
		return nil, busy("the limit of %d sandboxes is reached; remove one", r.options.MaxSandboxes)
	}
	r.reserved++
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.reserved--
	}, nil
}

func (r *registry) start(ctx context.Context, config nsbox.Config) (*sandbox, error) {
	release, err := r.reserve()
	if err != nil {
		return nil, err
	}
	defer release()
	d, err := nsbox.StartWith(ctx, config, nsbox.StartOptions{Labels: map[string]string{instanceLabel: r.instance.name}})
	if err != nil {
		return nil, err
	}
	return r.adopt(d), nil
}

// adopt counts d for as long as it lives.
func (r *registry) adopt(d *nsbox.Detached) *sandbox {
	r.mu.Lock()
	defer r.mu.Unlock()
	if known := r.live[d.ID()]; known != nil {
		return known
	}
	b := &sandbox{Detached: d, kernel: kernel{note: filepath.Join(r.kernelNotes(), d.ID())}}
	if d.Recorded().State.Live() && r.lifetime.Err() == nil {
		r.live[d.ID()] = b
		r.work.Go(func() {
			_, _ = d.Wait(r.lifetime)
			r.forget(b)
			b.connection.close()
			b.kernel.close()
		})
	} else {
		b.connection.close()
	}
	return b
}

func (r *registry) forget(b *sandbox) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.live[b.ID()] == b {
		delete(r.live, b.ID())
	}
}

// find takes only a whole id: a name or a prefix could come to mean another's sandbox.
func (r *registry) find(id string) (*sandbox, error) {
	r.mu.Lock()
	known := r.live[id]
	r.mu.Unlock()
	if known != nil {
		return known, nil
	}
	d, err := (*nsbox.Detached)(nil), nsbox.ErrNotFound
	if record.IsID(id, record.IDLength) {
		d, err = nsbox.Fetch(id)
	}
	switch {
	case err == nil && d.ID() == id && r.instance.owns(d):
		return r.adopt(d), nil
	case err == nil || errors.Is(err, nsbox.ErrNotFound) || errors.Is(err, nsbox.ErrAmbiguous):
		return nil, notFound("there is no sandbox with the id %.80q", id)
	}
	return nil, err
}

func (r *registry) keepTidy() {
	const soonest, latest = 100 * time.Millisecond, time.Minute
	ticker := time.NewTicker(min(max(r.options.KeepEnded, soonest), latest))
	defer ticker.Stop()
	for {
		if err := errors.Join(r.sweep(), r.instance.closeAbandoned()); err != nil && r.lifetime.Err() == nil {
			r.options.Log.Error("remove ended sandboxes", "cause", loggable(err))
		}
		select {
		case <-ticker.C:
		case <-r.lifetime.Done():
			return
		}
	}
}

// sweep removes the sandboxes that ended long ago, and the notes of those that are gone.
func (r *registry) sweep() error {
	notes, _ := os.ReadDir(r.kernelNotes())
	own, err := r.instance.query("")
	if err != nil {
		return err
	}
	for _, note := range notes {
		if !slices.ContainsFunc(own, func(d *nsbox.Detached) bool { return d.ID() == note.Name() }) {
			_ = os.Remove(filepath.Join(r.kernelNotes(), note.Name()))
		}
	}
	kept := 0
	for _, d := range slices.Backward(own) {
		status := d.Recorded()
		if status.State.Live() || status.AutoStart && status.EndedBy != nsbox.EndedByKill && status.EndedBy != nsbox.EndedByIdle {
			continue // it runs, or restore may start it again
		}
		ended := status.Ended
		if ended.IsZero() {
			ended = r.firstSeenLost(d.ID())
		}
		if kept++; kept > maxEnded || time.Since(ended) >= r.options.KeepEnded {
			if removal := d.Remove(r.lifetime); !errors.Is(removal, nsbox.ErrNotFound) {
				err = errors.Join(err, removal)
			}
			delete(r.lost, d.ID())
		}
	}
	return err
}

func (r *registry) firstSeenLost(id string) time.Time {
	if r.lost[id].IsZero() {
		r.lost[id] = time.Now()
	}
	return r.lost[id]
}

// close lets go of the sandboxes, which live on.
func (r *registry) close() {
	r.mu.Lock()
	r.end()
	r.mu.Unlock()
	r.work.Wait()
}
