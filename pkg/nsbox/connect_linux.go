package nsbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nsbox/nsbox/internal/launch"
	"github.com/nsbox/nsbox/internal/record"
)

// An attachment is what a client knows of a detached sandbox.
type attachment struct {
	Config Config

	// Interpreter is empty without a runtime.
	Interpreter string

	Listening []netip.AddrPort
	Uplink    string

	networked bool

	// detached reaches the supervisor, for what only the owner knows.
	detached *Detached
}

// The reply to opConnect holds these fields and then the variables, with a NUL
// between each two. A process's first use of JSON costs a tenth of a whole exec,
// so what a command needs is plain text.
const (
	fieldAttachment = iota // JSON
	fieldCPUTimeErr        // JSON, or empty
	fieldName
	fieldWorkDir
	fieldTimeout
	fieldCPUTime
	fieldOutput
	fieldNetworked
	fieldEnforced
	fieldEnv
)

func (s *Sandbox) describeToClient() (rawReply, error) {
	a := attachment{Config: s.config, Listening: s.Listening(), Uplink: s.Uplink()}
	if s.runtime != nil {
		a.Interpreter = s.runtime.Executable
	}
	var cpuTimeErr []byte
	whole, err := json.Marshal(a)
	if err == nil && s.cpuTimeErr != nil {
		cpuTimeErr, err = json.Marshal(flatten(s.cpuTimeErr))
	}
	limits := s.config.Limits
	fields := [fieldEnv]string{
		fieldAttachment: string(whole),
		fieldCPUTimeErr: string(cpuTimeErr),
		fieldName:       s.config.Name,
		fieldWorkDir:    s.config.WorkDir,
		fieldTimeout:    strconv.FormatInt(int64(limits.Timeout), 10),
		fieldCPUTime:    strconv.FormatInt(int64(limits.CPUTime), 10),
		fieldOutput:     strconv.FormatInt(limits.Output, 10),
		fieldNetworked:  strconv.FormatBool(s.network != nil),
		fieldEnforced:   strings.Join(s.enforced, " "),
	}
	return rawReply(strings.Join(append(fields[:], s.env...), "\x00")), err
}

// learn undoes describeToClient. Without whole, the Sandbox is good only for one Cmd.
func (s *Sandbox) learn(description rawReply, whole bool) (err error) {
	fields, a := strings.Split(string(description), "\x00"), s.attached
	if len(fields) < fieldEnv {
		return errOtherVersion
	}
	number := func(field int) int64 {
		n, failure := strconv.ParseInt(fields[field], 10, 64)
		err = cmp.Or(err, failure)
		return n
	}
	s.env, s.enforced, a.networked = fields[fieldEnv:], strings.Fields(fields[fieldEnforced]), fields[fieldNetworked] == "true"
	s.config = Config{Name: fields[fieldName], WorkDir: fields[fieldWorkDir], Limits: Limits{
		Timeout: time.Duration(number(fieldTimeout)), CPUTime: time.Duration(number(fieldCPUTime)), Output: number(fieldOutput),
	}}
	if text := fields[fieldCPUTimeErr]; text != "" {
		var failure wireError
		err = cmp.Or(err, json.Unmarshal([]byte(text), &failure))
		s.cpuTimeErr = failure.revive()
	}
	if err != nil || !whole {
		return err
	}
	err = json.Unmarshal([]byte(fields[fieldAttachment]), a)
	if s.config = a.Config; a.Interpreter != "" {
		s.runtime = &resolvedRuntime{Executable: a.Interpreter}
	}
	return err
}

// Connect returns the running sandbox, for commands and files. They go straight
// to it, and a command ends if its caller does; see [Detached.StartJob]. Close
// only disconnects, and until then the IdleTimeout is held off. ctx bounds only
// the connecting. If the sandbox has ended, the error is [ErrClosed].
func (d *Detached) Connect(ctx context.Context) (*Sandbox, error) {
	return d.connect(ctx, opConnect, true)
}

// ConnectPassive is like Connect, but does not count as use, so the sandbox can
// expire while it is open.
func (d *Detached) ConnectPassive(ctx context.Context) (*Sandbox, error) {
	return d.connect(ctx, opConnectPassive, true)
}

func (d *Detached) connect(ctx context.Context, op string, whole bool) (*Sandbox, error) {
	conn, err := d.request(ctx, op, nil)
	if err != nil {
		return nil, err
	}
	var description rawReply
	files, err := receiveReply(ctx, conn, &description)
	if err == nil && len(files) != 2 {
		err = errOtherVersion
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	s := &Sandbox{}
	s.client, s.attached = launch.NewClient(files[0], files[1]), &attachment{detached: d}
	s.onClose(func() error {
		s.client.Close()
		conn.Close()
		return nil
	})
	if err := s.learn(description, whole); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Exec prepares a command in the detached sandbox that [Fetch] would find by
// reference. Start connects to it, and Wait disconnects.
func Exec(ctx context.Context, reference, name string, args ...string) *Cmd {
	open := func(ctx context.Context) (*Sandbox, error) {
		if s := connectUnread(ctx, reference); s != nil {
			return s, nil
		}
		d, err := Fetch(reference)
		if err != nil {
			return nil, err
		}
		return d.connect(ctx, opConnect, false)
	}
	return &Cmd{Args: append([]string{name}, args...), ctx: ctx, open: open}
}

// connectUnread connects without reading any record, where the ids and the
// locks leave no doubt about which sandbox is meant. Otherwise it returns nil.
func connectUnread(ctx context.Context, reference string) *Sandbox {
	root, err := record.OpenRoot()
	if err != nil || reference == "" {
		return nil
	}
	ids, byName := []string{reference}, !record.IsID(reference, record.IDLength)
	if byName {
		tag := record.NameTag(reference)
		ids, err = root.IDs()
		ids = slices.DeleteFunc(ids, func(id string) bool { return !strings.HasSuffix(id, tag) || !root.Dir(id).Live() })
	}
	if err != nil || len(ids) != 1 {
		return nil
	}
	s, err := (&Detached{dir: string(root.Dir(ids[0]))}).connect(ctx, opConnect, false)
	if err == nil && byName && s.config.Name != reference {
		_ = s.Close()
		return nil
	}
	return s
}

// watchDenials collects what the policy refuses until stop is called. For a
// client, the supervisor does so.
func (s *Sandbox) watchDenials(ctx context.Context) (stop func() []Denial) {
	if s.attached == nil || !s.attached.networked {
		return s.network.watchDenials()
	}
	// Without a supervisor the command cannot start either, which tells the caller.
	conn, err := s.attached.detached.request(ctx, opDenials, nil)
	if err != nil {
		return func() []Denial { return nil }
	}
	_, err = receiveReply(ctx, conn, nil)
	return func() (denials []Denial) {
		defer conn.Close()
		if err == nil && conn.Send(frame(opDenials, nil)) == nil {
			brief, cancel := context.WithTimeout(context.Background(), briefRequest)
			defer cancel()
			_, _ = receiveReply(brief, conn, &denials)
		}
		return denials
	}
}
