package nsbox

import (
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/nsbox/nsbox/pkg/rootfs"
)

// LiteralEnv returns an entry for [Config.Env] whose value is not expanded.
func LiteralEnv(key, value string) string {
	return key + "=" + strings.ReplaceAll(value, "$", "$$")
}

// An environment holds KEY=VALUE entries, each key once.
type environment []string

func defaultEnvironment() environment {
	return environment{
		"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
		"HOME=" + rootfs.Home,
		"USER=" + rootfs.User,
		"LOGNAME=" + rootfs.User,
		"LANG=C.UTF-8",
		// A limit ends a program without warning, and its buffers with it.
		"PYTHONUNBUFFERED=1",
	}
}

func (e environment) index(key string) int {
	return slices.IndexFunc(e, func(entry string) bool {
		return len(entry) > len(key) && entry[len(key)] == '=' && entry[:len(key)] == key
	})
}

func (e environment) get(key string) string {
	if i := e.index(key); i >= 0 {
		return e[i][len(key)+1:]
	}
	return ""
}

// with returns a copy in which entries replace those with the same keys.
func (e environment) with(entries ...string) environment {
	merged := make(environment, 0, len(e)+len(entries))
	positions := make(map[string]int, cap(merged))
	for _, entry := range slices.Concat(e, entries) {
		key, _, _ := strings.Cut(entry, "=")
		if i, ok := positions[key]; ok {
			merged[i] = entry
		} else {
			positions[key] = len(merged)
			merged = append(merged, entry)
		}
	}
	return merged
}

// The kernel's limits on one variable, and on all of them with the arguments.
const (
	maxVariable    = 128 << 10
	maxEnvironment = 2 << 20
)

// expand is like with, for entries of [Config.Env].
func (e environment) expand(entries []string) (environment, error) {
	expanded, values := make([]string, len(entries)), map[string]string{}
	total := 0
	for i, entry := range entries {
		key, value, _ := strings.Cut(entry, "=")
		size := len(entry)
		value = os.Expand(value, func(name string) string {
			if name == "$" {
				return name
			}
			found, ok := values[name]
			if !ok {
				found = e.get(name)
				values[name] = found
			}
			// Stop growing once too big, so that references cannot multiply.
			if size += len(found); size > maxVariable {
				return ""
			}
			return found
		})
		if total += size; size > maxVariable || total > maxEnvironment {
			return nil, invalid("variable "+key, "the limit is 128 KiB each and 2 MiB in all; pass large values in a file")
		}
		expanded[i], values[key] = key+"="+value, value
	}
	return e.with(expanded...), nil
}

// threadVariables size the pools of numerical libraries, which would otherwise
// start a thread for each of the host's cores.
func threadVariables(limits Limits, cores int) []string {
	const librariesAtOnce = 4
	threads := cores
	if limits.CPU > 0 {
		threads = min(threads, int(math.Ceil(limits.CPU)))
	}
	if limits.Pids > 0 {
		threads = min(threads, max(1, limits.Pids/librariesAtOnce))
	}
	if threads == cores {
		return nil
	}
	count := strconv.Itoa(threads)
	return []string{"OMP_NUM_THREADS=" + count, "OPENBLAS_NUM_THREADS=" + count, "MKL_NUM_THREADS=" + count}
}
