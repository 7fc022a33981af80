package nsbox

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/nsbox/nsbox/internal/record"
	"github.com/nsbox/nsbox/internal/shortage"
	"github.com/nsbox/nsbox/pkg/runtimes"
)

// A sandboxRecord is what is stored about a detached sandbox. Only the holder
// of its claim writes it, or while there is none, the holder of its exclusion.
type sandboxRecord struct {
	Status
	Key []byte `json:"key"`

	Supervisor record.Process `json:"supervisor,omitzero"`
	Init       record.Process `json:"init,omitzero"`

	// Interpreter is the runtime's, which a restart keeps.
	Interpreter runtimes.Interpreter `json:"interpreter,omitzero"`

	// Durable says that a power cut would lose more than a status.
	Durable bool `json:"durable,omitempty"`
}

const configFile = "config.json"

func (d *Detached) state() record.Dir { return record.Dir(d.dir) }

// createRecord records a new sandbox as starting. It counts as live until claim
// is closed, and then as lost unless its end was recorded.
func createRecord(config Config, labels map[string]string) (d *Detached, claim *os.File, err error) {
	root, err := record.OpenRoot()
	if err != nil {
		return nil, nil, err
	}
	dir, claim, err := root.Create(config.Name)
	if err != nil {
		return nil, nil, &SetupError{Step: "record the sandbox", Err: err}
	}
	const keySize = 32
	d = &Detached{dir: string(dir), known: sandboxRecord{
		Status: Status{
			ID: dir.ID(), Name: config.Name, State: StateStarting, Labels: maps.Clone(labels), ProjectDir: config.ProjectDir,
			Created: time.Now(), AutoStart: config.AutoStart, Limits: config.statusLimits(),
		},
		Key:     record.Random(keySize),
		Durable: config.AutoStart || config.Overlay,
	}}
	// Variables often hold credentials, and only a restart needs them.
	if !config.AutoStart {
		config.Env = nil
	}
	if err = record.Write(dir.Path(configFile), &config, d.known.Durable); err == nil {
		err = d.store(&d.known)
	}
	if err != nil {
		return nil, nil, &SetupError{Step: "record the sandbox", Err: errors.Join(err, dir.Remove(), claim.Close())}
	}
	return d, claim, nil
}

func (c Config) statusLimits() StatusLimits {
	l := c.withDefaults().Limits
	return StatusLimits{
		CPU: max(l.CPU, 0), Memory: max(l.Memory, 0), Swap: l.Swap, Tmp: max(l.Tmp, 0), Shm: max(l.Shm, 0), Disk: max(l.Disk, 0),
		Pids: max(l.Pids, 0), Timeout: Duration(max(l.Timeout, 0)), CPUTime: Duration(max(l.CPUTime, 0)), Output: max(l.Output, 0),
		IdleTimeout: Duration(max(c.IdleTimeout, 0)),
	}
}

func (d *Detached) store(r *sandboxRecord) error {
	return record.Write(d.state().Path(record.File), r, r.Durable)
}

// end makes the record say how the sandbox ended.
func (r *sandboxRecord) end(result *Result) {
	r.State, r.Result, r.Ended, r.Pid = stateAfter(result), result, time.Now(), 0
}

func stateAfter(result *Result) State {
	if result.Reason == ReasonLost {
		return StateLost
	}
	return StateEnded
}

func lostResult(enforced []string) *Result {
	return &Result{Reason: ReasonLost, ExitCode: ExitFailure, Enforced: append([]string{}, enforced...)}
}

// read returns the record as it is stored.
func (d *Detached) read() (r sandboxRecord, err error) {
	err = record.Read(d.state().Path(record.File), &r)
	if errors.Is(err, fs.ErrNotExist) {
		return r, noSandbox(d.state().ID())
	}
	if shortage.Is(err) {
		return r, err
	}
	if err != nil {
		// One bad record must not hide the others, nor keep itself from being removed.
		r = sandboxRecord{Status: Status{ID: d.state().ID(), State: StateUnknown, Error: err.Error()}}
	}
	return r, nil
}

