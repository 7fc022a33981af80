package nsbox

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/nsbox/nsbox/internal/record"
	"github.com/nsbox/nsbox/pkg/cgroup"
	"github.com/nsbox/nsbox/pkg/snapshot"
)

// Restore puts the records in order after a crash or a reboot. It leaves what
// lives alone, marks what died as lost, and starts again, under the same id,
// the sandboxes with AutoStart: those that were lost or shut down, and those
// that ended by themselves before this boot. It never starts one that was
// killed or expired. It may be called at any time, also concurrently.
//
// Secrets are not stored, so they come from the caller's variables. Restore
// reports on each sandbox that it adopted or changed, or failed to.
func Restore(ctx context.Context) ([]Restored, error) {
	root, err := record.OpenRoot()
	if err != nil {
		return nil, err
	}
	all, err := Query("")
	if err != nil {
		return nil, err
	}
	var report []Restored
	for _, d := range all {
		outcome, err := d.restore(ctx)
		switch {
		case ctx.Err() != nil:
			return report, context.Cause(ctx)
		case errors.Is(err, ErrRunning):
			report = append(report, Restored{d, OutcomeAdopted, nil})
		case err != nil && outcome == "" && errors.Is(err, ErrNotFound): // removed meanwhile
		case err != nil:
			report = append(report, Restored{d, OutcomeFailed, err})
		case outcome != "":
			report = append(report, Restored{d, outcome, nil})
		}
	}
	cgroup.Open(os.Getenv("NSBOX_CGROUP_PARENT")).Sweep()
	return report, root.Sweep()
}

func (d *Detached) restore(ctx context.Context) (outcome Outcome, err error) {
	err = d.whileEnded(ctx, func(r *sandboxRecord) error {
		if r.State == StateUnknown {
			return errors.New(r.Error)
		}
		if r.Ended.IsZero() { // it died without a word
			outcome = OutcomeLost
			r.end(r.Result)
			if err := d.store(r); err != nil {
				return err
			}
		}
		epoch, err := record.Epoch()
		if d.known = *r; err != nil || !r.wantsRestart(epoch) {
			return err
		}
		outcome = OutcomeStarted
		if err := d.restart(ctx); err != nil {
			r.Error = "start again: " + err.Error()
			d.known = *r
			return errors.Join(err, d.store(r))
		}
		return nil
	})
	return outcome, err
}

func (r *sandboxRecord) wantsRestart(epoch string) bool {
	switch {
	case !r.AutoStart, r.EndedBy == EndedByKill, r.EndedBy == EndedByIdle:
		return false
	case r.State == StateLost, r.EndedBy == EndedByShutdown:
		return true
	}
	// A host that goes down may end the command before it tells the supervisor.
	return r.Supervisor.Epoch != epoch
}

func (d *Detached) restart(ctx context.Context) error {
	config, err := d.Config()
	if err != nil {
		return err
	}
	order, err := prepareOrder(ctx, config, d.known.Interpreter)
	if err != nil {
		return err
	}
	unsaved := config.Overlay && d.keep().has(layoutFile) && !d.keep().has(string(snapshot.Workspace))
	if err := d.clearKeep(ctx, config); err != nil {
		return err
	}
	if err := os.RemoveAll(d.state().Path(jobsDir)); err != nil {
		return err
	}
	claim, err := d.state().Claim()
	if err != nil {
		return err
	}
	defer func() { _ = claim.Close() }()
	r := &d.known
	r.State, r.Restarts, r.Result, r.Ended, r.EndedBy, r.Error = StateStarting, r.Restarts+1, nil, time.Time{}, "", ""
	r.Supervisor, r.Init = record.Process{}, record.Process{}
	if unsaved {
		r.Error = "the writes to its workspace before the last restart were not saved, and are lost"
	}
	if err := d.store(r); err != nil {
		return err
	}
	return d.launch(ctx, order, claim)
}
