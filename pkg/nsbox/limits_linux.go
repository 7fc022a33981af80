package nsbox

import (
	"cmp"
	"context"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nsbox/nsbox/pkg/cgroup"
	"github.com/nsbox/nsbox/pkg/netfilter"
	"github.com/nsbox/nsbox/pkg/rootfs"
)

func openCgroupHost(parent string) *cgroup.Host {
	return cgroup.Open(cmp.Or(parent, os.Getenv("NSBOX_CGROUP_PARENT")))
}

// checkLimits refuses what was asked for and cannot be enforced.
func (s *Sandbox) checkLimits(b *blueprint) error {
	s.host = openCgroupHost(s.config.CgroupParent)
	s.cpuTimeErr = s.cannotLimit(cgroup.CPUTime)
	return s.checkEnforceable(b.asked)
}

func (s *Sandbox) checkEnforceable(asked Limits) error {
	for feature, wanted := range [...]bool{
		cgroup.CPU:     asked.CPU > 0,
		cgroup.Memory:  asked.Memory > 0,
		cgroup.Swap:    asked.Swap > 0,
		cgroup.Pids:    asked.Pids > 0,
		cgroup.CPUTime: asked.CPUTime > 0,
	} {
		if err := s.cannotLimit(cgroup.Feature(feature)); wanted && err != nil {
			return err
		}
	}
	return nil
}

func (s *Sandbox) cannotLimit(feature cgroup.Feature) error {
	if err := s.host.Check(feature); err != nil {
		return &SetupError{Step: "limit " + feature.String(), Err: err}
	}
	return nil
}

func (l Limits) ofGroup() cgroup.Limits {
	return cgroup.Limits{CPU: l.CPU, Memory: l.Memory, Swap: l.Swap, Pids: l.Pids}
}

func (s *Sandbox) createGroup() (err error) {
	if s.group != nil {
		return nil
	}
	if s.group, err = s.host.New(s.config.Limits.ofGroup()); err != nil {
		return &SetupError{Step: "create a cgroup", Err: err}
	}
	s.onClose(s.group.Close)
	return nil
}

func (s *Sandbox) applyLimits(b *blueprint) error {
	b.setup.CgroupDir, b.setup.CgroupTasks = s.group.Entry()
	b.setup.Counters = s.group.Counters()
	for _, view := range s.group.Views() {
		op := rootfs.Op{Kind: rootfs.Bind, Source: view.Source, Target: view.Target, Optional: true, IsFile: view.IsFile}
		b.root.Cgroups = append(b.root.Cgroups, op)
	}

	// Only defaults get this far without a cgroup.
	limits := s.config.Limits
	if limits.Memory > 0 && s.host.Check(cgroup.Memory) != nil {
		b.setup.MaxData = limits.Memory
		s.enforced = append(s.enforced, "rlimit_data")
	}
	if limits.Pids > 0 && s.host.Check(cgroup.Pids) != nil {
		b.setup.MaxProcesses = int64(limits.Pids)
		s.enforced = append(s.enforced, "rlimit_nproc")
	}
	s.noteGroupLimits()
	return nil
}

// noteGroupLimits puts the limits that the cgroup holds first in enforced.
func (s *Sandbox) noteGroupLimits() {
	limits := s.config.Limits
	var held []string
	for _, limit := range []struct {
		name    string
		feature cgroup.Feature
		set     bool
	}{
		{"cpu", cgroup.CPU, limits.CPU > 0},
		{"memory", cgroup.Memory, limits.Memory > 0},
		{"swap", cgroup.Swap, limits.Memory > 0 && limits.Swap >= 0},
		{"pids", cgroup.Pids, limits.Pids > 0},
	} {
		s.enforced = slices.DeleteFunc(s.enforced, func(name string) bool { return name == limit.name })
		if limit.set && s.host.Check(limit.feature) == nil {
			held = append(held, limit.name)
		}
	}
	s.enforced = append(held, s.enforced...)
}

// changeLimits applies the config's limits to a sandbox that was built with others.
func (s *Sandbox) changeLimits(asked, before Limits) error {
	if err := s.checkEnforceable(asked); err != nil {
		return err
	}
	if next := s.config.Limits.ofGroup(); next != before.ofGroup() {
		if err := s.group.Update(next); err != nil {
			return &SetupError{Step: "tighten the limits", Err: err}
		}
		s.noteGroupLimits()
	}
	return nil
}

// Usage returns what the sandbox's processes have used so far.
func (s *Sandbox) Usage() (Usage, error) {
	if s.attached != nil {
		return s.attached.detached.usage(context.Background())
	}
	usage, err := s.group.Usage()
	return Usage{CPU: Duration(usage.CPU), Memory: usage.Memory, PeakMemory: usage.PeakMemory, Pids: usage.Pids}, err
}

var lastSweep atomic.Int64

// sweep removes the cgroups that killed owners left. It runs while init is busy.
func (s *Sandbox) sweep() {
	const interval = 10 * time.Second
	now, last := time.Now().UnixNano(), lastSweep.Load()
	if now-last > int64(interval) && lastSweep.CompareAndSwap(last, now) {
		s.host.Sweep()
		netfilter.Sweep()
	}
}
