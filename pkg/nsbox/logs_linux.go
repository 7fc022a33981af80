package nsbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"time"

	"github.com/nsbox/nsbox/internal/logfile"
)

// The size of one log file. Offsets depend on these, so they are part of the
// version of the record.
const (
	mainLogSize = 8 << 20
	jobLogSize  = 1 << 20
)

// A logSet gives the log of each of a command's streams.
type logSet func(Stream) logfile.Log

func mainLog(dir, id string) logSet {
	return func(stream Stream) logfile.Log {
		return logfile.Log{Dir: dir, Prefix: string(stream) + "_" + id, Size: mainLogSize}
	}
}

func (d *Detached) jobLog(id string) logSet {
	dir := realPath(d.jobDir(id))
	return func(stream Stream) logfile.Log {
		return logfile.Log{Dir: dir, Prefix: string(stream), Size: jobLogSize}
	}
}

// A loggedCmd is a command that a supervisor runs.
type loggedCmd struct {
	*Cmd
	logs []*logfile.Writer

	// ended is closed once Result is set, and err if output was lost.
	ended chan struct{}
	err   error
}

func (c *loggedCmd) openLogs(logs logSet) error {
	stdout, err := logs(Stdout).Create()
	if err != nil {
		return err
	}
	stderr, err := logs(Stderr).Create()
	if err != nil {
		stdout.Discard()
		return err
	}
	c.Stdout, c.Stderr, c.logs = stdout, stderr, []*logfile.Writer{stdout, stderr}
	return nil
}

func (c *loggedCmd) closeLogs() {
	for _, log := range c.logs {
		if err := log.Close(); err != nil {
			c.err = fmt.Errorf("some output is missing from the logs: %w", err)
		}
	}
}

func (c *loggedCmd) start() error {
	if err := c.Start(); err != nil {
		for _, log := range c.logs {
			log.Discard()
		}
		return err
	}
	c.ended = make(chan struct{})
	go func() {
		defer close(c.ended)
		_ = c.Wait() // Result says it all, since logs never fail a write
		c.closeLogs()
	}()
	return nil
}

// openMainLogs prefers the project's directory, which an overlay leaves
// untouched. What a workload planted there must not keep the next from starting.
func (sv *supervisor) openMainLogs() error {
	config, r := sv.box.config, &sv.record
	if config.NoLog {
		return nil
	}
	if config.ProjectDir != "" && !config.Overlay {
		r.LogDir = filepath.Join(realPath(config.ProjectDir), "logs")
		err := sv.main.openLogs(mainLog(r.LogDir, r.ID))
		if err == nil {
			return nil
		}
		r.Error = "the logs are in the state directory, because those of the project cannot be used: " + err.Error()
	}
	r.LogDir = filepath.Join(realPath(sv.detached.dir), "logs")
	if err := sv.main.openLogs(mainLog(r.LogDir, r.ID)); err != nil {
		return &SetupError{Step: "create the logs", Err: err}
	}
	return nil
}

// logsOf returns nil if the command has none.
func (d *Detached) logsOf(job string) (logSet, error) {
	if job != "" {
		_, err := d.Job(job)
		return d.jobLog(job), err
	}
	r, err := d.load()
	if err != nil || r.LogDir == "" {
		return nil, err
	}
	return mainLog(r.LogDir, r.ID), nil
}

// ReadLog returns up to maxBytes, and at most 1 MiB, of a job's stream or, if
// job is empty, of the main command's. It starts at offset, which is 0 or an
// earlier call's next, and skips what has been rotated away. No data means that
// there is no more yet.
func (d *Detached) ReadLog(job string, stream Stream, offset int64, maxBytes int) (data []byte, next int64, err error) {
	if stream != Stdout && stream != Stderr || offset < 0 || maxBytes <= 0 {
		return nil, offset, invalid("log request", "give stdout or stderr, an offset from 0 and a size from 1")
	}
	logs, err := d.logsOf(job)
	if err != nil || logs == nil {
		return nil, offset, err
	}
	data = make([]byte, min(maxBytes, jobLogSize))
	n, next, err := logs(stream).Read(data, offset)
	return data[:n], next, err
}

// Logs copies what is kept of the main command's output, or of a job's.
func (d *Detached) Logs(ctx context.Context, options LogOptions) error {
	logs, err := d.logsOf(options.Job)
	if err != nil || logs == nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	ended := make(chan error, 1)
	if options.Follow {
		go func() { ended <- d.awaitCommand(ctx, options.Job) }()
	}
	stdout := logCursor{log: logs(Stdout), to: options.Stdout}
	stderr := logCursor{log: logs(Stderr), to: options.Stderr}
	const chunk, pause = 64 << 10, 25 * time.Millisecond
	buffer := make([]byte, chunk)
	for last := !options.Follow; ctx.Err() == nil; {
		// In turns, so that a flood on one does not hide the other.
		more, err := stdout.advance(buffer)
		moreErrors, otherErr := stderr.advance(buffer)
		switch {
		case err != nil || otherErr != nil:
			return errors.Join(err, otherErr)
		case more || moreErrors:
			continue
		case last:
			return nil
		}
		select {
		case err := <-ended:
			if last = true; err != nil && !errors.Is(err, ErrNotFound) {
				return err
			}
		case <-time.After(pause):
		}
	}
	return context.Cause(ctx)
}

func (d *Detached) awaitCommand(ctx context.Context, job string) (err error) {
	if job == "" {
		_, err = d.Wait(ctx)
	} else {
		_, err = d.WaitJob(ctx, job)
	}
	return err
}

type logCursor struct {
	log    logfile.Log
	to     io.Writer
	offset int64
}

// advance copies at most one buffer, and reports whether there was anything.
func (c *logCursor) advance(buffer []byte) (bool, error) {
	if c.to == nil {
		return false, nil
	}
	n, next, err := c.log.Read(buffer, c.offset)
	if c.offset = next; n > 0 {
		_, err = c.to.Write(buffer[:n])
	}
	return n > 0, err
}
