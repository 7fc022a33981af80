//go:build linux

package server

import (
	"context"
	"errors"
	"os"
	"sync"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/python"
)

// A kernel is the server's session with a sandbox's interpreter.
type kernel struct {
	// note is a file that names the interpreter, so that the next server can
	// tell whether it is still the same.
	note string

	mu      sync.Mutex
	session *python.Session
	noted   string
}

func (k *kernel) open(box *nsbox.Sandbox) *python.Session {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.session == nil {
		noted, _ := os.ReadFile(k.note)
		k.session, k.noted = python.Resume(box, string(noted)), string(noted)
	}
	return k.session
}

func (k *kernel) remember() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if state := k.session.State(); state != k.noted && os.WriteFile(k.note, []byte(state), 0o600) == nil {
		k.noted = state
	}
}

func (k *kernel) run(ctx context.Context, box *nsbox.Sandbox, cell python.Cell) (*python.Result, error) {
	defer k.remember()
	return k.open(box).Run(ctx, cell)
}

func (k *kernel) close() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.session != nil {
		_ = k.session.Close()
	}
}

type cellRequest struct {
	Code    *string `json:"code"`
	Timeout timeout `json:"timeout,omitempty"`
}

type cellReply struct {
	output
	Value     *string        `json:"value" jsonschema:"the repr of the last expression"`
	Images    []cellImage    `json:"images"`
	Error     *python.Error  `json:"error"`
	Count     int            `json:"count" jsonschema:"the cell's number in its interpreter, from 1"`
	StateLost bool           `json:"stateLost" jsonschema:"the variables of earlier cells are gone"`
	Truncated bool           `json:"truncated" jsonschema:"something was dropped at the output limit"`
	Wall      nsbox.Duration `json:"wallMs"`
}

type cellImage struct {
	MimeType string `json:"mimeType"`
	Base64   []byte `json:"base64"`
}

func (s *Server) python(c *call, box *nsbox.Sandbox, in cellRequest) (*cellReply, error) {
	if in.Code == nil {
		return nil, invalid(`give the cell's "code"`)
	}
	limit, err := s.timeoutFor(in.Timeout, box)
	if err != nil {
		return nil, err
	}
	result, err := c.sandbox.kernel.run(c.ctx, box, python.Cell{Code: *in.Code, Timeout: limit})
	if err != nil {
		return nil, afterStart(c.ctx, err)
	}
	reply := &cellReply{
		output: newOutput(result.Stdout, result.Stderr), Value: result.Value, Images: []cellImage{}, Error: result.Error,
		Count: result.Count, StateLost: result.StateLost, Truncated: result.Truncated, Wall: nsbox.Duration(result.Wall),
	}
	for _, png := range result.Images {
		reply.Images = append(reply.Images, cellImage{"image/png", png})
	}
	return reply, nil
}

// afterStart keeps an interrupted cell from looking like one that is safe to send again.
func afterStart(ctx context.Context, err error) error {
	if errors.Is(context.Cause(ctx), errDraining) {
		return internal("the cell was interrupted, because the server is stopping")
	}
	return err
}

func (s *Server) resetPython(c *call, box *nsbox.Sandbox, _ none) (none, error) {
	defer c.sandbox.kernel.remember()
	return none{}, c.sandbox.kernel.open(box).Reset(c.ctx)
}
