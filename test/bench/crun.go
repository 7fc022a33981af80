//go:build linux

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	docker "github.com/moby/profiles/seccomp"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

const cgroupRoot = "/sys/fs/cgroup"

// Crun runs a program in a container with limits on memory, CPU and processes,
// and Docker's seccomp profile. Its row says why, if it cannot run here.
func (b *Bench) Crun(args ...string) Case {
	run, err := b.prepareCrun(args)
	if err == nil {
		err = run()
	}
	if err != nil {
		return Case{Name: CrunName, Unavailable: strings.Join(strings.Fields(err.Error()), " ")}
	}
	return Case{Name: CrunName, Run: run}
}

func (b *Bench) prepareCrun(args []string) (func() error, error) {
	if _, err := exec.LookPath("crun"); err != nil {
		return nil, errors.New("crun is not installed")
	}
	if os.Geteuid() != 0 {
		return nil, errors.New("needs root")
	}
	bundle, err := b.TempDir()
	if err != nil {
		return nil, err
	}
	name := fmt.Sprintf("nsbox-bench-%d", os.Getpid())
	if err := writeBundle(bundle, name, args); err != nil {
		return nil, err
	}
	crun := Command("crun", "--root", filepath.Join(bundle, "state"), "--cgroup-manager", "cgroupfs", "run", "--bundle", bundle, name)

	// crun makes its cgroup at the top of each hierarchy. It is started from a
	// thread that sees our own cgroups as the top, so that outer limits hold.
	requests, results := make(chan struct{}), make(chan error)
	go func() {
		runtime.LockOSThread()
		results <- showOnlyOwnCgroups(filepath.Join(bundle, "cgroup"))
		for range requests {
			results <- crun()
		}
	}()
	b.Cleanup(func() { close(requests) })
	return func() error {
		requests <- struct{}{}
		return <-results
	}, <-results
}

func showOnlyOwnCgroups(staging string) error {
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return err
	}
	var fs unix.Statfs_t
	if err := errors.Join(unix.Statfs(cgroupRoot, &fs), os.Mkdir(staging, 0o700)); err != nil {
		return err
	}
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return err
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	if fs.Type == unix.CGROUP2_SUPER_MAGIC {
		parent := os.Getenv("NSBOX_CGROUP_PARENT")
		if parent == "" {
			return errors.New("on cgroup v2, needs NSBOX_CGROUP_PARENT")
		}
		return unix.Mount(filepath.Join(cgroupRoot, parent), cgroupRoot, "", unix.MS_BIND, "")
	}

	if err := unix.Mount("tmpfs", staging, "tmpfs", 0, ""); err != nil {
		return err
	}
	for line := range strings.Lines(string(membership)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		for controller := range strings.SplitSeq(fields[1], ",") {
			if !slices.Contains([]string{"memory", "cpu", "cpuacct", "pids", "devices", "freezer"}, controller) {
				continue
			}
			own, target := filepath.Join(cgroupRoot, controller, fields[2]), filepath.Join(staging, controller)
			if err := errors.Join(os.Mkdir(target, 0o700), unix.Mount(own, target, "", unix.MS_BIND, "")); err != nil {
				return err
			}
		}
	}
	return unix.Mount(staging, cgroupRoot, "", unix.MS_BIND|unix.MS_REC, "")
}

func writeBundle(bundle, name string, args []string) error {
	spec := specs.Spec{
		Version: "1.0.2",
		Root:    &specs.Root{Path: "rootfs", Readonly: true},
		Process: &specs.Process{
			Args: args, Cwd: "/", Env: []string{"PATH=/usr/bin:/bin"}, User: specs.User{UID: 1000, GID: 1000},
			NoNewPrivileges: true, Capabilities: &specs.LinuxCapabilities{},
		},
		Mounts: []specs.Mount{
			{Destination: "/usr", Type: "bind", Source: "/usr", Options: []string{"rbind", "ro"}},
			{Destination: "/proc", Type: "proc", Source: "proc"},
			{Destination: "/dev", Type: "tmpfs", Source: "tmpfs", Options: []string{"mode=755"}},
			{Destination: "/tmp", Type: "tmpfs", Source: "tmpfs"},
		},
		Linux: &specs.Linux{
			CgroupsPath: "/" + name,
			Namespaces:  []specs.LinuxNamespace{{Type: "pid"}, {Type: "mount"}, {Type: "network"}, {Type: "ipc"}, {Type: "uts"}},
			Resources: &specs.LinuxResources{
				Memory: &specs.LinuxMemory{Limit: new(int64(256 << 20))},
				CPU:    &specs.LinuxCPU{Quota: new(int64(200_000)), Period: new(uint64(100_000))},
				Pids:   &specs.LinuxPids{Limit: new(int64(1024))},
			},
		},
	}
	var err error
	if spec.Linux.Seccomp, err = docker.GetDefaultProfile(&spec); err != nil {
		return err
	}
	config, err := json.Marshal(spec)
	root := filepath.Join(bundle, "rootfs")
	return errors.Join(err,
		os.Mkdir(root, 0o755),
		os.Symlink("usr/bin", filepath.Join(root, "bin")),
		os.Symlink("usr/lib", filepath.Join(root, "lib")),
		os.Symlink("usr/lib64", filepath.Join(root, "lib64")),
		os.WriteFile(filepath.Join(bundle, "config.json"), config, 0o600))
}
