package nsbox

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"sync"
	"sync/atomic"
	"time"
)

// ErrBusy means that a pool is at its bound and its queue is full.
var ErrBusy = errors.New("too many sandboxes are in use")

// The values that apply where [PoolOptions] has a zero.
const (
	DefaultPoolSize  = 4
	DefaultMaxActive = 256
)

// PoolOptions size a [Pool].
type PoolOptions struct {
	// Size is how many sandboxes to keep ready. If negative, none is.
	Size int

	// MaxActive bounds the sandboxes that are handed out or being torn down.
	// At the bound, Get waits.
	MaxActive int

	// MaxWaiting bounds the calls that wait so; further ones fail with
	// [ErrBusy]. Zero means no bound, and a negative number that none waits.
	MaxWaiting int

	// Warm keeps the runtime's interpreter running in each ready sandbox, for
	// [Sandbox.Program]. Any other command in that sandbox ends it.
	Warm bool

	// Preload names modules for that interpreter to import, and implies Warm.
	Preload []string

	// Prepare, if not nil, readies each new sandbox, off the caller's path
	// where it can. [Sandbox.Prepared] gives what it returned. ctx bounds only
	// the call.
	Prepare func(ctx context.Context, box *Sandbox) (any, error)
}

// A Pool keeps fresh sandboxes ready, and hands each out once. It refills and
// tears down off the caller's path. It is safe for concurrent use.
type Pool struct {
	config  Config
	options PoolOptions

	ready  chan *Sandbox
	wanted chan struct{} // one for each sandbox that ready lacks
	slots  chan struct{} // one for each active sandbox

	// lifetime ends with Close.
	lifetime context.Context
	end      context.CancelFunc
	work     sync.WaitGroup
	mu       sync.Mutex // orders additions to work before Close's wait

	waiting, hits, misses atomic.Int64
}

// PoolStats are a pool's present state and its totals.
type PoolStats struct {
	Ready, Active, Waiting int

	// Hits counts the sandboxes that were ready, and Misses the cold starts.
	Hits, Misses int64
}

// NewPool returns a pool of sandboxes for config. It makes the first itself, so
// a config that cannot work fails here. The pool lasts until Close, or until
// ctx is done.
func NewPool(ctx context.Context, config Config, options PoolOptions) (*Pool, error) {
	size := max(cmp.Or(options.Size, DefaultPoolSize), 0)
	options.MaxActive = cmp.Or(options.MaxActive, DefaultMaxActive)
	if options.MaxActive < 0 {
		return nil, invalid("pool", "MaxActive must not be negative")
	}
	if size > 0 && len(config.Network.AllowListen) > 0 {
		return nil, invalid("pool", "its sandboxes cannot all listen on the same host ports")
	}
	p := &Pool{
		config:  config,
		options: options,
		ready:   make(chan *Sandbox, size),
		wanted:  make(chan struct{}, size),
		slots:   make(chan struct{}, options.MaxActive),
	}
	first, err := p.prepareAhead(ctx)
	if err != nil {
		return nil, err
	}
	p.lifetime, p.end = context.WithCancel(ctx)
	if size == 0 {
		return p, first.destroy()
	}
	p.ready <- first
	for range size - 1 {
		p.wanted <- struct{}{}
	}
	p.work.Go(p.keepFilled)
	return p, nil
}

// prepare makes a sandbox to hand out.
func (p *Pool) prepare(ctx context.Context, config Config, ahead bool) (*Sandbox, error) {
	box, err := (&Sandbox{pooled: ahead}).create(ctx, config)
	if err != nil || p.options.Prepare == nil {
		return box, err
	}
	if box.prepared, err = p.options.Prepare(ctx, box); err != nil {
		_ = box.destroy()
		return nil, err
	}
	return box, nil
}

// prepareAhead is prepare for a sandbox that nobody waits for yet.
func (p *Pool) prepareAhead(ctx context.Context) (*Sandbox, error) {
	warm := p.options.Warm || len(p.options.Preload) > 0
	if warm && len(p.ready) > 0 {
		// Starting an interpreter takes more CPU than the short program that was
		// just handed out, so while others are ready, that goes first.
		const headStart = 8 * time.Millisecond
		time.Sleep(headStart)
	}
	box, err := p.prepare(ctx, p.config, !warm)
	if err != nil || !warm {
		return box, err
	}
	if err := box.warmUp(ctx, p.options.Preload); err != nil {
		_ = box.destroy()
		return nil, err
	}
	return box, nil
}

// Prepared returns what [PoolOptions.Prepare] returned for this sandbox, or nil.
func (s *Sandbox) Prepared() any { return s.prepared }

// Get returns a fresh sandbox, which the caller must close. If none is ready it
// makes one. ctx bounds only the wait.
func (p *Pool) Get(ctx context.Context) (*Sandbox, error) { return p.get(ctx, p.config, true) }

