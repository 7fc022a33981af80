package reexec

import (
	"syscall"
	"time"

	"github.com/nsbox/nsbox/pkg/cgroup/counter"
	"github.com/nsbox/nsbox/pkg/rootfs"
)

// Version is that of the protocol. It opens every message, because a detached
// sandbox's init can be older than the program that talks to it.
const Version = 1

// Init's descriptors.
const (
	lifelineFD = 0
	startsFD   = 1
	callsFD    = 3
)

// Setup tells init what to build. A descriptor of -1 is absent.
type Setup struct {
	Plan rootfs.Plan

	// LeaveRoot makes init change from the host's root to the sandbox's user,
	// and DropGroups makes it shed supplementary groups first.
	LeaveRoot, DropGroups bool

	// Standby makes init clone the first command at once, and hold it until it is asked for.
	Standby bool

	// Filter binds every command. CommandFilter, if any, is loaded on top just
	// before each is executed, so it need not allow what init does.
	Filter, CommandFilter []byte

	// Commands join the v2 cgroup CgroupDir, or the v1 cgroups CgroupTasks.
	CgroupDir   int
	CgroupTasks []int

	Counters counter.Set

	// MaxData and MaxProcesses are rlimits for commands. Zero means none.
	MaxData, MaxProcesses int64
}

func (m *Setup) code(c *codec) {
	list(c, (*[]rootfs.Op)(&m.Plan), codeOp)
	c.bools(&m.LeaveRoot, &m.DropGroups, &m.Standby)
	c.bytes(&m.Filter)
	c.bytes(&m.CommandFilter)
	c.fd(&m.CgroupDir)
	list(c, &m.CgroupTasks, (*codec).fd)
	for _, each := range []*counter.Counter{&m.Counters.CPU, &m.Counters.PeakMemory, &m.Counters.OOMKills} {
		c.fd(&each.FD)
		c.text(&each.Key)
		number(c, &each.Scale)
	}
	number(c, &m.MaxData)
	number(c, &m.MaxProcesses)
}

func codeOp(c *codec, op *rootfs.Op) {
	number(c, &op.Kind)
	c.text(&op.Target)
	c.text(&op.Source)
	c.blob(&op.Data)
	number(c, &op.Size)
	number(c, &op.Mode)
	hasTree := op.Tree != 0
	c.bools(&op.Writable, &op.Optional, &op.Resolved, &hasTree)
	if hasTree {
		c.fd(&op.Tree)
	}
}

// Staged follows a [Setup], once the owner has set the namespaces up and carried
// out the plan's first Ops.
type Staged struct{ Ops int }

func (m *Staged) code(c *codec) { number(c, &m.Ops) }

// Clocks are a command's time limits. Zero means none.
type Clocks struct{ Wall, CPU time.Duration }

func (m *Clocks) code(c *codec) {
	number(c, &m.Wall)
	number(c, &m.CPU)
}

// Start asks for a command.
type Start struct {
	Session   int
	Args, Env []string
	Dir       string

	// Files become descriptors 0, 1, 2 and so on. In place of -1 the command
	// gets its terminal, or /dev/null if it has none.
	Files []int

	// Terminal gives the command a new one. The Reply carries its master.
	Terminal   bool
	Rows, Cols uint16

	Clocks Clocks

	// Last ends every other process when this command ends.
	Last bool
}

func (m *Start) code(c *codec) {
	c.fd(&m.Session)
	list(c, &m.Args, (*codec).text)
	list(c, &m.Env, (*codec).text)
	c.text(&m.Dir)
	list(c, &m.Files, (*codec).fd)
	c.bools(&m.Terminal, &m.Last)
	number(c, &m.Rows)
	number(c, &m.Cols)
	m.Clocks.code(c)
}

// A Verdict is init's finding on why a command ended.
type Verdict uint8

// The verdicts. With OwnEnd, the wait status tells the rest.
const (
	OwnEnd Verdict = iota
	TimedOut
	OutOfCPUTime
	OutOfMemory
	Killed
)

// An Action is what a [Control] does.
type Action uint8

// The actions.
const (
	SignalProcess Action = iota // send Signal to the command
	SignalGroup                 // send Signal to its process group
	KillTree                    // end it and all that it started
	Rearm                       // restart its clocks and usage, with Clocks as limits, and send a Reply
)

// Control acts on a running command.
type Control struct {
	Action Action
	Signal syscall.Signal
	Clocks Clocks
}

func (m *Control) code(c *codec) {
	number(c, &m.Action)
	number(c, &m.Signal)
	m.Clocks.code(c)
}

// Exit reports a command's end.
type Exit struct {
	Verdict    Verdict
	Status     uint32
	Wall, CPU  time.Duration
	PeakMemory int64
}

func (m *Exit) code(c *codec) {
	number(c, &m.Verdict)
	number(c, &m.Status)
	number(c, &m.Wall)
	number(c, &m.CPU)
	number(c, &m.PeakMemory)
}

// An Op is what a [Call] does.
type Op uint8

// The operations. Those on files have the workload's permissions, and follow no
// magic link in /proc.
const (
	Open    Op = iota // Path with the flags and mode in Numbers; replies with it
	Mkdir             // Path with the mode in Numbers
	Remove            // Path, a file or an empty directory
	Rename            // Other to Path
	Symlink           // Path, pointing to Other
	Chmod             // Path to the mode in Numbers
	Chtimes           // Path to the access and modification times in Numbers, in nanoseconds
	Discard           // whatever is written to FDs, until they close
	Layer             // replies with the directory that takes the writes to the mount at Path
	Link              // the nameless file in FDs to Other, which is then renamed to Path
)

// KeepTime is the time that Chtimes leaves unchanged.
const KeepTime = -1 << 63

// A Call asks for something other than a command.
type Call struct {
	ReplyTo     int
	Op          Op
	Path, Other string
	Numbers     []int64
	FDs         []int
}

func (m *Call) code(c *codec) {
	c.fd(&m.ReplyTo)
	number(c, &m.Op)
	c.text(&m.Path)
	c.text(&m.Other)
	list(c, &m.Numbers, number)
	list(c, &m.FDs, (*codec).fd)
}

// The steps of a [Reply] that callers tell apart.
const (
	StepExecute = "execute"
	StepChdir   = "change to directory"
	StepSpecial = "open special file"
)

// A Reply answers a [Setup], [Start] or [Call]. Errno is zero on success.
type Reply struct {
	Step, Path string
	Errno      syscall.Errno
	FDs        []int
}

func (m *Reply) code(c *codec) {
	c.text(&m.Step)
	c.text(&m.Path)
	number(c, &m.Errno)
	list(c, &m.FDs, (*codec).fd)
}
