package cgroup

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/containerd/cgroups/v3"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/shortage"
)

const mountRoot = "/sys/fs/cgroup"

// A Host is a parent cgroup, and what can be enforced beneath it. It is safe for
// concurrent use.
type Host struct {
	version int

	// parents are the directories to make groups in: one on v2, one for each
	// usable hierarchy on v1, and none if nothing is usable.
	parents []string

	// parentOf indexes parents, for each feature that is not missing.
	parentOf [featureCount]int
	missing  [featureCount]error

	// unusable is set if a parent was named and is of no use at all, or if a
	// shortage kept us from seeing what it offers.
	unusable error

	controllers string // on v2, those that children get, as "+cpu +pids"
	cpuset      string // on v1, the directory of the caller's own, if any
	checkSwap   func() error
}

var (
	hostsMu sync.Mutex
	hosts   = map[string]*Host{}
)

// Open returns the Host for a parent cgroup, given as a path like those in
// /proc/self/cgroup. A relative path is beneath the caller's own cgroup, in each
// hierarchy, so "" is the caller's own. Open never fails; [Host.Check] says what
// the Host lacks.
//
// On v2, a cgroup that holds processes cannot give controllers to its children.
// Open may therefore move the calling process, and no other: into a leaf of its
// own cgroup, or into a scope that it asks systemd for.
func Open(parent string) *Host {
	hostsMu.Lock()
	defer hostsMu.Unlock()
	h := hosts[parent]
	if h == nil {
		if h = open(parent); !shortage.Is(h.unusable) {
			hosts[parent] = h
		}
	}
	return h
}

func open(parent string) *Host {
	h := &Host{}
	h.checkSwap = sync.OnceValue(h.probeSwap)
	// Not cgroups.Mode, which remembers a failure for good.
	var mounted unix.Statfs_t
	err := unix.Statfs(mountRoot, &mounted)
	switch {
	case err != nil:
		err = cmp.Or(shortage.Only(err), error(errNotMounted))
	case mounted.Type == unix.CGROUP2_SUPER_MAGIC:
		h.version = 2
		err = h.openV2(parent)
	default:
		h.version = 1
		err = h.openV1(parent)
	}
	if err != nil {
		for f := range h.missing {
			h.missing[f] = err
		}
	}
	if parent != "" && len(h.parents) == 0 {
		h.unusable = fmt.Errorf("cgroup parent %q: %w", parent, h.missing[Memory])
	}
	if i := slices.IndexFunc(h.missing[:], shortage.Is); i >= 0 {
		h.unusable = h.missing[i]
	}
	return h
}

// unsupported blames err on the host, unless it is a shortage.
func unsupported(err error, fix string) error {
	if shortage.Is(err) {
		return err
	}
	return &UnsupportedError{Cause: err.Error(), Fix: fix}
}

var errNotMounted = &UnsupportedError{
	Cause: "no cgroup filesystem is mounted at " + mountRoot,
	Fix:   "as root, run: mount -t cgroup2 cgroup2 " + mountRoot,
}

// Version returns 1 or 2, or 0 if the host has no cgroup filesystem.
func (h *Host) Version() int { return h.version }

// Parents returns the directories in which groups are made.
func (h *Host) Parents() []string { return append([]string(nil), h.parents...) }

// Check returns nil if groups on this host have the feature, and otherwise an
// [*UnsupportedError]. A limit on swap holds on a host that has no swap, though
// it grants none; see [HasSwap].
func (h *Host) Check(f Feature) error {
	if f == Swap {
		return h.checkSwap()
	}
	return h.missing[f]
}

// HasSwap reports whether the machine has any swap space.
func HasSwap() bool {
	var info unix.Sysinfo_t
	return unix.Sysinfo(&info) != nil || info.Totalswap > 0
}

func (h *Host) probeSwap() error {
	if err := h.missing[Memory]; err != nil || !HasSwap() {
		return err
	}
	parent, file := at(h.parents[h.parentOf[Memory]]), "memory.memsw.limit_in_bytes"
	if h.version == 2 {
		file = "memory.swap.max"
		if isTrueRoot(parent) { // which has no limit files to look at
			if probe, err := claim(parent.path); err == nil {
				defer func() { _ = h.remove(probe.path); closeFD(&probe.fd) }()
				parent = probe
			}
		}
	}
	if parent.has(file) {
		return nil
	}
	return &UnsupportedError{
		Cause: "the kernel does not account for swap by cgroup",
		Fix:   "boot with swapaccount=1",
	}
}

