package overlay

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// Flatten copies what a stack of layers shows, topmost first, to a new plain
// directory. It returns the bytes of disk that the copied files take.
//
// Modes, modification times, holes and hard links are kept. Owners, set-id
// bits, extended attributes and devices are not.
func Flatten(ctx context.Context, dst string, layers ...Layer) (int64, error) {
	return copyLayers(ctx, dst, layers, false)
}

// Squash is like [Flatten], but keeps deletions, so that the new directory is
// a layer that stands in for the stack.
func Squash(ctx context.Context, dst string, layers ...Layer) (int64, error) {
	return copyLayers(ctx, dst, layers, true)
}

type copier struct {
	ctx     context.Context
	root    *dir
	asLayer bool
	links   map[inode]string
	locked  []Change // directories to close once nothing more is linked from them
	flush   flusher
	size    int64
}

func copyLayers(ctx context.Context, dst string, layers []Layer, asLayer bool) (int64, error) {
	var stack []*dir
	defer func() { closeAll(stack) }()
	for _, layer := range layers {
		top, err := openLayer(layer)
		if err != nil {
			return 0, err
		}
		stack = append(stack, top)
	}
	if err := os.Mkdir(dst, 0o755); err != nil {
		return 0, err
	}
	file, err := os.Open(dst)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	c := copier{ctx: ctx, asLayer: asLayer, links: map[inode]string{}}
	if c.root, err = openRoot(file, &tree{}); err != nil {
		return 0, err
	}
	defer c.root.close()
	if err := errors.Join(c.directory(c.root, stack), c.flush.finish(c.root)); err != nil {
		return 0, err
	}
	for _, d := range c.locked {
		if err := unix.Fchmodat(c.root.fd, d.Path, uint32(d.Mode), 0); err != nil {
			return 0, c.root.fail("chmod", d.Path, err)
		}
	}
	return c.size, nil
}

func closeAll(dirs []*dir) {
	for _, d := range dirs {
		d.close()
	}
}

func (c *copier) directory(dst *dir, stack []*dir) error {
	seen := map[string]bool{}
	for i, src := range stack {
		names, err := src.names()
		if err != nil {
			return err
		}
		for _, name := range names {
			if err := c.ctx.Err(); err != nil {
				return err
			}
			if seen[name] {
				continue
			}
			seen[name] = true
			if err := c.entry(dst, stack[i:], name); err != nil && !src.outOfSight(err) {
				return err
			}
		}
	}
	return nil
}

// outOfSight reports whether an error is about a file that the workload does
// not have: one just removed, a host's that it cannot read, or a mount beneath a layer.
func (t *tree) outOfSight(err error) bool {
	var failed *fs.PathError
	return errors.As(err, &failed) && (failed.Op == "open" || failed.Op == "readlink") &&
		(errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EXDEV) || t.owner != nil && errors.Is(err, unix.EACCES))
}

// entry copies a name that the top of the stack has.
func (c *copier) entry(dst *dir, stack []*dir, name string) error {
	src := stack[0]
	st, err := src.lstat(name)
	if err != nil || !st.exists() {
		return err
	}
	switch kind := st.Mode & unix.S_IFMT; {
	case kind == unix.S_IFDIR:
		err = c.subdirectory(dst, stack, name, &st)
	case kind == unix.S_IFREG && src.shared && unix.Linkat(src.fd, name, dst.fd, name, 0) == nil:
		return nil
	case kind == unix.S_IFREG:
		err = c.file(dst, src, name)
	case kind == unix.S_IFLNK:
		var target string
		if target, err = src.readlink(name); err == nil {
			err = dst.fail("symlink", name, unix.Symlinkat(target, dst.fd, name))
		}
	case c.asLayer && (st.whiteout() || kind == unix.S_IFIFO || kind == unix.S_IFSOCK):
		err = dst.fail("mknod", name, unix.Mknodat(dst.fd, name, kind|st.perm(), 0))
	default:
		return nil
	}
	if err != nil {
		return err
	}
	return dst.fail("utimes", name, unix.UtimesNanoAt(dst.fd, name, []unix.Timespec{st.Atim, st.Mtim}, unix.AT_SYMLINK_NOFOLLOW))
}

func (c *copier) file(dst, src *dir, name string) error {
	from, st, err := src.open(name)
	if err != nil {
		return err
	}
	defer from.Close()
	// Hard links stay links, or a small layer could fill the disk.
	if first, ok := c.links[st.identity()]; ok {
		return dst.fail("link", name, unix.Linkat(c.root.fd, first, dst.fd, name, 0))
	} else if st.Nlink > 1 {
		c.links[st.identity()] = dst.join(name)
	}
	to, err := dst.createFile(name)
	if err != nil {
		return err
	}
	if err := copyContent(to, from, &st); err != nil {
		to.Close()
		return dst.fail("write", name, err)
	}
	c.size += min(st.Size, st.Blocks*512)
	c.keepOrigin(to, from)
	return errors.Join(to.Chmod(fs.FileMode(st.perm())), c.flush.add(to))
}

// keepOrigin carries over the mark that tells an edited file from a new one.
func (c *copier) keepOrigin(to, from *os.File) {
	if c.asLayer && copiedUp(from) {
		_ = unix.Fsetxattr(int(to.Fd()), originAttr, nil, 0)
	}
}

func (c *copier) subdirectory(dst *dir, stack []*dir, name string, st *stat) error {
	if !stack[0].shows(st) {
		return stack[0].fail("open", name, unix.EACCES)
	}
	merged, opaque, err := descend(stack, name)
	defer closeAll(merged)
	if err != nil {
		return err
	}
	if err := unix.Mkdirat(dst.fd, name, 0o700); err != nil {
		return dst.fail("mkdir", name, err)
	}
	sub, err := dst.sub(name)
	if err != nil {
		return err
	}
	defer sub.close()
	if len(sub.path) > MaxPath {
		return nil // It stays empty, for a diff to name.
	}
	if opaque && c.asLayer {
		if err := unix.Fsetxattr(sub.fd, opaqueAttr, []byte("y"), 0); err != nil {
			return fmt.Errorf("a replaced directory needs a file system with user extended attributes: %w", sub.fail("setxattr", ".", err))
		}
	}
	c.keepOrigin(sub.file, merged[0].file)
	if err := c.directory(sub, merged); err != nil {
		return err
	}
	if st.Mode&0o100 == 0 {
		c.locked = append(c.locked, Change{Path: sub.path, Mode: fs.FileMode(st.perm())})
		return nil
	}
	return sub.fail("chmod", ".", unix.Fchmod(sub.fd, st.Mode&(permBits|unix.S_ISVTX)))
}

// descend opens the directories that merge under a name, and reports whether
// they hide whatever lies beneath the stack.
func descend(stack []*dir, name string) (merged []*dir, opaque bool, err error) {
	for _, layer := range stack {
		st, err := layer.lstat(name)
		if err != nil {
			return merged, false, err
		}
		if !st.exists() {
			continue
		}
		if !st.isDir() || !layer.shows(&st) {
			opaque = true
			break
		}
		sub, err := layer.sub(name)
		if len(merged) > 0 && layer.outOfSight(err) {
			break
		} else if err != nil {
			return merged, false, err
		}
		if merged = append(merged, sub); sub.opaque() {
			opaque = true
			break
		}
	}
	if len(merged) == 0 {
		return nil, false, stack[0].fail("open", name, unix.ENOENT)
	}
	return merged, opaque, nil
}
