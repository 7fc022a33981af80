package config

import (
	"cmp"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// narrowMounts admits only the very paths that the ceiling lists. A path beneath
// one is refused too: a workload could swap it for a link after any check.
func narrowMounts(cfg, ceiling *nsbox.Config) error {
	listed := mountsOf(ceiling)
	// Where one mount guards or hides part of another, moving either would
	// expose that part.
	layered := slices.ContainsFunc(listed, func(v nsbox.Volume) bool { return covers(v, listed, ceiling) })

	admit := func(key string, asked nsbox.Volume) error {
		reason := notListed(asked.Source)
		for _, v := range listed {
			switch {
			case v.Source != asked.Source:
			case v.ReadOnly && !asked.ReadOnly:
				reason = fmt.Sprintf("the operator allows no writes to %q", asked.Source)
			case layered && v.Target != asked.Target:
				reason = fmt.Sprintf("%q has to stay at %s", asked.Source, v.Target)
			default:
				return nil
			}
		}
		return &DeniedError{Key: key, Reason: reason}
	}

	asked := mountsOf(cfg)
	for i, v := range asked {
		key := "volumes"
		if i == len(cfg.Volumes) {
			key = "projectDir"
			// Logs and commits are written to a workspace even under an overlay.
			v.ReadOnly = v.ReadOnly && v.Source == path.Clean(ceiling.ProjectDir)
		}
		if err := admit(key, v); err != nil {
			return err
		}
	}
	for _, v := range ceiling.Volumes {
		present := slices.ContainsFunc(asked, func(a nsbox.Volume) bool { return a.Target == cleaned(v).Target })
		if !present && covers(cleaned(v), asked, ceiling) {
			cfg.Volumes = append(cfg.Volumes, v)
		}
	}
	if err := keepWritableParents(cfg, ceiling); err != nil {
		return err
	}
	if layered && workDirOf(cfg) != workDirOf(ceiling) {
		return &DeniedError{Key: "workDir", Reason: "it has to stay at " + workDirOf(ceiling)}
	}
	if layered && cfg.ProjectDir == "" && ceiling.ProjectDir != "" && covers(listed[len(listed)-1], asked, ceiling) {
		return &DeniedError{Key: "projectDir", Reason: "it covers part of another mount, so it has to stay"}
	}
	return nil
}

// keepWritableParents refuses to part a source from a writable directory that
// holds it. Only a sandbox that has both knows to distrust the links on its way.
func keepWritableParents(cfg, ceiling *nsbox.Config) error {
	sources := []string{path.Clean(cfg.Rootfs)}
	for _, v := range mountsOf(cfg) {
		sources = append(sources, v.Source)
	}
	kept := writableSources(cfg)
	for _, parent := range writableSources(ceiling) {
		for _, source := range sources {
			if strings.HasPrefix(source, parent+"/") && !slices.Contains(kept, parent) {
				return &DeniedError{Key: "volumes", Reason: fmt.Sprintf("%q lies in %q, which has to stay as it is for as long as that does", source, parent)}
			}
		}
	}
	return nil
}

// writableSources counts a workspace under an overlay, which a commit changes.
func writableSources(cfg *nsbox.Config) (sources []string) {
	for i, v := range mountsOf(cfg) {
		if !v.ReadOnly || i == len(cfg.Volumes) {
			sources = append(sources, v.Source)
		}
	}
	return sources
}

// mountsOf lists the volumes, and then the workspace if it is the host's.
func mountsOf(cfg *nsbox.Config) []nsbox.Volume {
	var mounts []nsbox.Volume
	for _, v := range cfg.Volumes {
		mounts = append(mounts, cleaned(v))
	}
	if cfg.ProjectDir != "" {
		mounts = append(mounts, cleaned(nsbox.Volume{Source: cfg.ProjectDir, Target: workDirOf(cfg), ReadOnly: cfg.Overlay}))
	}
	return mounts
}

func cleaned(v nsbox.Volume) nsbox.Volume {
	return nsbox.Volume{Source: path.Clean(v.Source), Target: path.Clean(targetOf(v)), ReadOnly: v.ReadOnly}
}

func workDirOf(cfg *nsbox.Config) string { return path.Clean(cmp.Or(cfg.WorkDir, "/workspace")) }

// covers reports whether v, one of the ceiling's, lies over part of one of the
// mounts or over something in the base of the root.
func covers(v nsbox.Volume, mounts []nsbox.Volume, ceiling *nsbox.Config) bool {
	if slices.ContainsFunc(mounts, func(under nsbox.Volume) bool { return strings.HasPrefix(v.Target, under.Target+"/") }) {
		return true
	}
	if ceiling.Rootfs != "" {
		if _, err := os.Lstat(path.Join(ceiling.Rootfs, v.Target)); err == nil {
			return true
		}
	}
	top, _, _ := strings.Cut(strings.TrimPrefix(v.Target, "/"), "/")
	return v.Source != v.Target && slices.Contains([]string{"usr", "etc", "bin", "sbin", "lib", "lib64", "proc", "sys"}, top)
}
