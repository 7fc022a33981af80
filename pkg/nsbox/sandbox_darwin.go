package nsbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/nsbox/nsbox/pkg/seatbelt"
)

// platform is the macOS part of a Sandbox: a policy, and the commands under it.
type platform struct {
	policy    seatbelt.Policy
	workspace *os.Root

	mu      sync.Mutex
	stopped bool
	running map[*seatbeltProcess]bool
	ended   sync.WaitGroup
}

// SetInitProgram has no meaning on macOS, where a sandbox has no init.
func SetInitProgram(string) error { return notOnMacOS("an init program", "") }

// Usage is zero on macOS, which cannot measure a sandbox as a whole.
func (*Sandbox) Usage() (Usage, error) { return Usage{}, nil }

func notOnMacOS(what, fix string) error {
	return &SetupError{Step: what, Err: fmt.Errorf("%w on macOS", errors.ErrUnsupported), Fix: fix}
}

var seatbeltVerified atomic.Bool

func (s *Sandbox) build(ctx context.Context, asked Limits) error {
	if err := refuseBeyondSeatbelt(s.config, asked); err != nil {
		return err
	}
	if !seatbeltVerified.Load() {
		if err := seatbelt.Verify(ctx, seatbelt.Launcher); err != nil {
			return &SetupError{Step: "check Seatbelt", Err: err}
		}
		seatbeltVerified.Store(true)
	}
	s.running = map[*seatbeltProcess]bool{}
	s.enforced = []string{"seatbelt", "network"}
	s.policy.Network = s.config.Network.AllowInternet
	if err := s.planDirectories(); err != nil {
		return err
	}
	for _, volume := range s.config.Volumes {
		if _, err := s.grant("volume", volume.Source, volume.Target, !volume.ReadOnly); err != nil {
			return err
		}
	}
	return nil
}

// refuseBeyondSeatbelt fails on whatever was asked for and would not hold.
func refuseBeyondSeatbelt(c Config, asked Limits) error {
	n := c.Network
	const allOrNothing = "Seatbelt cannot tell addresses apart, so give both --allow-internet and --allow-local, or neither"
	for _, option := range []struct {
		set       bool
		what, fix string
	}{
		{asked.Memory > 0 || asked.Swap > 0, "limit memory", ""},
		{asked.CPU > 0 || asked.CPUTime > 0, "limit CPU", "--timeout works"},
		{asked.Pids > 0, "limit processes", ""},
		{asked.Tmp > 0 || asked.Shm > 0 || asked.Disk > 0, "limit the size of a directory", ""},
		{len(n.AllowList)+len(n.BlockList) > 0 || n.AllowInternet != n.AllowLocalNetwork, "network rules", allOrNothing},
		{len(n.AllowListen) > 0, "listen on a port", ""},
		{n.DNS != "" || n.Uplink != "" && n.Uplink != "auto", "choose a resolver or an uplink", ""},
		{c.Runtime.Language != "", "runtime", "name the interpreter as the command"},
		{c.Rootfs != "" || c.Image != "", "rootfs or image", ""},
		{c.Overlay || c.From != "", "overlay or snapshot", ""},
		{c.Seccomp != "" || c.CgroupParent != "", "seccomp profile or cgroup", ""},
		{len(c.Secrets) > 0, "secrets", ""},
		{len(c.Devices) > 0 || c.GPU != "", "devices", ""},
	} {
		if option.set {
			return notOnMacOS(option.what, option.fix)
		}
	}
	return nil
}

// planDirectories makes the private directories, and settles where the workspace is.
func (s *Sandbox) planDirectories() error {
	temp, err := os.MkdirTemp("", "nsbox-")
	if err != nil {
		return &SetupError{Step: "create the private directories", Err: err}
	}
	s.onClose(func() error { return removeTree(temp) })
	private := map[string]string{}
	for _, name := range []string{"home", "tmp", "workspace"} {
		if err := os.Mkdir(filepath.Join(temp, name), 0o700); err != nil {
			return &SetupError{Step: "create the private directories", Err: err}
		}
		if private[name], err = s.grant(name, filepath.Join(temp, name), "", true); err != nil {
			return err
		}
	}
	s.baseEnv = s.baseEnv.with("HOME="+private["home"], "TMPDIR="+private["tmp"], "LANG=en_US.UTF-8",
		"PATH=/opt/homebrew/bin:"+s.baseEnv.get("PATH"))

	source, target := s.config.ProjectDir, s.config.WorkDir
	if source == "" {
		source = private["workspace"]
	}
	if target == defaultWorkDir {
		target = ""
	}
	if s.config.WorkDir, err = s.grant("workspace", source, target, true); err != nil {
		return err
	}
	if s.workspace, err = os.OpenRoot(s.config.WorkDir); err != nil {
		return &SetupError{Step: "workspace", Path: source, Err: errors.Unwrap(err)}
	}
	s.onClose(s.workspace.Close)
	return nil
}

// grant opens a host path to the sandbox, and returns it with its links resolved.
func (s *Sandbox) grant(what, source, target string, writable bool) (string, error) {
	absolute, err := filepath.Abs(source)
	resolved := ""
	if err == nil {
		resolved, err = filepath.EvalSymlinks(absolute)
	}
	switch target = path.Clean(target); {
	case err != nil:
		return "", &SetupError{Step: what, Path: source, Err: err}
	case resolved == "/":
		return "", invalid(what, "the host's whole root would expose its sockets and secrets; name the directories that are needed")
	case target != "." && target != absolute && target != resolved:
		return "", notOnMacOS("show "+printable(source)+" at "+printable(target), "a path is the same inside as outside, so leave the target out")
	}
	s.policy.Grants = append(s.policy.Grants, seatbelt.Grant{Path: resolved, Writable: writable})
	return resolved, nil
}

// removeTree also removes directories that the workload made read-only.
func removeTree(dir string) error {
	if os.RemoveAll(dir) == nil {
		return nil
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	_ = fs.WalkDir(root.FS(), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			_ = root.Chmod(name, 0o700)
		}
		return nil
	})
	return os.RemoveAll(dir)
}

func (s *Sandbox) changeLimits(asked, _ Limits) error { return refuseBeyondSeatbelt(Config{}, asked) }

func (s *Sandbox) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = true
	for p := range s.running {
		_ = p.kill()
	}
}

func (s *Sandbox) endProcesses() {
	s.stop()
	s.ended.Wait()
}

func (*Sandbox) isEmpty() bool { return false }

func (s *Sandbox) alive() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.stopped
}
