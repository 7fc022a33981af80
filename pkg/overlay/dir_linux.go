package overlay

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	opaqueAttr = "user.overlay.opaque"
	originAttr = "user.overlay.origin" // present on whatever was copied up

	permBits = 0o777
)

// A stat describes a file. The zero stat means that there is none.
type stat struct{ unix.Stat_t }

func (s *stat) exists() bool    { return s.Mode != 0 }
func (s *stat) isDir() bool     { return s.fileType() == Dir }
func (s *stat) perm() uint32    { return s.Mode & permBits }
func (s *stat) whiteout() bool  { return s.Mode&unix.S_IFMT == unix.S_IFCHR && s.Rdev == 0 }
func (s *stat) sparse() bool    { return s.Blocks*512 < s.Size }
func (s *stat) fileType() Type  { return typeOf(s.Mode) }
func (s *stat) identity() inode { return inode{s.Dev, s.Ino} }

func (s *stat) version() version {
	return version{mode: s.Mode, inode: s.Ino, size: s.Size, mtime: s.Mtim.Nano()}
}

type inode struct{ device, number uint64 }

func typeOf(mode uint32) Type {
	switch mode & unix.S_IFMT {
	case unix.S_IFREG:
		return File
	case unix.S_IFDIR:
		return Dir
	case unix.S_IFLNK:
		return Symlink
	default:
		return Special
	}
}

// A tree says how the directories of one layer are opened.
type tree struct {
	// unlock holds the owner's permissions that a directory is given while it
	// is open, since a workload can chmod its files to 0.
	unlock uint32

	// owner, if set, is the user whose view of the tree must not be exceeded.
	owner *stat

	shared bool
	except map[string]bool
}

// A dir is an open directory. A nil dir is an empty one.
type dir struct {
	*tree
	file   *os.File
	fd     int
	path   string // from the layer's root, whose own is "."
	relock func() // undoes unlocking
}

func openLayer(layer Layer) (*dir, error) {
	t := &tree{unlock: 0o500, shared: layer.Shared, except: map[string]bool{}}
	for _, name := range layer.Except {
		t.except[name] = true
	}
	if layer.Host {
		t.unlock, t.owner = 0, &stat{}
		if err := unix.Fstat(int(layer.Dir.Fd()), &t.owner.Stat_t); err != nil {
			return nil, &fs.PathError{Op: "stat", Path: layer.Dir.Name(), Err: err}
		}
	}
	return openRoot(layer.Dir, t)
}

func openRoot(root *os.File, t *tree) (*dir, error) {
	handle, err := unix.FcntlInt(root.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: root.Name(), Err: err}
	}
	return t.enter(handle, ".")
}

// enter takes over a handle on a directory, and opens that for reading.
func (t *tree) enter(handle int, name string) (*dir, error) {
	d := &dir{tree: t, path: name}
	if d.relock = unlock(handle, t.unlock); d.relock == nil {
		defer unix.Close(handle)
	}
	fd, err := unix.Openat(handle, ".", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		d.close()
		return nil, d.fail("open", ".", err)
	}
	d.fd, d.file = fd, os.NewFile(uintptr(fd), name)
	return d, nil
}

// unlock gives the caller's own file the permissions that it lacks. If there
// were any, the result takes them away again and closes the handle.
func unlock(handle int, want uint32) (relock func()) {
	var st unix.Stat_t
	if want == 0 || unix.Fstat(handle, &st) != nil || st.Mode&want == want {
		return nil
	}
	if uid := os.Geteuid(); uid == 0 || uid != int(st.Uid) {
		return nil
	}
	if unix.Chmod(procPath(handle), st.Mode&0o7777|want) != nil {
		return nil
	}
	return func() {
		_ = unix.Chmod(procPath(handle), st.Mode&0o7777)
		unix.Close(handle)
	}
}

func procPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

func (d *dir) close() {
	if d == nil {
		return
	}
	if d.relock != nil {
		d.relock()
	}
	d.file.Close()
}

func (d *dir) join(name string) string { return path.Join(d.path, name) }

func (d *dir) fail(op, name string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: printable(d.join(name)), Err: err}
}

func (d *dir) lstat(name string) (stat, error) {
	var st stat
	if d == nil || len(d.except) > 0 && d.except[d.join(name)] {
		return st, nil
	}
	err := unix.Fstatat(d.fd, name, &st.Stat_t, unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT)
	if errors.Is(err, unix.ENOENT) {
		return stat{}, nil
	}
	return st, d.fail("stat", name, err)
}

