// Package unpack applies an image's layers, one over the other, to a directory.
//
// Layers are hostile. Every path is resolved by descriptor as if the directory
// were the root, and its last element is never followed. All files belong to
// the caller, who can read them; set-id bits, extended attributes and special
// files are left out.
package unpack

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"

	// entryCost is what each entry counts towards the size, as an inode and a
	// name take space too.
	entryCost = 512
	maxDepth  = 256
	maxLinks  = 40
)

// Limits bound all the layers together.
type Limits struct {
	Bytes   int64
	Entries int
}

// A Root is a directory being filled. Nothing else may change it meanwhile.
type Root struct {
	limits  Limits
	bytes   int64
	entries int
	steps   int
	file    *os.File
	buffer  []byte

	// last is the directory of the previous entry, which is usually the next's too.
	last     directory
	lastName string

	// made holds the current layer's entries and their ancestors, which its own
	// whiteouts must spare wherever in the layer they stand.
	made map[dirent]bool

	// swept holds the directories that have nothing left from earlier layers.
	swept map[uint64]bool

	// dropped holds the special files that were left out, to which hard links may lead.
	dropped map[dirent]bool

	// times holds the directories' mtimes by inode, since each new entry changes one.
	times map[uint64]time.Time
}

type directory struct {
	fd    int
	inode uint64
}

type dirent struct {
	parent uint64
	name   string
}

// Create makes the directory.
func Create(dir string, limits Limits) (*Root, error) {
	if err := cmp.Or(os.Mkdir(dir, 0o755), os.Chmod(dir, 0o755)); err != nil {
		return nil, err
	}
	file, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	return &Root{
		limits: limits, file: file, buffer: make([]byte, 256<<10),
		dropped: map[dirent]bool{}, times: map[uint64]time.Time{},
	}, nil
}

// Size returns the bytes unpacked so far.
func (r *Root) Size() int64 { return r.bytes }

// Finish gives the directories their times, and flushes everything to disk.
func (r *Root) Finish() error {
	if err := r.stampAll(directory{fd: int(r.file.Fd())}, "."); err != nil {
		return err
	}
	return os.NewSyscallError("syncfs", unix.Syncfs(int(r.file.Fd())))
}

func (r *Root) stampAll(parent directory, name string) error {
	dir, err := openSub(parent, name)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(dir.fd), name)
	defer file.Close()
	entries, err := file.ReadDir(0)
	for _, entry := range entries {
		if err == nil && entry.IsDir() {
			err = r.stampAll(dir, entry.Name())
		}
	}
	if mtime := r.times[dir.inode]; err == nil && !mtime.IsZero() {
		err = stamp(parent, name, mtime)
	}
	return err
}

// stamp sets the time against which caches, such as Python's and fontconfig's, are checked.
func stamp(parent directory, name string, mtime time.Time) error {
	spec := unix.Timespec{Sec: mtime.Unix(), Nsec: int64(mtime.Nanosecond())}
	return unix.UtimesNanoAt(parent.fd, name, []unix.Timespec{spec, spec}, unix.AT_SYMLINK_NOFOLLOW)
}

// Close releases the directory.
func (r *Root) Close() error {
	r.forgetLast()
	return r.file.Close()
}

// Apply unpacks one uncompressed layer.
func (r *Root) Apply(ctx context.Context, layer io.Reader) error {
	r.made, r.swept = map[dirent]bool{}, map[uint64]bool{}
	r.forgetLast()
	archive := tar.NewReader(layer)
	for ctx.Err() == nil {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return err
		}
		if err := r.entry(header, archive); err != nil {
			return fmt.Errorf("%.200q: %w", header.Name, err)
		}
	}
	return ctx.Err()
}

func (r *Root) charge(size int64) error {
	if r.entries++; r.entries > r.limits.Entries {
		return fmt.Errorf("the image has more than %d entries", r.limits.Entries)
	}
	if size = max(size, 0); size > r.limits.Bytes-r.bytes-entryCost {
		return fmt.Errorf("the image unpacks to more than %d bytes", r.limits.Bytes)
	}
	r.bytes += size + entryCost
	return nil
}

// split returns an entry's directory, from the root, and its name there.
func split(name string) (dir, base string, err error) {
	name = path.Clean(strings.TrimLeft(name, "/"))
	switch {
	case name == ".." || strings.HasPrefix(name, "../"):
		return "", "", errors.New("the path leaves the root")
	case len(name) >= unix.PathMax || strings.Count(name, "/") >= maxDepth:
		return "", "", unix.ENAMETOOLONG
	}
	return path.Dir(name), path.Base(name), nil
}

