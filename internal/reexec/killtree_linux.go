package reexec

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// killTree kills leader and every process in its cgroup namespace, which is its
// command's own. If it cannot be sure of them all, it kills the whole workload.
func killTree(leader int) {
	namespace, err := openNamespace(leader)
	// Read the mark first: a dead leader has none.
	_ = unix.Kill(-leader, unix.SIGKILL)
	_ = unix.Kill(leader, unix.SIGKILL)
	if gone(err) {
		return
	}
	// While it is open, no new namespace gets the same number.
	defer CloseAll(namespace)
	var mark unix.Stat_t
	if err != nil || unix.Fstat(namespace, &mark) != nil {
		killAll()
		return
	}
	hunt := hunt{mark: mark.Ino, killed: map[int]bool{}}
	if hunt.settle() {
		hunt.awaitDeaths()
		return
	}
	// Something keeps forking, and may be outrunning the search. Signals to -1
	// are atomic, so hold everything still for a moment.
	_ = unix.Kill(-1, unix.SIGSTOP)
	if !hunt.settle() {
		killAll()
	}
	_ = unix.Kill(-1, unix.SIGCONT)
	hunt.awaitDeaths()
}

type hunt struct {
	mark   uint64
	killed map[int]bool
}

// settle reports whether a whole pass met no new member while nothing forked.
func (h *hunt) settle() bool {
	const passes = 16
	for range passes {
		before, errBefore := lastPid()
		known := len(h.killed)
		_, errPass := h.pass()
		after, errAfter := lastPid()
		if errors.Join(errBefore, errPass, errAfter) != nil {
			return false
		}
		if len(h.killed) == known && before == after {
			return true
		}
	}
	return false
}

// awaitDeaths gives the killed a moment to let go of their files and ports.
func (h *hunt) awaitDeaths() {
	for pause := 100 * time.Microsecond; pause < time.Second; pause *= 2 {
		if alive, err := h.pass(); alive == 0 || err != nil {
			return
		}
		time.Sleep(pause)
	}
}

// pass kills and counts the members that it meets.
func (h *hunt) pass() (int, error) {
	pids, err := numbersIn("/proc")
	if err != nil {
		return 0, err
	}
	members := 0
	for _, pid := range pids {
		namespace, err := openNamespace(pid)
		if gone(err) {
			continue
		}
		if errors.Is(err, unix.EACCES) { // it may be a member
			_ = unix.Kill(pid, unix.SIGKILL)
			continue
		}
		var stat unix.Stat_t
		if err == nil {
			err = unix.Fstat(namespace, &stat)
			CloseAll(namespace)
		}
		if err != nil {
			return members, err
		}
		if stat.Ino == h.mark {
			_ = unix.Kill(pid, unix.SIGKILL)
			h.killed[pid] = true
			members++
		}
	}
	return members, nil
}

func gone(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ESRCH)
}

// openNamespace asks each thread in turn, since the first may have exited.
func openNamespace(pid int) (int, error) {
	dir := "/proc/" + strconv.Itoa(pid)
	fd, err := openMark(dir)
	if !gone(err) {
		return fd, err
	}
	threads, listErr := numbersIn(dir + "/task")
	if listErr != nil {
		return -1, listErr
	}
	for _, thread := range threads {
		if fd, err = openMark(dir + "/task/" + strconv.Itoa(thread)); !gone(err) {
			break
		}
	}
	return fd, err
}

// openMark fails with EACCES for a task that runs a program which init may not
// read. One that exits while it is looked at answers so too, but only once.
func openMark(task string) (fd int, err error) {
	for range 2 {
		if fd, err = unix.Open(task+"/ns/cgroup", unix.O_RDONLY|unix.O_CLOEXEC, 0); !errors.Is(err, unix.EACCES) {
			break
		}
	}
	return fd, err
}

func numbersIn(dir string) ([]int, error) {
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer CloseAll(fd)
	var numbers []int
	buffer := make([]byte, 8<<10)
	for {
		n, err := unix.ReadDirent(fd, buffer)
		if n <= 0 {
			return numbers, err
		}
		_, _, names := unix.ParseDirent(buffer[:n], -1, nil)
		for _, name := range names {
			if number, err := strconv.Atoi(name); err == nil {
				numbers = append(numbers, number)
			}
		}
	}
}

// lastPid returns the newest pid in the sandbox, the last field of loadavg.
func lastPid() (string, error) {
	fd, err := unix.Open("/proc/loadavg", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", err
	}
	defer CloseAll(fd)
	var buffer [128]byte
	n, err := unix.Read(fd, buffer[:])
	text := string(buffer[:max(n, 0)])
	return text[strings.LastIndexByte(text, ' ')+1:], err
}