// load returns the record, as lost if it claims a life that nobody vouches for.
func (d *Detached) load() (sandboxRecord, error) {
	r, err := d.read()
	for err == nil && r.State.Live() && !d.state().Live() {
		// It may have ended properly, or been restarted, since the read.
		before := r
		if r, err = d.read(); err == nil && r.State == before.State && r.Restarts == before.Restarts {
			r.State, r.Result, r.Pid = StateLost, lostResult(r.Enforced), 0
		}
	}
	return r, err
}

func noSandbox(reference string) error {
	return fmt.Errorf("sandbox %.80s %w; nsbox ps -a lists them", printable(reference), ErrNotFound)
}

// Config returns the config that the sandbox was started with. It never has the
// values of secrets, and has Env only with AutoStart.
func (d *Detached) Config() (config Config, err error) {
	if err = record.Read(d.state().Path(configFile), &config); errors.Is(err, fs.ErrNotExist) {
		err = noSandbox(d.ID())
	}
	return config, err
}

// Query returns the detached sandboxes with a name, or all if it is empty. They
// include those that have ended, and the oldest comes first.
func Query(name string) ([]*Detached, error) {
	if name == "" {
		return findSandboxes(func(string) bool { return true })
	}
	tag := record.NameTag(name)
	found, err := findSandboxes(func(id string) bool { return strings.HasSuffix(id, tag) })
	return slices.DeleteFunc(found, func(d *Detached) bool { return d.Name() != name }), err
}

func findSandboxes(matches func(id string) bool) ([]*Detached, error) {
	root, err := record.OpenRoot()
	if err != nil {
		return nil, err
	}
	ids, err := root.IDs()
	var found []*Detached
	for _, id := range ids {
		if !matches(id) {
			continue
		}
		if d, err := openSandbox(root, id); shortage.Is(err) {
			return nil, err
		} else if err == nil {
			found = append(found, d)
		}
	}
	slices.SortFunc(found, func(a, b *Detached) int {
		return cmp.Or(a.known.Created.Compare(b.known.Created), strings.Compare(a.ID(), b.ID()))
	})
	return found, err
}

func openSandbox(root record.Root, id string) (d *Detached, err error) {
	d = &Detached{dir: string(root.Dir(id))}
	if d.known, err = d.load(); err != nil {
		return nil, err
	}
	return d, nil
}

// Fetch returns a detached sandbox by its id, its name, or a unique prefix of
// its id. A name that several share means the one that is live, or if none is,
// the newest. The errors are [ErrNotFound] and [ErrAmbiguous].
func Fetch(reference string) (*Detached, error) {
	if reference == "" {
		return nil, noSandbox(reference)
	}
	if record.IsID(reference, record.IDLength) {
		root, err := record.OpenRoot()
		if err != nil {
			return nil, err
		}
		if d, err := openSandbox(root, reference); err == nil || shortage.Is(err) {
			return d, err
		}
	}
	found, err := Query(reference)
	if len(found) > 0 {
		newest := found[len(found)-1]
		if found = slices.DeleteFunc(found, func(d *Detached) bool { return !d.known.State.Live() }); len(found) == 0 {
			return newest, nil
		}
	} else if err == nil {
		found, err = findSandboxes(func(id string) bool { return strings.HasPrefix(id, reference) })
	}
	switch {
	case err != nil:
		return nil, err
	case len(found) == 0:
		return nil, noSandbox(reference)
	case len(found) > 1:
		return nil, fmt.Errorf("%s is %w: it fits %d sandboxes, such as %s and %s; give an id",
			printable(reference), ErrAmbiguous, len(found), found[0].ID(), found[1].ID())
	}
	return found[0], nil
}