func (r *Root) entry(header *tar.Header, content io.Reader) error {
	if err := r.charge(header.Size); err != nil || header.Typeflag == tar.TypeXGlobalHeader {
		return err
	}
	dir, name, err := split(header.Name)
	if err != nil || name == "." || strings.Contains("/"+dir, "/"+whiteoutPrefix) {
		return err
	}
	parent, err := r.parent(dir)
	if strings.HasPrefix(name, whiteoutPrefix) && errors.Is(err, unix.ENOTDIR) {
		return nil // Its directory has been replaced, and all in it is gone.
	} else if err != nil {
		return err
	}
	if hidden, ok := strings.CutPrefix(name, whiteoutPrefix); ok {
		defer r.forgetLast()
		switch {
		case name == opaqueMarker:
			return r.pruneEach(parent, true)
		case hidden == "" || hidden == "." || hidden == "..":
			return errors.New("a whiteout that names no file")
		}
		return r.prune(parent, hidden, true)
	}

	r.made[dirent{parent.inode, name}] = true
	err = r.create(parent, name, header, content)
	if errors.Is(err, unix.EEXIST) {
		defer r.forgetLast()
		if err = r.prune(parent, name, false); err == nil {
			err = r.create(parent, name, header, content)
		}
	}
	return err
}

// create fails with EEXIST, having read nothing, if something is in the way.
func (r *Root) create(parent directory, name string, header *tar.Header, content io.Reader) error {
	mode := uint32(header.Mode & 0o777)
	var err error
	switch header.Typeflag {
	case tar.TypeReg, tar.TypeGNUSparse, tar.TypeCont:
		err = r.writeFile(parent, name, mode|0o400, content)
	case tar.TypeSymlink:
		err = unix.Symlinkat(header.Linkname, parent.fd, name)
	case tar.TypeLink:
		return r.link(parent, name, header.Linkname)
	case tar.TypeDir:
		return r.makeDir(parent, name, mode|uint32(header.Mode&unix.S_ISVTX)|0o700, header.ModTime)
	case tar.TypeChar, tar.TypeBlock, tar.TypeFifo:
		return r.drop(parent, name)
	default:
		return fmt.Errorf("unknown entry type %q", header.Typeflag)
	}
	if err != nil {
		return err
	}
	return stamp(parent, name, header.ModTime)
}

func (r *Root) writeFile(parent directory, name string, mode uint32, content io.Reader) error {
	fd, err := unix.Openat(parent.fd, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), name)
	_, err = io.CopyBuffer(struct{ io.Writer }{file}, content, r.buffer)
	return errors.Join(err, file.Chmod(fs.FileMode(mode)), file.Close())
}

func (r *Root) makeDir(parent directory, name string, mode uint32, mtime time.Time) error {
	if err := unix.Mkdirat(parent.fd, name, 0o700); err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	dir, err := openSub(parent, name)
	if errors.Is(err, unix.ENOTDIR) {
		return unix.EEXIST
	} else if err != nil {
		return err
	}
	defer unix.Close(dir.fd)
	r.times[dir.inode] = mtime
	return unix.Fchmod(dir.fd, mode)
}

// drop leaves out a special file, which still replaces what had its name.
func (r *Root) drop(parent directory, name string) error {
	defer r.forgetLast()
	r.dropped[dirent{parent.inode, name}] = true
	return r.prune(parent, name, false)
}

func (r *Root) link(parent directory, name, target string) error {
	dir, base, err := split(target)
	if err != nil {
		return err
	}
	from, err := r.resolve(dir, false)
	if err == nil {
		defer unix.Close(from.fd)
		if from.inode == parent.inode && base == name {
			return nil
		}
		err = unix.Linkat(from.fd, base, parent.fd, name, 0)
		if errors.Is(err, unix.ENOENT) && r.dropped[dirent{from.inode, base}] {
			return r.drop(parent, name)
		}
	}
	if err != nil {
		return fmt.Errorf("hard link to %.200q: %w", target, err)
	}
	return nil
}

// prune removes a name and all beneath it, but for the current layer's own
// entries if spare is set.
func (r *Root) prune(parent directory, name string, spare bool) error {
	keep := spare && r.made[dirent{parent.inode, name}]
	dir, err := openSub(parent, name)
	switch {
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENOTDIR) && keep:
		return nil
	case errors.Is(err, unix.ENOTDIR):
		return unix.Unlinkat(parent.fd, name, 0)
	case err != nil:
		return err
	}
	defer unix.Close(dir.fd)
	if err := r.pruneEach(dir, keep); err != nil || keep {
		return err
	}
	return unix.Unlinkat(parent.fd, name, unix.AT_REMOVEDIR)
}

func (r *Root) pruneEach(dir directory, spare bool) error {
	if spare && r.swept[dir.inode] {
		return nil
	}
	r.swept[dir.inode] = true
	own, err := openSub(dir, ".")
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(own.fd), ".")
	names, err := file.Readdirnames(0)
	file.Close()
	for _, name := range names {
		if err == nil {
			err = r.prune(dir, name, spare)
		}
	}
	return err
}
