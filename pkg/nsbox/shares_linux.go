package nsbox

import (
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/hostpath"
	"github.com/nsbox/nsbox/internal/launch"
	"github.com/nsbox/nsbox/internal/reexec"
	"github.com/nsbox/nsbox/internal/shortage"
	"github.com/nsbox/nsbox/internal/statedir"
	"github.com/nsbox/nsbox/pkg/rootfs"
)

// A share is a host file or tree that the sandbox is shown. Its Source has no
// links left in it.
type share struct {
	rootfs.Op
	role  string // for messages
	fd    int
	owner launch.Identity
	isDir bool

	// public says that anyone can read it, which spares the cost of an id mapping.
	public bool
}

func (s *share) writesToHost() bool { return s.Kind == rootfs.Bind && s.Writable }

func (s *share) dropTree() {
	if s.Tree != 0 {
		reexec.CloseAll(s.Tree)
		s.Tree = 0
	}
}

func (b *blueprint) close() {
	for _, share := range b.shares {
		share.dropTree()
		reexec.CloseAll(share.fd)
	}
}

func (v Volume) target() string {
	if v.Target != "" {
		return path.Clean(v.Target)
	}
	target, _ := filepath.Abs(v.Source) // a failure shows when the source is opened
	return target
}

func (s *Sandbox) planVolumes(b *blueprint) error {
	for _, volume := range s.config.Volumes {
		op := rootfs.Op{Kind: rootfs.Bind, Source: volume.Source, Target: volume.target(), Writable: !volume.ReadOnly}
		if _, err := b.addShare("volume", op); err != nil {
			return err
		}
	}
	return nil
}

func (b *blueprint) addDirectory(role string, op rootfs.Op) error {
	share, err := b.addShare(role, op)
	if err == nil && !share.isDir {
		return &SetupError{Step: "use " + role, Path: op.Source, Err: unix.ENOTDIR, Fix: "give a directory"}
	}
	return err
}

// addShare checks op's Source and adds it to what the sandbox is shown.
func (b *blueprint) addShare(role string, op rootfs.Op) (*share, error) {
	failure := &SetupError{Step: "use " + role, Path: op.Source}
	fd, err := unix.Open(op.Source, unix.O_PATH|unix.O_CLOEXEC, 0)
	if failure.Err = err; err != nil {
		if errors.Is(err, unix.ENOENT) {
			failure.Fix = "create it or correct the path"
		}
		return nil, failure
	}
	op.Resolved = true
	added := &share{Op: op, role: role, fd: fd}
	b.shares = append(b.shares, added)
	if failure.Err = added.inspect(); failure.Err != nil {
		return nil, failure
	}
	if op.Kind == rootfs.Bind {
		if err := checkTarget(role+" target", op.Target); err != nil {
			return nil, err
		}
	}
	for _, other := range b.shares {
		if other != added && other.Target == op.Target {
			return nil, invalid(role+" target "+printable(op.Target), "the "+other.role+" "+printable(other.Source)+" is there already")
		}
	}
	for _, dir := range b.writable {
		if err := added.checkLinks(op.Source, dir); err != nil {
			return nil, err
		}
	}
	return added, b.hideState(added)
}

// checkLinks refuses a source that was given by way of a link in a writable
// directory. An earlier workload may have put it there, to be shown any host path.
func (s *share) checkLinks(given, writable string) error {
	if given == s.Source || given == writable {
		return nil
	}
	at, err := hostpath.Resolve(given, writable)
	if err == nil && at != s.Source { // a link has gone since it was followed
		if writable, err = hostpath.Resolve(writable); err == nil && rootfs.Within(at, writable) {
			err = &hostpath.LinkError{Dir: writable}
		}
	}
	if planted, ok := errors.AsType[*hostpath.LinkError](err); ok {
		planted.Dir = printable(planted.Dir)
		return invalid(s.role+" "+printable(given), planted.Error()+"; if you mean "+printable(s.Source)+", name that")
	}
	return err
}

func checkTarget(what, target string) error {
	if !path.IsAbs(target) || target == "/" || target == "/dev" || rootfs.Within(target, "/proc") {
		return invalid(what+" "+printable(target), "it must be an absolute path other than /, /dev and those in /proc")
	}
	return nil
}

