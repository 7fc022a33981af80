//go:build linux

package integration

import (
	"bufio"
	"context"
	"io"
	"maps"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type toolClient struct {
	*mcp.ClientSession
	t *testing.T
}

func connectMCP(t *testing.T, transport mcp.Transport) toolClient {
	t.Helper()
	session, err := mcp.NewClient(&mcp.Implementation{Name: "test", Version: "1"}, nil).Connect(t.Context(), transport, nil)
	require.NoError(t, err)
	t.Cleanup(func() { _ = session.Close() })
	return toolClient{session, t}
}

func (c toolClient) result(name string, arguments fields) *mcp.CallToolResult {
	c.t.Helper()
	result, err := c.CallTool(c.t.Context(), &mcp.CallToolParams{Name: name, Arguments: arguments})
	require.NoError(c.t, err)
	return result
}

// text returns the reply's text, after "failed: " if it is marked as an error.
func (c toolClient) text(name string, arguments fields) (text string) {
	c.t.Helper()
	result := c.result(name, arguments)
	if result.IsError {
		text = "failed: "
	}
	for _, content := range result.Content {
		text += content.(*mcp.TextContent).Text
	}
	return text
}

func (s *apiServer) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	maps.Copy(request.Header, s.header)
	return s.client.Transport.RoundTrip(request)
}

func (s *apiServer) mcp(path string) toolClient {
	return connectMCP(s.t, &mcp.StreamableClientTransport{Endpoint: s.base + path, HTTPClient: &http.Client{Transport: s}})
}

func TestMCPTools(t *testing.T) {
	dir := t.TempDir()
	c := connectMCP(t, &mcp.CommandTransport{Command: cliCommand(t, "mcp", "-w", dir)})

	assert.Equal(t, "failed: exit code: 3\nstdout:\nout\nstderr:\nerr\n", c.text("shell", fields{"command": "[[ a ]] && echo out; echo err >&2; exit 3"}))
	assert.Equal(t, "failed: exit code: 124 (reached the time limit)\n", c.text("shell", fields{"command": "sleep 600", "timeout": 0.1}))
	assert.Contains(t, c.text("shell", fields{"command": "true", "timeout": 5000}), "failed: nothing ran: timeout is in seconds, and at most 30")
	long := c.text("shell", fields{"command": "seq 200000"})
	assert.Less(t, len(long), 20_000)
	assert.Regexp(t, `(?s)stdout:\n1\n2\n.*bytes left out.*\n200000\n$`, long)

	c.text("write_file", fields{"path": "src/a.py", "content": "one\ntwo\n"})
	c.text("write_file", fields{"path": "src/a.py", "content": "two\n", "append": true})
	assert.Contains(t, c.text("edit_file", fields{"path": "src/a.py", "old": "two", "new": "2"}), "failed: ")
	c.text("edit_file", fields{"path": "src/a.py", "old": "one", "new": "1"})
	assert.Equal(t, "1\ntwo\ntwo\n", readText(t, dir+"/src/a.py"))
	assert.Equal(t, "two\n[The file goes on. Continue with offset=2.]", c.text("read_file", fields{"path": "src/a.py", "offset": 1, "limit": 1}))
	assert.Equal(t, "src/\n", c.text("list_files", fields{}))
	assert.Equal(t, "src/a.py (10)\n", c.text("list_files", fields{"glob": "*.py"}))
	assert.Equal(t, "src/a.py:1:1\n", c.text("search_files", fields{"pattern": `\d`}))
	assert.Contains(t, c.text("read_file", fields{"path": "/bin/sh"}), "binary")
	assert.Contains(t, c.text("delete_file", fields{"path": "src"}), "not empty")
	c.text("delete_file", fields{"path": "src", "recursive": true})
	assert.NoDirExists(t, dir+"/src")

	assert.Equal(t, "The code ran, and printed nothing.\n", c.text("python", fields{"code": "x = 6"}))
	assert.Equal(t, "value:\n42\n", c.text("python", fields{"code": "x * 7"}))
	plot := c.result("python", fields{"code": "import matplotlib.pyplot as plt; plt.plot([x]); plt.savefig('plot.png')"})
	require.Len(t, plot.Content, 2)
	assert.Equal(t, "\x89PNG", string(plot.Content[1].(*mcp.ImageContent).Data[:4]))
	assert.Equal(t, readText(t, dir+"/plot.png"), string(c.result("read_file", fields{"path": "plot.png"}).Content[0].(*mcp.ImageContent).Data))
	assert.Contains(t, c.text("python", fields{"code": "import os; os._exit(1)"}), "failed: The interpreter was restarted")

	marker := uniqueSleep()
	background := fields{"command": "echo begun; sleep " + marker + "; true", "background": true}
	started := c.text("shell", background)
	eventually(t, "the job", func() bool { return processesWith(marker) == 1 })
	assert.Equal(t, "begun\n", c.text("read_file", fields{"path": regexp.MustCompile(`/tmp/\S+\.log`).FindString(started)}))
	_, stop, _ := strings.Cut(started, "run: ")
	assert.Equal(t, "exit code: 0\n", c.text("shell", fields{"command": stop}))
	eventually(t, "the job's end", func() bool { return processesWith(marker) == 0 })

	c.text("shell", background)
	eventually(t, "the job", func() bool { return processesWith(marker) == 1 })
	require.NoError(t, c.Close())
	assert.Zero(t, processesWith(marker))
}

