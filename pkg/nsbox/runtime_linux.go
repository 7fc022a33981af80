package nsbox

import (
	"context"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/stream"
	"github.com/nsbox/nsbox/pkg/rootfs"
	"github.com/nsbox/nsbox/pkg/runtimes"
	"github.com/nsbox/nsbox/pkg/venv"
)

// resolveRuntime finds the config's interpreter and builds its venv if need be.
// It returns nil for a config with no runtime. earlier is the choice of the run
// that this one repeats, if any.
func resolveRuntime(ctx context.Context, config Config, earlier runtimes.Interpreter) (*resolvedRuntime, error) {
	language, err := config.language()
	if language == nil || err != nil {
		return nil, err
	}
	resolved := &resolvedRuntime{Executable: config.executable(language)}
	if config.hasOwnRoot() {
		return resolved, nil
	}
	// At boot, PATH and HOME no longer lead to a version manager's interpreter.
	interpreter := earlier
	if earlier.Prefix == "" || config.canAlter(earlier) || !exists(earlier.Executable) {
		if interpreter, err = language.Select(config.Runtime.Version, config.canAlter); err != nil {
			return nil, invalid("runtime", err.Error())
		}
	}
	resolved.Interpreter = interpreter
	resolved.Setup = language.Complete(runtimes.Layout{Interpreter: interpreter, Shared: config.Runtime.hasVenv()})
	if config.Runtime.hasVenv() {
		resolved.Venv, err = ensureVenv(ctx, config, language, interpreter)
	}
	return resolved, err
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// canAlter reports whether a workload could have replaced the interpreter's
// prefix, say with a link to a directory that it was never given.
func (c Config) canAlter(found runtimes.Interpreter) bool {
	if found.Prefix == "" {
		return false
	}
	var writable []string
	for _, volume := range append([]Volume{{Source: c.ProjectDir, ReadOnly: c.Overlay}}, c.Volumes...) {
		if source, err := filepath.Abs(volume.Source); err == nil && volume.Source != "" && !volume.ReadOnly {
			writable = append(writable, realPath(source))
		}
	}
	for dir := found.Prefix; len(dir) > 1 && len(writable) > 0; dir = filepath.Dir(dir) {
		resolved := realPath(dir)
		if slices.ContainsFunc(writable, func(source string) bool { return rootfs.Within(resolved, source) }) {
			return true
		}
	}
	return false
}

// planRuntime adds the interpreter and its packages.
func (s *Sandbox) planRuntime(ctx context.Context, b *blueprint) (err error) {
	if s.runtime == nil {
		s.runtime, err = resolveRuntime(ctx, s.config, runtimes.Interpreter{})
	}
	r := s.runtime
	if r == nil || err != nil || s.config.hasOwnRoot() {
		return err
	}
	shown := slices.ContainsFunc(b.shares, func(other *share) bool {
		return other.Source == other.Target && rootfs.Within(r.Interpreter.Prefix, other.Source)
	})
	if r.Interpreter.Prefix != "" && !shown {
		if err := b.addSoftware("interpreter", r.Interpreter.Prefix, r.Interpreter.Prefix); err != nil {
			return err
		}
	}
	if r.Venv != "" {
		held, err := venv.Hold(r.Venv)
		if err != nil {
			return &SetupError{Step: "use venv", Path: r.Venv, Err: err}
		}
		s.onClose(held.Close)
		if err := b.addSoftware("venv", r.Venv, runtimes.SharedDir); err != nil {
			return err
		}
	}
	b.root.Extra = append(b.root.Extra,
		rootfs.Op{Kind: rootfs.Tmpfs, Target: runtimes.OwnDir, Size: max(s.config.Limits.Disk, 0), Mode: 0o755, Writable: true})
	for _, file := range r.Setup.Files {
		op := rootfs.Op{Kind: rootfs.File, Target: file.Path, Data: file.Data, Mode: uint32(file.Mode.Perm())}
		if file.Mode.IsDir() {
			op.Kind = rootfs.Dir
		} else if file.Mode&fs.ModeSymlink != 0 {
			op.Kind = rootfs.Symlink
		}
		b.root.Extra = append(b.root.Extra, op)
	}
	s.baseEnv = s.baseEnv.withSetup(r.Setup)
	return nil
}

// addSoftware shows an installation read-only. One that is open to all is treated
// like the system's.
func (b *blueprint) addSoftware(role, source, target string) error {
	share, err := b.addShare(role, rootfs.Op{Kind: rootfs.Bind, Source: source, Target: target})
	if err != nil {
		return err
	}
	var stat unix.Stat_t
	share.public = unix.Fstat(share.fd, &stat) == nil && stat.Mode&0o005 == 0o005
	return nil
}

func (e environment) withSetup(setup runtimes.Setup) environment {
	return e.with(append(slices.Clone(setup.Env), "PATH="+strings.Join(setup.Path, ":")+":"+e.get("PATH"))...)
}

func sameDestination(a, b io.Writer) bool { return stream.SameDestination(a, b) }

// warmChannel returns a socket that takes deadlines, and its blocking peer.
func warmChannel() (ours, theirs *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	_ = unix.SetNonblock(fds[0], true) // it cannot fail on a new socket
	return os.NewFile(uintptr(fds[0]), "interpreter"), os.NewFile(uintptr(fds[1]), "interpreter"), nil
}
