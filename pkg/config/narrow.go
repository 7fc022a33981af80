package config

import (
	"cmp"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"

	"github.com/nsbox/nsbox/internal/document"
	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/runtimes"
)

// A DeniedError says that a request asked for more than its ceiling allows.
type DeniedError struct {
	Key    string
	Reason string
}

func (e *DeniedError) Error() string { return e.Key + ": " + e.Reason }

// Narrow returns the config for a request from a caller who is not trusted. The
// request is JSON with the keys of a file, and may be empty. The ceiling gives
// whatever it leaves out, and bounds whatever it sets.
//
// A request for more than the ceiling is a [*DeniedError], and a malformed one
// an [*Error]. Nothing that a request names is looked up, so it can learn
// nothing about the host, and no link can redirect it.
func Narrow(ceiling nsbox.Config, request []byte) (nsbox.Config, error) {
	cfg := clone(ceiling)
	if err := overlay(&cfg, request, document.ParseJSON, source{request: true}); err != nil {
		return nsbox.Config{}, err
	}
	for _, k := range keys() {
		if reflect.DeepEqual(k.value(&cfg).encode(), k.value(&ceiling).encode()) {
			continue
		}
		if reason := judge(k.path, &cfg, &ceiling); reason != "" {
			return nsbox.Config{}, &DeniedError{Key: k.path, Reason: reason}
		}
	}
	if err := narrowMounts(&cfg, &ceiling); err != nil {
		return nsbox.Config{}, err
	}
	cfg.Network.BlockList = union(ceiling.Network.BlockList, cfg.Network.BlockList)
	for i, secret := range cfg.Secrets {
		cfg.Secrets[i] = ceiling.Secrets[slices.IndexFunc(ceiling.Secrets, func(s nsbox.Secret) bool { return sameSecret(s, secret) })]
	}
	return cfg, nil
}

// judge returns why the changed key is refused, or "" if the change is fine.
func judge(path string, cfg, ceiling *nsbox.Config) (reason string) {
	asked, most := cfg.Limits, ceiling.Limits
	switch path {
	case "name", "startCmd", "startArgs":
	case "projectDir", "workDir", "volumes", "overlay", "network.blockList": // settled by Narrow
	case "limits.cpu":
		reason = atMost(asked.CPU, most.CPU, nsbox.Unlimited, fmt.Sprint)
	case "limits.mem":
		reason = sizeAtMost(asked.Memory, most.Memory, nsbox.DefaultMemory)
	case "limits.swap":
		reason = sizeAtMost(asked.Swap, most.Swap, 0)
	case "limits.tmp":
		reason = sizeAtMost(asked.Tmp, most.Tmp, nsbox.DefaultTmp)
	case "limits.shm":
		reason = sizeAtMost(asked.Shm, most.Shm, nsbox.DefaultShm)
	case "limits.disk":
		reason = sizeAtMost(asked.Disk, most.Disk, nsbox.DefaultDisk)
	case "limits.output": // zero bounds only what nsbox buffers, so asking for it lifts the bound on streams
		reason = sizeAtMost(asked.Output, cmp.Or(most.Output, nsbox.DefaultOutput), nsbox.Unlimited)
	case "limits.pids":
		reason = atMost(asked.Pids, most.Pids, nsbox.DefaultPids, fmt.Sprint)
	case "limits.timeout":
		reason = atMost(asked.Timeout, most.Timeout, nsbox.Unlimited, fmt.Sprint)
	case "limits.cpuTime":
		reason = atMost(asked.CPUTime, most.CPUTime, nsbox.Unlimited, fmt.Sprint)
	case "idleTimeout":
		reason = atMost(cfg.IdleTimeout, ceiling.IdleTimeout, nsbox.Unlimited, fmt.Sprint)
	case "network.allowInternet":
		reason = refuseIf(cfg.Network.AllowInternet, "the operator has not allowed it")
	case "network.allowLocalNetwork":
		reason = refuseIf(cfg.Network.AllowLocalNetwork, "the operator has not allowed it")
	case "autoStart":
		reason = refuseIf(cfg.AutoStart, "the operator has not allowed it")
	case "noLog":
		reason = refuseIf(!cfg.NoLog, "the operator has turned logs off")
	case "network.allowList":
		reason = rulesWithin(cfg.Network.AllowList, ceiling.Network)
	case "network.allowListen":
		reason = subset(cfg.Network.AllowListen, ceiling.Network.AllowListen)
	case "envs":
		for _, entry := range cfg.Env[len(ceiling.Env):] {
			if name, _, _ := strings.Cut(entry, "="); hasVenv(cfg) && runtimes.SteersInstaller(name) && !slices.Contains(ceiling.Env, entry) {
				return name + " would change how the operator's venv is built"
			}
		}
	case "runtime.language":
		reason = refuseIf(hasVenv(cfg), "the operator's venv and packages are for another language")
	case "runtime.version":
		pinned := cfg.Runtime.Language == ceiling.Runtime.Language && ceiling.Runtime.Version != ""
		reason = refuseIf(pinned && !strings.HasPrefix(cfg.Runtime.Version, ceiling.Runtime.Version+"."), "the operator allows only "+ceiling.Runtime.Version)
	case "runtime.venv": // a venv is built on the host's disk, and outlives the request
		reason = refuseIf(cfg.Runtime.Venv != "", "only the operator can name a venv")
	case "runtime.packages":
		reason = subset(cfg.Runtime.Packages, ceiling.Runtime.Packages)
	case "devices":
		reason = subset(cfg.Devices, ceiling.Devices)
	case "gpu":
		if cfg.GPU != "" && ceiling.GPU != "all" {
			reason = subset(strings.Split(cfg.GPU, ","), strings.Split(ceiling.GPU, ","))
		}
	case "secrets":
		for _, secret := range cfg.Secrets {
			if !slices.ContainsFunc(ceiling.Secrets, func(s nsbox.Secret) bool { return sameSecret(s, secret) }) {
				return notListed(secretName(secret))
			}
		}
	default: // so that a new key starts safe
		reason = "only the operator can set it"
	}
	return reason
}

