package launch

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/reexec"
	"github.com/nsbox/nsbox/internal/spawn"
	"github.com/nsbox/nsbox/pkg/rootfs"
)

// An Identity is a user and a group on the host.
type Identity struct{ UID, GID int }

// Caller returns this process's identity.
func Caller() Identity { return Identity{os.Geteuid(), os.Getegid()} }

// An idRange is a line of uid_map or gid_map.
type idRange struct{ first, outside, count int }

// ownIDs are the uids and gids that exist in this process's user namespace.
func ownIDs() (uids, gids []idRange, err error) {
	if known := knownIDs.Load(); known != nil {
		return known[0], known[1], nil
	}
	if uids, err = readIDMap("/proc/self/uid_map"); err == nil {
		gids, err = readIDMap("/proc/self/gid_map")
	}
	if err != nil {
		return nil, nil, &Error{Step: StepMapUser, Err: err}
	}
	knownIDs.Store(&[2][]idRange{uids, gids})
	return uids, gids, nil
}

var knownIDs atomic.Pointer[[2][]idRange]

func readIDMap(path string) (ranges []idRange, err error) {
	data, err := os.ReadFile(path)
	for fields := strings.Fields(string(data)); len(fields) >= 3; fields = fields[3:] {
		first, _ := strconv.Atoi(fields[0])
		outside, _ := strconv.Atoi(fields[1])
		count, _ := strconv.Atoi(fields[2])
		ranges = append(ranges, idRange{first, outside, count})
	}
	return ranges, err
}

// Identity returns whom the workload runs as. That is the caller, but for root,
// who gives each sandbox ids of its own.
func (p *Init) Identity() (Identity, error) {
	if os.Geteuid() != 0 {
		return Caller(), nil
	}
	uids, gids, err := ownIDs()
	if err != nil {
		return Identity{}, err
	}
	own := Identity{spareID(uids, p.Pid), spareID(gids, p.Pid)}
	if own.UID > 0 && own.GID > 0 {
		return own, nil
	}
	if len(uids) == 1 && uids[0].outside != 0 { // an ordinary user, called root in a namespace
		return Caller(), nil
	}
	return Identity{}, &Error{Step: StepMapUser, Err: fmt.Errorf(
		"this user namespace has no id besides root's; map a range of ids into it, or run nsbox as an ordinary user: %w", errors.ErrUnsupported)}
}

// spareID picks an id that no account has, and no other live sandbox.
func spareID(ranges []idRange, pid int) int {
	// Above the ranges that systemd and subuid hand to containers.
	const base, pids = 0x7000_0000, 1 << 22
	var widest idRange
	for _, r := range ranges {
		if r.first <= base && r.first+r.count >= base+pids {
			return base + pid
		}
		if r.count > widest.count {
			widest = r
		}
	}
	// In a container's narrow range, take the upper half but for "nobody".
	// Sandboxes may then share an id, which their namespaces still keep apart.
	const nobodies = 2
	if spare := widest.count/2 - nobodies; spare > 0 {
		return widest.first + widest.count/2 + pid%spare
	}
	return 0
}

// MapUser makes the sandbox's user be id on the host, and notes in setup what
// init must do to become it.
func (p *Init) MapUser(id Identity, setup *reexec.Setup) error {
	line := func(host int) string { return strconv.Itoa(rootfs.ID) + " " + strconv.Itoa(host) + " 1\n" }
	if id == Caller() {
		if err := writeProc(p.Pid, "setgroups", "deny"); err != nil {
			return err
		}
	} else {
		groups, err := unix.Getgroups()
		setup.LeaveRoot, setup.DropGroups = true, err != nil || len(groups) > 0
	}
	return writeIDMaps(p.Pid, line(id.UID), line(id.GID))
}

func writeIDMaps(pid int, uids, gids string) error {
	if err := writeProc(pid, "uid_map", uids); err != nil {
		return err
	}
	return writeProc(pid, "gid_map", gids)
}

func writeProc(pid int, name, text string) error {
	path := "/proc/" + strconv.Itoa(pid) + "/" + name
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		_, err = unix.Write(fd, []byte(text))
		reexec.CloseAll(fd)
	}
	if err != nil {
		return &Error{Step: StepMapUser, Err: &os.PathError{Op: "write", Path: path, Err: err}}
	}
	return nil
}

// FDPath returns the link in /proc to an open descriptor.
func FDPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// A Mapper makes mounts through which one identity's files belong to the
// workload. It needs CAP_SYS_ADMIN over the file system.
type Mapper struct {
	Workload   Identity
	namespaces map[Identity]int
}

// Map changes the detached mount tree so that owner and the workload trade places.
func (m *Mapper) Map(tree int, owner Identity) error {
	namespace, ok := m.namespaces[owner]
	if !ok {
		var err error
		if namespace, err = swappingNamespace(owner, m.Workload); err != nil {
			return err
		}
		if m.namespaces == nil {
			m.namespaces = map[Identity]int{}
		}
		m.namespaces[owner] = namespace
	}
	return unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE,
		&unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(namespace)})
}

// Close releases the mapper. Its mounts stay as they are.
func (m *Mapper) Close() {
	for _, namespace := range m.namespaces {
		reexec.CloseAll(namespace)
	}
}

// swappingNamespace opens a user namespace that swaps two identities. Every
// other id maps to itself, or its files could be neither changed nor deleted.
func swappingNamespace(a, b Identity) (int, error) {
	// The child exits at once, and until it is reaped its namespace can be set up.
	child := spawn.New(unix.CLONE_NEWUSER, 1)
	if failure := child.Start(); failure != nil {
		return -1, &Error{Step: StepNamespaces, Err: failure.Errno}
	}
	defer child.Reap()
	uids, gids, err := ownIDs()
	if err != nil {
		return -1, err
	}
	if err := writeIDMaps(child.Pid(), swapMap(uids, a.UID, b.UID), swapMap(gids, a.GID, b.GID)); err != nil {
		return -1, err
	}
	return unix.Open("/proc/"+strconv.Itoa(child.Pid())+"/ns/user", unix.O_RDONLY|unix.O_CLOEXEC, 0)
}

func swapMap(ranges []idRange, a, b int) string {
	var text strings.Builder
	line := func(inside, outside, count int) {
		if count > 0 {
			fmt.Fprintln(&text, inside, outside, count)
		}
	}
	low, high := min(a, b), max(a, b)
	line(low, high, 1)
	if low != high {
		line(high, low, 1)
	}
	for _, r := range ranges {
		next, end := r.first, r.first+r.count
		for _, hole := range []int{low, high} {
			if next <= hole && hole < end {
				line(next, next, hole-next)
				next = hole + 1
			}
		}
		line(next, next, end-next)
	}
	return text.String()
}
