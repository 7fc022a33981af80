package provider

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
)

var (
	// ErrDuplicateProvider means that a registry already has a provider's ID.
	ErrDuplicateProvider = errors.New("provider: duplicate ID")

	// ErrNoProvider means that no provider meets a request. The error that
	// wraps it says what each one lacks.
	ErrNoProvider = errors.New("provider: none meets the request")
)

// A Registry holds providers in the order of their registration. It is safe for
// concurrent use.
type Registry struct {
	mu        sync.RWMutex
	providers []Provider
}

// NewRegistry returns a registry of the given providers.
func NewRegistry(providers ...Provider) (*Registry, error) {
	r := new(Registry)
	for _, p := range providers {
		if err := r.Register(p); err != nil {
			return nil, err
		}
	}
	return r, nil
}

// Register adds a provider.
func (r *Registry) Register(p Provider) error {
	if p == nil || p.ID() == "" {
		return errors.New("provider: a provider needs an ID")
	}
	if p.Level() < LevelNone || p.Level() > LevelMachine {
		return fmt.Errorf("provider: %s has unknown %v", p.ID(), p.Level())
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, other := range r.providers {
		if other.ID() == p.ID() {
			return fmt.Errorf("%w %q", ErrDuplicateProvider, p.ID())
		}
	}
	r.providers = append(r.providers, p)
	return nil
}

// Select returns the weakest provider that meets minLevel and req, the first
// registered on a tie. It runs nothing, so an application can call it at
// start-up with a typical request.
func (r *Registry) Select(minLevel Level, req Request) (Provider, error) {
	if err := req.validate(); err != nil {
		return nil, err
	}
	r.mu.RLock()
	providers := r.providers
	r.mu.RUnlock()

	var best Provider
	var reasons []string
	for _, p := range providers {
		if err := Check(p, minLevel, req); err != nil {
			reasons = append(reasons, err.Error())
		} else if best == nil || p.Level() < best.Level() {
			best = p
		}
	}
	switch {
	case best != nil:
		return best, nil
	case len(providers) == 0:
		return nil, fmt.Errorf("%w: the registry is empty", ErrNoProvider)
	}
	return nil, fmt.Errorf("%w: %s", ErrNoProvider, strings.Join(reasons, "; "))
}

// Execute runs req on the provider that [Registry.Select] picks. If that one
// fails, it tries no other: the program may already have had effects.
func Execute(ctx context.Context, registry *Registry, minLevel Level, req Request) (Outcome, error) {
	p, err := registry.Select(minLevel, req)
	if err != nil {
		return Outcome{}, err
	}
	outcome, err := p.Exec(ctx, req)
	outcome.Detail.Provider, outcome.Detail.Level = p.ID(), p.Level()
	return outcome, err
}
