//go:build linux && cgo && libseccomp

package main

import (
	"slices"
	"strings"

	libseccomp "github.com/seccomp/libseccomp-golang"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/seccomp/internal/profile"
)

// A policy is two filters, because libseccomp cannot say "all but these
// arguments" in an allowlist. A call runs only if it passes both.
type policy struct {
	name      string
	allowlist []profile.Rule // anything else gets ENOSYS; if nil, the guards alone bind every convention
	guards    []profile.Rule // anything else passes
}

func policies(arch string) []policy {
	return []policy{
		{"builtin", allowlist(), guards()},
		{"builtinDenySetID", allowlist(), slices.Concat(guards(), setIDGuards())},
		{"denySetID", []profile.Rule{allow(knownCalls(arch))}, slices.Concat(initGuards(), setIDGuards())},
		{"guardInit", nil, initGuards()},
	}
}

func allowlist() []profile.Rule {
	rules := []profile.Rule{allow(allowed), refuse(privileged, unix.EPERM)}

	// Debuggers and sanitizers turn address randomisation off. The flags left
	// out weaken memory protection further.
	const linux32, uname26, noRandomize, query = 0x8, 0x20000, 0x40000, 0xffffffff
	return append(rules,
		allow("personality", masked(0, query&^(linux32|uname26|noRandomize), 0)),
		allow("personality", intIs(0, query)))
}

func guards() []profile.Rule {
	rules := []profile.Rule{
		refuse("ioctl", unix.EPERM, intIs(1, unix.TIOCSTI)),
		refuse("ioctl", unix.EPERM, intIs(1, unix.TIOCLINUX)),
		refuse("ioctl", unix.EPERM, intIs(1, unix.TIOCSETD)), // loads line discipline modules

		// Every other namespace needs a capability that only this one grants.
		refuse("clone unshare", unix.EPERM, hasBit(0, unix.CLONE_NEWUSER)),
	}
	return slices.Concat(rules, socketGuards(), initGuards())
}

// initGuards cover the one call by which a process may change another of its
// user that holds more capabilities. Only init knows which ids its threads have.
func initGuards() []profile.Rule {
	const pid, newLimit = 0, 2
	return []profile.Rule{askInit("prlimit64", compare(pid, "NE", 0), compare(newLimit, "NE", 0))}
}

// socketGuards leave Unix sockets, TCP, UDP, ping and the netlink protocols that
// list interfaces and sockets. Asking for any other can load a kernel module.
func socketGuards() []profile.Rule {
	const family, kind, protocol, kindMask = 0, 1, 2, 0xf
	rules := []profile.Rule{
		refuse("socketpair", unix.EAFNOSUPPORT, compare(family, "NE", unix.AF_UNIX)),
		refuse("socket", unix.EAFNOSUPPORT, compare(family, "GT", unix.AF_NETLINK)),
	}
	for af := range uint64(unix.AF_NETLINK) {
		if af != unix.AF_UNIX && af != unix.AF_INET && af != unix.AF_INET6 {
			rules = append(rules, refuse("socket", unix.EAFNOSUPPORT, compare(family, "EQ", af)))
		}
	}
	only := func(af uint64, args ...profile.Arg) {
		for _, arg := range args {
			rules = append(rules, refuse("socket", unix.EPROTONOSUPPORT, compare(family, "EQ", af), arg))
		}
	}
	only(unix.AF_NETLINK, compare(protocol, "GT", unix.NETLINK_SOCK_DIAG),
		compare(protocol, "EQ", 1), compare(protocol, "EQ", 2), compare(protocol, "EQ", 3))
	for _, af := range []uint64{unix.AF_INET, unix.AF_INET6} {
		// SOCK_RDM, SOCK_SEQPACKET and SOCK_DCCP share bit 2; SOCK_PACKET has bit 3.
		only(af, hasBit(kind, 4), masked(kind, kindMask, unix.SOCK_PACKET), compare(protocol, "GT", unix.IPPROTO_ICMPV6))
	}
	return rules
}

// setIDGuards need no rule for mkdir, where the kernel ignores both bits.
func setIDGuards() []profile.Rule {
	// These take their modes from memory, which a filter cannot read.
	rules := []profile.Rule{refuse("openat2 io_uring_setup io_uring_enter io_uring_register", unix.ENOSYS)}

	// While init dies, a listener of the workload's own could answer in its place.
	rules = append(rules, refuse("seccomp", unix.EBUSY, hasBit(1, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER)))

	const tmpfile = unix.O_TMPFILE &^ unix.O_DIRECTORY
	for _, bit := range []uint64{unix.S_ISUID, unix.S_ISGID} {
		rules = append(rules,
			askInit("chmod fchmod", hasBit(1, bit)), // a filter cannot tell a directory from a file
			askInit("fchmodat", hasBit(2, bit)),
			refuse("creat mknod", unix.EPERM, hasBit(1, bit)),
			refuse("mknodat", unix.EPERM, hasBit(2, bit)))
		// Unless open creates a file, its mode is whatever the register held.
		for _, creates := range []uint64{unix.O_CREAT, tmpfile} {
			rules = append(rules,
				refuse("open", unix.EPERM, hasBit(1, creates), hasBit(2, bit)),
				refuse("openat", unix.EPERM, hasBit(2, creates), hasBit(3, bit)))
		}
	}
	return rules
}

// knownCalls names every call of Linux 5.17, the last that setIDGuards was
// checked against. Later ones include fchmodat2.
func knownCalls(arch string) string {
	const uretprobe, uprobe, newest = 335, 336, 450
	token, _ := libseccomp.GetArchFromString(arch)
	var names []string
	for call := range libseccomp.ScmpSyscall(newest + 1) {
		if name, err := call.GetNameByArch(token); err == nil && call != uretprobe && call != uprobe {
			names = append(names, name)
		}
	}
	return strings.Join(names, " ")
}

func allow(names string, args ...profile.Arg) profile.Rule {
	return profile.Rule{Names: strings.Fields(names), Action: "SCMP_ACT_ALLOW", Args: args}
}

func refuse(names string, errno unix.Errno, args ...profile.Arg) profile.Rule {
	return profile.Rule{Names: strings.Fields(names), Action: "SCMP_ACT_ERRNO", ErrnoRet: new(uint16(errno)), Args: args}
}

func askInit(names string, args ...profile.Arg) profile.Rule {
	return profile.Rule{Names: strings.Fields(names), Action: "SCMP_ACT_NOTIFY", Args: args}
}

// compare looks at all 64 bits, though the kernel ignores the upper half of an
// int. So a refusal by "EQ" needs one by "GT" beside it.
func compare(index uint, op string, value uint64) profile.Arg {
	return profile.Arg{Index: index, Op: "SCMP_CMP_" + op, Value: value}
}

func masked(index uint, mask, value uint64) profile.Arg {
	return profile.Arg{Index: index, Op: "SCMP_CMP_MASKED_EQ", Value: mask, ValueTwo: value}
}

func intIs(index uint, value uint64) profile.Arg { return masked(index, 0xffffffff, value) }
func hasBit(index uint, bit uint64) profile.Arg  { return masked(index, bit, bit) }
