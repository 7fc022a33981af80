package nsbox

import (
	"bytes"
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/nsbox/nsbox/internal/record"
)

// Each job has a directory in jobsDir, with its record and its logs.
const (
	jobsDir     = "jobs"
	jobFile     = "/job.json"
	jobIDLength = 12
)

func (d *Detached) jobDir(id string) string { return d.state().Path(jobsDir + "/" + id) }

func noJob(id string) error { return fmt.Errorf("job %.80s %w", printable(id), ErrNotFound) }

// StartJob starts a command that outlasts the caller, and whose output is logged.
// It holds off the IdleTimeout while it runs. ctx bounds only the start.
func (d *Detached) StartJob(ctx context.Context, spec JobSpec) (job Job, err error) {
	if len(spec.Stdin) > MaxJobInput {
		return job, invalid("input", "a job's is limited to 8 MiB; pass more in a file")
	}
	if err := cmp.Or(requireUTF8(spec.Args), requireUTF8([]string{spec.Dir}), requireUTF8Env(spec.Env)); err != nil {
		return job, err
	}
	_, err = d.ask(ctx, opStartJob, spec, &job)
	return job, err
}

// Job returns a job's present status.
func (d *Detached) Job(id string) (job Job, err error) {
	if !record.IsID(id, jobIDLength) {
		return job, noJob(id)
	}
	// Asked first, since a supervisor records its jobs' ends before it lets go.
	live := d.state().Live()
	if err = record.Read(d.jobDir(id)+jobFile, &job); errors.Is(err, fs.ErrNotExist) {
		return job, noJob(id)
	}
	if err == nil && job.State.Live() && !live {
		job.State, job.Result = StateLost, lostResult(d.known.Enforced)
	}
	return job, err
}

