package rootfs

import (
	"path"
	"slices"
	"strings"
)

// A Spec holds what differs from one root to the next.
type Spec struct {
	// Base is an Overlay at "/". If nil, the root shows System, which is what
	// the function of that name returned.
	Base   *Op
	System []Op

	// Sizes in bytes of /tmp, /dev/shm and the home directory.
	Tmp, Shm, Home int64

	// ResolvConf is /etc/resolv.conf, and Hosts holds more lines for /etc/hosts.
	ResolvConf, Hosts string

	// Cgroups holds the binds that show the sandbox its own.
	Cgroups []Op

	// Extra holds the workspace, volumes and anything else that the caller
	// adds, in any order. An Op replaces the built-in one with its Target.
	Extra []Op
}

var (
	devices = []string{"null", "zero", "full", "random", "urandom", "tty"}

	// What else is sensitive in /proc only the host's root can read.
	maskedInProc = []string{"acpi/", "cmdline", "interrupts", "kallsyms", "keys", "scsi/"}
)

// Compose plans a root.
func Compose(spec Spec) Plan {
	const usualOps = 80
	plan := make(Plan, 0, usualOps+len(spec.Extra))
	if spec.Base != nil {
		// A fresh /dev hides whatever nodes the base has.
		plan = append(plan, *spec.Base, Op{Kind: Tmpfs, Target: "/dev", Mode: 0o755})
	} else {
		plan = append(plan, Op{Kind: Tmpfs, Target: "/", Mode: 0o755},
			Op{Kind: Dir, Target: "/run", Mode: 0o755},
			Op{Kind: Symlink, Target: "/var/run", Data: "../run"},
			Op{Kind: Symlink, Target: "/var/tmp", Data: "../tmp"})
		plan = append(plan, spec.System...)
	}
	plan = appendGeneratedEtc(plan, spec)
	plan = append(appendKernel(plan), spec.Cgroups...)
	plan = append(plan,
		Op{Kind: Tmpfs, Target: "/dev/shm", Size: spec.Shm, Mode: 0o1777, Writable: true},
		Op{Kind: Tmpfs, Target: "/tmp", Size: spec.Tmp, Mode: 0o1777, Writable: true},
		Op{Kind: Tmpfs, Target: Home, Size: spec.Home, Mode: 0o700, Writable: true})

	// A mount hides all that lies beneath it, so none of that is made.
	plan = slices.DeleteFunc(plan, func(builtin Op) bool {
		return builtin.Target != "/" && slices.ContainsFunc(spec.Extra, func(extra Op) bool {
			return extra.Target == builtin.Target || extra.hides(builtin)
		})
	})
	builtins := len(plan)
	plan = appendPins(append(plan, spec.Extra...), spec.Extra)
	slices.SortStableFunc(plan[builtins:], func(a, b Op) int {
		return strings.Count(a.Target, "/") - strings.Count(b.Target, "/")
	})
	return plan
}

// appendPins holds in place the host directories that lead to a mask or a
// read-only mount. A workload could otherwise rename one, and then replace what
// the mount guards, or find it uncovered in the next sandbox.
func appendPins(plan Plan, extra []Op) Plan {
	for _, guard := range extra {
		if guard.Kind != Mask && (guard.Kind != Bind || guard.Writable) {
			continue
		}
		var under Op
		for _, op := range extra {
			if op.Target != guard.Target && op.hides(guard) && len(op.Target) > len(under.Target) {
				under = op
			}
		}
		if under.Kind != Bind || !under.Writable {
			continue
		}
		for dir := path.Dir(guard.Target); len(dir) > len(under.Target); dir = path.Dir(dir) {
			if pin := (Op{Kind: Pin, Target: dir}); !slices.Contains(plan, pin) {
				plan = append(plan, pin)
			}
		}
	}
	return plan
}

func (op Op) hides(other Op) bool { return op.Kind.Mounts() && Within(other.Target, op.Target) }

func appendKernel(plan Plan) Plan {
	plan = append(plan, Op{Kind: Proc, Target: "/proc"}, Op{Kind: Protect, Target: "/proc/sys"})
	for _, name := range maskedInProc {
		dir, isDir := strings.CutSuffix(name, "/")
		plan = append(plan, Op{Kind: Mask, Target: "/proc/" + dir, IsFile: !isDir})
	}
	for _, name := range devices {
		plan = append(plan, Op{Kind: Device, Target: "/dev/" + name, Source: "/dev/" + name})
	}
	const cpus = "/sys/devices/system/cpu" // libc and numerical libraries read their topology here
	return append(plan,
		Op{Kind: Devpts, Target: "/dev/pts"},
		Op{Kind: Symlink, Target: "/dev/ptmx", Data: "pts/ptmx"},
		Op{Kind: Symlink, Target: "/dev/fd", Data: "/proc/self/fd"},
		Op{Kind: Symlink, Target: "/dev/stdin", Data: "/proc/self/fd/0"},
		Op{Kind: Symlink, Target: "/dev/stdout", Data: "/proc/self/fd/1"},
		Op{Kind: Symlink, Target: "/dev/stderr", Data: "/proc/self/fd/2"},
		Op{Kind: Bind, Target: cpus, Source: cpus, Optional: true})
}

func appendGeneratedEtc(plan Plan, spec Spec) Plan {
	file := func(name, data string) Op { return Op{Kind: File, Target: "/etc/" + name, Data: data, Mode: 0o644} }
	return append(plan,
		file("passwd", "root:x:0:0::/root:/bin/sh\n"+
			User+":x:1000:1000::"+Home+":/bin/sh\n"+
			"nobody:x:65534:65534::/nonexistent:/bin/false\n"),
		file("group", "root:x:0:\n"+User+":x:1000:\nnogroup:x:65534:\n"),
		file("hostname", Hostname+"\n"),
		file("hosts", "127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.1.1 "+Hostname+"\n"+spec.Hosts),
		file("resolv.conf", spec.ResolvConf),
		file("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n"),
		Op{Kind: Symlink, Target: "/etc/mtab", Data: "/proc/self/mounts"})
}
