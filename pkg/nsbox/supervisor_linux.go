package nsbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/launch"
	"github.com/nsbox/nsbox/internal/record"
)

// This must stay the package's only initialiser, as a later one would not run here.
func init() {
	if inherited := launch.Inherited(); inherited != nil {
		// On another goroutine, since this one is locked to its thread and slow to wake.
		go func() { os.Exit(supervise(inherited)) }()
		select {}
	}
}

// A supervisor is the process that owns a detached sandbox. It builds the
// sandbox, runs the main command and the jobs, hands init's sockets to clients,
// and records the end. If it dies, init loses its lifeline and ends the rest.
type supervisor struct {
	detached    *Detached
	box         *Sandbox
	main        *loggedCmd // nil if the sandbox only idles
	began       time.Time
	description rawReply
	jobs        jobTable
	idle        idleClock

	// stop takes a request to end the sandbox.
	stop chan struct{}

	// answering is shared by the requests in progress. They finish before the
	// sandbox is freed, and later ones find it closed.
	answering sync.RWMutex
	closed    bool

	mu     sync.Mutex
	record sandboxRecord
}

func supervise(inherited *launch.Inheritance) (exitCode int) {
	defer runtime.KeepAlive(inherited.Lock)
	signals := make(chan os.Signal, 1)
	// SIGWINCH is for a service manager that signals every process: workloads ignore it.
	signal.Notify(signals, unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGWINCH)
	_ = os.WriteFile("/proc/self/comm", []byte(launch.SupervisorName), 0)
	_ = os.Chdir("/") // so as to keep no file system busy

	sv := &supervisor{stop: make(chan struct{}, 1)}
	err := sv.start(inherited.Starter)
	if err != nil && sv.box != nil {
		_ = sv.box.Close()
	}
	sendReply(inherited.Starter, sv.record, nil, err)
	inherited.Starter.Close()
	if err != nil {
		return ExitFailure
	}
	sv.idle.start(sv.box.config.IdleTimeout, func() { sv.end(EndedByIdle) })
	go launch.Serve(inherited.Listener, sv.serve)
	go sv.shutDownOn(signals)
	if err := sv.finish(sv.await()); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return ExitFailure
	}
	return 0
}

func receiveOrder(starter *launch.Conn) (*order, error) {
	data, _, err := starter.Receive(context.Background())
	if err == nil {
		_, data, err = unframe(data)
	}
	var o order
	if err == nil {
		err = json.Unmarshal(data, &o)
	}
	if err != nil {
		return nil, &SetupError{Step: "read the supervisor's order", Err: err}
	}
	for i, value := range o.Secrets {
		o.Config.Secrets[i].Value = string(value)
	}
	return &o, nil
}

func (sv *supervisor) start(starter *launch.Conn) error {
	o, err := receiveOrder(starter)
	if err != nil {
		return err
	}
	sv.detached = &Detached{dir: o.Dir}
	r := &sv.record
	if err := record.Read(sv.detached.state().Path(record.File), r); err != nil {
		return err
	}
	sv.detached.known = *r
	if sv.box, err = (&Sandbox{runtime: o.Runtime}).create(context.Background(), o.Config); err != nil {
		return err
	}
	if err := sv.keepFiles(); err != nil {
		return err
	}
	if sv.description, err = sv.box.describeToClient(); err != nil {
		return err
	}
	if o.Config.StartCmd != "" || len(o.Config.StartArgs) > 0 {
		sv.main = &loggedCmd{Cmd: sv.box.Main(context.Background())}
		r.Command = sv.main.Args
		if err := sv.openMainLogs(); err != nil {
			return err
		}
	}
	// Recorded first: after a crash, a command that may have run must not look as if it had not.
	r.State, r.Pid, r.Enforced = StateRunning, os.Getpid(), sv.box.Enforced()
	if o.Runtime != nil {
		r.Interpreter = o.Runtime.Interpreter
	}
	r.Listening, r.Uplink = sv.box.Listening(), sv.box.Uplink()
	if err := sv.recordStart(); err != nil {
		return &SetupError{Step: "record the sandbox", Err: err}
	}
	sv.began = time.Now()
	if sv.main != nil {
		return sv.main.start()
	}
	return nil
}

func (sv *supervisor) recordStart() (err error) {
	r := &sv.record
	if r.Supervisor, err = record.Identify(r.Pid); err != nil {
		return err
	}
	if r.Init, err = record.Identify(sv.box.init.Pid); err != nil {
		return err
	}
	if err := sv.detached.store(r); err != nil {
		return err
	}
	return record.Reserve(sv.detached.state().Path(record.File))
}

// blame notes why the sandbox is about to end. A kill outweighs other causes.
func (sv *supervisor) blame(cause string) {
	sv.mu.Lock()
	defer sv.mu.Unlock()
	if r := &sv.record; r.State.Live() && (r.EndedBy == "" || cause == EndedByKill) {
		r.EndedBy = cause
	}
}

func (sv *supervisor) end(cause string) {
	sv.blame(cause)
	select {
	case sv.stop <- struct{}{}:
	default:
	}
}

// shutDownOn gives the main command time to end by itself.
func (sv *supervisor) shutDownOn(signals <-chan os.Signal) {
	const grace = 10 * time.Second
	<-signals
	sv.blame(EndedByShutdown)
	if sv.main != nil && sv.main.Signal(unix.SIGTERM) == nil {
		time.Sleep(grace)
	}
	sv.end(EndedByShutdown)
}

