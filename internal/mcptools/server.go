//go:build linux

// Package mcptools offers one sandbox to a model, as MCP tools.
package mcptools

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nsbox/nsbox/internal/version"
	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/python"
)

// maxText bounds a reply, in bytes, because all of it lands in a model's context.
const maxText = 32 << 10

// A Target is the sandbox that a tool acts on.
type Target struct {
	Box     *nsbox.Sandbox
	RunCell func(context.Context, python.Cell) (*python.Result, error)
}

// Options configure [NewServer].
type Options struct {
	// Config, if not nil, is the sandbox's, to describe to the model.
	Config *nsbox.Config

	// Timeout bounds a call if the sandbox has no bound. Zero means none.
	Timeout time.Duration

	// Use calls use with the sandbox of a call.
	Use func(ctx context.Context, request *mcp.CallToolRequest, use func(context.Context, Target) error) error
}

// NewServer returns a server with all the tools.
func NewServer(options Options) *mcp.Server {
	t := &toolbox{options, mcp.NewServer(
		&mcp.Implementation{Name: "nsbox", Version: version.String()},
		&mcp.ServerOptions{
			Instructions: instructions(options),
			// The list never changes, so no client need hold a stream open to hear of it.
			Capabilities: &mcp.ServerCapabilities{Tools: &mcp.ToolCapabilities{}},
		},
	)}
	t.addCommandTools()
	t.addFileTools()
	return t.server
}

type toolbox struct {
	Options
	server *mcp.Server
}

func add[In any](t *toolbox, tool *mcp.Tool, handle func(context.Context, Target, In) (*mcp.CallToolResult, error)) {
	mcp.AddTool(t.server, tool, func(ctx context.Context, request *mcp.CallToolRequest, in In) (result *mcp.CallToolResult, _ any, err error) {
		err = t.Use(ctx, request, func(ctx context.Context, target Target) (err error) {
			result, err = handle(ctx, target, in)
			return err
		})
		return result, nil, err
	})
}

func instructions(options Options) string {
	text := "These tools all act in one Linux sandbox, not on the user's machine. They share its files, which last from call to call. " +
		"You are an ordinary user without sudo: the working directory, the home directory and /tmp are writable."
	c := options.Config
	if c == nil {
		return text
	}
	workDir := cmp.Or(c.WorkDir, "/workspace")
	switch {
	case c.ProjectDir != "" && !c.Overlay:
		text += " " + workDir + " is a real directory of the user's, so what you change or delete there is changed for them."
	case c.ProjectDir != "":
		text += " " + workDir + " is a copy of a directory of the user's; your changes do not reach the original by themselves."
	}
	for _, volume := range c.Volumes {
		access := map[bool]string{true: "read-only", false: "writable, and real"}[volume.ReadOnly]
		text += fmt.Sprintf(" %s is the user's (%s).", cmp.Or(volume.Target, volume.Source), access)
	}
	switch n := c.Network; {
	case n.AllowInternet:
		text += " The internet is reachable."
	case len(n.AllowList) > 0:
		text += " The network is closed except for: " + strings.Join(n.AllowList, ", ") + "."
	default:
		text += " There is no internet access, so downloads and package installs fail."
	}
	return text
}

// limit returns the timeout of a call that asked for seconds, or for nothing.
func (t *toolbox) limit(box *nsbox.Sandbox, seconds float64) (time.Duration, error) {
	const year = 365 * 24 * 3600
	bound := cmp.Or(box.Config().Limits.Timeout, t.Timeout)
	asked := time.Duration(min(seconds, year) * float64(time.Second))
	switch {
	case seconds < 0:
		return 0, errors.New("timeout must not be negative; nothing ran")
	case bound > 0 && asked > bound:
		return 0, fmt.Errorf("nothing ran: timeout is in seconds, and at most %g here; for longer work use the shell tool with background=true", bound.Seconds())
	}
	return cmp.Or(asked, bound), nil
}

func textResult(text string) *mcp.CallToolResult {
	return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: strings.ToValidUTF8(text, "\ufffd")}}}
}

// clip keeps the start and the end, where a command's purpose and its error are.
func clip(text string, size int) string {
	if len(text) <= size {
		return text
	}
	head, tail := size/2, len(text)-size/2
	for range utf8.UTFMax - 1 {
		if !utf8.RuneStart(text[head]) {
			head--
		}
		if !utf8.RuneStart(text[tail]) {
			tail++
		}
	}
	return fmt.Sprintf("%s\n[%d bytes left out]\n%s", text[:head], tail-head, text[tail:])
}

// A report joins labelled parts, and leaves out the empty ones.
type report struct{ strings.Builder }

func (r *report) part(label, text string) {
	if text != "" {
		fmt.Fprintf(r, "%s:\n%s\n", label, strings.TrimSuffix(clip(text, maxText/2), "\n"))
	}
}
