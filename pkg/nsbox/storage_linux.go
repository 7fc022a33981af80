package nsbox

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/image"
	"github.com/nsbox/nsbox/pkg/overlay"
	"github.com/nsbox/nsbox/pkg/rootfs"
	"github.com/nsbox/nsbox/pkg/snapshot"
)

// A layout says what a sandbox's files are made of. With the layers that took
// its writes, it is enough to review them or to copy them.
type layout struct {
	// Since is when the sandbox was made.
	Since time.Time `json:"since"`

	WorkDir string `json:"workDir"`

	// ProjectDir has no links left in it.
	ProjectDir string `json:"projectDir,omitempty"`

	// Private lists the parts that the sandbox writes to a layer of its own.
	Private []snapshot.Part `json:"private"`

	// Covered lists the paths at which nsbox has put something else.
	Covered []string `json:"covered"`

	// Image is the reference of the image that the root comes from.
	Image string `json:"image,omitempty"`
}

// storage holds what lies beneath a sandbox's writes, and reaches those.
type storage struct {
	layout
	snapshot *snapshot.Snapshot
	image    *image.Image

	// written opens the layer that takes the writes to a part.
	written layerOpener

	// held has those layers open, if they are to outlast init.
	held map[snapshot.Part]*os.File

	mu        sync.Mutex
	workspace overlay.Workspace // remembers commits
}

func (st *storage) close() error {
	for _, layer := range st.held {
		layer.Close()
	}
	var err error
	if st.snapshot != nil {
		err = st.snapshot.Close()
	}
	if st.image != nil {
		err = errors.Join(err, st.image.Close())
	}
	return err
}

func allParts() []snapshot.Part {
	return []snapshot.Part{snapshot.Workspace, snapshot.Home, snapshot.Root}
}

// stored returns the directory in a store that a part starts as, or "".
func (st *storage) stored(part snapshot.Part) string {
	switch {
	case part == snapshot.Root && st.image != nil:
		return st.image.Root()
	case st.snapshot == nil, part == snapshot.Workspace && st.ProjectDir != "":
		return ""
	}
	return st.snapshot.Dir(part)
}

// imageConfig is zero for a sandbox that runs on no image.
func (st *storage) imageConfig() image.Config {
	switch {
	case st.image != nil:
		return st.image.Config
	case st.snapshot != nil:
		return st.snapshot.Settings.Config
	}
	return image.Config{}
}

func (st *storage) target(part snapshot.Part) string {
	switch part {
	case snapshot.Workspace:
		return st.WorkDir
	case snapshot.Home:
		return rootfs.Home
	}
	return "/"
}

// openStores opens the config's image and snapshot, and takes from them the
// settings that the config leaves open.
func (s *Sandbox) openStores(*blueprint) (err error) {
	c, st := &s.config, &s.storage
	st.Since, st.written = time.Now(), s.askForLayer
	s.onClose(st.close)
	var workDir string
	if c.Image != "" {
		if st.image, err = image.Open(c.Image); err != nil {
			return storeError(err)
		}
		st.Image, workDir = st.image.Reference, st.image.WorkingDir
	}
	if c.From != "" {
		if st.snapshot, err = snapshot.Open(c.From); err != nil {
			return storeError(err)
		}
		if err := checkSnapshot(st.snapshot, c); err != nil {
			return err
		}
		st.Image, workDir = cmp.Or(st.Image, st.snapshot.Settings.Image), st.snapshot.Settings.WorkDir
	}
	if c.WorkDir == "" {
		c.WorkDir = path.Join("/", cmp.Or(workDir, defaultWorkDir))
	}
	st.WorkDir = c.WorkDir
	config := st.imageConfig()
	if len(config.Env) > 0 {
		s.baseEnv = s.baseEnv.with(slices.DeleteFunc(slices.Clone(config.Env), func(entry string) bool { return !strings.Contains(entry, "=") })...)
	}
	s.entrypoint, s.defaultArgs = config.Entrypoint, config.Cmd
	return nil
}

func storeError(err error) error {
	if errors.Is(err, image.ErrReference) || errors.Is(err, snapshot.ErrName) {
		return fmt.Errorf("%w config: %w", ErrInvalid, err)
	}
	return err
}

// checkSnapshot refuses a config that would leave the snapshot's files unused.
func checkSnapshot(from *snapshot.Snapshot, c *Config) error {
	hasRoot := from.Dir(snapshot.Root) != ""
	switch {
	case hasRoot && c.Image+c.Rootfs != "":
		return invalid("root", "snapshot "+c.From+" has its own, made from "+from.Settings.Image+"; leave out the image or rootfs")
	case c.ProjectDir != "" && !hasRoot && from.Dir(snapshot.Home) == "":
		return invalid("workspace", "snapshot "+c.From+" holds nothing but a workspace; give it or a directory, not both")
	}
	return nil
}

// planBase plans what the root starts as, where that is not the host's system.
func (s *Sandbox) planBase(b *blueprint) error {
	if dir := s.config.Rootfs; dir != "" {
		// The upper layer holds only mount points and the generated /etc.
		return b.addDirectory("rootfs", rootfs.Op{Kind: rootfs.Overlay, Source: dir, Target: "/"})
	}
	if dir := s.storage.stored(snapshot.Root); dir != "" {
		return s.planPrivate(b, snapshot.Root, dir)
	}
	return nil
}

