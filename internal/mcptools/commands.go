//go:build linux

package mcptools

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/python"
)

// maxImages bounds a cell's figures, each of which costs a model much context.
const maxImages = 10

func (t *toolbox) addCommandTools() {
	add(t, &mcp.Tool{
		Name: "shell",
		Description: "Run a shell command in the sandbox (bash, or sh if there is no bash) and return its exit code, stdout and stderr. " +
			"Each call is a new shell: files last, but cd and exported variables do not. " +
			"There is no terminal and no input, so a command must not prompt. At the timeout it is killed with all that it started. " +
			"For a server or a long job, set background. Long output loses its middle; redirect it to a file to keep it all.",
	}, t.shell)
	add(t, &mcp.Tool{
		Name: "python",
		Description: "Run Python code in the sandbox's one lasting interpreter, like a notebook cell: variables and imports stay for later calls. " +
			"Returns what was printed, the value of the last expression, a traceback if it failed, and each matplotlib figure as an image. " +
			"At the timeout the code is interrupted and the variables are kept; the reply says so if they were ever lost. " +
			"This is plain Python: %magics, !commands and input() do not work.",
	}, t.python)
}

type shellInput struct {
	Command    string  `json:"command" jsonschema:"The shell command. It may have several lines."`
	Cwd        string  `json:"cwd,omitempty" jsonschema:"The directory to run in. Default: the working directory."`
	Timeout    float64 `json:"timeout,omitempty" jsonschema:"The time limit in seconds, not milliseconds. Default: the longest allowed."`
	Background bool    `json:"background,omitempty" jsonschema:"Return at once and leave the command running, with no time limit. The reply names its log file and says how to stop it."`
}

func (t *toolbox) shell(ctx context.Context, target Target, in shellInput) (*mcp.CallToolResult, error) {
	box, shell := target.Box, "bash"
	if _, err := box.Stat("/bin/bash"); err != nil {
		shell = "sh"
	}
	if in.Background {
		return startInBackground(ctx, box, shell, in)
	}
	limit, err := t.limit(box, in.Timeout)
	if err != nil {
		return nil, err
	}
	var stdout, stderr bytes.Buffer
	cmd := box.Command(ctx, shell, "-c", in.Command)
	cmd.Dir, cmd.Timeout, cmd.Stdout, cmd.Stderr = in.Cwd, limit, &stdout, &stderr
	cmd.MaxOutput = cmp.Or(max(box.Config().Limits.Output, 0), nsbox.DefaultOutput)
	if err := cmd.Run(); cmd.Result == nil {
		return nil, err
	}
	var r report
	fmt.Fprintf(&r, "exit code: %d", cmd.Result.ExitCode)
	if cmd.Result.Reason != nsbox.ReasonExited {
		fmt.Fprintf(&r, " (%s)", cmd.Result)
	}
	r.WriteString("\n")
	r.part("stdout", stdout.String())
	r.part("stderr", stderr.String())
	var refused []string
	for _, denial := range cmd.Result.Denied {
		refused = append(refused, denial.Target)
	}
	r.part("refused by the sandbox's policy, which only the user can change", strings.Join(refused, "\n"))
	result := textResult(r.String())
	result.IsError = !cmd.Result.Success()
	return result, nil
}

// startInBackground leaves a log and a process group, which the other tools can read and end.
func startInBackground(ctx context.Context, box *nsbox.Sandbox, shell string, in shellInput) (*mcp.CallToolResult, error) {
	if in.Timeout != 0 {
		return nil, errors.New("nothing ran: give background or timeout, not both")
	}
	const script = `("$0" -c "$1"; echo "[exit code: $?]") >"$2" 2>&1 </dev/null & echo $$`
	log := "/tmp/background-" + strings.ToLower(rand.Text()[:6]) + ".log"
	if err := box.WriteFile(log, nil, 0o644); err != nil {
		return nil, err
	}
	cmd := box.Command(ctx, shell, "-c", script, shell, in.Command, log)
	cmd.Dir = in.Cwd
	group, err := cmd.Output()
	if err != nil {
		return nil, err
	}
	return textResult(fmt.Sprintf("Started in the background. Its output goes to %s, whose last line will be its exit code.\nTo stop it, run: kill -TERM -%.20s\n",
		log, bytes.TrimSpace(group))), nil
}

type pythonInput struct {
	Code    string  `json:"code" jsonschema:"The Python source, without Markdown fences."`
	Timeout float64 `json:"timeout,omitempty" jsonschema:"The time limit in seconds, not milliseconds. Default: the longest allowed."`
}

func (t *toolbox) python(ctx context.Context, target Target, in pythonInput) (*mcp.CallToolResult, error) {
	limit, err := t.limit(target.Box, in.Timeout)
	if err != nil {
		return nil, err
	}
	cell, err := target.RunCell(ctx, python.Cell{Code: in.Code, Timeout: limit})
	if err != nil {
		return nil, err
	}
	var r report
	if cell.StateLost {
		r.WriteString("The interpreter was restarted: the variables and imports of earlier calls are gone. Files are kept.\n")
	}
	r.part("stdout", string(cell.Stdout))
	r.part("stderr", string(cell.Stderr))
	if cell.Value != nil {
		r.part("value", *cell.Value)
	}
	if cell.Error != nil {
		r.part("error", cell.Error.Traceback)
	}
	if cell.Truncated {
		r.WriteString("Some output was dropped at the output limit.\n")
	}
	shown := cell.Images[:min(len(cell.Images), maxImages)]
	if len(shown) > 0 {
		fmt.Fprintf(&r, "images: %d attached, of %d\n", len(shown), len(cell.Images))
	}
	result := textResult(cmp.Or(r.String(), "The code ran, and printed nothing.\n"))
	for _, png := range shown {
		result.Content = append(result.Content, &mcp.ImageContent{MIMEType: "image/png", Data: png})
	}
	result.IsError = cell.Error != nil
	return result, nil
}
