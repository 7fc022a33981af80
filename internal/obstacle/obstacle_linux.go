// Package obstacle finds the policies of a host that keep every sandbox from
// starting. The kernel reports them all with the same few errors.
package obstacle

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/launch"
)

// A Kind groups the obstacles that one line of a report covers.
type Kind string

// The kinds of obstacle.
const (
	Namespaces  Kind = "namespaces"
	AppArmor    Kind = "apparmor"
	OuterFilter Kind = "syscalls"
	Proc        Kind = "proc"
)

// An Obstacle is one such policy.
type Obstacle struct {
	Kind       Kind
	Cause, Fix string

	// errnos are what it makes the kernel return, and at says whether it can do so
	// at a step of the set-up. A nil at means at any.
	errnos []unix.Errno
	at     func(step, path string) bool
}

// A Host holds the facts that obstacles are found from.
type Host struct {
	Proc fs.FS

	// Program is the path of the running executable.
	Program string

	// Filtered says that a seccomp filter refuses to make namespaces.
	Filtered bool
}

// Look gathers the facts about this host.
func Look() Host {
	program, _ := os.Executable()
	// The kernel itself rejects both as invalid: the one has no arguments, and the
	// other comes from a process with threads.
	_, _, clone := unix.Syscall(unix.SYS_CLONE3, 0, 0, 0)
	unshare := unix.Unshare(unix.CLONE_NEWUSER)
	mode, _ := unix.PrctlRetInt(unix.PR_GET_SECCOMP, 0, 0, 0, 0)
	filtered := mode == unix.SECCOMP_MODE_FILTER && (clone != unix.EINVAL || errors.Is(unshare, unix.EPERM))
	return Host{Proc: os.DirFS("/proc"), Program: program, Filtered: filtered}
}

// Behind returns the obstacle on this host that explains a failed step.
func Behind(step, path string, err error) (Obstacle, bool) {
	var errno unix.Errno
	if !errors.As(err, &errno) {
		return Obstacle{}, false
	}
	return Look().behind(step, path, errno)
}

func (h Host) behind(step, path string, errno unix.Errno) (Obstacle, bool) {
	for _, o := range h.All() {
		if slices.Contains(o.errnos, errno) && (o.at == nil || o.at(step, path)) {
			return o, true
		}
	}
	// A limit above zero shows only by being reached.
	if errno == unix.ENOSPC && atClone(step, path) {
		return Obstacle{
			Kind:  Namespaces,
			Cause: "a limit on the number of namespaces is reached, here or outside this container",
			Fix:   "run fewer sandboxes, or raise those that this lists: sysctl -ar '^user.max_.*_namespaces'",
		}, true
	}
	return Obstacle{}, false
}

// All returns the obstacles that the facts point to. Some may not stop this
// caller, so they count only once a sandbox has failed to start.
func (h Host) All() []Obstacle {
	var all []Obstacle
	for _, find := range []func() *Obstacle{h.outerFilter, h.namespaceLimit, h.unprivilegedBan, h.chroot, h.appArmor, h.proc} {
		if o := find(); o != nil {
			all = append(all, *o)
		}
	}
	return all
}

func atClone(step, _ string) bool { return step == launch.StepNamespaces }

func (h Host) read(name string) string {
	data, _ := fs.ReadFile(h.Proc, name)
	return string(bytes.TrimRight(data, "\n\x00"))
}

func (h Host) isAdmin() bool {
	_, rest, _ := strings.Cut(h.read("self/status"), "CapEff:\t")
	hex, _, _ := strings.Cut(rest, "\n")
	capabilities, _ := strconv.ParseUint(hex, 16, 64)
	return capabilities&(1<<unix.CAP_SYS_ADMIN) != 0
}

func (h Host) mounts() []*mountinfo.Info {
	mounts, _ := mountinfo.GetMountsFromReader(strings.NewReader(h.read("self/mountinfo")), nil)
	return mounts
}

func (h Host) outerFilter() *Obstacle {
	if !h.Filtered {
		return nil
	}
	return &Obstacle{
		Kind:  OuterFilter,
		Cause: "an outer seccomp filter, such as Docker's default, forbids new namespaces",
		Fix: "start the container with --security-opt seccomp=unconfined (Kubernetes: seccompProfile type Unconfined), " +
			"or take RestrictNamespaces= and SystemCallFilter= out of the systemd unit",
		errnos: []unix.Errno{unix.EPERM, unix.ENOSYS},
	}
}

