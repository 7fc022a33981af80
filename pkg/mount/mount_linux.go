// Package mount carries a [rootfs.Plan] out by descriptor, and pivots into the
// result. The caller must be alone in a mount namespace, with CAP_SYS_ADMIN and
// with a procfs of its own pid namespace at /proc.
//
// Init uses this package before any is initialised; see package reexec.
package mount

import (
	"errors"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/rootfs"
)

// An Error names the operation and the path that failed.
type Error struct {
	Step string
	Path string
	Err  error
}

func (e *Error) Error() string { return e.Step + " " + e.Path + ": " + e.Err.Error() }
func (e *Error) Unwrap() error { return e.Err }

// StepMountPoint is the Step of an [Error] for a target that does not exist
// and lies in a host directory, where none is ever created.
const StepMountPoint = "find mount point"

// StepOverlay is the Step of an [Error] for an overlay that could not be mounted.
const StepOverlay = "mount an overlay on"

// Layers holds, by target, an open directory that has all that is written to an
// Overlay or a writable Tmpfs.
type Layers map[string]int

// A builder holds a root while it is made.
type builder struct {
	tree

	// stacked counts what lies on the old root besides the new one.
	stacked int

	// seal holds the mounts to make read-only once they are filled.
	seal []int

	layers Layers
}

// A Root is built, and waits to be entered.
type Root struct{ builder }

// Build carries plan out, but for the first ops, which a [Script] has done. It
// closes every Tree in plan.
func Build(plan rootfs.Plan, staged int) (*Root, error) {
	if len(plan) == 0 || plan[0].Target != "/" || staged < 0 || staged > len(plan) {
		return nil, &Error{"mount", "/", unix.EINVAL}
	}
	r := &Root{builder{layers: Layers{}}}
	defer r.leave()
	for i, op := range plan {
		var err error
		switch {
		case i < staged:
			err = r.takeOver(op)
		case i == 0:
			err = r.mountRoot(plan)
		default:
			err = r.apply(op)
		}
		if err != nil {
			return nil, describe(op, err)
		}
	}
	return r, nil
}

// Enter makes r the root of the calling process. Nothing of the old one stays
// reachable.
func (r *Root) Enter() (Layers, error) {
	if err := r.pivot(); err != nil {
		return nil, &Error{"pivot into", "the new root", err}
	}
	return r.layers, nil
}

func describe(op rootfs.Op, err error) error {
	switch {
	case errors.Is(err, errForeign):
		return &Error{StepMountPoint, op.Target, unix.ENOENT}
	case op.Kind == rootfs.Overlay:
		return &Error{StepOverlay, op.Source, err}
	case !op.Kind.Mounts():
		return &Error{"create", op.Target, err}
	case op.Source != "" && op.Source != op.Target:
		return &Error{"mount " + strconv.Quote(op.Source) + " at", op.Target, err}
	}
	return &Error{"mount", op.Target, err}
}

// mountRoot lays the new root over the old one. Paths from "/" go on meaning
// the host's, because a process's root does not follow mounts on top of it.
func (b *builder) mountRoot(plan rootfs.Plan) (err error) {
	op := plan[0]
	old, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer closeFD(old)
	if op.Kind == rootfs.Overlay {
		b.stacked++
		b.root, err = b.newOverlay(op, old, func(lower, upper int) error { return b.prefill(plan[1:], lower, upper) })
	} else {
		b.root, err = b.newTmpfs(op)
	}
	if err != nil {
		return err
	}
	if !op.Writable {
		b.seal = append(b.seal, b.root)
	}
	return attach(b.root, old)
}

// onTopOfRoot is the path of the last mount that was laid over the old root.
const onTopOfRoot = "/.."

// takeOver notes what a staged op has made.
func (b *builder) takeOver(op rootfs.Op) error {
	if op.Kind != rootfs.Tmpfs {
		return nil
	}
	fd, err := unix.Open(onTopOfRoot+op.Target, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	if op.Target == "/" {
		b.root = fd
	}
	b.hold(op, fd)
	return b.adopt(fd)
}

// hold keeps a tmpfs open, as a layer or to be sealed.
func (b *builder) hold(op rootfs.Op, tmpfs int) {
	if op.Writable {
		b.layers[op.Target] = tmpfs
	} else {
		b.seal = append(b.seal, tmpfs)
	}
}

func (b *builder) apply(op rootfs.Op) error {
	switch op.Kind {
	case rootfs.Dir, rootfs.File, rootfs.Symlink:
		return b.create(op)
	case rootfs.Mask, rootfs.Protect, rootfs.Pin:
		return b.cover(op)
	case rootfs.Overlay:
		return b.mountOverlay(op)
	}
	source, err := b.newMount(op)
	if err != nil {
		if op.Optional && (errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EACCES)) {
			return nil
		}
		return err
	}
	if op.Kind == rootfs.Tmpfs {
		b.hold(op, source)
	} else {
		defer closeFD(source)
	}
	return b.mount(source, op.Target)
}

// cover mounts over something that the new root already has.
func (b *builder) cover(op rootfs.Op) error {
	target, err := b.open(op.Target)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err != nil {
		return err
	}
	defer closeFD(target)
	isDir, err := isDirectory(target)
	if err != nil {
		return err
	}
	if op.Kind == rootfs.Pin {
		// If a link led into our own file system, a copy would escape the seal.
		if own, err := b.owns(target); own || err != nil {
			return err
		}
	}
	var source int
	switch {
	case op.Kind == rootfs.Pin:
		source, err = cloneTree(target, "", 0)
	case op.Kind == rootfs.Protect:
		source, err = cloneTree(target, "", readOnly)
	case isDir:
		source, err = newFilesystem("tmpfs", readOnly, "mode", "555")
	default:
		source, err = cloneTree(unix.AT_FDCWD, "/dev/null", device)
	}
	if err != nil {
		return err
	}
	defer closeFD(source)
	b.leave()
	return attach(source, target)
}

func (b *builder) pivot() error {
	if err := unix.Fchdir(b.root); err != nil {
		return err
	}
	for _, fd := range b.seal {
		if err := unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}); err != nil {
			return err
		}
		closeFD(fd)
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return err
	}
	// The old root now lies on top of the new, under whatever else was stacked on it.
	for range b.stacked {
		if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
			return err
		}
	}
	// A command is cloned from this process, so "/proc/self/exe" would run this
	// program, and hand the workload its file. That file's mount is in the old tree.
	noExec := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NOEXEC}
	if err := unix.MountSetattr(unix.AT_FDCWD, onTopOfRoot, unix.AT_RECURSIVE, noExec); err != nil {
		return err
	}
	return unix.Unmount(".", unix.MNT_DETACH)
}

func closeFD(fd int) { _ = unix.Close(fd) }
