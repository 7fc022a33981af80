package nsbox

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
)

// A Sandbox is a confined place in which commands run and files last. It is
// safe for concurrent use, and is never reused once closed.
type Sandbox struct {
	// distrusted are host paths that it is not shown, but another's workload can change.
	distrusted []string

	// hurried lets build return before the sandbox is ready. The start of its
	// first command then reports the rest of the set-up.
	hurried bool

	// pooled says that it will wait a while for its first command.
	pooled bool

	platform

	// config has its defaults filled in.
	config Config

	// baseEnv is what the sandbox itself sets, and env that with the Config's on top.
	baseEnv, env environment

	enforced []string

	// entrypoint and defaultArgs are the image's.
	entrypoint, defaultArgs []string

	// runtime is nil without one. If it is set before build, it is not resolved again.
	runtime *resolvedRuntime
	warm    atomic.Pointer[warmInterpreter]

	// release, if set, closes the sandbox for its pool, off the caller's path.
	release  func()
	prepared any

	closing  sync.Once
	closeErr error
	cleanups []func() error
}

// New creates a sandbox. It lasts until Close, until ctx is done, or until the
// calling process ends, however that happens. It does not run StartCmd.
func New(ctx context.Context, config Config) (*Sandbox, error) {
	s, err := new(Sandbox).create(ctx, config)
	if err != nil {
		return nil, err
	}
	// The context may end at once, so Close must not race with this.
	ready := make(chan struct{})
	defer close(ready)
	stop := context.AfterFunc(ctx, func() {
		<-ready
		_ = s.Close()
	})
	s.onClose(func() error { stop(); return nil })
	return s, nil
}

// create is New with a context that bounds only the creation. The fields that are
// set already adjust it.
func (s *Sandbox) create(ctx context.Context, config Config) (*Sandbox, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	s.config, s.baseEnv = config.withDefaults(), defaultEnvironment()
	err := s.build(ctx, config.Limits)
	if err == nil {
		err = s.composeEnv()
	}
	if err != nil {
		_ = s.destroy()
		return nil, err
	}
	return s, nil
}

func (s *Sandbox) composeEnv() (err error) {
	s.env, err = s.baseEnv.with(threadVariables(s.config.Limits, runtime.NumCPU())...).expand(s.config.Env)
	return err
}

// onClose adds what to undo once no process is left. The last added runs first.
func (s *Sandbox) onClose(cleanup func() error) { s.cleanups = append(s.cleanups, cleanup) }

// Close ends every process in the sandbox and frees all that it holds. Commands
// that were running end with [ReasonKilled]. For a sandbox from a [Pool], Close
// returns once the end has been ordered, and the pool does the rest.
func (s *Sandbox) Close() error {
	if s.release != nil {
		s.release()
		return nil
	}
	return s.destroy()
}

func (s *Sandbox) destroy() error {
	s.closing.Do(func() {
		s.endProcesses()
		for _, cleanup := range slices.Backward(s.cleanups) {
			s.closeErr = errors.Join(s.closeErr, cleanup())
		}
	})
	return s.closeErr
}

// Config returns the sandbox's config, with the defaults filled in.
func (s *Sandbox) Config() Config { return s.config }

// Enforced names the protections that hold, as in [Result.Enforced].
func (s *Sandbox) Enforced() []string { return slices.Clone(s.enforced) }

// Usage is what all of a sandbox's processes have used. What the host cannot
// measure is zero.
type Usage struct {
	CPU        Duration `json:"cpuMs"`
	Memory     int64    `json:"memoryBytes"`
	PeakMemory int64    `json:"peakMemoryBytes"`
	Pids       int      `json:"pids"`
}
