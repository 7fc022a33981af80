package nsbox

import (
	"errors"
	"io"
	"maps"
	"net/netip"
	"slices"
	"time"
)

// Errors for detached sandboxes and their jobs.
var (
	ErrNotFound  = errors.New("not found")
	ErrAmbiguous = errors.New("ambiguous")
	ErrRunning   = errors.New("still running")
)

// A Detached is a sandbox that outlives the program that started it. A small
// supervisor process owns it, and its record stays until it is removed. A
// Detached holds nothing open, and is safe for concurrent use.
type Detached struct {
	dir string

	// known is the record as of Start, Fetch or Query.
	known sandboxRecord
}

// StartOptions add to [Start].
type StartOptions struct {
	// Labels are the caller's own notes, which come back in [Status].
	Labels map[string]string
}

// A State is a stage in the life of a detached sandbox or a job.
type State string

// The states.
const (
	StateStarting State = "starting"
	StateRunning  State = "running"
	StateEnded    State = "ended"
	StateLost     State = "lost"    // it died with its supervisor, so the outcome is unknown
	StateUnknown  State = "unknown" // its record cannot be read; see [Status.Error]
)

// Live reports whether the state is starting or running.
func (s State) Live() bool { return s == StateStarting || s == StateRunning }

// What can end a detached sandbox, other than its main command.
const (
	EndedByKill     = "kill"     // [Detached.Kill], or a signal that asks for an end
	EndedByIdle     = "idle"     // its IdleTimeout
	EndedByShutdown = "shutdown" // a signal to its supervisor, as when the host goes down
)

// A Status describes a detached sandbox.
type Status struct {
	ID    string `json:"id"`
	Name  string `json:"name"`
	State State  `json:"state"`

	// Command is the main command. It is empty if the sandbox only idles.
	Command []string `json:"command,omitempty"`

	Labels     map[string]string `json:"labels,omitempty"`
	ProjectDir string            `json:"projectDir,omitempty"`

	// LogDir holds the main command's logs, if any are kept.
	LogDir string `json:"logDir,omitempty"`

	Created time.Time `json:"created"`
	Ended   time.Time `json:"ended,omitzero"`

	// Pid is the supervisor's, while the sandbox runs.
	Pid int `json:"pid,omitempty"`

	AutoStart bool `json:"autoStart"`

	// Restarts counts the times that [Restore] started it again.
	Restarts int `json:"restarts,omitempty"`

	Limits   StatusLimits `json:"limits"`
	Enforced []string     `json:"enforced,omitempty"`

	// Listening and Uplink are those of [Sandbox], as of the last start.
	Listening []netip.AddrPort `json:"listening,omitempty"`
	Uplink    string           `json:"uplink,omitempty"`

	// Usage is set by [Detached.Status] while the sandbox runs.
	Usage *Usage `json:"usage,omitempty"`

	// Result is set once the sandbox has ended or is lost.
	Result *Result `json:"result,omitempty"`

	// EndedBy is empty, [EndedByKill], [EndedByIdle] or [EndedByShutdown].
	EndedBy string `json:"endedBy,omitempty"`

	// Error says what went wrong in nsbox itself, such as a log that could not be kept.
	Error string `json:"error,omitempty"`
}

// StatusLimits are the limits of a [Status]. Zero means none, and for Swap no swap.
type StatusLimits struct {
	CPU         float64  `json:"cpu,omitempty"`
	Memory      int64    `json:"memoryBytes,omitempty"`
	Swap        int64    `json:"swapBytes,omitempty"`
	Tmp         int64    `json:"tmpBytes,omitempty"`
	Shm         int64    `json:"shmBytes,omitempty"`
	Disk        int64    `json:"diskBytes,omitempty"`
	Pids        int      `json:"pids,omitempty"`
	Timeout     Duration `json:"timeoutMs,omitempty"`
	CPUTime     Duration `json:"cpuTimeMs,omitempty"`
	Output      int64    `json:"outputBytes,omitempty"`
	IdleTimeout Duration `json:"idleTimeoutMs,omitempty"`
}

// ID returns the sandbox's id.
func (d *Detached) ID() string { return d.known.ID }

// Name returns the name in the sandbox's config.
func (d *Detached) Name() string { return d.known.Name }

// Labels returns those of [StartOptions].
func (d *Detached) Labels() map[string]string { return maps.Clone(d.known.Labels) }

// Key returns 32 random bytes that belong to this sandbox alone and never enter
// it, from which to derive access tokens. It is empty in [StateUnknown].
func (d *Detached) Key() []byte { return slices.Clone(d.known.Key) }

// Recorded returns the status as of the call that returned d, without Usage.
func (d *Detached) Recorded() Status { return d.known.Status }

// A JobSpec asks for a job: a command that the supervisor runs, so that it
// outlasts its caller. The fields mean what they do in [Cmd].
type JobSpec struct {
	Args, Env []string
	Dir       string

	// Stdin is all of the input, of at most [MaxJobInput] bytes.
	Stdin []byte

	Timeout, CPUTime time.Duration
	MaxOutput        int64
}

// The bounds on a sandbox's jobs.
const (
	MaxJobInput = 8 << 20

	// MaxRunningJobs may run at once. A further one fails with [ErrBusy].
	MaxRunningJobs = 64

	// MaxKeptJobs of those that have ended are remembered, and fewer if their
	// logs are more than 256 MiB together.
	MaxKeptJobs = 256
)

// A Job describes a command that [Detached.StartJob] started.
type Job struct {
	ID      string    `json:"id"`
	Command []string  `json:"command"`
	State   State     `json:"state"`
	Started time.Time `json:"started"`
	Result  *Result   `json:"result,omitempty"`
}

// A Stream is one of a command's two outputs.
type Stream string

// The streams.
const (
	Stdout Stream = "stdout"
	Stderr Stream = "stderr"
)

// LogOptions say what [Detached.Logs] copies.
type LogOptions struct {
	// Job is a job's id. If empty, the logs are the main command's.
	Job string

	// A stream whose writer is nil is left out.
	Stdout, Stderr io.Writer

	// Follow goes on copying until the command has ended.
	Follow bool
}

// An Outcome is what [Restore] did with a sandbox.
type Outcome string

// The outcomes.
const (
	OutcomeAdopted Outcome = "adopted" // it lives, and was left alone
	OutcomeLost    Outcome = "lost"    // it had died, and is now marked so
	OutcomeStarted Outcome = "started" // it has AutoStart, and runs again
	OutcomeFailed  Outcome = "failed"  // see Err
)

// A Restored reports on one sandbox.
type Restored struct {
	Sandbox *Detached
	Outcome Outcome
	Err     error
}
