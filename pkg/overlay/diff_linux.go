package overlay

import (
	"context"
	"errors"
	"io/fs"
	"path"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// clockTick is how far a file's timestamps can lag behind the clock.
const clockTick = 10 * time.Millisecond

// Diff lists the changes, a directory before its contents. A file that was
// written and is the same as before is no change.
func (w *Workspace) Diff(ctx context.Context) ([]Change, error) {
	var changes []Change
	err := w.withLayers(func(upper, lower *dir) (err error) {
		changes, err = w.diff(ctx, upper, lower)
		return err
	})
	return changes, err
}

func (w *Workspace) withLayers(use func(upper, lower *dir) error) error {
	upper, err := openLayer(w.Upper)
	if err != nil {
		return err
	}
	defer upper.close()
	lower, err := openLayer(w.Lower)
	if err != nil {
		return err
	}
	defer lower.close()
	return use(upper, lower)
}

type differ struct {
	*Workspace
	ctx     context.Context
	git     gitGuard
	written map[string][]string // by directory, the names that earlier commits made
	changes []Change
}

// A scope is what a directory hands down to everything beneath it.
type scope struct {
	git    gitScope
	opaque bool // the upper directory hides the lower one
	moved  bool // the host moved the lower directory here meanwhile
}

func (w *Workspace) diff(ctx context.Context, upper, lower *dir) ([]Change, error) {
	if err := w.loadLedger(); err != nil {
		return nil, err
	}
	d := differ{Workspace: w, ctx: ctx, git: newGitGuard(lower), written: map[string][]string{}, changes: []Change{}}
	for name, r := range w.ledger {
		if r.sum != noSum && r.sum != deletedSum {
			d.written[path.Dir(name)] = append(d.written[path.Dir(name)], path.Base(name))
		}
	}
	err := d.directory(upper, lower, scope{})
	return d.changes, err
}

// touched reports whether the host changed a file since the overlay was
// mounted. No program can set a ctime, so no list of the tree is needed.
func (d *differ) touched(name string, st *stat) bool {
	ctime := st.Ctim.Nano()
	if r, ok := d.ledger[name]; ok && (r.ctime == ctime || r.ctime == pending) {
		return false
	}
	return d.Lower.Host && st.exists() && ctime > d.Since.UnixNano()
}

// directory compares two directories, either of which may be nil.
func (d *differ) directory(upper, lower *dir, in scope) error {
	names, err := upper.names()
	if err != nil {
		return err
	}
	here := entry{upper: upper, lower: lower}
	if lower != nil {
		self, err := lower.lstat(".")
		if err != nil {
			return err
		}
		// Files keep their ctimes when an ancestor is renamed. That shows as a
		// directory whose ctime has left its mtime behind.
		here.hostEdited = d.touched(lower.path, &self)
		in.moved = in.moved || here.hostEdited && self.Ctim.Nano() > self.Mtim.Nano()
		in.opaque = in.opaque || upper == nil || upper.opaque()

		// What was committed and then removed leaves no whiteout.
		gone := d.written[lower.path]
		if in.opaque {
			if gone, err = lower.names(); err != nil {
				return err
			}
		}
		names = slices.Compact(slices.Sorted(slices.Values(append(names, gone...))))
	}
	here.scope = in
	here.git.enter(upper, lower)
	for _, name := range names {
		if err := d.ctx.Err(); err != nil {
			return err
		}
		// A running workload may remove what was just listed.
		if err := d.compare(here, name); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// An entry is one name in a pair of directories.
type entry struct {
	scope
	upper, lower *dir
	hostEdited   bool // the host added or removed some name in lower

	name, path string
	now, old   stat
	held       Hold
}

func (d *differ) compare(e entry, name string) (err error) {
	if e.now, err = e.upper.lstat(name); err != nil {
		return err
	}
	if e.now.whiteout() {
		e.now = stat{}
	}
	if name != scratchName {
		if e.old, err = e.lower.lstat(name); err != nil {
			return err
		}
	}
	if !e.now.exists() && !e.old.exists() {
		return nil
	}
	e.name = name
	if e.upper != nil {
		e.path = e.upper.join(name)
	} else {
		e.path = e.lower.join(name)
	}
	if d.git.holds(&e) {
		e.held = HoldGit
	}
	if e.barred() {
		d.emit(&e, e.kind())
		return nil
	}
	settled, err := d.settled(&e)
	switch {
	case err != nil:
		return err
	case e.now.isDir():
		return d.compareDir(&e, settled)
	case settled:
		return nil
	case !e.now.exists():
		return d.deleted(&e)
	default:
		return d.compareFile(&e)
	}
}

// barred holds what no option lets through.
func (e *entry) barred() bool {
	switch {
	case len(e.path) > MaxPath || e.name == scratchName:
		e.held = HoldPath
	case e.now.exists() && e.now.fileType() == Special:
		e.held = HoldSpecial
	case e.old.exists() && e.lower.isMountPoint(e.name):
		e.held = HoldMount
	default:
		return false
	}
	return true
}

func (e *entry) kind() Kind {
	switch {
	case !e.now.exists():
		return Deleted
	case !e.old.exists():
		return Added
	default:
		return Changed
	}
}

// settled reports whether an entry is still as an earlier commit found it.
// If the host's differs now, that is the host's own later work.
func (d *differ) settled(e *entry) (bool, error) {
	r, ok := d.ledger[e.path]
	if !ok || r.sum == noSum {
		return false, nil
	}
	sum, err := checksum(e.upper, e.name, &e.now)
	return sum == r.sum, err
}

func (d *differ) emit(e *entry, kind Kind) *Change {
	st := &e.now
	if kind == Deleted {
		st = &e.old
	}
	c := Change{Path: e.path, Kind: kind, Type: st.fileType(), Mode: fs.FileMode(st.perm()), Held: e.held}
	if c.Type != Dir {
		c.Size = st.Size
	}
	if kind != Added {
		c.old = e.old.version()
		c.Conflict = e.moved || d.touched(e.path, &e.old)
	}
	d.changes = append(d.changes, c)
	return &d.changes[len(d.changes)-1]
}

func (d *differ) deleted(e *entry) error {
	change := d.emit(e, Deleted)
	if !e.old.isDir() {
		return nil
	}
	// Its contents show whether the host has put anything there.
	change.Conflict = e.moved
	lower, err := e.lower.sub(e.name)
	if err != nil {
		return err
	}
	defer lower.close()
	first := len(d.changes)
	if err := d.directory(nil, lower, e.scope); err != nil {
		return err
	}
	// It cannot go while something inside stays.
	for _, inside := range d.changes[first:] {
		if e.held == "" || e.held == HoldGit && inside.Held != "" {
			e.held = inside.Held
		}
	}
	d.changes[first-1].Held = e.held
	return nil
}

func (d *differ) compareDir(e *entry, settled bool) error {
	upper, err := e.upper.sub(e.name)
	if err != nil {
		return err
	}
	defer upper.close()

	var lower *dir
	first := len(d.changes)
	switch {
	case e.old.isDir():
		if lower, err = e.lower.sub(e.name); err != nil {
			return err
		}
		defer lower.close()
		if e.now.perm() != e.old.perm() && !settled {
			d.emit(e, Changed)
		}
		return d.directory(upper, lower, e.scope)
	case e.old.exists():
		d.emit(e, Deleted)
	}
	d.emit(e, Added).Conflict = e.hostEdited && copiedUp(upper.file)
	own := len(d.changes)
	err = d.directory(upper, nil, e.scope)
	if settled && len(d.changes) == own {
		d.changes = d.changes[:first]
	}
	return err
}

func (d *differ) compareFile(e *entry) error {
	switch {
	case e.old.isDir():
		if err := d.deleted(e); err != nil {
			return err
		}
		d.emit(e, Added)
		return nil
	case !e.old.exists():
		conflict, err := d.hostRemoved(e)
		if err == nil {
			d.emit(e, Added).Conflict = conflict
		}
		return err
	case e.now.Mode&(unix.S_IFMT|permBits) == e.old.Mode&(unix.S_IFMT|permBits) && e.now.Size == e.old.Size:
		if same, err := sameContent(e.upper, e.lower, e.name, &e.now); same || err != nil {
			return err
		}
	}
	d.emit(e, Changed)
	return nil
}

// hostRemoved reports whether a file that looks new is an edit of one that the
// host has removed.
func (d *differ) hostRemoved(e *entry) (bool, error) {
	if r, ok := d.ledger[e.path]; ok && r.sum != noSum {
		return r.sum != deletedSum, nil
	}
	// A renamed file was copied up too, but keeps its old mtime.
	if !e.hostEdited || e.now.fileType() != File || e.now.Mtim.Nano() < d.Since.Add(-clockTick).UnixNano() {
		return false, nil
	}
	file, _, err := e.upper.open(e.name)
	if err != nil {
		return false, err
	}
	defer file.Close()
	return copiedUp(file), nil
}
