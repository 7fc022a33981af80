package device

import (
	"path"
	"slices"
	"strings"

	"github.com/nsbox/nsbox/pkg/rootfs"
)

// Where the driver's libraries and tools go in a root that lacks them. A
// directory of their own needs no change to the root's loader cache.
const (
	LibraryDir = "/run/gpu/lib"
	ToolDir    = "/run/gpu/bin"
)

// Ops returns what puts the set's files and links in a root. If that shows the
// host's system directories, what lies in those is there already.
func (s Set) Ops(hostRoot bool) (ops []rootfs.Op) {
	has := func(target string) bool {
		return slices.ContainsFunc(ops, func(op rootfs.Op) bool { return op.Target == target })
	}
	add := func(op rootfs.Op) {
		if op.Target != "" && !has(op.Target) {
			ops = append(ops, op)
		}
	}
	for _, file := range s.Files {
		if !hostRoot || !inSystem(file.Source) {
			add(rootfs.Op{Kind: rootfs.Bind, Source: file.Source, Target: place(file.Target, hostRoot)})
		}
	}
	// A link may lead to one that comes later.
	for before := -1; before < len(ops); {
		before = len(ops)
		for _, link := range s.Links {
			if rootfs.Within(link.Target, "/sys") {
				add(rootfs.Op{Kind: rootfs.Symlink, Target: link.Target, Data: link.To})
			} else if to := path.Base(link.To); has(path.Join(LibraryDir, to)) {
				add(rootfs.Op{Kind: rootfs.Symlink, Target: path.Join(LibraryDir, path.Base(link.Target)), Data: to})
			}
		}
	}
	// Kept out of an image's writable layer, and so out of snapshots.
	if Fills(ops, LibraryDir) || Fills(ops, ToolDir) {
		add(rootfs.Op{Kind: rootfs.Tmpfs, Target: path.Dir(LibraryDir), Mode: 0o755})
	}
	return ops
}

// Fills reports whether ops put anything in dir.
func Fills(ops []rootfs.Op, dir string) bool {
	return slices.ContainsFunc(ops, func(op rootfs.Op) bool { return path.Dir(op.Target) == dir })
}

// place returns where a file goes, or "" to leave it out.
func place(target string, hostRoot bool) string {
	switch dir := path.Dir(target); {
	case strings.Contains(dir, "/i386-") || strings.Contains(dir, "/lib32") || strings.Contains(dir, "/firmware/"):
		return "" // 32-bit libraries have the same names, and firmware is the kernel's
	case isLibrary(target):
		return path.Join(LibraryDir, path.Base(target))
	case path.Base(dir) == "bin" || path.Base(target) == "nvidia-smi":
		return path.Join(ToolDir, path.Base(target))
	case hostRoot && inSystem(target):
		return "" // no mount point can be made there
	}
	return target
}

func inSystem(name string) bool {
	return slices.ContainsFunc([]string{"/usr", "/lib", "/lib64", "/bin"}, func(dir string) bool { return rootfs.Within(name, dir) })
}
