package mount

import (
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/rootfs"
)

// The attributes of each kind of mount.
const (
	writable = unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV
	readOnly = writable | unix.MOUNT_ATTR_RDONLY

	// Read-only keeps the host's node from chmod and touch, not from writes.
	device    = terminals | unix.MOUNT_ATTR_RDONLY
	terminals = unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NOEXEC
)

// ownProc is where the caller has mounted a procfs of its pid namespace.
const ownProc = "/proc"

// newMount returns a detached mount for op.
func (b *builder) newMount(op rootfs.Op) (int, error) {
	switch op.Kind {
	case rootfs.Tmpfs:
		return b.newTmpfs(op)
	case rootfs.Proc:
		return unix.OpenTree(unix.AT_FDCWD, ownProc, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	case rootfs.Devpts:
		return newFilesystem("devpts", terminals, devptsOptions()...)
	case rootfs.Device:
		return hostTree(op, device)
	case rootfs.Bind:
		if op.Writable {
			return hostTree(op, writable)
		}
		return hostTree(op, readOnly)
	}
	return -1, unix.EINVAL
}

// devptsOptions bound the terminals, which come from one pool for the whole host.
func devptsOptions() []string { return []string{"ptmxmode", "666", "mode", "620", "max", "256"} }

func tmpfsOptions(op rootfs.Op) []string {
	// Empty files take no blocks, so they need a bound of their own.
	const bytesPerInode, spareInodes = 1024, 1024
	inodes := int64(0)
	if op.Size > 0 {
		inodes = op.Size/bytesPerInode + spareInodes
	}
	return []string{
		"mode", strconv.FormatUint(uint64(op.Mode), 8),
		"size", strconv.FormatInt(op.Size, 10), "nr_inodes", strconv.FormatInt(inodes, 10),
	}
}

func (b *builder) newTmpfs(op rootfs.Op) (int, error) {
	fd, err := newFilesystem("tmpfs", writable, tmpfsOptions(op)...)
	if err != nil {
		return -1, err
	}
	return fd, b.adopt(fd)
}

// newFilesystem takes options as keys and values; an empty value makes a flag.
func newFilesystem(kind string, attributes int, options ...string) (int, error) {
	context, err := unix.Fsopen(kind, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, err
	}
	defer closeFD(context)
	for ; len(options) > 0; options = options[2:] {
		if options[1] == "" {
			err = unix.FsconfigSetFlag(context, options[0])
		} else {
			err = unix.FsconfigSetString(context, options[0], options[1])
		}
		if err != nil {
			return -1, err
		}
	}
	// Tools such as df skip a mount that has no source.
	if err := unix.FsconfigSetString(context, "source", kind); err != nil {
		return -1, err
	}
	if err := unix.FsconfigCreate(context); err != nil {
		return -1, err
	}
	return unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, attributes)
}

func hostTree(op rootfs.Op, attributes uint64) (int, error) {
	if op.Tree != 0 {
		return op.Tree, restrict(op.Tree, attributes)
	}
	if !op.Resolved {
		return cloneTree(unix.AT_FDCWD, op.Source, attributes)
	}
	source, err := unix.Openat2(unix.AT_FDCWD, op.Source, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	if err != nil {
		return -1, err
	}
	defer closeFD(source)
	return cloneTree(source, "", attributes)
}

func cloneTree(dir int, path string, attributes uint64) (int, error) {
	fd, err := unix.OpenTree(dir, path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE|unix.AT_EMPTY_PATH)
	if err != nil {
		return -1, err
	}
	return fd, restrict(fd, attributes)
}

func restrict(tree int, attributes uint64) error {
	return unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, restriction(attributes))
}

// restriction also makes a tree private, or what the host mounts later would
// appear in it without these attributes.
func restriction(attributes uint64) *unix.MountAttr {
	return &unix.MountAttr{Attr_set: attributes, Propagation: unix.MS_PRIVATE}
}

func attach(source, target int) error {
	return unix.MoveMount(source, "", target, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
}
