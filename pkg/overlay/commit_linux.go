package overlay

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// scratchName is where a file is written before it takes its place. The name
// is fixed so that the next commit replaces what an interrupted one left.
const scratchName = ".nsbox-commit~"

// Commit applies the changes to Lower. If any is a conflict it changes nothing
// and returns a [*ConflictError].
//
// Each file is replaced whole. After an interruption or an error, another
// Commit does the rest; the Report lists what was done either way.
func (w *Workspace) Commit(ctx context.Context, options CommitOptions) (*Report, error) {
	report := &Report{Applied: []Change{}, Held: []Change{}}
	return report, w.withLayers(func(upper, lower *dir) error {
		if err := lockForCommit(ctx, lower); err != nil {
			return err
		}
		defer unix.Flock(lower.fd, unix.LOCK_UN) //nolint:errcheck // Closing unlocks too, but a forked child may delay that.
		changes, err := w.diff(ctx, upper, lower)
		if err != nil {
			return err
		}
		var plan []Change
		var conflicts []string
		for _, change := range changes {
			if change.Held == HoldGit && options.Git {
				change.Held = ""
			}
			if change.Held != "" {
				report.Held = append(report.Held, change)
				continue
			}
			if change.Conflict && !options.Force {
				conflicts = append(conflicts, change.Path)
			}
			plan = append(plan, change)
		}
		if len(conflicts) > 0 {
			return &ConflictError{Paths: slices.Compact(conflicts)}
		}
		if len(plan) > 0 {
			report.Applied, err = w.apply(ctx, upper, plan, options.Force)
		}
		return err
	})
}

// lockForCommit keeps two commits to one directory apart, where its file
// system has locks.
func lockForCommit(ctx context.Context, root *dir) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for errors.Is(unix.Flock(root.fd, unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
		select {
		case <-ctx.Done():
			return fmt.Errorf("waiting for another commit to the same directory: %w", ctx.Err())
		case <-time.After(10 * time.Millisecond):
		}
	}
	return nil
}

type committer struct {
	ledger       ledger
	upper, lower *cursor
	root         *dir
	owner        stat // of the workspace, and so of new files
	force        bool
	links        map[inode]string // where each file with several names was first put
	flush        flusher
}

func (w *Workspace) apply(ctx context.Context, upper *dir, plan []Change, force bool) ([]Change, error) {
	root, err := openRoot(w.Lower.Dir, &tree{unlock: 0o700})
	if err != nil {
		return nil, err
	}
	defer root.close()
	c := committer{ledger: w.ledger, upper: newCursor(upper), lower: newCursor(root), root: root, force: force, links: map[inode]string{}}
	defer c.upper.close()
	defer c.lower.close()
	if c.owner, err = root.lstat("."); err != nil {
		return nil, err
	}

	// Written ahead, so that a commit that resumes knows its own traces.
	for _, change := range plan {
		c.ledger.stamp(path.Dir(change.Path), pending)
		if change.Type == Dir {
			c.ledger.stamp(change.Path, pending)
		}
	}
	if err := w.saveLedger(); err != nil {
		return nil, err
	}
	done := make([]bool, len(plan))
	err = c.run(ctx, plan, done)
	applied := []Change{}
	for i, change := range plan {
		if done[i] {
			applied = append(applied, change)
		}
	}
	if flushErr := c.flush.finish(root); flushErr != nil {
		return applied, errors.Join(err, flushErr)
	}
	c.stampAll()
	return applied, errors.Join(err, w.saveLedger())
}

// run deletes from the leaves up, creates from the root down, and last gives
// directories their modes, which may forbid writing.
func (c *committer) run(ctx context.Context, plan []Change, done []bool) error {
	step := func(i int, do func(parent *dir, name string, change *Change) error) error {
		if err := ctx.Err(); err != nil {
			return err
		}
		parent, name, err := c.lower.parent(plan[i].Path)
		if err == nil {
			err = do(parent, name, &plan[i])
		}
		done[i] = err == nil
		return err
	}
	for i, change := range slices.Backward(plan) {
		if change.Kind == Deleted {
			if err := step(i, c.remove); err != nil {
				return err
			}
		}
	}
	for i, change := range plan {
		if change.Kind == Added || change.Kind == Changed && change.Type != Dir {
			if err := step(i, c.create); err != nil {
				return err
			}
		}
	}
	for i, change := range slices.Backward(plan) {
		if change.Kind != Deleted && change.Type == Dir {
			if err := step(i, c.setDirMode); err != nil {
				return err
			}
		}
	}
	return nil
}

