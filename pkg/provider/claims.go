package provider

import (
	"errors"
	"fmt"
	"strings"
)

// Capable is a provider that says which budgets it enforces. One that does not
// say is taken to claim [SupportsBasic].
type Capable interface {
	Supports(Budget) bool
}

// CapableFunc makes a function [Capable], for a provider to embed.
type CapableFunc func(Budget) bool

// Supports calls f. A nil f claims [SupportsBasic].
func (f CapableFunc) Supports(b Budget) bool {
	if f == nil {
		return SupportsBasic(b)
	}
	return f(b)
}

// SupportsAll is the claim to enforce every budget.
func SupportsAll(Budget) bool { return true }

// SupportsBasic is the claim to enforce wall clock, calls and bytes, but not memory.
func SupportsBasic(b Budget) bool { return b.MaxMemory == 0 }

// An EgressEnforcer is a provider that confines the network. Any other is taken
// to be [EgressUnrestricted].
type EgressEnforcer interface {
	EgressMode() EgressMode
}

// Selective is a provider that cannot take every request, such as one in
// another language or with a Dir.
type Selective interface {
	// Accepts returns nil, or why the provider cannot run req.
	Accepts(req Request) error
}

// Check returns nil if p claims all that minLevel and req ask for, and otherwise
// an error that lists what it lacks.
func Check(p Provider, minLevel Level, req Request) error {
	var lacks []string
	if p.Level() < minLevel {
		lacks = append(lacks, fmt.Sprintf("level %v is below %v", p.Level(), minLevel))
	}
	if selective, ok := p.(Selective); ok {
		if err := selective.Accepts(req); err != nil {
			lacks = append(lacks, err.Error())
		}
	}
	capable, ok := p.(Capable)
	if !ok {
		capable = CapableFunc(SupportsBasic)
	}
	if !capable.Supports(req.Budget) {
		lacks = append(lacks, "cannot enforce "+unsupportedParts(capable, req.Budget))
	}
	egress := EgressUnrestricted
	if enforcer, ok := p.(EgressEnforcer); ok {
		egress = enforcer.EgressMode()
	}
	if egress < req.Egress {
		lacks = append(lacks, fmt.Sprintf("egress is %v, not %v", egress, req.Egress))
	}
	if lacks == nil {
		return nil
	}
	return errors.New(p.ID() + ": " + strings.Join(lacks, ", "))
}

func unsupportedParts(capable Capable, b Budget) string {
	var names []string
	try := func(name string, part Budget) {
		if part != (Budget{}) && !capable.Supports(part) {
			names = append(names, name)
		}
	}
	try("WallClock", Budget{WallClock: b.WallClock})
	try("MaxCalls", Budget{MaxCalls: b.MaxCalls})
	try("MaxBytes", Budget{MaxBytes: b.MaxBytes})
	try("MaxMemory", Budget{MaxMemory: b.MaxMemory})
	if names == nil {
		return "this budget"
	}
	return strings.Join(names, " or ")
}