// await returns the sandbox's result, once no process of it is left.
func (sv *supervisor) await() (*Result, error) {
	var mainEnded chan struct{}
	if sv.main != nil {
		mainEnded = sv.main.ended
	}
	result := resultOfKill()
	select {
	case <-mainEnded:
	case <-sv.stop:
	case <-sv.box.init.Done():
		result = lostResult(nil)
	}
	sv.box.endProcesses()
	sv.jobs.close()
	if sv.main != nil {
		<-mainEnded
		return sv.main.Result, sv.main.err
	}
	usage, _ := sv.box.Usage()
	result.Wall, result.CPU, result.PeakMemory = Duration(time.Since(sv.began)), usage.CPU, usage.PeakMemory
	result.Enforced = sv.box.Enforced()
	return result, nil
}

func resultOfKill() *Result {
	return &Result{Reason: ReasonKilled, ExitCode: 128 + int(unix.SIGKILL), Signal: "SIGKILL"}
}

// finish saves and frees the dead sandbox and records its end.
func (sv *supervisor) finish(result *Result, trouble error) error {
	sv.answering.Lock()
	sv.closed = true
	sv.answering.Unlock()
	trouble = errors.Join(trouble, sv.detached.keep().save(&sv.box.storage), sv.box.Close())
	sv.mu.Lock()
	defer sv.mu.Unlock()
	sv.record.end(result)
	if trouble != nil {
		sv.record.Error = trouble.Error()
	}
	return sv.detached.store(&sv.record)
}

// serve answers one client, and returns when it hangs up.
func (sv *supervisor) serve(conn *launch.Conn) {
	defer conn.Close()
	data, _, err := conn.Receive(context.Background())
	if errors.Is(err, launch.ErrGone) {
		return
	}
	var op string
	if err == nil {
		op, data, err = unframe(data)
	}
	if err != nil {
		sendReply(conn, nil, nil, errOtherVersion)
		return
	}
	present, hangUp := context.WithCancel(context.Background())
	go func() {
		defer hangUp()
		_, _, _ = conn.Receive(context.Background())
	}()
	answer := func(perform func() (any, []*os.File, error)) {
		sv.answering.RLock()
		defer sv.answering.RUnlock()
		if sv.closed {
			sendReply(conn, nil, nil, ErrClosed)
			return
		}
		reply, files, err := perform()
		sendReply(conn, reply, files, err)
	}
	var denials func() []Denial
	switch {
	case op == opWait && len(data) == 0: // our exit is the answer
	case op == opDenials:
		answer(func() (any, []*os.File, error) { denials = sv.box.watchDenials(present); return nil, nil, nil })
		defer answer(func() (any, []*os.File, error) { return denials(), nil, nil })
	default:
		answer(func() (any, []*os.File, error) { return sv.handle(present, op, data) })
	}
	<-present.Done()
}

// handle performs a request. present ends when the client hangs up. The files
// that it returns are sent, and stay open.
func (sv *supervisor) handle(present context.Context, op string, body []byte) (reply any, files []*os.File, err error) {
	switch op {
	case opConnect, opConnectPassive:
		if op == opConnect {
			context.AfterFunc(present, sv.idle.hold())
		}
		starts, calls := sv.box.client.Files()
		return sv.description, []*os.File{starts, calls}, nil
	case opUsage:
		reply, err = sv.box.Usage()
	case opSignal:
		var request signalRequest
		if err = json.Unmarshal(body, &request); err == nil {
			err = sv.signal(request)
		}
	case opWait:
		var job string
		if err = json.Unmarshal(body, &job); err == nil {
			sv.jobs.wait(present, job)
		}
	case opStartJob:
		var spec JobSpec
		if err = json.Unmarshal(body, &spec); err == nil {
			reply, err = sv.startJob(present, spec)
		}
	default:
		err = fmt.Errorf("the sandbox's supervisor is too old for %.40q: %w", op, errors.ErrUnsupported)
	}
	return reply, nil, err
}

func (sv *supervisor) signal(request signalRequest) error {
	const lastSignal = 64
	if request.Signal < 1 || request.Signal > lastSignal {
		return invalid("signal", "its number must be from 1 to 64")
	}
	if request.Job != "" {
		return sv.jobs.signal(request.Job, request.Signal)
	}
	asksForEnd := slices.Contains([]syscall.Signal{unix.SIGKILL, unix.SIGTERM, unix.SIGINT, unix.SIGQUIT}, request.Signal)
	switch {
	case request.Signal == unix.SIGKILL, asksForEnd && sv.main == nil:
		sv.end(EndedByKill)
		return nil
	case sv.main == nil:
		return invalid("signal", "the sandbox has no main command to take it")
	case asksForEnd:
		sv.blame(EndedByKill)
	}
	if err := sv.main.Signal(request.Signal); !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	return ErrClosed
}

// An idleClock runs while nothing holds it, and starts afresh each time.
type idleClock struct {
	mu      sync.Mutex
	timeout time.Duration
	timer   *time.Timer // nil without a timeout
	holders int
}

func (c *idleClock) start(timeout time.Duration, expire func()) {
	if timeout > 0 {
		c.timeout, c.timer = timeout, time.AfterFunc(timeout, expire)
	}
}

func (c *idleClock) hold() (release func()) {
	c.change(+1)
	return func() { c.change(-1) }
}

func (c *idleClock) change(by int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch c.holders += by; {
	case c.timer == nil:
	case c.holders > 0:
		c.timer.Stop()
	default:
		c.timer.Reset(c.timeout)
	}
}
