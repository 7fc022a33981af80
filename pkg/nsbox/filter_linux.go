package nsbox

import (
	"errors"
	"runtime"
	"slices"

	"github.com/nsbox/nsbox/internal/statedir"
	"github.com/nsbox/nsbox/pkg/seccomp"
)

// planFilter chooses the seccomp filters. It follows whatever adds a share.
func (s *Sandbox) planFilter(b *blueprint) error {
	// A set-uid file in a host directory would give its owner's rights to anyone.
	writesToHost := slices.ContainsFunc(b.shares, (*share).writesToHost)
	b.setup.Filter = seccomp.Builtin(writesToHost)
	if len(b.setup.Filter) == 0 {
		return &SetupError{Step: "filter system calls on " + runtime.GOARCH, Err: errors.ErrUnsupported}
	}
	s.enforced = append(s.enforced, "seccomp", "network")
	if s.config.Seccomp == "" {
		return nil
	}
	cache, err := statedir.Path("seccomp")
	if err != nil {
		return err
	}
	b.setup.Filter = seccomp.GuardInit()
	if writesToHost {
		b.setup.Filter = seccomp.DenySetID()
	}
	b.setup.CommandFilter, err = seccomp.Compile(s.config.Seccomp, cache)
	return err
}