// Whoever can connect to one of these controls the host, and a read-only mount
// does not stop connect.
var controlSockets = []string{
	"/run/docker.sock", "/run/containerd/containerd.sock", "/run/crio/crio.sock", "/run/podman/podman.sock",
	"/run/k3s/containerd/containerd.sock", "/run/cri-dockerd.sock", "/run/buildkit/buildkitd.sock",
	"/run/snapd.socket", "/run/libvirt/libvirt-sock", "/run/systemd/private", "/run/dbus/system_bus_socket",
	"/var/lib/lxd/unix.socket", "/var/snap/lxd/common/lxd/unix.socket", "/var/lib/incus/unix.socket",
}

func (s *share) inspect() (err error) {
	var stat unix.Stat_t
	var filesystem unix.Statfs_t
	if err := errors.Join(unix.Fstat(s.fd, &stat), unix.Fstatfs(s.fd, &filesystem)); err != nil {
		return err
	}
	if s.Source, err = os.Readlink(launch.FDPath(s.fd)); err != nil {
		return err
	}
	kind := stat.Mode & unix.S_IFMT
	s.owner, s.isDir = launch.Identity{UID: int(stat.Uid), GID: int(stat.Gid)}, kind == unix.S_IFDIR
	switch {
	case s.Source == "/":
		return invalid("source", "the host's whole root would expose its sockets and secrets; name the directories that are needed")
	case slices.Contains([]int64{unix.PROC_SUPER_MAGIC, unix.CGROUP_SUPER_MAGIC, unix.CGROUP2_SUPER_MAGIC}, filesystem.Type),
		s.Source == "/sys", s.Source == "/sys/fs", s.Source == "/sys/fs/cgroup":
		return invalid("source", "it would expose the host's processes or cgroups; the sandbox has its own")
	case kind == unix.S_IFCHR || kind == unix.S_IFBLK:
		return invalid("source", "it is a device; pass it with --device")
	case filesystem.Type == unix.PIPEFS_MAGIC:
		return invalid("source", "it is a pipe, which cannot be mounted; save it to a file, or give it as stdin")
	}
	socket, err := s.controlSocket(kind == unix.S_IFSOCK)
	if socket != "" {
		return invalid("source", "it would expose "+printable(socket)+", which controls the host; name a narrower path")
	}
	return err
}

func (s *share) controlSocket(isSocket bool) (string, error) {
	if isSocket && slices.ContainsFunc(controlSockets, func(known string) bool { return path.Base(known) == path.Base(s.Source) }) {
		return s.Source, nil
	}
	session := fmt.Sprintf("/run/user/%d/", os.Getuid())
	own := []string{session + "bus", session + "systemd/private", session + "docker.sock", session + "podman/podman.sock"}
	if socket, ok := strings.CutPrefix(os.Getenv("DOCKER_HOST"), "unix://"); ok {
		own = append(own, socket)
	}
	for _, socket := range slices.Concat(controlSockets, own, []string{s.Source + "/docker.sock"}) {
		if !rootfs.Within(socket, s.Source) {
			continue
		}
		var stat unix.Stat_t
		if err := unix.Lstat(socket, &stat); shortage.Is(err) {
			return "", err
		} else if err == nil && stat.Mode&unix.S_IFMT == unix.S_IFSOCK {
			return socket, nil
		}
	}
	return "", nil
}

// hideState covers the state directory where a share holds it, for it has the
// sockets and tokens of other sandboxes.
func (b *blueprint) hideState(s *share) error {
	state, err := statedir.Path()
	if err != nil || !s.isDir {
		return nil // without a state directory there is nothing to hide
	}
	state = realPath(state)
	if !rootfs.Within(state, s.Source) {
		return nil
	}
	if state == s.Source {
		return invalid(s.role+" "+printable(s.Source), "it is nsbox's state directory; use another, or set NSBOX_STATE_DIR")
	}
	// It must exist to be covered, and might otherwise appear later.
	if _, err := statedir.Ensure(); err != nil {
		return err
	}
	b.root.Extra = append(b.root.Extra, rootfs.Op{Kind: rootfs.Mask, Target: path.Join(s.Target, state[len(s.Source):])})
	return nil
}

// realPath resolves the links in as much of name as exists.
func realPath(name string) string {
	if resolved, err := filepath.EvalSymlinks(name); err == nil || name == "/" {
		return resolved
	}
	return filepath.Join(realPath(filepath.Dir(name)), filepath.Base(name))
}
