// Package nsboxprovider runs Python and JavaScript programs in pooled nsbox
// sandboxes, each of which serves one program.
package nsboxprovider

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/nsbox/nsbox/pkg/netfilter/policy"
	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/provider"
)

var (
	//go:embed runner.py
	pythonRunner string

	//go:embed runner.js
	nodeRunner string
)

// Options configure a provider. The zero Options are the safe ones.
type Options struct {
	// ID is "nsbox-python" or "nsbox-node" if empty.
	ID string

	// Config describes the sandboxes. Its limits cap those of a request's
	// budget. Without a Runtime, the interpreter is the python3 or node on the
	// sandbox's own PATH.
	Config nsbox.Config

	// Pool sizes the pool. The provider sets its Prepare, and starts
	// interpreters by itself, so it takes no Warm.
	Pool nsbox.PoolOptions

	// Preload names modules to import while a sandbox waits for its program.
	Preload []string
}

// A language says how to start a runner.
type language struct {
	name, runtime, executable string
	args                      []string
}

// A Provider runs programs at [provider.LevelOS].
type Provider struct {
	id       string
	language language
	config   nsbox.Config
	pool     *nsbox.Pool

	// timeout is the config's, which must not tick while a runner waits.
	timeout time.Duration

	limitsMemory bool
	egress       provider.EgressMode
}

// NewPython returns a provider for Python. It starts an interpreter before it
// returns, so a host that cannot run one fails here. The provider lasts until
// Close, or until ctx is done.
func NewPython(ctx context.Context, options Options) (*Provider, error) {
	return newProvider(ctx, options, language{provider.Python, "python", "python3", []string{"-c", pythonRunner}})
}

// NewNode is like [NewPython], for JavaScript under Node.
func NewNode(ctx context.Context, options Options) (*Provider, error) {
	return newProvider(ctx, options, language{provider.JavaScript, "node", "node", []string{"-e", nodeRunner, "--"}})
}

func newProvider(ctx context.Context, options Options, lang language) (*Provider, error) {
	p := &Provider{id: cmp.Or(options.ID, "nsbox-"+lang.runtime), language: lang, config: options.Config}
	if other := p.config.Runtime.Language; other != "" && !strings.EqualFold(other, lang.runtime) {
		return nil, fmt.Errorf("%s: the config's runtime is %s, not %s", p.id, other, lang.runtime)
	}
	if options.Pool.Prepare != nil || options.Pool.Warm || len(options.Pool.Preload) > 0 {
		return nil, fmt.Errorf("%s: leave the pool's Prepare, Warm and Preload unset, and use Options.Preload", p.id)
	}
	p.timeout, p.config.Limits.Timeout = p.config.Limits.Timeout, 0

	var enforced []string
	var first sync.Once
	options.Pool.Prepare = func(ctx context.Context, box *nsbox.Sandbox) (any, error) {
		first.Do(func() { enforced = box.Enforced() })
		return startRunner(ctx, box, lang.executable, slices.Concat(lang.args, []string{effectsOf(box.Config())}, options.Preload))
	}
	var err error
	if p.pool, err = nsbox.NewPool(ctx, p.config, options.Pool); err != nil {
		return nil, fmt.Errorf("%s: %w", p.id, err)
	}
	p.limitsMemory = slices.Contains(enforced, "memory")
	if slices.Contains(enforced, "network") {
		p.egress = egressOf(p.config)
	}
	return p, nil
}

// egressOf claims EgressProxy only if every way out leads to a host that the
// config names.
func egressOf(config nsbox.Config) provider.EgressMode {
	network := config.Network
	wide := slices.ContainsFunc(network.AllowList, func(text string) bool {
		rule, err := policy.ParseRule(text)
		return err != nil || rule.Name == "" && !rule.Prefix.IsSingleIP()
	})
	bound := slices.ContainsFunc(config.Secrets, func(secret nsbox.Secret) bool { return secret.Host != "" })
	switch {
	case network.AllowInternet || network.AllowLocalNetwork || wide || len(network.AllowListen) > 0:
		return provider.EgressUnrestricted
	case len(network.AllowList) > 0 || bound:
		return provider.EgressProxy
	}
	return provider.EgressDenied
}

// effectsOf is a runner's first argument. It is "sealed" if the program can leave
// nothing outside, so that no file or connection needs flushing at its end.
func effectsOf(config nsbox.Config) string {
	writes := slices.ContainsFunc(config.Volumes, func(v nsbox.Volume) bool { return !v.ReadOnly })
	if writes || config.ProjectDir != "" || len(config.Devices) > 0 || egressOf(config) != provider.EgressDenied {
		return "open"
	}
	return "sealed"
}

// ID returns the provider's name.
func (p *Provider) ID() string { return p.id }

// Level returns [provider.LevelOS].
func (*Provider) Level() provider.Level { return provider.LevelOS }

// Supports claims MaxMemory only if a cgroup limits this provider's sandboxes.
func (p *Provider) Supports(b provider.Budget) bool {
	return p.limitsMemory || provider.SupportsBasic(b)
}

// EgressMode follows from the config's network policy.
func (p *Provider) EgressMode() provider.EgressMode { return p.egress }

// Accepts takes programs in the provider's language.
func (p *Provider) Accepts(req provider.Request) error {
	if req.Language != "" && !strings.EqualFold(req.Language, p.language.name) {
		return fmt.Errorf("runs %s, not %s", p.language.name, req.Language)
	}
	return nil
}

// Stats describes the provider's pool.
func (p *Provider) Stats() nsbox.PoolStats { return p.pool.Stats() }

// Close ends every sandbox, those that are running programs too.
func (p *Provider) Close() error { return p.pool.Close() }

// Exec runs a program in a fresh sandbox. One with a Dir cannot come from the
// pool, and starts cold.
func (p *Provider) Exec(ctx context.Context, req provider.Request) (provider.Outcome, error) {
	if p.timeout > 0 && (req.Budget.WallClock == 0 || req.Budget.WallClock > p.timeout) {
		req.Budget.WallClock = p.timeout
	}
	run, err := provider.Begin(ctx, p, req)
	if err != nil {
		return provider.Outcome{}, err
	}
	for {
		box, err := p.pool.GetFor(run.Context(), p.configFor(req))
		if err != nil {
			return run.Finish(nil, startFailure(err, req))
		}
		if r := box.Prepared().(*runner); r.claim() {
			value, err := r.execute(run, req)
			_ = box.Close()
			return run.Finish(value, err)
		}
		_ = box.Close()
	}
}

func (p *Provider) configFor(req provider.Request) nsbox.Config {
	config := p.config
	config.ProjectDir = cmp.Or(req.Dir, config.ProjectDir)
	if limits := &config.Limits; req.Budget.MaxMemory > 0 {
		const leastLimit = 1 << 20 // no interpreter fits into it either
		budget := max(req.Budget.MaxMemory, leastLimit)
		if limits.Swap = 0; limits.Memory <= 0 || budget < limits.Memory {
			limits.Memory = budget
		}
	}
	return config
}

// startFailure blames the budget for an interpreter that does not fit into it.
func startFailure(err error, req provider.Request) error {
	exit, exited := errors.AsType[*nsbox.ExitError](err)
	// cgroup v1 refuses a limit below what is in use, where v2 kills.
	if req.Budget.MaxMemory > 0 && (errors.Is(err, syscall.EBUSY) || exited && exit.Reason == nsbox.ReasonOOM) {
		return &provider.Failure{Kind: provider.KindMemory, Message: "the interpreter alone needs more than MaxMemory"}
	}
	return err
}
