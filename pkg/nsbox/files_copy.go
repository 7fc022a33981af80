package nsbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"time"
)

// CopyOptions add to [Sandbox.CopyIn] and [Sandbox.CopyOut].
type CopyOptions struct {
	// Progress is called after each file, and each few MiB of a large one. With
	// it, the source is first listed for its total.
	Progress func(CopyProgress)

	// Skipped is told of each FIFO, socket and device in a tree, which are left out.
	Skipped func(name string)

	// MaxBytes, unless zero, fails a copy whose files are larger than this together.
	MaxBytes int64
}

// CopyProgress says how far a copy has come.
type CopyProgress struct {
	Files, TotalFiles int
	Bytes, TotalBytes int64
}

// CopyIn copies a host file or tree to name. A directory's content is added to
// what is there. Links are copied as links, hostPath itself too unless it ends
// in a slash. Files keep their permission bits, modification times and holes.
func (s *Sandbox) CopyIn(ctx context.Context, hostPath, name string, options CopyOptions) error {
	info, err := os.Lstat(hostPath)
	if err != nil {
		return err
	}
	host, top, err := openHost(hostPath, info)
	if err != nil {
		return err
	}
	defer func() { _ = host.Close() }()
	c := copier{ctx: ctx, options: options, from: host, to: s, source: top, target: name}
	return c.copy(info)
}

// CopyOut copies a file or tree to hostPath, as [Sandbox.CopyIn] does the other
// way. It follows no link on the host from hostPath's last part on, and replaces
// a file there only once the new one is complete.
func (s *Sandbox) CopyOut(ctx context.Context, name, hostPath string, options CopyOptions) error {
	info, err := s.Stat(name)
	if err != nil {
		return err
	}
	existing, err := os.Lstat(hostPath)
	switch {
	case errors.Is(err, fs.ErrNotExist) && info.IsDir():
		if err = os.Mkdir(hostPath, info.Mode().Perm()|ownerAll); err == nil {
			existing, err = os.Lstat(hostPath)
		}
	case errors.Is(err, fs.ErrNotExist) && hostPath != "" && !os.IsPathSeparator(hostPath[len(hostPath)-1]):
		err = nil
	}
	if err != nil {
		return err
	}
	host, top, err := openHost(hostPath, existing)
	if err != nil {
		return err
	}
	defer func() { _ = host.Close() }()
	c := copier{ctx: ctx, options: options, from: s, to: host, source: cmp.Or(name, "."), target: top}
	return c.copy(info)
}

// A fileTree is either side of a copy.
type fileTree interface {
	OpenFile(name string, flag int, perm fs.FileMode) (*File, error)
	Stat(name string) (fs.FileInfo, error)
	Lstat(name string) (fs.FileInfo, error)
	Readlink(name string) (string, error)
	Mkdir(name string, perm fs.FileMode) error
	Symlink(oldname, newname string) error
	Rename(oldname, newname string) error
	Remove(name string) error
	Chmod(name string, mode fs.FileMode) error
	Chtimes(name string, atime, mtime time.Time) error
}

// A hostTree confines the host's side, which a workload may be changing.
type hostTree struct{ *os.Root }

func (h hostTree) OpenFile(name string, flag int, perm fs.FileMode) (*File, error) {
	file, err := h.Root.OpenFile(name, flag|syscall.O_NONBLOCK|syscall.O_NOCTTY, perm) // it may have become a FIFO
	if err != nil {
		return nil, err
	}
	return &File{file}, nil
}

// openHost opens the narrowest tree that holds hostPath, and returns its name
// there. info describes it, and is nil if it does not exist.
func openHost(hostPath string, info fs.FileInfo) (hostTree, string, error) {
	if info == nil || !info.IsDir() {
		dir, name := filepath.Split(hostPath)
		root, err := os.OpenRoot(dir + ".")
		return hostTree{root}, name, err
	}
	root, err := os.OpenRoot(hostPath + "/.")
	if err != nil {
		return hostTree{}, "", err
	}
	if opened, err := root.Stat("."); err != nil || !os.SameFile(info, opened) {
		return hostTree{}, "", errors.Join(pathError("open", hostPath, errReplaced), root.Close())
	}
	return hostTree{root}, ".", nil
}

const ownerAll = 0o700

type copier struct {
	ctx            context.Context
	options        CopyOptions
	from, to       fileTree
	source, target string

	progress CopyProgress

	// top is the target directory, which a share can put inside the source.
	top fs.FileInfo

	// restrict takes away, at the end, the permissions that new directories were lent.
	restrict []func() error
}

func (c *copier) open(name string) (*File, error) { return c.from.OpenFile(name, os.O_RDONLY, 0) }

func (c *copier) copy(info fs.FileInfo) error {
	if c.options.Progress != nil {
		_ = walk(c.ctx, c.open, c.source, info, func(_ string, info fs.FileInfo, _ error) error {
			if info.Mode().IsRegular() {
				c.progress.TotalFiles++
				c.progress.TotalBytes += info.Size()
			}
			return nil // the copy itself meets any error
		})
	}
	err := walk(c.ctx, c.open, c.source, info, c.visit)
	for _, restrict := range slices.Backward(c.restrict) {
		err = errors.Join(err, restrict())
	}
	return err
}

