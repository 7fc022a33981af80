package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// A group's owner holds a lock on each of its directories, which the kernel
// drops when the owner dies. That alone decides what Sweep may remove. The name,
// nsbox-PIDNS-PID-RANDOM, only lets Sweep pass over a live owner's groups without
// opening them.
const namePrefix = "nsbox-"

var pidNamespace = sync.OnceValue(func() string { return strconv.FormatUint(namespaceInode("pid"), 16) })

func newID() string {
	return pidNamespace() + "-" + strconv.Itoa(os.Getpid()) + "-" + strconv.FormatUint(uint64(rand.Uint32()), 16)
}

func parseName(name string) (namespace string, pid int, ok bool) {
	id, ok := strings.CutPrefix(name, namePrefix)
	if !ok {
		return "", 0, false
	}
	namespace, id, _ = strings.Cut(id, "-")
	owner, random, _ := strings.Cut(id, "-")
	_, namespaceErr := strconv.ParseUint(namespace, 16, 64)
	_, randomErr := strconv.ParseUint(random, 16, 32)
	pid, pidErr := strconv.Atoi(owner)
	return namespace, pid, namespaceErr == nil && randomErr == nil && pidErr == nil && pid > 0
}

// claim makes a locked directory with a new name.
func claim(parent string) (d dir, err error) {
	// Until it is locked, a sweep from another pid namespace may take it.
	for range 8 {
		if d, err = claimNamed(parent, namePrefix+newID()); !lostRace(err) {
			break
		}
	}
	return d, err
}

func lostRace(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrExist) || errors.Is(err, unix.EWOULDBLOCK)
}

func claimNamed(parent, name string) (dir, error) {
	d, err := at(parent).mkdir(name)
	if err != nil {
		return d, err
	}
	if err = unix.Flock(d.fd, unix.LOCK_EX|unix.LOCK_NB); err == nil {
		err = d.access("cgroup.procs", unix.F_OK)
	}
	if err != nil {
		_ = unix.Rmdir(d.path)
		closeFD(&d.fd)
	}
	return d, d.fail("lock", "", err)
}

// Sweep removes the groups whose owners died without closing them. One that
// still holds a process, or is another user's, is left for a later sweep.
func (h *Host) Sweep() {
	// On v1 a group is in the first hierarchy for as long as it is in any, so a
	// long list in another is worth reading only after a find in the first.
	found := false
	for i, parent := range h.parents {
		if i == 0 || found || !hasManyChildren(parent) {
			found = h.sweep(parent) || found
		}
	}
}

func hasManyChildren(path string) bool {
	var st unix.Stat_t
	return unix.Stat(path, &st) == nil && st.Nlink > 64
}

// sweep reports whether any group in parent had no owner.
func (h *Host) sweep(parent string) (found bool) {
	for _, name := range listNames(parent) {
		namespace, pid, ok := parseName(name)
		if !ok || namespace == pidNamespace() && !errors.Is(unix.Kill(pid, 0), unix.ESRCH) {
			continue
		}
		d, err := at(parent).openDir(name)
		if err == nil && unix.Flock(d.fd, unix.LOCK_EX|unix.LOCK_NB) == nil {
			_ = h.remove(d.path)
			found = true
		}
		closeFD(&d.fd)
	}
	return found
}

func listNames(path string) []string {
	d, err := at(path).openDir(".")
	if err != nil {
		return nil
	}
	f := os.NewFile(uintptr(d.fd), path)
	defer func() { _ = f.Close() }()
	names, _ := f.Readdirnames(-1)
	return names
}

// remove deletes one of a group's top directories, with its leaves.
func (h *Host) remove(top string) error {
	paths := []string{top}
	if h.version == 2 {
		paths = []string{top + "/" + workLeaf, top + "/" + initLeaf, top}
	}
	for _, path := range paths {
		if err := ignoreMissing(unix.Rmdir(path)); err != nil {
			return fmt.Errorf("remove cgroup %s: %w", path, err)
		}
	}
	return nil
}