// GetFor is like Get, for a sandbox with another config. A ready one serves if
// config differs from the pool's only in Name, Env, the main command, the
// limits on time and output, or tighter limits on CPU, memory and processes.
// Any other starts cold, within the pool's bounds.
func (p *Pool) GetFor(ctx context.Context, config Config) (*Sandbox, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	return p.get(ctx, config, adaptable(p.config, config))
}

// Command prepares a command in a sandbox of its own from the pool, which Start
// takes and Wait closes.
func (p *Pool) Command(ctx context.Context, name string, args ...string) *Cmd {
	return oneShot(ctx, p.Get, name, args)
}

func (p *Pool) get(ctx context.Context, config Config, fits bool) (*Sandbox, error) {
	if err := p.acquire(ctx); err != nil {
		return nil, err
	}
	var box *Sandbox
	var err error
	if fits {
		box = p.takeReady()
	}
	replace := func() {}
	if box != nil {
		p.hits.Add(1)
		replace = p.replaceSoon()
		if err = box.adapt(config); err != nil {
			_ = box.destroy()
		}
	} else {
		p.misses.Add(1)
		box, err = p.prepare(ctx, config, false)
	}
	if err != nil {
		p.relinquish()
		return nil, err
	}
	release := sync.OnceFunc(func() { p.retire(box, replace) })
	stop := context.AfterFunc(p.lifetime, release)
	box.release = func() {
		stop()
		release()
	}
	return box, nil
}

// retire ends a sandbox that was handed out, and orders another.
func (p *Pool) retire(box *Sandbox, replace func()) {
	finish := func() {
		defer p.relinquish()
		replace()
		_ = box.destroy() // what is left of a cgroup, a later start sweeps
	}
	// That work would take the core from a caller who has a result to deliver.
	const headStart = time.Millisecond
	if !box.isEmpty() || len(p.slots) == cap(p.slots) {
		box.stop()
		go finish()
	} else {
		time.AfterFunc(headStart, finish)
	}
}

// acquire takes a slot, for relinquish to give back.
func (p *Pool) acquire(ctx context.Context) error {
	select {
	case p.slots <- struct{}{}:
	default:
		defer p.waiting.Add(-1)
		if waiting := p.waiting.Add(1); p.options.MaxWaiting != 0 && waiting > int64(p.options.MaxWaiting) {
			return ErrBusy
		}
		select {
		case p.slots <- struct{}{}:
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-p.lifetime.Done():
			return ErrClosed
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.lifetime.Err() != nil {
		<-p.slots
		return ErrClosed
	}
	p.work.Add(1)
	return nil
}

func (p *Pool) relinquish() {
	<-p.slots
	p.work.Done()
}

func (p *Pool) takeReady() *Sandbox {
	for {
		select {
		case box := <-p.ready:
			if box.alive() {
				return box
			}
			p.wanted <- struct{}{}
			p.work.Go(func() { _ = box.destroy() })
		default:
			return nil
		}
	}
}

// Stats returns the pool's present state and its totals.
func (p *Pool) Stats() PoolStats {
	return PoolStats{
		Ready: len(p.ready), Active: len(p.slots), Waiting: int(p.waiting.Load()),
		Hits: p.hits.Load(), Misses: p.misses.Load(),
	}
}

// Close ends all the pool's sandboxes, those handed out too, and returns once
// nothing is left of them.
func (p *Pool) Close() error {
	p.mu.Lock()
	p.end()
	p.mu.Unlock()
	p.work.Wait()
	return nil
}

// adaptable reports whether a fresh sandbox made for one config can serve another.
func adaptable(from, to Config) bool {
	from, to = from.withDefaults(), to.withDefaults()
	was, now := from.Limits, to.Limits
	if tighter(now.CPU, was.CPU) != max(now.CPU, 0) || tighter(now.Memory, was.Memory) != max(now.Memory, 0) ||
		tighter(now.Pids, was.Pids) != max(now.Pids, 0) {
		return false
	}
	from.takeAdaptable(to)
	return reflect.DeepEqual(from, to)
}

// takeAdaptable copies the fields that can change after a sandbox is built.
func (c *Config) takeAdaptable(from Config) {
	c.Name, c.Env, c.StartCmd, c.StartArgs = from.Name, from.Env, from.StartCmd, from.StartArgs
	l, next := &c.Limits, from.Limits
	l.CPU, l.Memory, l.Swap, l.Pids = next.CPU, next.Memory, next.Swap, next.Pids
	l.Timeout, l.CPUTime, l.Output = next.Timeout, next.CPUTime, next.Output
}

// adapt makes an unused sandbox serve a config that is adaptable from its own.
func (s *Sandbox) adapt(config Config) error {
	before := s.config.Limits
	s.makeRoom(config.withDefaults().Limits.Memory)
	s.config.takeAdaptable(config.withDefaults())
	if err := s.changeLimits(config.Limits, before); err != nil {
		return err
	}
	return s.composeEnv()
}