func (h Host) namespaceLimit() *Obstacle {
	for _, kind := range []string{"user", "mnt", "pid", "net", "ipc", "uts", "cgroup"} {
		if name := "max_" + kind + "_namespaces"; h.read("sys/user/"+name) == "0" {
			return &Obstacle{
				Kind:   Namespaces,
				Cause:  "the sysctl user." + name + " is 0",
				Fix:    "as root, run: sysctl -w user." + name + "=65536",
				errnos: []unix.Errno{unix.ENOSPC},
				at:     func(step, _ string) bool { return strings.Contains(step, "namespace") },
			}
		}
	}
	if h.read("self/status") == "" || h.read("self/uid_map") != "" {
		return nil
	}
	return &Obstacle{
		Kind:   Namespaces,
		Cause:  "the kernel has no user namespaces",
		Fix:    "use one built with CONFIG_USER_NS",
		errnos: []unix.Errno{unix.EINVAL},
		at:     atClone,
	}
}

func (h Host) unprivilegedBan() *Obstacle {
	if h.read("sys/kernel/unprivileged_userns_clone") != "0" || h.isAdmin() {
		return nil
	}
	return &Obstacle{
		Kind:   Namespaces,
		Cause:  "the sysctl kernel.unprivileged_userns_clone keeps user namespaces for root",
		Fix:    "as root, run: sysctl -w kernel.unprivileged_userns_clone=1",
		errnos: []unix.Errno{unix.EPERM},
		at:     atClone,
	}
}

func (h Host) chroot() *Obstacle {
	mounts := h.mounts()
	if len(mounts) == 0 || slices.ContainsFunc(mounts, func(m *mountinfo.Info) bool { return m.Mountpoint == "/" }) {
		return nil
	}
	return &Obstacle{
		Kind:   Namespaces,
		Cause:  "the kernel allows no user namespace inside a chroot",
		Fix:    "enter this root with pivot_root or systemd-nspawn, or run nsbox outside it with --rootfs",
		errnos: []unix.Errno{unix.EPERM},
		at:     atClone,
	}
}

func (h Host) appArmor() *Obstacle {
	label := h.read("self/attr/apparmor/current")
	if profile, confined := strings.CutSuffix(label, " (enforce)"); confined {
		return &Obstacle{
			Kind:   AppArmor,
			Cause:  "the AppArmor profile " + strconv.Quote(profile) + " forbids mounts or namespaces",
			Fix:    "start the container with --security-opt apparmor=unconfined, or allow userns, mount and pivot_root in that profile",
			errnos: []unix.Errno{unix.EACCES},
			at: func(step, path string) bool {
				return atClone(step, path) || strings.HasPrefix(step, "mount") && (path == "/" || path == "/proc")
			},
		}
	}
	if label != "unconfined" || h.read("sys/kernel/apparmor_restrict_unprivileged_userns") != "1" || h.isAdmin() {
		return nil
	}
	return &Obstacle{
		Kind:   AppArmor,
		Cause:  "AppArmor gives a program without a profile no rights in a user namespace (kernel.apparmor_restrict_unprivileged_userns)",
		Fix:    "run: " + profileCommand(h.Program),
		errnos: []unix.Errno{unix.EPERM, unix.EACCES},
	}
}

// profileCommand returns the shell command that lets a program make user namespaces.
func profileCommand(program string) string {
	name := []byte("nsbox")
	var pattern strings.Builder
	for _, c := range []byte(program) {
		switch {
		case 'a' <= c && c <= 'z', 'A' <= c && c <= 'Z', '0' <= c && c <= '9', c == '_', c == '-', c == '.':
			name = append(name, c)
			pattern.WriteByte(c)
		case c == '/':
			name = append(name, '.')
			pattern.WriteByte(c)
		default: // it may mean something to AppArmor or to the shell
			name = append(name, '_')
			fmt.Fprintf(&pattern, `\x%02x`, c)
		}
	}
	return fmt.Sprintf(`printf '%%s\n' 'abi <abi/4.0>, profile %s "%s" flags=(unconfined) { userns, }' | `+
		`sudo tee /etc/apparmor.d/%[1]s && sudo apparmor_parser -r /etc/apparmor.d/%[1]s`, name, &pattern)
}

func (h Host) proc() *Obstacle {
	mounts := h.mounts()
	if len(mounts) == 0 {
		return &Obstacle{Kind: Proc, Cause: "/proc is not mounted", Fix: "as root, run: mount -t proc proc /proc", errnos: []unix.Errno{unix.ENOENT}}
	}
	// The kernel does not count mounts on these, which are always empty.
	harmless := []string{"/proc/sys/fs/binfmt_misc", "/proc/fs/nfsd", "/proc/xen"}
	for _, m := range mounts {
		if strings.HasPrefix(m.Mountpoint, "/proc/") && !slices.Contains(harmless, m.Mountpoint) {
			return &Obstacle{
				Kind:  Proc,
				Cause: "a mount masks " + strconv.Quote(m.Mountpoint) + ", and the kernel gives no fresh /proc while one does",
				Fix: "start the container with --security-opt systempaths=unconfined (Kubernetes: procMount Unmasked), " +
					"or take ProtectKernelTunables= and ProtectKernelLogs= out of the systemd unit",
				errnos: []unix.Errno{unix.EPERM},
				at:     func(_, path string) bool { return path == "/proc" },
			}
		}
	}
	return nil
}
