//go:build !linux

package nsbox

import (
	"context"
	"errors"
	"fmt"
	"syscall"
)

type sandboxRecord struct {
	Status
	Key []byte
}

var errNoDetached = fmt.Errorf("detached sandboxes need Linux: %w", errors.ErrUnsupported)

// Start needs Linux.
func Start(context.Context, Config) (*Detached, error) { return nil, errNoDetached }

// StartWith needs Linux.
func StartWith(context.Context, Config, StartOptions) (*Detached, error) { return nil, errNoDetached }

// Exec needs Linux.
func Exec(ctx context.Context, _, _ string, _ ...string) *Cmd {
	return &Cmd{ctx: ctx, err: errNoDetached}
}

// Fetch needs Linux.
func Fetch(string) (*Detached, error) { return nil, errNoDetached }

// Query needs Linux.
func Query(string) ([]*Detached, error) { return nil, errNoDetached }

// Restore needs Linux.
func Restore(context.Context) ([]Restored, error) { return nil, errNoDetached }

func (*Detached) Status(context.Context) (Status, error)           { return Status{}, errNoDetached }
func (*Detached) Config() (Config, error)                          { return Config{}, errNoDetached }
func (*Detached) Wait(context.Context) (*Result, error)            { return nil, errNoDetached }
func (*Detached) Kill(context.Context) error                       { return errNoDetached }
func (*Detached) Signal(context.Context, syscall.Signal) error     { return errNoDetached }
func (*Detached) Remove(context.Context) error                     { return errNoDetached }
func (*Detached) Connect(context.Context) (*Sandbox, error)        { return nil, errNoDetached }
func (*Detached) ConnectPassive(context.Context) (*Sandbox, error) { return nil, errNoDetached }

func (*Detached) StartJob(context.Context, JobSpec) (Job, error)          { return Job{}, errNoDetached }
func (*Detached) Job(string) (Job, error)                                 { return Job{}, errNoDetached }
func (*Detached) Jobs() ([]Job, error)                                    { return nil, errNoDetached }
func (*Detached) WaitJob(context.Context, string) (*Result, error)        { return nil, errNoDetached }
func (*Detached) SignalJob(context.Context, string, syscall.Signal) error { return errNoDetached }
func (*Detached) Logs(context.Context, LogOptions) error                  { return errNoDetached }

func (*Detached) ReadLog(string, Stream, int64, int) ([]byte, int64, error) {
	return nil, 0, errNoDetached
}