func TestMCPOnAnExistingSandbox(t *testing.T) {
	id := cli(t, "start").ok(t)
	defer cli(t, "rm", "-f", id)
	for _, step := range [][2]string{{"x = 42; x", "value:\n42\n"}, {"x", "value:\n42\n"}} {
		c := connectMCP(t, &mcp.CommandTransport{Command: cliCommand(t, "mcp", "--sandbox", id)})
		assert.Equal(t, step[1], c.text("python", fields{"code": step[0]}))
		require.NoError(t, c.Close())
	}
	cli(t, "mcp", "--sandbox", id, "--allow-internet").refused(t, "--allow-internet")
}

func TestMCPOverHTTP(t *testing.T) {
	s := startServer(t, "--listen", "127.0.0.1:0")
	first, second := s.mcp("/mcp"), s.mcp("/mcp")
	first.text("python", fields{"code": "x = 42; open('mine', 'w').close()"})
	assert.Equal(t, "value:\n42\n", first.text("python", fields{"code": "x"}))
	assert.Equal(t, "[Nothing was found.]", second.text("list_files", fields{}), "each session has its own sandbox")
	assert.Equal(t, 2.0, s.metric("nsbox_sandboxes"))
	require.NoError(t, first.Close())
	eventually(t, "the session's sandbox to end", func() bool { return s.metric("nsbox_sandboxes") == 1 })

	box, token := s.sandbox(nil)
	s.call("POST "+box+"/python", fields{"code": "y = 7"}).ok()
	bound := s.as(token).mcp(box + "/mcp")
	assert.Equal(t, "value:\n7\n", bound.text("python", fields{"code": "y"}))

	s.call("POST "+box+"/mcp", ` [{"jsonrpc": "2.0", "id": 1, "method": "ping"}]`).fails(400, "invalid", "batch")

	for _, c := range []toolClient{second, bound} {
		marker := uniqueSleep()
		ctx, cancel := context.WithCancel(t.Context())
		go func() {
			_, _ = c.CallTool(ctx, &mcp.CallToolParams{Name: "shell", Arguments: fields{"command": "sleep " + marker}})
		}()
		eventually(t, "the call to start", func() bool { return processesWith(marker) == 1 })
		cancel()
		eventually(t, "the call to end", func() bool { return processesWith(marker) == 0 })
	}
	s.stop() // an open session does not hold up the drain
}

func TestMCPOutlivesBadLines(t *testing.T) {
	cmd := cliCommand(t, "mcp")
	in, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	replies := bufio.NewReader(out)
	const ping = `{"jsonrpc": "2.0", "id": 7, "method": "ping"}`
	for _, step := range [][2]string{
		{"{broken", "-32700"},
		{`{"a": 1}`, "-32600"},
		{"[" + ping + "]", "-32600"},
		{strings.Repeat("x", 33<<20), "above the limit of 32 MiB"},
		{"\n" + ping + " \r", `"id":7,"result"`},
	} {
		_, err := io.WriteString(in, step[0]+"\n")
		require.NoError(t, err)
		reply, err := replies.ReadString('\n')
		require.NoError(t, err)
		assert.Contains(t, reply, step[1])
	}
	require.NoError(t, in.Close())
	assert.NoError(t, cmd.Wait())
}

func TestMCPCancellationPassesAFullServer(t *testing.T) {
	s := startServer(t, "--listen", "127.0.0.1:0", "--max-active", "1", "--timeout", "10m")
	session := s.mcp("/mcp")
	raw := s.with("Mcp-Session-Id", session.ID()).with("Accept", "application/json, text/event-stream").with("Content-Type", "application/json")
	post := func(message fields) int {
		message["jsonrpc"] = "2.0"
		response, err := raw.open(t.Context(), "POST /mcp", message)
		if err != nil {
			return 0
		}
		defer response.Body.Close()
		_, _ = io.Copy(io.Discard, response.Body)
		return response.StatusCode
	}
	marker := uniqueSleep()
	call := func(id int, command string) fields {
		return fields{"id": id, "method": "tools/call", "params": fields{"name": "shell", "arguments": fields{"command": command}}}
	}
	ended := make(chan int, 2)
	go func() { ended <- post(call(100, "sleep "+marker)) }()
	eventually(t, "the call to start", func() bool { return processesWith(marker) == 1 })
	go func() { ended <- post(call(101, "true")) }()
	eventually(t, "a second call to wait", func() bool { return s.metric("nsbox_requests_queued") == 1 })
	assert.Equal(t, http.StatusAccepted, post(fields{"method": "notifications/cancelled", "params": fields{"requestId": 100}}))
	assert.Equal(t, []int{http.StatusOK, http.StatusOK}, []int{<-ended, <-ended})
	eventually(t, "the call to end", func() bool { return processesWith(marker) == 0 })
}
