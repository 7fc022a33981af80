package seccomp

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/seccomp/internal/bpftest"
)

const (
	pass    = unix.SECCOMP_RET_ALLOW
	ask     = unix.SECCOMP_RET_USER_NOTIF
	kill    = unix.SECCOMP_RET_KILL_PROCESS
	enosys  = unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)
	eperm   = unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)
	noAF    = unix.SECCOMP_RET_ERRNO | uint32(unix.EAFNOSUPPORT)
	noProto = unix.SECCOMP_RET_ERRNO | uint32(unix.EPROTONOSUPPORT)

	// The kernel ignores this bit of an int argument.
	highBit = 1 << 32
)

var nativeArch = map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64}[runtime.GOARCH]

type expectation struct {
	name   string
	want   uint32
	number uint32
	args   []uint64
}

func expect(name string, want, number uint32, args ...uint64) expectation {
	return expectation{name, want, number, args}
}

func checkVerdicts(t *testing.T, filter Filter, expectations ...expectation) {
	t.Helper()
	run := bpftest.New(t, filter)
	for _, e := range expectations {
		assert.Equal(t, e.want, run(nativeArch, e.number, e.args...), e.name)
	}
}

func TestBuiltinVerdicts(t *testing.T) {
	for _, denySetID := range []bool{false, true} {
		checkVerdicts(t, Builtin(denySetID),
			expect("read", pass, unix.SYS_READ),
			expect("clone3", pass, unix.SYS_CLONE3),
			expect("close_range", pass, unix.SYS_CLOSE_RANGE),
			expect("ptrace", pass, unix.SYS_PTRACE),
			expect("a call from the future", enosys, 900),
			expect("the call that tracers skip with", enosys, 0xffffffff),
			expect("io_uring", enosys, unix.SYS_IO_URING_SETUP),
			expect("bpf", enosys, unix.SYS_BPF),
			expect("userfaultfd", enosys, unix.SYS_USERFAULTFD),
			expect("keyctl", enosys, unix.SYS_KEYCTL),
			expect("add_key", enosys, unix.SYS_ADD_KEY),
			expect("perf", enosys, unix.SYS_PERF_EVENT_OPEN),
			expect("open_by_handle_at", enosys, unix.SYS_OPEN_BY_HANDLE_AT),
			expect("fsopen", enosys, unix.SYS_FSOPEN),
			expect("mount", eperm, unix.SYS_MOUNT),
			expect("setns", eperm, unix.SYS_SETNS),
			expect("thread", pass, unix.SYS_CLONE, unix.CLONE_VM|unix.CLONE_THREAD),
			expect("clone a user namespace", eperm, unix.SYS_CLONE, unix.CLONE_NEWUSER|unix.CLONE_NEWNET),
			expect("unshare a user namespace", eperm, unix.SYS_UNSHARE, unix.CLONE_NEWUSER),
			expect("unshare a cgroup namespace", pass, unix.SYS_UNSHARE, unix.CLONE_NEWCGROUP),
			expect("TIOCSCTTY", pass, unix.SYS_IOCTL, 0, unix.TIOCSCTTY),
			expect("musl's sign-extended request", pass, unix.SYS_IOCTL, 0, 0xffffffff<<32|unix.TIOCGPTN),
			expect("TIOCSTI", eperm, unix.SYS_IOCTL, 0, unix.TIOCSTI),
			expect("TIOCSTI in disguise", eperm, unix.SYS_IOCTL, 0, unix.TIOCSTI|highBit),
			expect("TIOCLINUX in disguise", eperm, unix.SYS_IOCTL, 0, unix.TIOCLINUX|highBit),
			expect("no randomisation", pass, unix.SYS_PERSONALITY, 0x40000),
			expect("query personality", pass, unix.SYS_PERSONALITY, ^uint64(0)),
			expect("READ_IMPLIES_EXEC", enosys, unix.SYS_PERSONALITY, 0x400000),
			expect("socketpair", pass, unix.SYS_SOCKETPAIR, unix.AF_UNIX, unix.SOCK_SEQPACKET),
			expect("TIPC pair", noAF, unix.SYS_SOCKETPAIR, unix.AF_TIPC),
			expect("Unix packets", pass, unix.SYS_SOCKET, unix.AF_UNIX, unix.SOCK_SEQPACKET),
			expect("TCP", pass, unix.SYS_SOCKET, unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, unix.IPPROTO_TCP),
			expect("ping", pass, unix.SYS_SOCKET, unix.AF_INET6, unix.SOCK_DGRAM, unix.IPPROTO_ICMPV6),
			expect("SCTP", noProto, unix.SYS_SOCKET, unix.AF_INET, unix.SOCK_STREAM, unix.IPPROTO_SCTP),
			expect("SCTP by type", noProto, unix.SYS_SOCKET, unix.AF_INET6, unix.SOCK_SEQPACKET),
			expect("DCCP", noProto, unix.SYS_SOCKET, unix.AF_INET, unix.SOCK_DCCP),
		)
	}
}