// ownCgroups returns the caller's path in each v1 hierarchy, and on v2.
func ownCgroups() (v1 map[string]string, v2 string, err error) {
	v1, v2, err = cgroups.ParseCgroupFileUnified("/proc/self/cgroup")
	if err != nil {
		return nil, "", unsupported(err, "mount /proc")
	}
	return v1, v2, nil
}

func resolve(own, parent string) string {
	if path.IsAbs(parent) {
		return path.Clean(parent)
	}
	return path.Join(own, parent)
}

// inInitialNamespace reports whether /proc/self/cgroup holds whole paths.
var inInitialNamespace = sync.OnceValue(func() bool {
	const initialInode = 0xEFFFFFFB
	return namespaceInode("cgroup") == initialInode
})

func namespaceInode(kind string) uint64 {
	var st unix.Stat_t
	if unix.Stat("/proc/self/ns/"+kind, &st) != nil {
		return 0
	}
	return st.Ino
}

// A hierarchy is a mounted cgroup filesystem.
type hierarchy struct {
	mountpoint string
	root       string // the cgroup at the mount point
	device     uint64
}

// findHierarchy describes the filesystem that is mounted at a path.
func findHierarchy(mountpoint string) (hierarchy, error) {
	var st unix.Stat_t
	if err := unix.Stat(mountpoint, &st); err != nil {
		return hierarchy{}, cmp.Or(shortage.Only(err), error(errNotMounted))
	}
	found := hierarchy{mountpoint: mountpoint, root: "/", device: st.Dev}
	if st.Ino == 1 && inInitialNamespace() {
		return found, nil // the whole tree, so the long mount table need not be read
	}
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	if err != nil {
		return found, unsupported(err, "mount /proc")
	}
	err = errNotMounted
	for _, m := range mounts { // a later mount hides an earlier one
		var top unix.Stat_t
		if unix.Stat(m.Mountpoint, &top) == nil && top.Dev == st.Dev && top.Ino == st.Ino {
			found.root, err = m.Root, nil
		}
	}
	return found, err
}

// dir returns the directory of a cgroup. It never guesses, since a group in the
// wrong place would escape the caller's own limits.
func (m hierarchy) dir(cgroup string) (dir, error) {
	rest, ok := strings.CutPrefix(cgroup+"/", strings.TrimSuffix(m.root, "/")+"/")
	if !ok || strings.HasPrefix(rest, "../") {
		return dir{}, &UnsupportedError{
			Cause: fmt.Sprintf("cgroup %s cannot be found in the mount at %s, which shows %s", cgroup, m.mountpoint, m.root),
			Fix:   "mount the cgroup filesystem afresh in this cgroup namespace",
		}
	}
	return at(path.Join(m.mountpoint, rest)), nil
}

// checkWritable explains why no group can be made in d, if that is so.
func checkWritable(d dir, fixPermission string) error {
	switch err := d.access(".", unix.W_OK); {
	case err == nil, shortage.Is(err):
		return err
	case errors.Is(err, unix.ENOENT):
		return &UnsupportedError{Cause: d.path + " does not exist", Fix: "create it, or name another cgroup parent"}
	case errors.Is(err, unix.EROFS):
		return &UnsupportedError{
			Cause: d.path + " is mounted read-only",
			Fix:   "give the container a writable cgroup: docker run --security-opt writable-cgroups=true, or podman run --security-opt unmask=/sys/fs/cgroup",
		}
	default:
		return &UnsupportedError{Cause: fmt.Sprintf("uid %d cannot make a cgroup in %s: %v", unix.Geteuid(), d.path, err), Fix: fixPermission}
	}
}

func missingController(name string) error {
	return &UnsupportedError{
		Cause: "the " + name + " cgroup controller is not available",
		Fix:   "boot with systemd.unified_cgroup_hierarchy=1 cgroup_enable=" + name,
	}
}