// Jobs returns the sandbox's jobs, the oldest first.
func (d *Detached) Jobs() ([]Job, error) {
	entries, err := os.ReadDir(d.state().Path(jobsDir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	jobs := []Job{}
	for _, entry := range entries {
		job, err := d.Job(entry.Name())
		if err == nil {
			jobs = append(jobs, job)
		} else if !errors.Is(err, ErrNotFound) {
			return nil, err
		}
	}
	slices.SortFunc(jobs, func(a, b Job) int { return a.Started.Compare(b.Started) })
	return jobs, nil
}

// WaitJob waits until a job has ended. A result that is no success is no error.
func (d *Detached) WaitJob(ctx context.Context, id string) (*Result, error) {
	for {
		if job, err := d.Job(id); err != nil || !job.State.Live() {
			return job.Result, err
		}
		_, err := d.ask(ctx, opWait, id, nil)
		if err == nil {
			job, err := d.Job(id)
			if err == nil && job.State.Live() { // its end could not be recorded
				job.Result = lostResult(d.known.Enforced)
			}
			return job.Result, err
		}
		if !errors.Is(err, ErrClosed) {
			return nil, err
		}
		time.Sleep(time.Millisecond) // the supervisor is on its way out
	}
}

// SignalJob sends a signal to a job. SIGKILL ends it with all that it started.
// A job that has ended already is no error.
func (d *Detached) SignalJob(ctx context.Context, id string, signal syscall.Signal) error {
	if job, err := d.Job(id); err != nil || !job.State.Live() {
		return err
	}
	if _, err := d.ask(ctx, opSignal, signalRequest{Job: id, Signal: signal}, nil); !errors.Is(err, ErrClosed) {
		return err
	}
	return nil
}

// A jobTable is a supervisor's view of its jobs.
type jobTable struct {
	mu      sync.Mutex
	running map[string]*runningJob
	kept    []keptJob // the oldest first
	closed  bool
	work    sync.WaitGroup
}

type runningJob struct {
	loggedCmd
	started  chan struct{} // closed once the start has succeeded or failed
	recorded chan struct{} // closed once the end is on disk
}

type keptJob struct {
	dir  string
	size int64
}

func (sv *supervisor) startJob(present context.Context, spec JobSpec) (Job, error) {
	job := Job{ID: hex.EncodeToString(record.Random(jobIDLength / 2)), Command: spec.Args, State: StateRunning, Started: time.Now()}
	ctx, cancel := context.WithCancel(context.Background())
	cmd := &Cmd{
		Args: spec.Args, Env: spec.Env, Dir: spec.Dir, Timeout: spec.Timeout, CPUTime: spec.CPUTime, MaxOutput: spec.MaxOutput,
		ctx: ctx, box: sv.box,
	}
	if len(spec.Stdin) > 0 {
		cmd.Stdin = bytes.NewReader(spec.Stdin)
	}
	running := &runningJob{loggedCmd: loggedCmd{Cmd: cmd}, started: make(chan struct{}), recorded: make(chan struct{})}
	if err := sv.jobs.add(job.ID, running); err != nil {
		cancel()
		return Job{}, err
	}
	release, dir := sv.idle.hold(), sv.detached.jobDir(job.ID)
	// A start that the workload stalls ends when its client gives up.
	stopWatching := context.AfterFunc(present, cancel)
	err := running.begin(sv.detached, job)
	stopWatching()
	close(running.started)
	go func(job Job) {
		defer release()
		defer cancel()
		if err == nil {
			<-running.ended
			job.State, job.Result = stateAfter(running.Result), running.Result
			_ = record.Write(dir+jobFile, &job, false) // if this fails, it will be lost
		}
		sv.jobs.retire(job.ID, dir)
	}(job)
	return job, err
}

func (j *runningJob) begin(d *Detached, job Job) error {
	dir := d.jobDir(job.ID)
	err := os.MkdirAll(dir, 0o700)
	if err == nil {
		err = record.Write(dir+jobFile, &job, false)
	}
	if err == nil {
		err = record.Reserve(dir + jobFile)
	}
	if err == nil {
		err = j.openLogs(d.jobLog(job.ID))
	}
	if err == nil {
		err = j.start()
	}
	if err != nil {
		_ = os.RemoveAll(dir)
	}
	return err
}

func (t *jobTable) add(id string, job *runningJob) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.closed:
		return ErrClosed
	case len(t.running) >= MaxRunningJobs:
		return &revivedError{fmt.Sprintf("the limit of %d jobs at once is reached; wait for one, or kill one", MaxRunningJobs), []error{ErrBusy}}
	case t.running == nil:
		t.running = map[string]*runningJob{}
	}
	t.running[id] = job
	t.work.Add(1)
	return nil
}

// retire moves an ended job to those that are kept, and forgets the oldest of them.
func (t *jobTable) retire(id, dir string) {
	const maxKeptBytes = 256 << 20
	defer t.work.Done()
	entries, err := os.ReadDir(dir)
	ended := keptJob{dir: dir}
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			ended.size += info.Size()
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	defer close(t.running[id].recorded)
	delete(t.running, id)
	if err != nil { // it never started
		return
	}
	t.kept = append(t.kept, ended)
	var total int64
	for _, job := range t.kept {
		total += job.size
	}
	for len(t.kept) > MaxKeptJobs || total > maxKeptBytes {
		_ = os.RemoveAll(t.kept[0].dir)
		total, t.kept = total-t.kept[0].size, t.kept[1:]
	}
}

func (t *jobTable) find(id string) *runningJob {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.running[id]
}

func (t *jobTable) wait(ctx context.Context, id string) {
	if job := t.find(id); job != nil {
		select {
		case <-job.recorded:
		case <-ctx.Done():
		}
	}
}

func (t *jobTable) signal(id string, signal syscall.Signal) (err error) {
	job := t.find(id)
	if job == nil {
		return nil
	}
	if <-job.started; signal == syscall.SIGKILL {
		err = job.Kill()
	} else {
		err = job.Signal(signal)
	}
	if errors.Is(err, os.ErrProcessDone) {
		return nil
	}
	return err
}

// close waits until the jobs of a dead sandbox are recorded.
func (t *jobTable) close() {
	t.mu.Lock()
	t.closed = true
	t.mu.Unlock()
	t.work.Wait()
}
