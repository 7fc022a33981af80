package nsbox

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/launch"
	"github.com/nsbox/nsbox/internal/obstacle"
	"github.com/nsbox/nsbox/internal/reexec"
	"github.com/nsbox/nsbox/internal/statedir"
	"github.com/nsbox/nsbox/pkg/cgroup"
	"github.com/nsbox/nsbox/pkg/seccomp"
)

// hostChecks lists what Doctor reports, in order.
func hostChecks() []hostCheck {
	return []hostCheck{
		{"kernel", checkKernel},
		checkObstacle(obstacle.Namespaces, "user namespaces are allowed"),
		checkObstacle(obstacle.AppArmor, "no rule is in the way"),
		checkObstacle(obstacle.OuterFilter, "no outer seccomp filter is in the way"),
		checkObstacle(obstacle.Proc, "a fresh /proc can be mounted"),
		{"seccomp", checkSeccomp},
		{"cgroup", checkCgroup},
		checkLimit(cgroup.Memory),
		checkLimit(cgroup.Swap),
		checkLimit(cgroup.CPU),
		checkLimit(cgroup.Pids),
		checkLimit(cgroup.CPUTime),
		{"idmap", checkIDMapping},
		{"overlay", checkOverlay},
		{"network", checkNetwork},
		{"uplink", checkUplink},
		{"state", checkStateDir},
	}
}

func checkKernel(e *examination) HostCheck {
	var name unix.Utsname
	_ = unix.Uname(&name) // fails only for a bad pointer
	release := unix.ByteSliceToString(name.Release[:])
	var major, minor int
	_, _ = fmt.Sscanf(release, "%d.%d", &major, &minor)
	if major > 6 || major == 6 && minor >= 1 {
		return passed("Linux " + release)
	}
	if e.trial == nil {
		return passed("Linux " + release + ", which works but is older than the tested 6.1")
	}
	return HostCheck{Status: CheckFailed, Detail: "Linux " + release + " is too old", Fix: "upgrade to Linux 6.1 or later"}
}

func checkObstacle(kind obstacle.Kind, clear string) hostCheck {
	return hostCheck{string(kind), func(e *examination) HostCheck {
		if e.trial != nil {
			for _, found := range obstacle.Look().All() {
				if found.Kind == kind {
					return HostCheck{Status: CheckFailed, Detail: found.Cause, Fix: found.Fix}
				}
			}
			return passed("nothing known is in the way")
		}
		return passed(clear)
	}}
}

func checkSeccomp(e *examination) HostCheck {
	switch mode, err := unix.PrctlRetInt(unix.PR_GET_SECCOMP, 0, 0, 0, 0); {
	case mode < 0 || err != nil:
		return HostCheck{Status: CheckFailed, Detail: "the kernel has no seccomp", Fix: "use one built with CONFIG_SECCOMP_FILTER"}
	case e.trial != nil:
		return skipped()
	case seccomp.CanCompile:
		return passed("the built-in filter loads, and --seccomp takes custom profiles")
	default:
		return passed("the built-in filter loads; custom profiles need a build with -tags libseccomp")
	}
}

func checkCgroup(*examination) HostCheck {
	host := openCgroupHost("")
	if parents := host.Parents(); len(parents) > 0 {
		return passed(fmt.Sprintf("v%d, beneath %s", host.Version(), strings.Join(parents, ", ")))
	}
	return checkOf(CheckUnavailable, host.Check(cgroup.Memory))
}

func checkLimit(feature cgroup.Feature) hostCheck {
	return hostCheck{feature.String(), func(*examination) HostCheck {
		if err := openCgroupHost("").Check(feature); err != nil {
			return checkOf(CheckUnavailable, err)
		}
		detail := "--" + feature.String() + " is enforced"
		if feature == cgroup.Swap && !cgroup.HasSwap() {
			detail += ", though this host has no swap to grant"
		}
		return passed(detail)
	}}
}

// checkIDMapping tries the working directory, since it depends on the file system.
func checkIDMapping(e *examination) HostCheck {
	workload, err := new(launch.Init).Identity()
	if workload == launch.Caller() && err == nil {
		return passed("not needed: the workload runs as you")
	}
	if e.trial != nil {
		return skipped()
	}
	mapper := launch.Mapper{Workload: workload}
	defer mapper.Close()
	tree, err := unix.OpenTree(unix.AT_FDCWD, ".", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err == nil {
		defer reexec.CloseAll(tree)
		err = mapper.Map(tree, launch.Caller())
	}
	if err != nil {
		return HostCheck{
			Status: CheckUnavailable,
			Detail: "the working directory cannot be id-mapped (" + err.Error() + "), so one here that root owns cannot be shared writable",
			Fix:    "chown such a workspace to an ordinary user and group, or keep it on ext4, XFS or Btrfs and give nsbox CAP_SYS_ADMIN",
		}
	}
	return passed("the working directory's file system can be id-mapped")
}

func checkOverlay(e *examination) HostCheck {
	if e.trial != nil {
		return skipped()
	}
	// Nothing is to run, so any directory with no mount beneath it will do as the lower layer.
	box, err := New(e.ctx, Config{Rootfs: "/usr/bin"})
	if err == nil {
		err = box.Close()
	}
	if err != nil {
		return HostCheck{
			Status: CheckUnavailable,
			Detail: "--rootfs, --image and --overlay cannot work: " + err.Error(),
			Fix:    "as root, run: modprobe overlay",
		}
	}
	detail := "--rootfs, --image and --overlay can mount one"
	if !tmpfsHasAttributes() {
		detail += "; before Linux 6.6, directories that had files at the start cannot be removed in it"
	}
	return passed(detail)
}

func tmpfsHasAttributes() bool {
	fd, err := unix.MemfdCreate("probe", unix.MFD_CLOEXEC)
	if err != nil {
		return true // No news.
	}
	defer unix.Close(fd)
	return !errors.Is(unix.Fsetxattr(fd, "user.probe", nil, 0), unix.EOPNOTSUPP)
}

func checkStateDir(*examination) HostCheck {
	dir, err := statedir.Ensure()
	if err == nil {
		err = unix.Access(dir, unix.W_OK)
	}
	if err != nil {
		return HostCheck{
			Status: CheckUnavailable,
			Detail: fmt.Sprintf("detached sandboxes, images and environments cannot be kept in %s: %v", printable(dir), err),
			Fix:    "set NSBOX_STATE_DIR to a directory that you can write",
		}
	}
	return passed(dir)
}

// blameHost adds the cause and the fix to a failure that the host's policy explains.
func blameHost(failure *SetupError) bool {
	found, ok := obstacle.Behind(failure.Step, failure.Path, failure.Err)
	if ok {
		failure.Err = &blockedError{failure.Err, found.Cause}
		failure.Fix = found.Fix
	}
	return ok
}

type blockedError struct {
	err   error
	cause string
}

func (e *blockedError) Error() string   { return e.err.Error() + ": " + e.cause }
func (e *blockedError) Unwrap() []error { return []error{e.err, errors.ErrUnsupported} }