// stampAll records the ctimes that this commit left.
func (c *committer) stampAll() {
	var names []string
	for name, r := range c.ledger {
		if r.ctime == pending {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	c.lower.close()
	for _, name := range names {
		var st stat
		if parent, last, err := c.lower.parent(name); err == nil {
			st, _ = parent.lstat(last)
		}
		// A read-only directory gets a new ctime whenever it is unlocked.
		if !st.isDir() || st.Mode&0o700 == 0o700 {
			c.ledger.stamp(name, st.Ctim.Nano())
		}
	}
}

// recheck makes sure that the host has not changed a file since the diff.
func (c *committer) recheck(parent *dir, name string, change *Change) (stat, error) {
	st, err := parent.lstat(name)
	if err == nil && !c.force && st.version() != change.old {
		err = fmt.Errorf("%s changed on the host during the commit", printable(change.Path))
	}
	return st, err
}

func (c *committer) remove(parent *dir, name string, change *Change) error {
	flags := unix.AT_REMOVEDIR
	if change.Type != Dir {
		flags = 0
		if _, err := c.recheck(parent, name, change); err != nil {
			return err
		}
	}
	if err := unix.Unlinkat(parent.fd, name, flags); err != nil && !errors.Is(err, unix.ENOENT) {
		return parent.fail("remove", name, err)
	}
	c.ledger[change.Path] = receipt{sum: deletedSum}
	return nil
}

func (c *committer) create(parent *dir, name string, change *Change) error {
	if change.Type == Dir {
		if err := unix.Mkdirat(parent.fd, name, uint32(change.Mode)|0o700); err != nil {
			return parent.fail("mkdir", name, err)
		}
		return parent.fail("chown", name, c.chown(parent, name, &c.owner))
	}
	_ = unix.Unlinkat(parent.fd, scratchName, 0)
	sum, err := c.stage(parent, change)
	if err == nil {
		err = c.install(parent, name, change)
	}
	if err != nil {
		_ = unix.Unlinkat(parent.fd, scratchName, 0)
		return err
	}
	c.ledger[change.Path] = receipt{pending, sum}
	return nil
}

func (c *committer) install(parent *dir, name string, change *Change) error {
	owner, err := c.recheck(parent, name, change)
	if err != nil {
		return err
	}
	if !owner.exists() {
		owner = c.owner
	}
	if err := c.chown(parent, scratchName, &owner); err != nil {
		return parent.fail("chown", name, err)
	}
	return parent.fail("replace", name, unix.Renameat(parent.fd, scratchName, parent.fd, name))
}

// chown gives away what root made.
func (c *committer) chown(parent *dir, name string, owner *stat) error {
	if os.Geteuid() != 0 {
		return nil
	}
	return unix.Fchownat(parent.fd, name, int(owner.Uid), int(owner.Gid), unix.AT_SYMLINK_NOFOLLOW)
}

// stage writes a file or link under scratchName and returns its checksum.
func (c *committer) stage(parent *dir, change *Change) (string, error) {
	from, name, err := c.upper.parent(change.Path)
	if err != nil {
		return "", err
	}
	if change.Type == Symlink {
		target, err := from.readlink(name)
		if err != nil {
			return "", err
		}
		return linkChecksum(target), parent.fail("symlink", name, unix.Symlinkat(target, parent.fd, scratchName))
	}
	src, st, err := from.open(name)
	if err != nil {
		return "", err
	}
	defer src.Close()

	// Hard links stay links, or a small layer could fill the host's disk.
	if first, ok := c.links[st.identity()]; ok {
		return c.ledger[first].sum, c.link(first, parent, name)
	} else if st.Nlink > 1 {
		c.links[st.identity()] = change.Path
	}
	dst, err := parent.createFile(scratchName)
	if err != nil {
		return "", err
	}
	if err := copyContent(dst, src, &st); err != nil {
		dst.Close()
		return "", parent.fail("write", name, err)
	}
	sum, err := fileChecksum(dst, &st)
	return sum, errors.Join(err, dst.Chmod(fs.FileMode(st.perm())), c.flush.add(dst))
}

func (c *committer) link(first string, parent *dir, name string) error {
	at := newCursor(c.root)
	defer at.close()
	from, last, err := at.parent(first)
	if err != nil {
		return err
	}
	return parent.fail("link", name, unix.Linkat(from.fd, last, parent.fd, scratchName, 0))
}

// setDirMode keeps the set-gid and sticky bits that the host's directory has.
func (c *committer) setDirMode(parent *dir, name string, change *Change) error {
	handle, err := parent.handle(name, unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer unix.Close(handle)
	var st stat
	if err = unix.Fstat(handle, &st.Stat_t); err == nil && st.perm() != uint32(change.Mode) {
		err = unix.Chmod(procPath(handle), st.Mode&(unix.S_ISGID|unix.S_ISVTX)|uint32(change.Mode))
	}
	if err == nil {
		c.ledger[change.Path] = receipt{pending, dirChecksum(uint32(change.Mode))}
	}
	return parent.fail("chmod", name, err)
}
