package nsbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/launch"
	"github.com/nsbox/nsbox/internal/reexec"
	"github.com/nsbox/nsbox/pkg/cgroup"
	"github.com/nsbox/nsbox/pkg/mount"
	"github.com/nsbox/nsbox/pkg/netfilter"
	"github.com/nsbox/nsbox/pkg/rootfs"
	"github.com/nsbox/nsbox/pkg/secret"
)

// platform is the Linux part of a Sandbox. Commands and files need only client;
// the rest is the owner's.
type platform struct {
	client *launch.Client
	init   *launch.Init
	host   *cgroup.Host
	group  *cgroup.Group

	// network is nil for a sandbox that has only its loopback.
	network *sandboxNetwork

	// proxy is nil unless a secret has a host.
	proxy secret.Proxy

	storage storage

	// attached is set in a client of a detached sandbox, which has no init, host or group.
	attached *attachment

	// cpuTimeErr says why CPU time cannot be limited, if so.
	cpuTimeErr error

	// empty says that init has reported the end of every process.
	empty atomic.Bool
}

// A blueprint collects what init is to build. Each feature adds its part.
type blueprint struct {
	// asked holds the limits before defaults.
	asked Limits

	root  rootfs.Spec
	setup reexec.Setup

	// shares are the host trees to show, which become part of root.
	shares []*share

	// writable are the host paths whose links are not to be trusted.
	writable []string

	// intercept is read by planNetwork.
	intercept netfilter.Intercept
	bindings  []secret.Binding

	nodes []*node

	// identity is whom the workload runs as on the host.
	identity launch.Identity
}

// SetInitProgram makes the nsbox executable at path serve as the first process
// of sandboxes, in place of the calling program. That starts faster than a large
// program, and is needed where the caller is a library in one not written in Go.
// It must be the same version of nsbox.
func SetInitProgram(path string) error { return launch.SetProgram(path) }

// build creates the sandbox. On failure, destroy undoes what was done.
func (s *Sandbox) build(ctx context.Context, asked Limits) error {
	limits := s.config.Limits
	b := &blueprint{asked: asked, root: rootfs.Spec{Tmp: max(limits.Tmp, 0), Shm: max(limits.Shm, 0), Home: max(limits.Disk, 0)}}
	b.writable = append(s.config.writablePaths(), s.distrusted...)
	defer b.close()
	defer b.closeNodes()
	// Whatever bad input can fail comes first, while there is little to undo.
	steps := []func(*blueprint) error{
		s.checkLimits,
		s.openStores,
		s.planBase,
		s.planWorkspace,
		s.planHome,
		s.planVolumes,
		func(b *blueprint) error { return s.planRuntime(ctx, b) },
		s.planDevices,
		s.planSecrets,
		s.planFilter,
		s.planNetwork,
		s.startProxy,
		s.startInit,
		// From here on, our work overlaps with init's own start-up.
		s.startNetwork,
		s.applyLimits,
		s.assignIdentity,
		s.grantDevices,
		func(b *blueprint) error { return s.trustProxy(ctx, b) },
		s.sendSetup,
		s.noteCovered,
	}
	for _, step := range steps {
		if err := step(b); err != nil && s.init != nil && !s.init.Alive() {
			return cmp.Or(s.awaitInit(ctx), publicError(err)) // its end is the likelier cause
		} else if err != nil {
			return publicError(err)
		}
	}
	if s.hurried && s.network.await(ctx) == nil {
		return nil
	}
	s.sweep()
	return cmp.Or(s.awaitInit(ctx), s.network.await(ctx))
}

func (s *Sandbox) awaitInit(ctx context.Context) error {
	err := s.init.Ready(ctx)
	if errors.Is(err, launch.ErrGone) {
		return &SetupError{Step: "start the sandbox", Err: errors.New("its init died")}
	}
	return publicError(err)
}

func (s *Sandbox) startInit(b *blueprint) (err error) {
	cgroupDir := -1
	if s.host.Version() == 2 { // init is born into it
		if err := s.createGroup(); err != nil {
			return err
		}
		cgroupDir = s.group.InitFD()
	}
	var ownErr error
	if s.init, err = launch.Start(cgroupDir, func() { ownErr = cmp.Or(s.createGroup(), planSystem(b)) }); err == nil {
		s.client = s.init.Client
	}
	return cmp.Or(err, ownErr)
}

var system struct {
	sync.Mutex
	ops  []rootfs.Op
	read time.Time
}

// planSystem looks at the host's directories at most once a second.
func planSystem(b *blueprint) error {
	system.Lock()
	defer system.Unlock()
	if time.Since(system.read) > time.Second {
		ops, err := rootfs.System(os.DirFS("/"))
		if err != nil {
			return &SetupError{Step: "plan the root", Err: err}
		}
		system.ops, system.read = ops, time.Now()
	}
	b.root.System = system.ops
	return nil
}

func (s *Sandbox) sendSetup(b *blueprint) error {
	defer s.group.Release()
	for _, share := range b.shares {
		if share.Target == "/" {
			b.root.Base = &share.Op
		} else {
			b.root.Extra = append(b.root.Extra, share.Op)
		}
	}
	b.setup.Plan, b.setup.Standby = rootfs.Compose(b.root), s.pooled
	return s.init.Setup(&b.setup)
}

// endProcesses returns once no process of the workload is left.
func (s *Sandbox) endProcesses() {
	switch {
	case s.init == nil:
	case s.empty.Load():
		s.init.Stop()
	default:
		s.init.Close()
	}
}

// stop orders the end of every process, without waiting.
func (s *Sandbox) stop() { s.init.Stop() }

// isEmpty reports whether every process is known to have ended.
func (s *Sandbox) isEmpty() bool { return s.empty.Load() }

func (s *Sandbox) alive() bool { return s.init.Alive() }

// publicError turns the errors of internal packages into this one's.
func publicError(err error) error {
	if errors.Is(err, launch.ErrGone) {
		return ErrClosed
	}
	failure, ok := errors.AsType[*launch.Error](err)
	if !ok {
		return err
	}
	public := &SetupError{Step: failure.Step, Path: failure.Path, Err: failure.Err}
	switch {
	case failure.Step == mount.StepMountPoint:
		public.Fix = "it lies in a host directory, where nsbox creates nothing: create it there, or choose another target"
	case failure.Step == mount.StepOverlay && errors.Is(err, unix.EINVAL):
		public.Fix = "an overlay needs a directory with nothing mounted beneath it, on a file system that overlayfs supports"
	case blameHost(public):
	case errors.Is(err, unix.ENOSYS):
		public.Err = fmt.Errorf("%w: %w", failure.Err, errors.ErrUnsupported)
		public.Fix = "nsbox needs Linux 6.1 or later, and no outer filter that hides its calls; run nsbox doctor"
	}
	return public
}