func hasVenv(cfg *nsbox.Config) bool { return cfg.Runtime.Venv != "" || len(cfg.Runtime.Packages) > 0 }

func refuseIf(refused bool, reason string) string {
	if refused {
		return reason
	}
	return ""
}

// atMost compares limits in which zero stands for byDefault, and a negative
// number for no limit.
func atMost[T ~int | ~int64 | ~float64](asked, most, byDefault T, format func(...any) string) string {
	extent := func(limit T) float64 {
		if limit = cmp.Or(limit, byDefault); limit < 0 {
			return math.Inf(1)
		}
		return float64(limit)
	}
	return refuseIf(extent(asked) > extent(most), "the operator allows at most "+format(cmp.Or(most, byDefault)))
}

func sizeAtMost(asked, most, byDefault int64) string {
	return atMost(asked, most, byDefault, func(...any) string { return formatSize(cmp.Or(most, byDefault)) })
}

func notListed(item string) string { return fmt.Sprintf("the operator has not allowed %.200q", item) }

func unlisted(asked []string, permitted func(string) bool) string {
	for _, item := range asked {
		if !permitted(item) {
			return notListed(item)
		}
	}
	return ""
}

func subset(asked, listed []string) string {
	return unlisted(asked, memberOf(listed))
}

func memberOf(list []string) func(string) bool {
	sorted := slices.Sorted(slices.Values(list))
	return func(item string) bool {
		_, found := slices.BinarySearch(sorted, item)
		return found
	}
}

func union(base, more []string) []string {
	if slices.Equal(base, more) {
		return more
	}
	return append(slices.Clone(base), slices.DeleteFunc(more, memberOf(base))...)
}

func clone(cfg nsbox.Config) nsbox.Config {
	for _, field := range []*[]string{
		&cfg.Env, &cfg.StartArgs, &cfg.Devices, &cfg.Runtime.Packages,
		&cfg.Network.AllowList, &cfg.Network.BlockList, &cfg.Network.AllowListen,
	} {
		*field = slices.Clone(*field)
	}
	cfg.Volumes, cfg.Secrets = slices.Clone(cfg.Volumes), slices.Clone(cfg.Secrets)
	return cfg
}
