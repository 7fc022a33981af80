package nsbox

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"syscall"

	"github.com/nsbox/nsbox/internal/launch"
	"github.com/nsbox/nsbox/internal/reexec"
	"github.com/nsbox/nsbox/pkg/image"
	"github.com/nsbox/nsbox/pkg/snapshot"
)

// A connection to a supervisor carries one request and its reply. Each is
// "VERSION WORD JSON", with any descriptors attached. The word of a request is
// an operation, and that of a reply is "ok" or "error".
const protocolVersion = "1"

// The operations, which [supervisor.handle] serves.
const (
	opStart          = "start"           // the order, from the starter alone
	opConnect        = "connect"         // init's sockets; it counts as use until the client hangs up
	opConnectPassive = "connect-passive" // the same, without counting
	opUsage          = "usage"           // of the whole sandbox
	opSignal         = "signal"          // to the main command or a job
	opWait           = "wait"            // for a job, or with no reply for the supervisor's exit
	opDenials        = "denials"         // watched from the reply on; a second message gets them in a second reply
	opStartJob       = "start-job"       // from a JobSpec
)

const (
	replyOK     = "ok"
	replyFailed = "error"
)

// A rawReply is sent as it is, in place of JSON.
type rawReply []byte

func frame(word string, body []byte) []byte {
	return append([]byte(protocolVersion+" "+word+" "), body...)
}

func unframe(data []byte) (word string, body []byte, err error) {
	parts := bytes.SplitN(data, []byte(" "), 3)
	if len(parts) != 3 || string(parts[0]) != protocolVersion {
		return "", nil, errOtherVersion
	}
	return string(parts[1]), parts[2], nil
}

var errOtherVersion = fmt.Errorf("%w; use the nsbox that started the sandbox, or remove it with rm -f", reexec.ErrVersion)

// request makes one, and leaves its reply on the connection.
func (d *Detached) request(ctx context.Context, op string, arguments any) (*launch.Conn, error) {
	var body []byte
	var err error
	if arguments != nil {
		if body, err = json.Marshal(arguments); err != nil {
			return nil, err
		}
	}
	conn, err := launch.Dial(ctx, d.dir)
	if err != nil {
		return nil, publicError(err)
	}
	if err := conn.Send(frame(op, body)); err != nil {
		conn.Close()
		return nil, publicError(err)
	}
	return conn, nil
}

// ask makes a request of the supervisor, fills reply unless it is nil, and
// returns the files that came with it. With no supervisor, it gives [ErrClosed].
func (d *Detached) ask(ctx context.Context, op string, arguments, reply any) ([]*os.File, error) {
	conn, err := d.request(ctx, op, arguments)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return receiveReply(ctx, conn, reply)
}

func receiveReply(ctx context.Context, conn *launch.Conn, reply any) ([]*os.File, error) {
	data, files, err := conn.Receive(ctx)
	if err != nil {
		return nil, publicError(err)
	}
	word, body, err := unframe(data)
	switch raw, isRaw := reply.(*rawReply); {
	case err != nil:
	case word != replyOK:
		var failure wireError
		if err = json.Unmarshal(body, &failure); err == nil {
			err = failure.revive()
		}
	case isRaw:
		*raw = body
	case reply != nil:
		err = json.Unmarshal(body, reply)
	}
	if err != nil {
		for _, file := range files {
			_ = file.Close()
		}
		return nil, err
	}
	return files, nil
}

// sendReply answers with err if that is not nil. A client that left needs no answer.
func sendReply(conn *launch.Conn, reply any, files []*os.File, err error) {
	body, isRaw := reply.(rawReply)
	if err == nil && !isRaw {
		body, err = json.Marshal(reply)
	}
	if err == nil {
		err = conn.Send(frame(replyOK, body), files...)
	}
	if err != nil {
		body, _ = json.Marshal(flatten(publicError(err)))
		_ = conn.Send(frame(replyFailed, body))
	}
}

// sentinels are the errors that errors.Is still finds after they have crossed.
func sentinels() []error {
	return []error{
		ErrInvalid, ErrClosed, ErrBusy, ErrNotFound,
		errors.ErrUnsupported, fs.ErrNotExist, fs.ErrPermission, fs.ErrExist,
		image.ErrNotFound, snapshot.ErrNotFound,
	}
}

// A wireError is an error on its way from a supervisor.
type wireError struct {
	Text  string
	Kinds []string // the texts of the sentinels that it wraps
	Errno syscall.Errno

	// With either of these, the rest describes its Err.
	Setup *struct{ Step, Path, Fix string }
	Exec  *struct{ Name, Detail string }
}

func flatten(err error) *wireError {
	w := &wireError{}
	if exec, ok := errors.AsType[*ExecError](err); ok {
		w.Exec, err = &struct{ Name, Detail string }{exec.Name, exec.Detail}, exec.Err
	} else if setup, ok := errors.AsType[*SetupError](err); ok && setup.Error() == err.Error() {
		w.Setup, err = &struct{ Step, Path, Fix string }{setup.Step, setup.Path, setup.Fix}, setup.Err
	}
	w.Text = err.Error()
	w.Errno, _ = errors.AsType[syscall.Errno](err)
	for _, sentinel := range sentinels() {
		if errors.Is(err, sentinel) {
			w.Kinds = append(w.Kinds, sentinel.Error())
		}
	}
	return w
}

func (w *wireError) revive() error {
	err := &revivedError{text: w.Text}
	err.causes = slices.DeleteFunc(sentinels(), func(sentinel error) bool { return !slices.Contains(w.Kinds, sentinel.Error()) })
	if w.Errno != 0 {
		err.causes = append(err.causes, w.Errno)
	}
	switch {
	case w.Exec != nil:
		return &ExecError{Name: w.Exec.Name, Err: err, Detail: w.Exec.Detail}
	case w.Setup != nil:
		return &SetupError{Step: w.Setup.Step, Path: w.Setup.Path, Err: err, Fix: w.Setup.Fix}
	}
	return err
}

type revivedError struct {
	text   string
	causes []error
}

func (e *revivedError) Error() string   { return e.text }
func (e *revivedError) Unwrap() []error { return e.causes }
