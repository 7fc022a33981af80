package config

import (
	"strings"
	"sync"

	"github.com/nsbox/nsbox/pkg/netfilter/policy"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

// A key ties a field of the Config to its name in files and its flag.
type key struct {
	path  string
	flag  string // "name" or "name,n"; empty if it has none, or more than one
	help  string // backquotes mark the name of the flag's argument
	value func(*nsbox.Config) value
}

// keys lists every key, in the order in which they are applied. It is built on
// first use, because a sandbox's init process runs every initialiser too.
var keys = sync.OnceValue(func() []key {
	type config = nsbox.Config
	return []key{
		{"name", "name", "a `NAME` to query the sandbox by",
			func(c *config) value { return text(&c.Name) }},
		{"projectDir", "workspace,w", "host `DIR` that appears read-write at the working directory (default: an empty, private one)",
			func(c *config) value { return hostPath(&c.ProjectDir) }},
		{"workDir", "workdir", "the `PATH` where the workspace appears and commands start (default /workspace)",
			func(c *config) value { return innerPath(&c.WorkDir) }},
		{"volumes", "", "host files and directories to show inside",
			func(c *config) value { return volumes(&c.Volumes) }},
		{"envs", "env,e", "set a variable as `KEY=VALUE`; on a flag, KEY alone passes the host's",
			func(c *config) value { return environment{&c.Env} }},

		{"limits.cpu", "cpu", "CPU quota in `CORES`, such as 0.5 (default: none)",
			func(c *config) value { return cores(&c.Limits.CPU) }},
		{"limits.mem", "memory", "`SIZE` of memory (default 2G)",
			func(c *config) value { return size(&c.Limits.Memory, gib) }},
		{"limits.swap", "swap", "`SIZE` of swap, in addition to memory (default 0)",
			func(c *config) value { return size(&c.Limits.Swap, gib) }},
		{"limits.tmp", "tmp", "`SIZE` of /tmp (default 512M)",
			func(c *config) value { return size(&c.Limits.Tmp, mib) }},
		{"limits.shm", "shm", "`SIZE` of /dev/shm (default 64M)",
			func(c *config) value { return size(&c.Limits.Shm, mib) }},
		{"limits.disk", "disk", "`SIZE` of the home directory, a private workspace and an overlay, each (default 1G)",
			func(c *config) value { return size(&c.Limits.Disk, gib) }},
		{"limits.pids", "pids", "at most `N` processes and threads (default 1024)",
			func(c *config) value { return count(&c.Limits.Pids) }},
		{"limits.timeout", "timeout", "wall `TIME` of a command's whole process tree, such as 10s (default: none)",
			func(c *config) value { return duration(&c.Limits.Timeout) }},
		{"limits.cpuTime", "cpu-time", "CPU `TIME` of a command's whole process tree (default: none)",
			func(c *config) value { return duration(&c.Limits.CPUTime) }},
		{"limits.output", "max-output", "`SIZE` of stdout plus stderr (default: none, and 16M where nsbox buffers)",
			func(c *config) value { return size(&c.Limits.Output, 1) }},

		{"network.allowInternet", "allow-internet", "allow public addresses",
			func(c *config) value { return boolean(&c.Network.AllowInternet) }},
		{"network.allowLocalNetwork", "allow-local", "allow private ranges and the host's non-loopback addresses",
			func(c *config) value { return boolean(&c.Network.AllowLocalNetwork) }},
		{"network.allowList", "allow", "allow what matches a `RULE`: HOST[:PORT[-PORT]][/tcp|/udp]",
			func(c *config) value { return checkedTexts(&c.Network.AllowList, policy.ParseAllowed) }},
		{"network.blockList", "block", "refuse what matches a `RULE`, whatever allows it",
			func(c *config) value { return checkedTexts(&c.Network.BlockList, policy.ParseRule) }},
		{"network.allowListen", "listen", "let the host reach a `PORT`, as [[ADDR:]HOSTPORT:]PORT",
			func(c *config) value { return checkedTexts(&c.Network.AllowListen, policy.ParseListen) }},
		{"network.dns", "dns", "upstream resolver as `ADDR[:PORT]` (default: the host's)",
			func(c *config) value { return checkedText(&c.Network.DNS, policy.ParseResolver) }},
		{"network.uplink", "uplink", "the `WAY` that permitted traffic leaves: auto, veth or relay (default auto)",
			func(c *config) value { return choice(&c.Network.Uplink, "auto", "veth", "relay") }},

		{"runtime.language", "runtime", "the `LANGUAGE[@VERSION]` whose interpreter gets the arguments, such as python@3.12",
			func(c *config) value { return language{text(&c.Runtime.Language), &c.Runtime} }},
		{"runtime.version", "", "a version or its first parts, such as 3.12",
			func(c *config) value { return text(&c.Runtime.Version) }},
		{"runtime.venv", "venv", "the `NAME` of a package environment, built once and shared read-only",
			func(c *config) value { return text(&c.Runtime.Venv) }},
		{"runtime.packages", "package", "a package `SPEC` to install in that environment",
			func(c *config) value { return texts(&c.Runtime.Packages) }},

		{"startCmd", "", "the main command",
			func(c *config) value { return text(&c.StartCmd) }},
		{"startArgs", "", "the arguments of the main command, or else of the runtime's interpreter",
			func(c *config) value { return arguments(&c.StartArgs) }},
		{"autoStart", "auto-start", "start a detached sandbox again on restore",
			func(c *config) value { return boolean(&c.AutoStart) }},
		{"noLog", "no-log", "keep no log files",
			func(c *config) value { return boolean(&c.NoLog) }},
		{"idleTimeout", "idle-timeout", "end a detached sandbox that goes unused for this `TIME` (default: never)",
			func(c *config) value { return duration(&c.IdleTimeout) }},

		{"seccomp", "seccomp", "a Docker or OCI profile `FILE` in place of the built-in filter",
			func(c *config) value { return hostPath(&c.Seccomp) }},
		{"rootfs", "rootfs", "a `DIR` as the base of the root (default: the host's system directories)",
			func(c *config) value { return hostPath(&c.Rootfs) }},
		{"image", "image", "a stored OCI image, by `REF`, as the base of the root",
			func(c *config) value { return text(&c.Image) }},
		{"overlay", "overlay", "leave the workspace untouched and keep writes apart for review",
			func(c *config) value { return boolean(&c.Overlay) }},
		{"from", "from", "start with the files of a `SNAPSHOT`",
			func(c *config) value { return text(&c.From) }},
		{"secrets", "secret", "pass a secret from the caller's environment, as `NAME[@HOST]`",
			func(c *config) value { return secrets(&c.Secrets) }},
		{"gpu", "gpu", "GPU `CARDS`: all, or numbers such as 0,1",
			func(c *config) value { return cards{text(&c.GPU)} }},
		{"devices", "device", "the `PATH` of a host device to pass in",
			func(c *config) value { return hostPaths(&c.Devices) }},
		{"cgroupParent", "cgroup-parent", "the cgroup `PATH` to nest under (default: $NSBOX_CGROUP_PARENT, or the caller's own)",
			func(c *config) value { return text(&c.CgroupParent) }},

		{"extraOptions", "", "more flags, as strings; they override the keys",
			func(c *config) value { return extraOptions{c} }},
	}
})

// splitKey splits "limits.mem" in two. A top-level key has no section.
func splitKey(path string) (section, name string) {
	if section, name, ok := strings.Cut(path, "."); ok {
		return section, name
	}
	return "", path
}
