package nsbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/record"
	"github.com/nsbox/nsbox/internal/treestore"
	"github.com/nsbox/nsbox/pkg/image"
	"github.com/nsbox/nsbox/pkg/overlay"
	"github.com/nsbox/nsbox/pkg/snapshot"
)

// A keep is the directory, beside a detached sandbox's record, that lets its
// files be used from any process and after its end. It holds the files below,
// and then each private part's layer under the part's name.
type keep string

const (
	layoutFile  = "layout.json"
	ledgerFile  = "ledger"
	imagePin    = "image"
	snapshotPin = "snapshot"
	discardFile = "discard" // asks the supervisor to save nothing
)

func (d *Detached) keep() keep { return keep(d.state().Path("files")) }

func (k keep) path(name string) string { return filepath.Join(string(k), name) }

func (k keep) create(st *storage, durable bool) error {
	err := os.Mkdir(string(k), 0o700)
	if err == nil && st.image != nil {
		err = st.image.Pin(k.path(imagePin))
	}
	if err == nil && st.snapshot != nil {
		err = st.snapshot.Pin(k.path(snapshotPin))
	}
	if err != nil {
		return err
	}
	return record.Write(k.path(layoutFile), &st.layout, durable)
}

// load returns storage that the caller must close, also after an error.
func (k keep) load() (*storage, error) {
	st := &storage{workspace: overlay.Workspace{Ledger: k.path(ledgerFile)}}
	err := record.Read(k.path(layoutFile), &st.layout)
	if err == nil && k.has(imagePin) {
		st.image, err = image.OpenPin(k.path(imagePin))
	}
	if err == nil && k.has(snapshotPin) {
		st.snapshot, err = snapshot.OpenPin(k.path(snapshotPin))
	}
	return st, err
}

func (k keep) has(name string) bool { return unix.Access(k.path(name), unix.F_OK) == nil }

// save copies the held layers to disk, each whole or not at all.
func (k keep) save(st *storage) (err error) {
	if k.has(discardFile) {
		return nil
	}
	// The workspace goes first, as the one most worth the space that is left.
	for _, part := range allParts() {
		layer, ok := st.held[part]
		if !ok {
			continue
		}
		draft := k.path(string(part) + ".new")
		_, failure := overlay.Squash(context.Background(), draft, overlay.Layer{Dir: layer, Except: st.covered(part)})
		if failure == nil {
			failure = os.Rename(draft, k.path(string(part)))
		}
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("the writes to the sandbox's %s are lost, as they could not be saved: %w", part, failure), treestore.RemoveAll(draft))
		}
	}
	return err
}

// holdLayers takes the layers from init, so that they outlast it.
func (s *Sandbox) holdLayers(ctx context.Context) error {
	st := &s.storage
	st.held = map[snapshot.Part]*os.File{}
	for _, part := range st.Private {
		layer, err := s.askForLayer(ctx, part, st.target(part))
		if err != nil {
			return err
		}
		st.held[part] = layer
	}
	st.written = func(_ context.Context, part snapshot.Part, target string) (*os.File, error) {
		fd, err := unix.FcntlInt(st.held[part].Fd(), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return nil, err
		}
		return os.NewFile(uintptr(fd), target), nil
	}
	return nil
}

// keepFiles prepares for the supervisor's sandbox to be saved.
func (sv *supervisor) keepFiles() error {
	err := sv.box.holdLayers(context.Background())
	if err == nil {
		err = sv.detached.keep().create(&sv.box.storage, sv.box.config.Overlay)
	}
	if err != nil {
		return &SetupError{Step: "record the sandbox's files", Err: err}
	}
	return nil
}

