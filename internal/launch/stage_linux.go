package launch

import (
	"errors"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/reexec"
	"github.com/nsbox/nsbox/internal/spawn"
	"github.com/nsbox/nsbox/pkg/mount"
	"github.com/nsbox/nsbox/pkg/rootfs"
)

var sysctls = []string{
	// Seccomp cannot read clone3's flags, so this is what stops nested namespaces.
	"/proc/sys/user/max_user_namespaces=0",
	"/proc/sys/net/ipv4/ip_unprivileged_port_start=0",
	"/proc/sys/net/ipv4/ping_group_range=1000 1000",
}

// stage sets the namespaces up and builds most of the root, from a helper, so that
// this work overlaps with init's own start.
func (p *Init) stage(setup *reexec.Setup) error {
	const usualSteps = 288
	if setup.LeaveRoot {
		defer keepDumpable()()
	}
	return p.withHelper(unix.CLONE_NEWNS|unix.CLONE_NEWNET|unix.CLONE_NEWUTS, usualSteps, func(helper *spawn.Process) error {
		prepareNamespaces(helper, setup)
		script := mount.NewScript(helper, setup.Plan)
		ops, err := script.Done(helper.Run())
		if failure, ok := errors.AsType[*mount.Error](err); ok {
			return (*Error)(failure)
		}
		if err != nil {
			return err
		}
		return p.lifeline.send(&reexec.Staged{Ops: ops})
	})
}

func prepareNamespaces(helper *spawn.Process, setup *reexec.Setup) {
	// An empty table of its own, without the cost of copying ours.
	helper.Call(stepEnter, unix.SYS_CLOSE_RANGE, 0, ^uintptr(0)>>32, unix.CLOSE_RANGE_UNSHARE)
	helper.Call("set the host name", unix.SYS_SETHOSTNAME, helper.String(rootfs.Hostname), uintptr(len(rootfs.Hostname)))
	for _, sysctl := range sysctls {
		path, value, _ := strings.Cut(sysctl, "=")
		helper.WriteFile("write "+path, path, 0, 0, value)
	}
	const stepLoopback, socket = "bring up lo", 0
	helper.Call(stepLoopback, unix.SYS_SOCKET, unix.AF_UNIX, unix.SOCK_DGRAM)
	helper.Call(stepLoopback, unix.SYS_IOCTL, socket, unix.SIOCSIFFLAGS, spawn.Pointer(helper, loopbackUp()))
	helper.Call(stepLoopback, unix.SYS_CLOSE, socket)
	helper.Call(stepEnter, unix.SYS_UMASK, 0o022)
	if setup.DropGroups {
		helper.Call(stepEnter, unix.SYS_SETGROUPS, 0, 0)
	}
	if setup.LeaveRoot {
		// What it creates is the workload's. Its other ids stay root's, since it shares our memory.
		helper.Call(stepEnter, unix.SYS_SETFSGID, rootfs.ID)
		helper.Call(stepEnter, unix.SYS_SETFSUID, rootfs.ID)
	}
}

var dumpable struct {
	sync.Mutex
	helpers, before int
}

// keepDumpable returns what restores our PR_SET_DUMPABLE, which the kernel resets
// when a process that shares our memory changes an id.
func keepDumpable() (restore func()) {
	dumpable.Lock()
	defer dumpable.Unlock()
	if dumpable.helpers++; dumpable.helpers == 1 {
		dumpable.before, _ = unix.PrctlRetInt(unix.PR_GET_DUMPABLE, 0, 0, 0, 0)
	}
	return func() {
		dumpable.Lock()
		defer dumpable.Unlock()
		if dumpable.helpers--; dumpable.helpers == 0 {
			_ = unix.Prctl(unix.PR_SET_DUMPABLE, uintptr(dumpable.before), 0, 0, 0)
		}
	}
}
