package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/shortage"
)

var v1Controllers = [...]struct {
	feature Feature
	name    string
}{{Memory, "memory"}, {Pids, "pids"}, {CPU, "cpu"}, {CPUTime, "cpuacct"}}

const cpusetFile = "cpuset.cpus"

func (h *Host) openV1(parent string) error {
	own, _, err := ownCgroups()
	if err != nil {
		return err
	}
	if len(own) == 0 {
		return errNotMounted
	}
	var devices []uint64 // controllers that are mounted together share a group
	for _, c := range v1Controllers {
		d, device, err := findV1(c.name, own, parent)
		if err == nil {
			err = checkWritable(d, fmt.Sprintf("on cgroup v1, run nsbox as root, or have root make a cgroup for uid %d "+
				"in each of %s/{memory,pids,cpu,cpuacct} and name it in NSBOX_CGROUP_PARENT", unix.Geteuid(), mountRoot))
		}
		if err == nil && c.feature == CPU && !d.has("cpu.cfs_quota_us") {
			err = &UnsupportedError{Cause: "the kernel has no CPU quotas", Fix: "use one built with CONFIG_CFS_BANDWIDTH"}
		}
		if h.missing[c.feature] = err; err != nil {
			continue
		}
		if !slices.Contains(devices, device) {
			devices, h.parents = append(devices, device), append(h.parents, d.path)
		}
		h.parentOf[c.feature] = slices.Index(devices, device)
	}
	d, _, err := findV1("cpuset", own, "")
	if err == nil && d.has(cpusetFile) {
		h.cpuset = d.path
	}
	return shortage.Only(err)
}

func findV1(controller string, own map[string]string, parent string) (dir, uint64, error) {
	if own[controller] == "" {
		return dir{}, 0, missingController(controller)
	}
	mount, err := findHierarchy(mountRoot + "/" + controller)
	if shortage.Is(err) {
		return dir{}, 0, err
	}
	if err != nil {
		return dir{}, 0, &UnsupportedError{
			Cause: "no cgroup filesystem is mounted at " + mountRoot + "/" + controller,
			Fix:   "mount the host's v1 hierarchies in " + mountRoot + ", as cgroupfs-mount does",
		}
	}
	d, err := mount.dir(resolve(own[controller], parent))
	return d, mount.device, err
}

func (g *Group) prepareV1() error {
	for _, d := range g.tops {
		fd, err := d.open("tasks", unix.O_WRONLY)
		if err != nil {
			return err
		}
		g.tasks = append(g.tasks, fd)
	}
	if memory, ok := g.dirOf(Memory); ok {
		// A group inherits this setting, under which a hog would hang for ever.
		if disabled, err := g.read(source{Memory, "memory.oom_control", "oom_kill_disable", 1}); disabled != 0 || err != nil {
			return memory.write("memory.oom_control", "0")
		}
	}
	return nil
}

func (g *Group) viewsV1() []View {
	var views []View
	for _, c := range v1Controllers {
		if d, ok := g.dirOf(c.feature); ok {
			views = append(views, View{Source: d.path, Target: mountRoot + "/" + c.name})
		}
	}
	// Java ignores every limit unless it finds a cpuset mount too. One file is
	// enough for it, and shows nothing of the host's other cgroups.
	if len(views) > 0 && g.host.cpuset != "" {
		views = append(views, View{Source: g.host.cpuset + "/" + cpusetFile, Target: mountRoot + "/cpuset/" + cpusetFile, IsFile: true})
	}
	return views
}

func setCPUV1(d dir, old, next Limits) error {
	const quotaFile = "cpu.cfs_quota_us"
	if old.CPU > 0 {
		// The kernel checks quota and period against each other at each write.
		if err := d.write(quotaFile, "-1"); err != nil {
			return err
		}
	}
	if next.CPU <= 0 {
		return nil
	}
	runtime, period := next.quota()
	if period != defaultPeriod || old.CPU > 0 {
		if err := d.write("cpu.cfs_period_us", strconv.FormatInt(period, 10)); err != nil {
			return err
		}
	}
	err := d.write(quotaFile, strconv.FormatInt(runtime, 10))
	if errors.Is(err, unix.EINVAL) {
		return nil // an ancestor's quota is tighter, so this one holds already
	}
	return err
}

// memoryPlusSwap is how v1 counts swap.
func (l Limits) memoryPlusSwap() int64 {
	if l.Memory <= 0 || l.Swap < 0 || l.Swap > math.MaxInt64-l.Memory {
		return math.MaxInt64
	}
	return l.Memory + l.Swap
}

func setMemoryV1(d dir, old, next Limits) error {
	if next.Memory <= 0 && next.Swap > 0 && HasSwap() {
		return &UnsupportedError{Cause: "cgroup v1 limits swap only together with memory", Fix: "set a memory limit too"}
	}
	memory := func() error { return d.write("memory.limit_in_bytes", formatLimit(next.Memory, "-1")) }
	swap := func() error {
		err := d.write("memory.memsw.limit_in_bytes", strconv.FormatInt(next.memoryPlusSwap(), 10))
		uncounted := errors.Is(err, fs.ErrNotExist)
		if next.Swap == 0 && (uncounted || next.Memory <= 0) {
			return d.write("memory.swappiness", "0")
		}
		return ignoreMissing(err)
	}
	// Memory may at no moment exceed memory plus swap.
	first, second := memory, swap
	if next.memoryPlusSwap() > old.memoryPlusSwap() {
		first, second = swap, memory
	}
	if err := first(); err != nil {
		return err
	}
	return second()
}
