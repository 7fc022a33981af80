package nsbox

import "time"

// Config describes a sandbox. The zero Config is the safe one: no host files
// beyond the read-only system directories, no network, and default limits.
type Config struct {
	// Name is a label to query detached sandboxes by.
	Name string

	// ProjectDir is a host directory that appears read-write at WorkDir.
	// If empty, the workspace is private, empty and capped by Limits.Disk.
	ProjectDir string

	// WorkDir is where the workspace appears, and the working directory of
	// commands. If empty, it is /workspace, or without a ProjectDir the
	// image's or the snapshot's.
	WorkDir string

	// Volumes are further host files and directories.
	Volumes []Volume

	// Env adds to the sandbox's own few variables; nothing is inherited from
	// the host. Each entry is KEY=VALUE, and a later one wins. In a value, $VAR
	// and ${VAR} expand from the sandbox's variables so far, and $$ is a dollar
	// sign; see [LiteralEnv].
	Env []string

	Limits  Limits
	Network Network
	Runtime Runtime

	// StartCmd and StartArgs are the sandbox's main command. With a Runtime and
	// no StartCmd, StartArgs go to the interpreter.
	StartCmd  string
	StartArgs []string

	// AutoStart makes Restore start a detached sandbox again after a reboot.
	AutoStart bool

	// NoLog keeps no log files for a detached sandbox.
	NoLog bool

	// IdleTimeout ends a detached sandbox that has gone unused for this long.
	// Zero means never.
	IdleTimeout time.Duration

	// Seccomp is the path of a Docker or OCI profile to use in place of the
	// built-in filter. It needs the libseccomp build.
	Seccomp string

	// Rootfs is a directory to use, read-only, as the base of the root in place
	// of the host's system directories. Image is a stored OCI image to use so,
	// under a private layer that takes the writes.
	Rootfs string
	Image  string

	// Overlay leaves ProjectDir untouched and keeps writes apart for review;
	// see [Sandbox.Diff] and [Sandbox.Commit].
	Overlay bool

	// From names a snapshot whose files the sandbox starts with. A
	// ProjectDir takes the place of its workspace.
	From string

	Secrets []Secret

	// GPU is "all" or a list of card numbers such as "0,1". Empty means none.
	GPU string

	// Devices are host device nodes, which appear at the same paths.
	Devices []string

	// CgroupParent is the cgroup to make the sandbox's beneath, as a path like
	// those in /proc/self/cgroup. If empty, it is $NSBOX_CGROUP_PARENT, or else
	// the caller's own.
	CgroupParent string
}

// A Volume shows a host file or directory inside the sandbox.
type Volume struct {
	Source string

	// Target is the absolute path inside. If empty, it is Source's.
	Target string

	// ReadOnly also covers everything that is mounted beneath Source.
	ReadOnly bool
}

// Unlimited lifts a limit that has a default.
const Unlimited = -1

// The limits that apply where [Limits] has a zero.
const (
	DefaultMemory = 2 << 30
	DefaultTmp    = 512 << 20
	DefaultShm    = 64 << 20
	DefaultDisk   = 1 << 30
	DefaultPids   = 1024

	// DefaultOutput caps output wherever nsbox buffers it.
	DefaultOutput = 16 << 20
)

// Limits bound what a sandbox may use. Sizes are in bytes.
//
// A limit that is set and cannot be enforced is an error. A default that no
// cgroup can enforce falls back to the nearest rlimit; [Result.Enforced] says
// which held.
type Limits struct {
	// CPU is a quota in cores. Zero means no quota.
	CPU float64

	// Memory includes the files in /tmp, /dev/shm and other private space.
	Memory int64

	// Swap is allowed in addition to Memory. Zero means none.
	Swap int64

	// Tmp and Shm are the sizes of /tmp and /dev/shm.
	Tmp int64
	Shm int64

	// Disk is the size of each other private writable space: the home
	// directory, the workspace without a ProjectDir, and an overlay.
	Disk int64

	// Pids counts processes and threads.
	Pids int

	// Timeout and CPUTime bound each command's whole process tree. Zero means
	// no bound.
	Timeout time.Duration
	CPUTime time.Duration

	// Output bounds each command's stdout plus stderr. Zero means no bound on
	// the caller's own writers, and DefaultOutput where nsbox buffers.
	Output int64
}

// Network says what a sandbox may reach. The zero Network is loopback only.
//
// A rule is HOST[:PORT[-PORT]][/tcp|/udp], where HOST is an address, a range,
// a name, *.name for its subdomains, or empty for any public address.
type Network struct {
	// AllowInternet opens public addresses.
	AllowInternet bool

	// AllowLocalNetwork opens private ranges and the host's own addresses,
	// other than loopback and link-local ones.
	AllowLocalNetwork bool

	// AllowList holds rules that pass, unless one in BlockList matches too.
	AllowList []string
	BlockList []string

	// AllowListen holds the ports that the host can reach, each as
	// [[ADDR:]HOSTPORT:]PORT. ADDR is 127.0.0.1 and HOSTPORT is PORT if absent.
	// HOSTPORT 0 picks a free one; see [Sandbox.Listening].
	AllowListen []string

	// DNS is the upstream resolver as ADDR[:PORT]. If empty, it is the host's.
	DNS string

	// Uplink is how permitted traffic leaves: "veth", "relay", or "auto",
	// which is also what empty means.
	Uplink string
}

// Runtime selects a language interpreter. The zero Runtime selects none.
type Runtime struct {
	// Language is "python", "node" or a registered name.
	Language string

	// Version is a prefix such as "3.12". If empty, any version will do.
	Version string

	// Venv names an environment of packages that is built once and then
	// shared read-only.
	Venv string

	// Packages go into that environment.
	Packages []string
}

// A Secret is a value that is kept out of argv, state files, logs and errors.
type Secret struct {
	// Name is the file under /run/secrets, or with Host the variable that holds
	// a placeholder.
	Name string

	// Host, if set, is the only host that ever sees the value: it replaces the
	// placeholder in the headers of HTTPS requests to it.
	Host string

	// Value is the secret. If empty, it is the caller's variable called Name.
	Value string `json:"-"`
}
