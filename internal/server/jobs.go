//go:build linux

package server

import (
	"context"
	"syscall"
	"time"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// A jobStatus describes a background command.
type jobStatus struct {
	ID      string        `json:"id"`
	Command []string      `json:"command"`
	State   string        `json:"state" jsonschema:"running or ended"`
	Started time.Time     `json:"started"`
	Result  *nsbox.Result `json:"result,omitempty"`
}

func jobStatusOf(j nsbox.Job) jobStatus {
	return jobStatus{j.ID, j.Command, stateOf(j.State), j.Started, j.Result}
}

// startJob leaves the server's default timeout out, since no request waits for a job.
func (p *program) startJob(c *call, box *nsbox.Sandbox) (jobStatus, error) {
	const longestArgument = 127 << 10
	switch {
	case p.Stream || p.Collect != nil:
		return jobStatus{}, invalid(`"background" goes without "stream" and "collect"; read the command's logs and files later`)
	case p.Code != nil && len(*p.Code) > longestArgument:
		return jobStatus{}, invalid("code: in the background it is limited to 127 KiB; send it in files, and run that")
	}
	limit, err := p.Timeout.within(box.Config().Limits.Timeout)
	if err != nil {
		return jobStatus{}, err
	}
	cmd, err := p.prepare(c.ctx, box)
	if err != nil {
		return jobStatus{}, err
	}
	spec := nsbox.JobSpec{Args: cmd.Args, Env: cmd.Env, Dir: cmd.Dir, Timeout: limit}
	if p.Stdin != nil {
		spec.Stdin = p.Stdin.Base64
	}
	job, err := c.sandbox.StartJob(c.ctx, spec)
	return jobStatusOf(job), err
}

type jobList struct {
	Commands []jobStatus `json:"commands"`
}

func (s *Server) listJobs(c *call, _ none) (jobList, error) {
	jobs, err := c.sandbox.Jobs()
	list := jobList{[]jobStatus{}}
	for _, job := range jobs {
		list.Commands = append(list.Commands, jobStatusOf(job))
	}
	return list, err
}

func (s *Server) getJob(c *call, _ none) (jobStatus, error) {
	job, err := c.sandbox.Job(c.request.PathValue("command"))
	return jobStatusOf(job), err
}

func (s *Server) waitJob(c *call, in waitRequest) (jobStatus, error) {
	err := in.await(c.ctx, func(ctx context.Context) (*nsbox.Result, error) {
		return c.sandbox.WaitJob(ctx, c.request.PathValue("command"))
	})
	if err != nil {
		return jobStatus{}, err
	}
	return s.getJob(c, none{})
}

func (s *Server) killJob(c *call, in killRequest) (jobStatus, error) {
	signal, err := in.signal()
	if err == nil {
		err = c.sandbox.SignalJob(c.ctx, c.request.PathValue("command"), signal)
	}
	switch {
	case err != nil:
		return jobStatus{}, err
	case signal == syscall.SIGKILL:
		return s.waitJob(c, waitRequest{})
	}
	return s.getJob(c, none{})
}
