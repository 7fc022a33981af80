package nsbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/launch"
	"github.com/nsbox/nsbox/internal/reexec"
	"github.com/nsbox/nsbox/pkg/device"
	"github.com/nsbox/nsbox/pkg/rootfs"
)

const maxDevices = 128

// A node is a host device that the sandbox is shown.
type node struct {
	rootfs.Op
	number device.Number
	group  uint32

	// public says that anyone can read and write it.
	public bool
}

// planDevices comes after whatever sets PATH or LD_LIBRARY_PATH, which it extends.
func (s *Sandbox) planDevices(b *blueprint) error {
	for _, name := range s.config.Devices {
		if err := b.addDevices(name); err != nil {
			return err
		}
	}
	if s.config.GPU == "" {
		return nil
	}
	host := device.Host{FS: os.DirFS("/")}
	if dirs := os.Getenv("NSBOX_CDI_DIRS"); dirs != "" {
		host.CDIDirs = filepath.SplitList(dirs)
	}
	set, err := host.Find(s.config.GPU)
	if err != nil {
		return &SetupError{Step: "use --gpu", Path: s.config.GPU, Err: err}
	}
	for _, path := range set.Nodes {
		if err := b.addNode(path.Source, path.Target); err != nil {
			return err
		}
	}
	ops := set.Ops(b.base() == nil)
	b.root.Extra = append(b.root.Extra, ops...)
	s.baseEnv = s.baseEnv.with(set.Env...)
	for _, search := range [][2]string{{"PATH", device.ToolDir}, {"LD_LIBRARY_PATH", device.LibraryDir}} {
		if key, dirs := search[0], search[1]; device.Fills(ops, dirs) {
			if rest := s.baseEnv.get(key); rest != "" {
				dirs += ":" + rest
			}
			s.baseEnv = s.baseEnv.with(key + "=" + dirs)
		}
	}
	return nil
}

// base returns what the root is made from, or nil for the host's system directories.
func (b *blueprint) base() *share {
	if i := slices.IndexFunc(b.shares, func(s *share) bool { return s.Target == "/" }); i >= 0 {
		return b.shares[i]
	}
	return nil
}

// addDevices adds a node, or those that a directory such as /dev/snd holds.
func (b *blueprint) addDevices(name string) error {
	name, err := filepath.Abs(name)
	if err != nil {
		return err
	}
	if info, err := os.Stat(name); err != nil || !info.IsDir() {
		return b.addNode(name, name)
	}
	if realPath(name) == "/dev" {
		return invalid("device "+printable(name), "it would expose every disk of the host; name the nodes that are needed")
	}
	entries, err := os.ReadDir(name)
	if err != nil {
		return &SetupError{Step: "use device", Path: name, Err: errors.Unwrap(err)}
	}
	entries = slices.DeleteFunc(entries, func(entry fs.DirEntry) bool { return entry.Type()&fs.ModeDevice == 0 })
	if len(entries) == 0 {
		return invalid("device "+printable(name), "the directory holds no device node; pass files with --ro or --rw")
	}
	for _, entry := range entries {
		path := filepath.Join(name, entry.Name())
		if err := b.addNode(path, path); err != nil {
			return err
		}
	}
	return nil
}

func (b *blueprint) addNode(source, target string) error {
	if slices.ContainsFunc(b.nodes, func(n *node) bool { return n.Target == target }) {
		return nil
	}
	var stat unix.Stat_t
	var filesystem unix.Statfs_t
	err := unix.Stat(source, &stat)
	if err == nil {
		err = unix.Statfs(source, &filesystem)
	}
	kind, what := stat.Mode&unix.S_IFMT, "device "+printable(source)
	switch {
	case err != nil:
		return &SetupError{Step: "use device", Path: source, Err: err, Fix: "correct the path, or load its driver"}
	case kind != unix.S_IFCHR && kind != unix.S_IFBLK:
		return invalid(what, "it is not a device node; pass files with --ro or --rw")
	case filesystem.Type == unix.DEVPTS_SUPER_MAGIC || target == "/dev/ptmx":
		return invalid(what, "the sandbox has terminals of its own; ask for one with -t")
	case filesystem.Flags&unix.ST_NODEV != 0:
		return invalid(what, "its file system is mounted nodev; name the node in /dev")
	case len(b.nodes) == maxDevices:
		return invalid("devices", fmt.Sprintf("they are more than the limit of %d", maxDevices))
	}
	b.nodes = append(b.nodes, &node{
		Op:     rootfs.Op{Kind: rootfs.Device, Source: realPath(source), Target: target},
		number: device.Number{Kind: kind, Rdev: stat.Rdev},
		group:  stat.Gid,
		public: stat.Mode&0o006 == 0o006,
	})
	return checkTarget("device", target)
}

// grantDevices lets the workload open its nodes. A user's workload has that
// user's access. Root's has none, so it gets copies that belong to it.
func (s *Sandbox) grantDevices(b *blueprint) error {
	if len(b.nodes) == 0 {
		return nil
	}
	var private []*node
	var numbers []device.Number
	for _, n := range b.nodes {
		switch {
		case b.identity == launch.Caller():
			if unix.Access(n.Source, unix.R_OK) != nil && unix.Access(n.Source, unix.W_OK) != nil {
				return &SetupError{Step: "use device", Path: n.Source, Err: unix.EACCES, Fix: n.accessFix()}
			}
		case !n.public || filepath.Dir(n.Source) != "/dev": // its directory may be closed to others
			private, numbers = append(private, n), append(numbers, n.number)
		}
	}
	if private != nil {
		mounts, err := device.Copy(numbers, b.identity.UID, b.identity.GID)
		if i := slices.IndexFunc(private, func(n *node) bool { return !n.public }); err != nil && i >= 0 {
			return &SetupError{
				Step: "copy the device node", Path: private[i].Source, Err: err,
				Fix: "the workload never runs as root, so nsbox needs the host's CAP_MKNOD and CAP_SYS_ADMIN, or a node with mode 0666",
			}
		}
		for i, mount := range mounts {
			private[i].Tree = mount
		}
	}
	for _, n := range b.nodes {
		b.root.Extra = append(b.root.Extra, n.Op)
	}
	return nil
}

func (n *node) accessFix() string {
	fix := fmt.Sprintf("as root, run: setfacl -m u:%d:rw %s", os.Geteuid(), printable(n.Source))
	if n.group != 0 {
		fix = fmt.Sprintf("join its group (%d) and log in again, or ", n.group) + fix
	}
	return fix
}

func (b *blueprint) closeNodes() {
	for _, n := range b.nodes {
		if n.Tree != 0 {
			reexec.CloseAll(n.Tree)
		}
	}
}
