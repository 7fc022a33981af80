package nsbox

import (
	"encoding/json"
	"strconv"
	"time"
)

// A Reason says why a command ended. It comes from the kernel's counters and
// nsbox's own clocks, and is never guessed from an exit code.
type Reason string

// The reasons for which a command ends.
const (
	ReasonExited      Reason = "exited"       // it returned an exit code
	ReasonSignaled    Reason = "signaled"     // a signal ended it
	ReasonTimeout     Reason = "timeout"      // it ran past its wall time
	ReasonCPUTime     Reason = "cpu_time"     // it used up its CPU time
	ReasonOOM         Reason = "oom"          // the kernel killed one of its processes for memory
	ReasonOutputLimit Reason = "output_limit" // it wrote more than its cap
	ReasonKilled      Reason = "killed"       // the caller ended it
	ReasonLost        Reason = "lost"         // its sandbox died, so the outcome is unknown
)

// A Result says how a command ended and what it used.
type Result struct {
	Reason Reason `json:"reason"`

	// ExitCode is the command's own, 128+N after signal N, or 124 after either
	// time limit.
	ExitCode int `json:"exitCode"`

	// Signal names the signal that ended the command, such as "SIGKILL".
	Signal string `json:"signal,omitempty"`

	Wall Duration `json:"wallMs"`
	CPU  Duration `json:"cpuMs"`

	// PeakMemory is in bytes.
	PeakMemory int64 `json:"peakMemoryBytes"`

	// Enforced names the protections that really held.
	Enforced []string `json:"enforced"`

	// Denied lists what the policy refused.
	Denied []Denial `json:"denied,omitempty"`

	// Sandbox is the id under which [Cmd.KeepChanges] kept changes.
	Sandbox string `json:"sandbox,omitempty"`
}

// Success reports whether the command exited by itself with code 0.
func (r *Result) Success() bool {
	return r.Reason == ReasonExited && r.ExitCode == 0
}

// String says in a few words how the command ended.
func (r *Result) String() string {
	switch r.Reason {
	case ReasonExited:
		return "exit status " + strconv.Itoa(r.ExitCode)
	case ReasonSignaled:
		return "ended by " + r.Signal
	case ReasonTimeout:
		return "reached the time limit"
	case ReasonCPUTime:
		return "reached the CPU time limit"
	case ReasonOOM:
		return "ran out of memory"
	case ReasonOutputLimit:
		return "reached the output limit"
	case ReasonLost:
		return "lost with its sandbox"
	}
	return string(r.Reason)
}

// A Denial counts the refused attempts to reach one target.
type Denial struct {
	// Kind is "network" for a connection, whose Target is HOST:PORT/PROTO, or
	// "dns" for a name that was not resolved.
	Kind   string `json:"kind"`
	Target string `json:"target"`
	Count  int    `json:"count"`

	// Hint says in one line what was refused, and which rule would allow it.
	Hint string `json:"hint,omitempty"`
}

// A Duration is a [time.Duration] that JSON holds as milliseconds.
type Duration time.Duration

func (d Duration) String() string { return time.Duration(d).String() }

// MarshalJSON writes milliseconds, to the microsecond.
func (d Duration) MarshalJSON() ([]byte, error) {
	return json.Marshal(float64(time.Duration(d).Microseconds()) / 1000)
}

// UnmarshalJSON reads milliseconds.
func (d *Duration) UnmarshalJSON(data []byte) error {
	var ms float64
	if err := json.Unmarshal(data, &ms); err != nil {
		return err
	}
	*d = Duration(time.Duration(ms * float64(time.Millisecond)).Round(time.Microsecond))
	return nil
}
