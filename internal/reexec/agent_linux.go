package reexec

import (
	"errors"
	"runtime"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// loadFilter puts the calling thread under filter. Init then answers the calls
// that the filter cannot judge.
func (s *server) loadFilter(filter []byte) error {
	program := bpfProgram(filter)
	load := func(flags uintptr) (int, unix.Errno) {
		fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(program)))
		return int(fd), errno
	}
	listener, errno := load(unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV)
	switch errno {
	case 0:
		// Few workloads ever ask, so the agent gets no thread before one does.
		s.watch(listener, func() {
			_ = unix.EpollCtl(s.epoll, unix.EPOLL_CTL_DEL, listener, nil)
			go answerQuestions(listener)
		})
		return nil
	case unix.EBUSY: // nsbox itself runs under a listener, and there can be only one
		instructions := unsafe.Slice(program.Filter, program.Len)
		for i, instruction := range instructions {
			if instruction.Code == unix.BPF_RET && instruction.K == unix.SECCOMP_RET_USER_NOTIF {
				instructions[i].K = unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)
			}
		}
		if _, errno = load(0); errno == 0 {
			return nil
		}
	}
	return failed("load the seccomp filter", "", errno)
}

// A question is the kernel's struct seccomp_notif: a call that waits for init.
type question struct {
	id     uint64
	thread uint32
	_      uint32
	number int32
	_      uint32
	_      uint64
	args   [6]uint64
}

// An answer is the kernel's struct seccomp_notif_resp.
type answer struct {
	id    uint64
	_     int64
	errno int32
	flags uint32
}

func ioctl[T any](fd int, request uintptr, value *T) error {
	return retry(func() error {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(unsafe.Pointer(value))); errno != 0 {
			return errno
		}
		return nil
	})
}

func answerQuestions(listener int) {
	runtime.LockOSThread()
	// No cgroup bounds this work, so after a burst it gets a tenth of a core.
	const burst, share = 10 * time.Second, 10
	var paidUntil time.Time
	for {
		var q question
		if err := ioctl(listener, unix.SECCOMP_IOCTL_NOTIF_RECV, &q); errors.Is(err, unix.ENOENT) { // withdrawn
			continue
		} else if err != nil {
			die("wait for a filtered call", err)
		}
		began := time.Now()
		_ = ioctl(listener, unix.SECCOMP_IOCTL_NOTIF_SEND, q.answer(listener)) // its thread may be dead
		if paidUntil.Before(began) {
			paidUntil = began
		}
		paidUntil = paidUntil.Add(share * time.Since(began))
		time.Sleep(time.Until(paidUntil) - burst)
	}
}

// answer makes the call in the workload's place, with its permissions. Were the
// workload let go on instead, a path or a pid could mean something else by then.
func (q *question) answer(listener int) *answer {
	act := q.setLimit
	switch q.number {
	case sysChmod, unix.SYS_FCHMOD, unix.SYS_FCHMODAT:
		act = q.chmodDirectory
	default:
		if unix.Tgkill(q.integer(0), int(q.thread), 0) == nil { // its own process, whose pid lasts
			return &answer{id: q.id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}
		}
	}
	err := error(unix.EPERM)
	if memory, openErr := unix.Open(q.proc()+"/mem", unix.O_RDWR|unix.O_CLOEXEC, 0); openErr == nil {
		defer CloseAll(memory)
		// While the call still waits, no other thread can have had its id.
		if ioctl(listener, unix.SECCOMP_IOCTL_NOTIF_ID_VALID, &q.id) == nil {
			setEffectiveCapabilities(0)
			err = act(memory)
			setEffectiveCapabilities(Capabilities)
		}
	}
	return &answer{id: q.id, errno: -int32(replyTo(err).Errno)}
}

func (q *question) integer(arg int) int { return int(int32(q.args[arg])) }
func (q *question) proc() string        { return "/proc/" + strconv.Itoa(int(q.thread)) }

// setLimit is prlimit for any process but init.
func (q *question) setLimit(memory int) error {
	var limit, old unix.Rlimit
	bytesOf := func(l *unix.Rlimit) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(l)), unsafe.Sizeof(*l)) }
	if n, _ := unix.Pread(memory, bytesOf(&limit), int64(q.args[2])); n != len(bytesOf(&limit)) {
		return unix.EFAULT
	}
	pid := q.integer(0)
	// Before the next check, or a free pid could become one of init's threads after it.
	if _, err := unix.Getpgid(pid); err != nil {
		return err
	}
	if pid == 0 || unix.Tgkill(1, pid, 0) == nil {
		return unix.EPERM
	}
	if err := unix.Prlimit(pid, q.integer(1), &limit, &old); err != nil || q.args[3] == 0 {
		return err
	}
	if n, _ := unix.Pwrite(memory, bytesOf(&old), int64(q.args[3])); n != len(bytesOf(&old)) {
		return unix.EFAULT
	}
	return nil
}

// sysChmod is amd64's number. No call that the filter asks about has it elsewhere.
const sysChmod = 90

// chmodDirectory is chmod for a directory, where a set-ID bit grants nobody's rights.
func (q *question) chmodDirectory(memory int) (err error) {
	dir, name, mode := q.integer(0), ".", q.args[1]
	switch q.number {
	case sysChmod:
		dir = unix.AT_FDCWD
		name, err = readPath(memory, q.args[0])
	case unix.SYS_FCHMODAT:
		mode = q.args[2]
		name, err = readPath(memory, q.args[1])
	default:
		if dir < 0 {
			err = unix.EBADF
		}
	}
	if err != nil {
		return err
	}
	fd, err := q.open(dir, name)
	if err != nil {
		return err
	}
	defer CloseAll(fd)
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		return unix.EPERM
	}
	return unix.Chmod("/proc/self/fd/"+strconv.Itoa(fd), uint32(mode)&0o7777)
}

// open finds what the caller means by name in dir, and none of init's descriptors.
func (q *question) open(dir int, name string) (int, error) {
	// This is how the C library changes a mode without following a link.
	if number, ok := strings.CutPrefix(name, "/proc/self/fd/"); ok {
		if fd, err := strconv.Atoi(number); err == nil && fd >= 0 {
			dir, name = fd, "."
		}
	}
	base := q.proc() + "/cwd"
	if dir != unix.AT_FDCWD && !strings.HasPrefix(name, "/") {
		base = q.proc() + "/fd/" + strconv.Itoa(dir)
	}
	start, err := unix.Open(base, unix.O_PATH|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOENT) {
		return -1, unix.EBADF
	}
	if err != nil || name == "." {
		return start, err
	}
	defer CloseAll(start)
	return unix.Openat2(start, name, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_MAGICLINKS})
}

func readPath(memory int, address uint64) (string, error) {
	var buffer [unix.PathMax]byte
	n, _ := unix.Pread(memory, buffer[:], int64(address))
	name, _, ended := strings.Cut(string(buffer[:max(n, 0)]), "\x00")
	switch {
	case ended:
		return name, nil
	case n == len(buffer):
		return "", unix.ENAMETOOLONG
	}
	return "", unix.EFAULT
}
