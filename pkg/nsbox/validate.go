package nsbox

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"path"
	"slices"
	"strings"
)

// ErrInvalid is wrapped by errors for a [Config] or [Cmd] that is wrong on any host.
var ErrInvalid = errors.New("invalid")

func invalid(what, problem string) error { return fmt.Errorf("%w %s: %s", ErrInvalid, what, problem) }

// The bounds of a Config.
const (
	defaultWorkDir = "/workspace"
	maxVolumes     = 200
	maxVariables   = 10_000
	minMemory      = 1 << 20
)

// withDefaults returns the config that holds, with Unlimited as it was.
func (c Config) withDefaults() Config {
	if c.WorkDir != "" || !c.storedWorkDir() {
		c.WorkDir = path.Clean(cmp.Or(c.WorkDir, defaultWorkDir))
	}
	l := &c.Limits
	l.Memory = cmp.Or(l.Memory, DefaultMemory)
	l.Tmp = cmp.Or(l.Tmp, DefaultTmp)
	l.Shm = cmp.Or(l.Shm, DefaultShm)
	l.Disk = cmp.Or(l.Disk, DefaultDisk)
	l.Pids = cmp.Or(l.Pids, DefaultPids)
	return c
}

// storedWorkDir reports whether an image or a snapshot supplies the working directory.
func (c Config) storedWorkDir() bool { return c.ProjectDir == "" && (c.Image != "" || c.From != "") }

func (c Config) validate() error {
	texts := []string{c.Name, c.ProjectDir, c.WorkDir, c.StartCmd, c.Seccomp, c.Rootfs, c.CgroupParent}
	for _, volume := range c.Volumes {
		texts = append(texts, volume.Source, volume.Target)
		if volume.Source == "" {
			return invalid("volume", "it has no source")
		}
	}
	if err := rejectNUL(slices.Concat(texts, c.StartArgs, c.Devices)); err != nil {
		return err
	}
	switch {
	case len(c.Volumes) > maxVolumes:
		return invalid("volumes", fmt.Sprintf("%d are more than the limit of %d; mount a common parent", len(c.Volumes), maxVolumes))
	case c.WorkDir != "" && (!path.IsAbs(c.WorkDir) || path.Clean(c.WorkDir) == "/" && !c.storedWorkDir()):
		return invalid("workdir "+printable(c.WorkDir), "it must be an absolute path below /, such as "+defaultWorkDir)
	case c.Rootfs != "" && c.Image != "":
		return invalid("root", "give a rootfs or an image, not both")
	}
	return cmp.Or(validateEnv(c.Env), c.Limits.validate())
}

func validateEnv(entries []string) error {
	if len(entries) > maxVariables {
		return invalid("environment", fmt.Sprintf("%d variables are more than the limit of %d", len(entries), maxVariables))
	}
	for _, entry := range entries {
		// Only the key is shown, because a value may be a credential.
		key, _, ok := strings.Cut(entry, "=")
		if !ok || key == "" {
			return invalid("variable "+printable(key), "write it as KEY=VALUE")
		}
		if strings.IndexByte(entry, 0) >= 0 {
			return invalid("variable "+printable(key), "it holds a NUL byte; remove that")
		}
	}
	return nil
}

func rejectNUL(texts []string) error {
	for _, text := range texts {
		if strings.IndexByte(text, 0) >= 0 {
			return invalid(fmt.Sprintf("text %.60q", text), "it holds a NUL byte; remove that")
		}
	}
	return nil
}

func (l Limits) validate() error {
	for _, limit := range []struct {
		name  string
		value int64
	}{
		{"memory", l.Memory}, {"swap", l.Swap}, {"tmp", l.Tmp}, {"shm", l.Shm}, {"disk", l.Disk}, {"pids", int64(l.Pids)},
		{"timeout", int64(l.Timeout)}, {"CPU time", int64(l.CPUTime)}, {"output", l.Output},
	} {
		if limit.value < Unlimited {
			return invalid(limit.name+" limit", "it must not be negative")
		}
	}
	if math.IsNaN(l.CPU) || math.IsInf(l.CPU, 0) || l.CPU < 0 && l.CPU != Unlimited {
		return invalid("CPU limit", "give a number of cores, such as 0.5")
	}
	if l.Memory > 0 && l.Memory < minMemory {
		return invalid("memory limit", fmt.Sprintf("no program starts in %d bytes; give at least 1M", l.Memory))
	}
	return nil
}