func TestBuiltinAllowsOnlyListedSockets(t *testing.T) {
	run := bpftest.New(t, Builtin(false))
	var families, netlink []uint64
	for n := range uint64(64) {
		for _, value := range []uint64{n, n | highBit} {
			if run(nativeArch, unix.SYS_SOCKET, value, unix.SOCK_DGRAM) == pass {
				families = append(families, value)
			}
			if run(nativeArch, unix.SYS_SOCKET, unix.AF_NETLINK, unix.SOCK_RAW, value) == pass {
				netlink = append(netlink, value)
			}
		}
	}
	assert.Equal(t, []uint64{unix.AF_UNIX, unix.AF_INET, unix.AF_INET6, unix.AF_NETLINK}, families)
	assert.Equal(t, []uint64{unix.NETLINK_ROUTE, unix.NETLINK_SOCK_DIAG}, netlink)
}

func TestForeignArchitectureKills(t *testing.T) {
	const x32 = 1 << 30
	for _, filter := range []string{builtinAmd64, builtinDenySetIDAmd64, denySetIDAmd64} {
		run := bpftest.New(t, []byte(filter))
		assert.EqualValues(t, pass, run(unix.AUDIT_ARCH_X86_64, 1))
		assert.EqualValues(t, kill, run(unix.AUDIT_ARCH_X86_64, 1|x32))
		assert.EqualValues(t, kill, run(unix.AUDIT_ARCH_I386, 1))
	}
	for _, filter := range []string{builtinArm64, builtinDenySetIDArm64, denySetIDArm64} {
		run := bpftest.New(t, []byte(filter))
		assert.EqualValues(t, pass, run(unix.AUDIT_ARCH_AARCH64, 64))
		assert.EqualValues(t, kill, run(unix.AUDIT_ARCH_ARM, 64))
	}
}

func TestInitVerdicts(t *testing.T) {
	for _, filter := range []Filter{Builtin(false), Builtin(true), DenySetID(), GuardInit()} {
		checkVerdicts(t, filter,
			expect("setrlimit", pass, unix.SYS_PRLIMIT64, 0, unix.RLIMIT_AS, 0x1000),
			expect("read another's limit", pass, unix.SYS_PRLIMIT64, 1, unix.RLIMIT_AS, 0, 0x1000),
			expect("set it", ask, unix.SYS_PRLIMIT64, 1, unix.RLIMIT_AS, 0x1000),
			expect("set it in disguise", ask, unix.SYS_PRLIMIT64, 1|highBit, unix.RLIMIT_AS, highBit),
		)
	}
	for _, c := range []struct {
		filter        string
		arch, prlimit uint32
	}{
		{guardInitAmd64, unix.AUDIT_ARCH_I386, 340},
		{guardInitAmd64, unix.AUDIT_ARCH_X86_64, 302 | 1<<30},
		{guardInitArm64, unix.AUDIT_ARCH_ARM, 369},
	} {
		run := bpftest.New(t, []byte(c.filter))
		assert.EqualValues(t, pass, run(c.arch, c.prlimit, 0, unix.RLIMIT_AS, 0x1000))
		assert.EqualValues(t, ask, run(c.arch, c.prlimit, 1, unix.RLIMIT_AS, 0x1000))
	}
}

// askInstead gives chmod's verdict where that of the other calls is known.
var askInstead = map[uint32]uint32{pass: pass, eperm: ask}

