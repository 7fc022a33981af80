package nsbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/nsbox/nsbox/internal/reexec"
	"github.com/nsbox/nsbox/pkg/overlay"
	"github.com/nsbox/nsbox/pkg/snapshot"
)

// ErrNoOverlay means that the sandbox's workspace is not copy-on-write, or for a
// commit that no host directory lies beneath it.
var ErrNoOverlay = errors.New("the sandbox has no overlay on a host directory")

// Diff lists how a copy-on-write workspace differs from the host directory or
// the snapshot beneath it.
func (s *Sandbox) Diff(ctx context.Context) ([]overlay.Change, error) { return diff(ctx, s) }

// Patch writes what Diff lists in git's patch format.
func (s *Sandbox) Patch(ctx context.Context, out io.Writer) error { return patch(ctx, s, out) }

// Commit applies what Diff lists to ProjectDir, but for the changes that the
// report holds back. If the host has changed one of the same files, it changes
// nothing and returns an [*overlay.ConflictError]. After any other error, a
// second Commit does the rest. Close discards what was not committed.
func (s *Sandbox) Commit(ctx context.Context, options overlay.CommitOptions) (*overlay.Report, error) {
	return commit(ctx, s, options)
}

// Snapshot keeps a copy of the workspace, the home directory and an image's
// root under a name, for [Config.From]. Commands are not paused meanwhile.
// Package snapshot lists and removes them.
func (s *Sandbox) Snapshot(ctx context.Context, name string) (snapshot.Info, error) {
	return takeSnapshot(ctx, s, name)
}

// A storer is a Sandbox or a Detached.
type storer interface {
	withStorage(use func(*storage) error) error
}

func (s *Sandbox) withStorage(use func(*storage) error) error {
	if s.attached != nil {
		return s.attached.detached.withStorage(use)
	}
	return use(&s.storage)
}

// A layerOpener opens the layer that takes the writes to a part at target.
type layerOpener func(ctx context.Context, part snapshot.Part, target string) (*os.File, error)

func (s *Sandbox) askForLayer(ctx context.Context, _ snapshot.Part, target string) (*os.File, error) {
	fds, err := s.client.Call(ctx, reexec.Call{Op: reexec.Layer, Path: target})
	if err != nil {
		return nil, publicError(err)
	}
	return os.NewFile(uintptr(fds[0]), target), nil
}

// open returns a part's layers, which are none if the sandbox has no such part.
func (st *storage) open(ctx context.Context, part snapshot.Part) (layers stack, err error) {
	if slices.Contains(st.Private, part) {
		upper, err := st.written(ctx, part, st.target(part))
		if err != nil {
			return nil, err
		}
		layers = stack{{Dir: upper, Except: st.covered(part)}}
	}
	lower, err := st.lower(part)
	if err != nil {
		layers.close()
		return nil, err
	}
	if lower.Dir != nil {
		layers = append(layers, lower)
	}
	return layers, nil
}

func review(ctx context.Context, box storer, use func(*overlay.Workspace) error) error {
	return box.withStorage(func(st *storage) error {
		layers, err := st.open(ctx, snapshot.Workspace)
		if err != nil {
			return err
		}
		defer layers.close()
		if len(layers) < 2 {
			return fmt.Errorf("%w; start it with a workspace and --overlay", ErrNoOverlay)
		}
		st.mu.Lock()
		defer st.mu.Unlock()
		st.workspace.Upper, st.workspace.Lower, st.workspace.Since = layers[0], layers[1], st.Since
		return use(&st.workspace)
	})
}

func diff(ctx context.Context, box storer) (changes []overlay.Change, err error) {
	err = review(ctx, box, func(w *overlay.Workspace) error {
		changes, err = w.Diff(ctx)
		return err
	})
	return changes, err
}

func patch(ctx context.Context, box storer, out io.Writer) error {
	return review(ctx, box, func(w *overlay.Workspace) error { return w.Patch(ctx, out) })
}

func commit(ctx context.Context, box storer, options overlay.CommitOptions) (*overlay.Report, error) {
	report := &overlay.Report{}
	err := review(ctx, box, func(w *overlay.Workspace) (err error) {
		if !w.Lower.Host {
			return fmt.Errorf("%w: its workspace comes from a snapshot; take the changes as a patch, or as another snapshot", ErrNoOverlay)
		}
		report, err = w.Commit(ctx, options)
		return err
	})
	return report, err
}

func takeSnapshot(ctx context.Context, box storer, name string) (info snapshot.Info, err error) {
	err = box.withStorage(func(st *storage) error {
		source := snapshot.Source{
			Settings: snapshot.Settings{WorkDir: st.WorkDir, Image: st.Image, Config: st.imageConfig()},
			Parts:    map[snapshot.Part][]overlay.Layer{},
		}
		for _, part := range allParts() {
			layers, err := st.open(ctx, part)
			if err != nil {
				return err
			}
			defer layers.close()
			source.Parts[part] = layers
		}
		info, err = snapshot.Create(ctx, name, source)
		return err
	})
	return info, err
}