func (c *copier) visit(name string, info fs.FileInfo, err error) error {
	if err != nil {
		return err
	}
	target, relative := c.target, relativePath(c.source, name)
	if relative != "" {
		target = childPath(c.target, relative)
	}
	// Inside, the name that the caller gave means what it does to the workload.
	_, inward := c.to.(*Sandbox)
	describe := c.to.Lstat
	if inward && relative == "" && info.Mode().Type() != fs.ModeSymlink {
		describe = c.to.Stat
	}
	existing, err := describe(target)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	switch kind := info.Mode().Type(); {
	case kind&^(fs.ModeDir|fs.ModeSymlink) != 0 && relative == "":
		return pathError("copy", name, ErrSpecialFile)
	case kind&^(fs.ModeDir|fs.ModeSymlink) != 0:
		if c.options.Skipped != nil {
			c.options.Skipped(name)
		}
		return nil
	case existing != nil && os.SameFile(info, existing) && relative == "":
		return invalid("copy", printable(name)+" is the same file on both sides")
	case existing != nil && existing.Mode().Type() == fs.ModeSymlink && kind != fs.ModeSymlink && (relative == "" || info.IsDir()):
		return invalid("copy", printable(target)+" is a link, which a workload could have planted; name its target, or end a directory's with /")
	case info.IsDir():
		return c.copyDirectory(target, info, existing)
	case existing != nil && existing.IsDir():
		return pathError("replace", target, syscall.EISDIR)
	case existing != nil && existing.Mode().Type()&^fs.ModeSymlink != 0:
		return pathError("replace", target, ErrSpecialFile)
	case inward && relative == "" && kind == 0: // in place, for it may be a volume
		return c.copyFile(name, target, info, os.O_TRUNC)
	case existing == nil:
		return c.create(name, target, info)
	}
	dir, _ := path.Split(target)
	temporary := dir + ".nsbox-" + strconv.FormatUint(rand.Uint64(), 36)
	if err := c.create(name, temporary, info); err != nil {
		return err
	}
	if err := c.to.Rename(temporary, target); err != nil {
		return errors.Join(err, c.to.Remove(temporary))
	}
	return nil
}

func (c *copier) copyDirectory(target string, info, existing fs.FileInfo) (err error) {
	switch perm := info.Mode().Perm(); {
	case c.top != nil && os.SameFile(c.top, info):
		return fs.SkipDir
	case existing != nil && !existing.IsDir():
		return pathError("copy a directory to", target, syscall.ENOTDIR)
	case existing == nil:
		if err = c.to.Mkdir(target, perm|ownerAll); err == nil && perm&ownerAll != ownerAll {
			c.restrict = append(c.restrict, func() error { return c.to.Chmod(target, perm&^0o022) })
		}
	}
	if err == nil && c.top == nil {
		c.top, err = c.to.Stat(target)
	}
	return err
}

// create makes a file or link where there is none, and leaves no half of one.
func (c *copier) create(name, target string, info fs.FileInfo) error {
	if info.Mode().IsRegular() {
		return c.copyFile(name, target, info, os.O_EXCL)
	}
	link, err := c.from.Readlink(name)
	if err != nil {
		return err
	}
	return c.to.Symlink(link, target)
}

func (c *copier) copyFile(name, target string, listed fs.FileInfo, flag int) error {
	from, err := c.open(name)
	if err != nil {
		return err
	}
	defer func() { _ = from.Close() }()
	info, err := from.Stat()
	switch {
	case err != nil:
		return err
	case !os.SameFile(info, listed) || !info.Mode().IsRegular():
		return pathError("copy", name, errReplaced)
	case c.options.MaxBytes > 0 && info.Size() > c.options.MaxBytes-c.progress.Bytes:
		return pathError("copy", name, fmt.Errorf("%w: the limit for the copy is %d bytes", syscall.EFBIG, c.options.MaxBytes))
	}
	to, err := c.to.OpenFile(target, os.O_WRONLY|os.O_CREATE|flag, info.Mode().Perm())
	if err != nil {
		return err
	}
	if err = errors.Join(c.copyContent(to.file, from.file, info.Size()), to.Close()); err != nil {
		if flag == os.O_EXCL {
			_ = c.to.Remove(target)
		}
		return err
	}
	c.progress.Files++
	c.advance(0)
	// Only its owner may set a file's time, and the content is what matters.
	if err := c.to.Chtimes(target, time.Time{}, info.ModTime()); !errors.Is(err, fs.ErrPermission) {
		return err
	}
	return nil
}

// copyContent stops at size, so a file that keeps growing does not keep it going.
func (c *copier) copyContent(to, from *os.File, size int64) error {
	const chunk = 8 << 20
	var written, end int64
	for offset := int64(0); offset < size; {
		if c.ctx.Err() != nil {
			return context.Cause(c.ctx)
		}
		start := offset
		if offset == end { // once for each stretch, since finding its end takes a scan
			start, end = nextData(from, offset, size)
			_, err := from.Seek(start, io.SeekStart)
			if err == nil && start != written {
				_, err = to.Seek(start, io.SeekStart)
			}
			if err != nil {
				return err
			}
		}
		n, err := transfer(to, from, min(end-start, chunk))
		c.advance(start + n - offset)
		if offset = start + n; n > 0 {
			written = offset
		}
		if errors.Is(err, io.EOF) { // it has shrunk
			size = offset
		} else if err != nil {
			return err
		}
	}
	if written < size {
		return to.Truncate(size)
	}
	return nil
}

func (c *copier) advance(bytes int64) {
	c.progress.Bytes += bytes
	if c.options.Progress != nil {
		c.options.Progress(c.progress)
	}
}