func TestSetIDVerdicts(t *testing.T) {
	for _, filter := range []Filter{Builtin(true), DenySetID()} {
		for mode, want := range map[uint64]uint32{0o1777: pass, 0o4755: eperm, 0o2644: eperm, 0o6755: eperm} {
			checkVerdicts(t, filter,
				expect("fchmod", askInstead[want], unix.SYS_FCHMOD, 0, mode),
				expect("fchmodat", askInstead[want], unix.SYS_FCHMODAT, 0, 0, mode),
				expect("mknodat", want, unix.SYS_MKNODAT, 0, 0, mode|unix.S_IFREG),
				expect("O_CREAT", want, unix.SYS_OPENAT, 0, 0, unix.O_CREAT|unix.O_RDWR, mode),
				expect("O_TMPFILE", want, unix.SYS_OPENAT, 0, 0, unix.O_TMPFILE|unix.O_RDWR, mode),
				expect("a mode that open ignores", pass, unix.SYS_OPENAT, 0, 0, unix.O_DIRECTORY, mode),
				expect("mkdirat", pass, unix.SYS_MKDIRAT, 0, 0, mode),
				expect("a filter", pass, unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC),
				expect("a listener", unix.SECCOMP_RET_ERRNO|uint32(unix.EBUSY), unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER),
				expect("openat2", enosys, unix.SYS_OPENAT2),
				expect("fchmodat2", enosys, unix.SYS_FCHMODAT2),
				expect("io_uring", enosys, unix.SYS_IO_URING_SETUP),
			)
		}
	}
	checkVerdicts(t, Builtin(false), expect("fchmod", pass, unix.SYS_FCHMOD, 0, 0o4755), expect("openat2", pass, unix.SYS_OPENAT2))
	checkVerdicts(t, DenySetID(), expect("the rest is the custom profile's business", pass, unix.SYS_KEYCTL))
}

func TestSetIDVerdictsOnAmd64sOlderCalls(t *testing.T) {
	const open, creat, chmod, mknod = 2, 85, 90, 133
	for _, filter := range []string{builtinDenySetIDAmd64, denySetIDAmd64} {
		run := bpftest.New(t, []byte(filter))
		for mode, want := range map[uint64]uint32{0o755: pass, 0o4755: eperm, 0o2755: eperm} {
			assert.Equal(t, want, run(unix.AUDIT_ARCH_X86_64, open, 0, unix.O_CREAT, mode))
			assert.Equal(t, askInstead[want], run(unix.AUDIT_ARCH_X86_64, chmod, 0, mode))
			for _, number := range []uint32{creat, mknod} {
				assert.Equal(t, want, run(unix.AUDIT_ARCH_X86_64, number, 0, mode))
			}
		}
	}
}

// onFilteredThread runs do on a thread that ends with it.
func onFilteredThread(t *testing.T, filter Filter, do func()) {
	loaded := make(chan error)
	go func() {
		runtime.LockOSThread()
		err := filter.Load()
		if err == nil {
			do()
		}
		loaded <- err
	}()
	require.NoError(t, <-loaded)
}

func TestOnTheKernel(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, unix.Chmod(dir, 0o2755))
	file := filepath.Join(dir, "file")
	require.NoError(t, os.WriteFile(file, nil, 0o600))
	openat2 := func() error {
		fd, err := unix.Openat2(unix.AT_FDCWD, file, &unix.OpenHow{})
		if err != nil {
			return err
		}
		return unix.Close(fd)
	}

	onFilteredThread(t, Builtin(true), func() {
		assert.ErrorIs(t, unix.Chmod(file, 0o4700), unix.ENOSYS, "nobody listens")
		assert.ErrorIs(t, openat2(), unix.ENOSYS)
		runtime.GC()

		cmd := exec.Command("sh", "-c", "mkdir sub && test -g sub && echo inherited && chmod u+s file")
		cmd.Dir = dir
		cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
		out, err := cmd.CombinedOutput()
		assert.Error(t, err)
		assert.Contains(t, string(out), "inherited\nchmod:")
	})

	assert.NoError(t, unix.Chmod(file, 0o4700), "other threads are not filtered")
	assert.NoError(t, openat2())
}

func TestLoadRefusesMalformedFilters(t *testing.T) {
	assert.ErrorIs(t, Filter(nil).Load(), errors.ErrUnsupported)
	assert.ErrorIs(t, Builtin(false)[:12].Load(), unix.EINVAL)
}
