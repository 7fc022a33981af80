package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/shortage"
)

// ownerLeaf is where a process moves itself to, so that its cgroup can give
// controllers to children.
const ownerLeaf = "nsbox-owner"

const fixParent = "name an empty, delegated cgroup in NSBOX_CGROUP_PARENT"

// The leaves of a group.
const (
	initLeaf = "init"
	workLeaf = "work"
)

var v2Controllers = [...]struct {
	feature Feature
	name    string
}{{Memory, "memory"}, {Pids, "pids"}, {CPU, "cpu"}}

// ownV2 returns the caller's cgroup, as it was before any move into ownerLeaf.
func ownV2() (string, error) {
	_, own, err := ownCgroups()
	if path.Base(own) == ownerLeaf {
		own = path.Dir(own)
	}
	return own, err
}

func (h *Host) openV2(parent string) error {
	mount, err := findHierarchy(mountRoot)
	if err != nil {
		return err
	}
	own, err := ownV2()
	if err != nil {
		return err
	}
	if parent == "" {
		if own, err = leaveSystemdUnit(mount, own); err != nil {
			return err
		}
	}
	target := resolve(own, parent)
	d, err := mount.dir(target)
	if err != nil {
		return err
	}
	delegate := fmt.Sprintf("have root run: chown %d %s/{.,cgroup.procs,cgroup.subtree_control}", unix.Geteuid(), d.path)
	if err := checkWritable(d, delegate); err != nil {
		return err
	}
	if err := checkReachable(mount, own, target); err != nil {
		return err
	}
	h.parents = []string{d.path}

	enabled, why := enableControllers(d, target)
	for _, c := range v2Controllers {
		switch {
		case slices.Contains(enabled, c.name):
			h.controllers += "+" + c.name + " "
		case why != nil:
			h.missing[c.feature] = why
		default:
			h.missing[c.feature] = notDelegated(c.name, d)
		}
	}
	return nil
}

// checkReachable applies the kernel's rule that a process may start a child in
// another cgroup only if it can write to their common ancestor.
func checkReachable(mount hierarchy, own, target string) error {
	ancestor := own
	for ancestor != "/" && !isWithin(target, ancestor) {
		ancestor = path.Dir(ancestor)
	}
	d, err := mount.dir(ancestor)
	if err != nil {
		return err
	}
	if err := d.access("cgroup.procs", unix.W_OK); err == nil || shortage.Is(err) {
		return err
	}
	return &UnsupportedError{
		Cause: fmt.Sprintf("uid %d cannot start processes in cgroup %s from %s, since it cannot write %s/cgroup.procs", unix.Geteuid(), target, own, d.path),
		Fix:   "start nsbox inside the subtree that is delegated to it",
	}
}

func isWithin(cgroup, ancestor string) bool {
	return strings.HasPrefix(cgroup+"/", strings.TrimSuffix(ancestor, "/")+"/")
}

// isTrueRoot tells the machine's root cgroup, which may hold both processes and
// children with controllers, from the root of a namespace, which may not.
func isTrueRoot(d dir) bool { return !d.has("cgroup.type") }

// enableControllers returns the controllers that d's children have, and if it
// could not add all that d has itself, why not.
func enableControllers(d dir, cgroup string) (enabled []string, why error) {
	enabled, enabledErr := d.words("cgroup.subtree_control")
	available, availableErr := d.words("cgroup.controllers")
	if err := shortage.Only(errors.Join(enabledErr, availableErr)); err != nil {
		return nil, err
	}
	var wanted []string
	for _, c := range v2Controllers {
		if slices.Contains(available, c.name) && !slices.Contains(enabled, c.name) {
			wanted = append(wanted, c.name)
		}
	}
	if len(wanted) == 0 {
		return enabled, nil
	}
	// The kernel's own refusal is not enough: for cpu and pids alone it would
	// instead turn the cgroup into a thread root, whose children are unusable.
	if !isTrueRoot(d) {
		if err := vacate(d, cgroup); err != nil {
			return enabled, err
		}
	}
	for _, name := range wanted {
		if err := d.write("cgroup.subtree_control", "+"+name); err != nil {
			why = unsupported(err, fixParent)
			continue
		}
		enabled = append(enabled, name)
	}
	return enabled, why
}

// vacate leaves d without processes, provided the caller is the only one there.
func vacate(d dir, cgroup string) error {
	pids, err := d.words("cgroup.procs")
	if err == nil && len(pids) == 0 || shortage.Is(err) {
		return err
	}
	if !slices.Equal(pids, []string{strconv.Itoa(os.Getpid())}) {
		return crowded(d, cgroup)
	}
	if err = os.Mkdir(d.path+"/"+ownerLeaf, 0o755); err == nil || errors.Is(err, fs.ErrExist) {
		err = d.write(ownerLeaf+"/cgroup.procs", "0")
	}
	if err != nil {
		return unsupported(err, fixParent)
	}
	return nil
}

func crowded(d dir, cgroup string) error {
	leaf := shellQuote(d.path + "/" + ownerLeaf)
	return &UnsupportedError{
		Cause: "cgroup " + cgroup + " holds other processes, so it cannot give controllers to children",
		Fix: fmt.Sprintf("start nsbox there with exec, name an empty cgroup in NSBOX_CGROUP_PARENT, or move them to a leaf: "+
			"mkdir -p %s && for p in $(cat %s); do echo $p >%[1]s/cgroup.procs; done", leaf, shellQuote(d.path+"/cgroup.procs")),
	}
}

// shellQuote keeps a path one word in a command that the user is to paste.
func shellQuote(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }

func notDelegated(controller string, d dir) error {
	if isTrueRoot(d) {
		return missingController(controller)
	}
	fix := "as root, run: echo +" + controller + " >" + shellQuote(path.Dir(d.path)+"/cgroup.subtree_control")
	switch {
	case d.path == mountRoot:
		fix = "enable it for the container, in the host's cgroup.subtree_control"
	case strings.Contains(d.path, "/user@"):
		fix = `as root, run "systemctl edit user@.service", add "Delegate=cpu memory pids" under [Service], and log in again`
	}
	return &UnsupportedError{Cause: "the " + controller + " controller is not delegated to " + d.path, Fix: fix}
}

func (g *Group) prepareV2() (err error) {
	top := g.tops[0]
	if g.host.controllers != "" {
		if err := top.write("cgroup.subtree_control", g.host.controllers); err != nil {
			return err
		}
	}
	if g.init, err = top.mkdir(initLeaf); err != nil {
		return err
	}
	g.work, err = top.mkdir(workLeaf)
	return err
}

func setCPUV2(d dir, _, next Limits) error {
	if next.CPU <= 0 {
		return d.write("cpu.max", "max")
	}
	runtime, period := next.quota()
	return d.write("cpu.max", fmt.Sprint(runtime, period))
}

func setMemoryV2(d dir, _, next Limits) error {
	swap := "max"
	if next.Swap >= 0 {
		swap = strconv.FormatInt(next.Swap, 10)
	}
	if err := ignoreMissing(d.write("memory.swap.max", swap)); err != nil {
		return err
	}
	return d.write("memory.max", formatLimit(next.Memory, "max"))
}