// keepChanges makes a one-shot sandbox whose workspace has changed into a
// detached one that has ended, and returns its id.
func (s *Sandbox) keepChanges(c *Cmd) (string, error) {
	s.endProcesses()
	if changes, err := s.Diff(context.Background()); err == nil && len(changes) == 0 {
		return "", nil
	}
	config, err := s.config.anchored()
	if err != nil {
		return "", err
	}
	config.AutoStart = false
	d, claim, err := createRecord(config, nil)
	if err != nil {
		return "", fmt.Errorf("the changes are lost: %w", err)
	}
	defer claim.Close()
	if err = d.keep().create(&s.storage, true); err == nil {
		err = d.keep().save(&s.storage)
	}
	if !d.keep().has(string(snapshot.Workspace)) {
		return "", errors.Join(err, d.state().Remove())
	}
	r := &d.known
	r.Created, r.Command, r.Enforced = s.storage.Since, c.Args, s.Enforced()
	r.end(c.Result)
	return d.ID(), errors.Join(err, d.store(r))
}

func (d *Detached) withStorage(use func(*storage) error) error {
	st, err := d.keep().load()
	defer st.close()
	if errors.Is(err, fs.ErrNotExist) {
		if _, gone := d.read(); gone != nil {
			return gone
		}
	}
	if err != nil {
		return fmt.Errorf("the files of sandbox %s: %w", d.ID(), err)
	}
	st.written = d.openLayer
	return use(st)
}

// openLayer opens a layer in the sandbox while that runs, and after that its copy.
func (d *Detached) openLayer(ctx context.Context, part snapshot.Part, target string) (*os.File, error) {
	box, err := d.Connect(ctx)
	if err == nil {
		var layer *os.File
		layer, err = box.askForLayer(ctx, part, target)
		_ = box.Close()
		if err == nil {
			return layer, nil
		}
	}
	if !errors.Is(err, ErrClosed) {
		return nil, err
	}
	if _, err := d.Wait(ctx); err != nil {
		return nil, err
	}
	layer, err := os.Open(d.keep().path(string(part)))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w, and the writes to its %s were not saved; see nsbox status %s", ErrClosed, part, d.ID())
	}
	return layer, err
}

// clearKeep makes way for a restart, unless that would lose changes.
func (d *Detached) clearKeep(ctx context.Context, config Config) error {
	if config.Overlay && d.keep().has(string(snapshot.Workspace)) {
		changes, err := d.Diff(ctx)
		if err != nil {
			return err
		}
		for _, change := range changes {
			if change.Held == "" {
				return fmt.Errorf("it has changes that a restart would lose; run nsbox commit %s or nsbox rm %[1]s", d.ID())
			}
		}
	}
	return d.releasing(func() error { return treestore.RemoveAll(string(d.keep())) })
}

// releasing runs remove, and then frees any removed image or snapshot that only
// this sandbox still kept.
func (d *Detached) releasing(remove func() error) error {
	st, _ := d.keep().load()
	return errors.Join(remove(), st.close())
}

// Destroy is Kill and then Remove, without saving the sandbox's files in between.
func (d *Detached) Destroy(ctx context.Context) error {
	_ = os.WriteFile(d.keep().path(discardFile), nil, 0o600) // It only saves time.
	if err := d.Kill(ctx); err != nil {
		_ = os.Remove(d.keep().path(discardFile))
		return err
	}
	return d.Remove(ctx)
}

// Diff is like [Sandbox.Diff], and also works after the sandbox has ended.
func (d *Detached) Diff(ctx context.Context) ([]overlay.Change, error) { return diff(ctx, d) }

// Patch is like [Sandbox.Patch], and also works after the sandbox has ended.
func (d *Detached) Patch(ctx context.Context, out io.Writer) error { return patch(ctx, d, out) }

// Commit is like [Sandbox.Commit], and also works after the sandbox has ended.
func (d *Detached) Commit(ctx context.Context, options overlay.CommitOptions) (*overlay.Report, error) {
	return commit(ctx, d, options)
}

// Snapshot is like [Sandbox.Snapshot], and also works after the sandbox has ended.
func (d *Detached) Snapshot(ctx context.Context, name string) (snapshot.Info, error) {
	return takeSnapshot(ctx, d, name)
}