// names lists the directory, once, in order.
func (d *dir) names() ([]string, error) {
	if d == nil {
		return nil, nil
	}
	names, err := d.file.Readdirnames(0)
	slices.Sort(names)
	return names, err
}

// handle pins an entry without opening it. It fails with EXDEV at a mount point.
func (d *dir) handle(name string, flags uint64) (int, error) {
	fd, err := unix.Openat2(d.fd, name, &unix.OpenHow{
		Flags:   flags | unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	})
	return fd, d.fail("open", name, err)
}

func (d *dir) isMountPoint(name string) bool {
	handle, err := d.handle(name, 0)
	if err == nil {
		unix.Close(handle)
	}
	return errors.Is(err, unix.EXDEV)
}

func (d *dir) sub(name string) (*dir, error) {
	handle, err := d.handle(name, unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	return d.enter(handle, d.join(name))
}

var errNotRegular = errors.New("not a regular file")

// open opens a regular file for reading, and nothing else that has taken its place.
func (d *dir) open(name string) (*os.File, stat, error) {
	var st stat
	handle, err := d.handle(name, 0)
	if err != nil {
		return nil, st, err
	}
	switch err = unix.Fstat(handle, &st.Stat_t); {
	case err != nil:
	case st.fileType() != File:
		err = errNotRegular
	case !d.shows(&st):
		err = unix.EACCES
	}
	if err != nil {
		unix.Close(handle)
		return nil, st, d.fail("open", name, err)
	}
	if relock := unlock(handle, d.unlock&0o400); relock != nil {
		defer relock()
	} else {
		defer unix.Close(handle)
	}
	fd, err := unix.Open(procPath(handle), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, st, d.fail("open", name, err)
	}
	return os.NewFile(uintptr(fd), printable(d.join(name))), st, nil
}

func (d *dir) createFile(name string) (*os.File, error) {
	fd, err := unix.Openat(d.fd, name, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, d.fail("create", name, err)
	}
	return os.NewFile(uintptr(fd), printable(d.join(name))), nil
}

// shows reports whether the tree's owner, and so the workload, can read a file.
func (t *tree) shows(st *stat) bool {
	need := uint32(0o4)
	if st.isDir() {
		need = 0o5
	}
	switch {
	case t.owner == nil, st.Uid == t.owner.Uid:
		return true
	case st.Gid == t.owner.Gid:
		return st.Mode>>3&need == need
	default:
		return st.Mode&need == need
	}
}

func (d *dir) readlink(name string) (string, error) {
	var target [unix.PathMax]byte
	n, err := unix.Readlinkat(d.fd, name, target[:])
	if err != nil {
		return "", d.fail("readlink", name, err)
	}
	return string(target[:n]), nil
}

func (d *dir) opaque() bool {
	var value [1]byte
	n, err := unix.Fgetxattr(d.fd, opaqueAttr, value[:])
	return err == nil && n == 1 && value[0] == 'y'
}

func copiedUp(file *os.File) bool {
	_, err := unix.Fgetxattr(int(file.Fd()), originAttr, nil)
	return err == nil
}

// A cursor opens directories by path, and keeps the last one's ancestors open
// so that a sorted list of paths costs one step each.
type cursor struct {
	chain []*dir // the first is the root, which the cursor does not own
}

func newCursor(root *dir) *cursor { return &cursor{chain: []*dir{root}} }

// parent returns the directory that holds name, valid until the next call, and
// name's last element.
func (c *cursor) parent(name string) (*dir, string, error) {
	elems := strings.Split(name, "/")
	last := len(elems) - 1
	depth := 0
	for depth < last && depth+1 < len(c.chain) && path.Base(c.chain[depth+1].path) == elems[depth] {
		depth++
	}
	c.unwind(depth)
	for ; depth < last; depth++ {
		next, err := c.chain[depth].sub(elems[depth])
		if err != nil {
			return nil, "", err
		}
		c.chain = append(c.chain, next)
	}
	return c.chain[last], elems[last], nil
}

func (c *cursor) unwind(depth int) {
	for len(c.chain) > depth+1 {
		c.chain[len(c.chain)-1].close()
		c.chain = c.chain[:len(c.chain)-1]
	}
}

func (c *cursor) close() { c.unwind(0) }
