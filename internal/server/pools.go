//go:build linux

package server

import (
	"cmp"
	"context"
	"reflect"
	"strings"
	"sync"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// pools serve one-shot runs. Beside the ceiling's own, a language gets one when
// it is first asked for.
type pools struct {
	// ceiling is the operator's, as it applies to a run.
	ceiling nsbox.Config
	options nsbox.PoolOptions
	main    *nsbox.Pool

	making     sync.Mutex
	byLanguage sync.Map // of *nsbox.Pool
}

func newPools(ctx context.Context, o *Options) (*pools, error) {
	// The gate bounds the runs. The pool's own bound also counts sandboxes being torn down.
	p := &pools{ceiling: o.Ceiling, options: nsbox.PoolOptions{Size: cmp.Or(o.PoolSize, -1), MaxActive: 2 * o.MaxActive}}
	p.ceiling.Limits.Timeout = cmp.Or(p.ceiling.Limits.Timeout, o.Timeout)
	p.ceiling.Network.AllowListen = nil // runs at once cannot share a host port
	var err error
	p.main, err = p.make(ctx, p.ceiling, o.Preload)
	return p, err
}

// make returns a pool that ctx bounds only while it is being made.
func (p *pools) make(ctx context.Context, config nsbox.Config, preload []string) (*nsbox.Pool, error) {
	lifetime, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer context.AfterFunc(ctx, cancel)()
	options := p.options
	options.Warm, options.Preload = config.Runtime.Language != "" && options.Size > 0, preload
	return nsbox.NewPool(lifetime, config, options)
}

func (p *pools) get(ctx context.Context, config nsbox.Config) (*nsbox.Sandbox, error) {
	config.Runtime.Language = strings.ToLower(config.Runtime.Language)
	plain := nsbox.Runtime{Language: config.Runtime.Language}
	if p.options.Size < 0 || plain.Language == "" || strings.EqualFold(plain.Language, p.ceiling.Runtime.Language) ||
		!reflect.DeepEqual(config.Runtime, plain) || config.Image != p.ceiling.Image || config.From != p.ceiling.From {
		return p.main.GetFor(ctx, config)
	}
	pool, err := p.forLanguage(ctx, plain)
	if err != nil {
		return nil, err
	}
	return pool.GetFor(ctx, config)
}

func (p *pools) forLanguage(ctx context.Context, runtime nsbox.Runtime) (*nsbox.Pool, error) {
	if pool, ok := p.byLanguage.Load(runtime.Language); ok {
		return pool.(*nsbox.Pool), nil
	}
	p.making.Lock()
	defer p.making.Unlock()
	if pool, ok := p.byLanguage.Load(runtime.Language); ok {
		return pool.(*nsbox.Pool), nil
	}
	config := p.ceiling
	config.Runtime = runtime
	pool, err := p.make(context.WithoutCancel(ctx), config, nil)
	if err == nil {
		p.byLanguage.Store(runtime.Language, pool)
	}
	return pool, err
}

func (p *pools) all(yield func(*nsbox.Pool) bool) {
	if yield(p.main) {
		p.byLanguage.Range(func(_, pool any) bool { return yield(pool.(*nsbox.Pool)) })
	}
}

func (p *pools) stats() (sum nsbox.PoolStats) {
	for pool := range p.all {
		stats := pool.Stats()
		sum.Ready, sum.Active = sum.Ready+stats.Ready, sum.Active+stats.Active
		sum.Hits, sum.Misses = sum.Hits+stats.Hits, sum.Misses+stats.Misses
	}
	return sum
}

func (p *pools) close() {
	for pool := range p.all {
		_ = pool.Close()
	}
}