// planHome follows planWorkspace, since a workspace may hide the home directory.
func (s *Sandbox) planHome(b *blueprint) error {
	st := &s.storage
	mounted := st.ProjectDir != "" || slices.Contains(st.Private, snapshot.Workspace)
	if s.inVolume(rootfs.Home) || mounted && rootfs.Within(rootfs.Home, st.WorkDir) {
		return nil
	}
	return s.planPrivate(b, snapshot.Home, st.stored(snapshot.Home))
}

func (s *Sandbox) planWorkspace(b *blueprint) error {
	c, st := s.config, &s.storage
	if c.ProjectDir != "" {
		return s.planProjectDir(b)
	}
	dir := st.stored(snapshot.Workspace)
	switch {
	case dir == "" && c.Overlay:
		return invalid("overlay", "it needs a workspace directory, or a snapshot that has a workspace")
	case dir == "" && st.Image != "":
		s.planWorkDirInImage(b)
		return nil
	case dir != "" || !s.inVolume(c.WorkDir): // A volume may serve as the working directory.
		if err := s.planPrivate(b, snapshot.Workspace, dir); err != nil {
			return err
		}
	}
	return checkTarget("workdir", c.WorkDir)
}

func (s *Sandbox) inVolume(name string) bool {
	return slices.ContainsFunc(s.config.Volumes, func(v Volume) bool { return rootfs.Within(name, v.target()) })
}

// planPrivate gives a part a layer of its own for writes, over dir if there is one.
func (s *Sandbox) planPrivate(b *blueprint, part snapshot.Part, dir string) error {
	st := &s.storage
	st.Private = append(st.Private, part)
	op := rootfs.Op{Kind: rootfs.Tmpfs, Target: st.target(part), Size: max(s.config.Limits.Disk, 0), Mode: 0o755, Writable: true}
	if part == snapshot.Home {
		op.Mode = 0o700
	}
	if dir != "" {
		op.Kind, op.Source = rootfs.Overlay, dir
		return b.addDirectory(string(part), op)
	}
	if part != snapshot.Home { // which every root has
		b.root.Extra = append(b.root.Extra, op)
	}
	return nil
}

func (s *Sandbox) planProjectDir(b *blueprint) (err error) {
	c := s.config
	if err := checkTarget("workdir", c.WorkDir); err != nil {
		return err
	}
	if c.Overlay {
		err = s.planPrivate(b, snapshot.Workspace, c.ProjectDir)
	} else {
		err = b.addDirectory("workspace", rootfs.Op{Kind: rootfs.Bind, Source: c.ProjectDir, Target: c.WorkDir, Writable: true})
	}
	if err == nil {
		s.storage.ProjectDir = b.shares[len(b.shares)-1].Source
	}
	return err
}

// planWorkDirInImage mounts no workspace, which would hide the image's files.
func (s *Sandbox) planWorkDirInImage(b *blueprint) {
	dir := s.config.WorkDir
	mounted := rootfs.Within(dir, "/tmp") || rootfs.Within(dir, rootfs.Home)
	if s.inVolume(dir) || dir == "/tmp" || dir == rootfs.Home || !mounted && existsIn(b.shares[0].fd, dir) {
		return
	}
	b.root.Extra = append(b.root.Extra, rootfs.Op{Kind: rootfs.Dir, Target: dir, Mode: 0o755})
}

func existsIn(root int, name string) bool {
	fd, err := unix.Openat2(root, name, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT})
	if err == nil {
		unix.Close(fd)
	}
	return !errors.Is(err, unix.ENOENT)
}

// noteCovered follows the plan's completion. What nsbox puts in the sandbox is
// not the workload's work, and what that hides is not the workload's to have.
func (s *Sandbox) noteCovered(b *blueprint) error {
	s.storage.Covered = make([]string, 0, len(b.setup.Plan))
	for _, op := range b.setup.Plan {
		if op.Kind != rootfs.Dir && op.Kind != rootfs.Pin {
			s.storage.Covered = append(s.storage.Covered, op.Target)
		}
	}
	return nil
}

// A stack holds the open layers of one part, topmost first.
type stack []overlay.Layer

func (layers stack) close() {
	for _, layer := range layers {
		layer.Dir.Close()
	}
}

// covered returns the covered paths beneath a part, relative to it.
func (st *storage) covered(part snapshot.Part) (names []string) {
	prefix := strings.TrimSuffix(st.target(part), "/") + "/"
	for _, target := range st.Covered {
		if name, ok := strings.CutPrefix(target, prefix); ok && name != "" {
			names = append(names, name)
		}
	}
	return names
}

// lower opens what lies beneath a part's writes. Its Dir is nil if nothing does.
func (st *storage) lower(part snapshot.Part) (layer overlay.Layer, err error) {
	if dir := st.stored(part); dir != "" {
		// Links would show in a workspace, where gzip for one refuses them.
		layer.Shared = part == snapshot.Root
		layer.Dir, err = os.Open(dir)
	} else if part == snapshot.Workspace && st.ProjectDir != "" {
		// Another sandbox may have put a link where the directory was.
		how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
		fd, err := unix.Openat2(unix.AT_FDCWD, st.ProjectDir, how)
		if err != nil {
			return layer, &os.PathError{Op: "open the workspace", Path: st.ProjectDir, Err: err}
		}
		layer = overlay.Layer{Dir: os.NewFile(uintptr(fd), st.ProjectDir), Host: true, Except: st.covered(part)}
	}
	return layer, err
}
