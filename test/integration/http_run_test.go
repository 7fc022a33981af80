//go:build linux

package integration

import (
	"bufio"
	"context"
	"encoding/base64"
	"encoding/json"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestHTTPRun(t *testing.T) {
	s := startServer(t, "--max-body", "1M", "--runtime", "python@system", "--preload", "decimal")
	run := func(request any) fields { return s.call("POST /v1/run", request).ok() }

	reply := run(fields{
		"command": []string{"./bin/tool", "a b"}, "cwd": "/tmp", "stdin": "in", "env": fields{"WHO": "$HOME"},
		"files": fields{
			"/tmp/bin/tool": fields{"executable": true, "base64": []byte("#!/bin/sh\ncat - /workspace/数据; echo \"$1 $WHO\" >&2; printf '\\377' >out; : >empty; exit 3")},
			"数据":            "+file",
		},
		"collect": []string{"/tmp/out", "/tmp/empty", "missing"},
	})
	assert.Subset(t, reply, fields{"reason": "exited", "exitCode": 3.0, "stdout": "in+file", "stderr": "a b $HOME\n", "files": fields{
		"/tmp/out": fields{"base64": "/w=="}, "/tmp/empty": fields{"base64": ""}, "missing": fields{"error": "open missing: no such file or directory"},
	}})
	assert.Contains(t, reply["enforced"], "seccomp")
	assert.Equal(t, "", run(script("ls -A /tmp /workspace | grep -v -e ^/ -e '^$'; true"))["stdout"], "a sandbox is never reused")

	assert.Subset(t, run(fields{"command": []string{"cat"}, "stdin": fields{"base64": "YQD/"}}), fields{"stdout": "a\x00\ufffd", "stdoutBase64": "YQD/"})
	assert.Equal(t, "['x']\n", run(fields{"language": "Python3", "code": "import sys; print(sys.argv[1:])", "args": []string{"x"}})["stdout"])
	assert.Equal(t, "42\n", run(fields{"language": "node", "code": "console.log(6 * 7)"})["stdout"])
	assert.Equal(t, "x\n", run(fields{"language": "bash", "code": "echo $1", "args": []string{"x"}})["stdout"])
	for language, code := range map[string]string{"python": "print(1)", "sh": "echo 1"} {
		assert.Equal(t, "1\n", run(fields{"language": language, "code": "\ufeff" + code})["stdout"], language)
	}
	assert.Equal(t, "hi\n", run("\ufeff{\"command\": [\"echo\", \"hi\"]}\r\n")["stdout"])

	assert.Subset(t, run(fields{"language": "sh", "code": "echo early; sleep 600", "timeout": "200ms"}), fields{"reason": "timeout", "exitCode": 124.0, "stdout": "early\n"})
	assert.Equal(t, "oom", run(fields{"language": "python", "code": "b'a' * (200 << 20)", "config": fields{"limits": fields{"mem": "64M"}}})["reason"])
	flood := run(fields{"command": []string{"yes"}})
	assert.Equal(t, "output_limit", flood["reason"])
	assert.Equal(t, 16<<20, len(flood["stdout"].(string)))
	large := run(fields{"language": "python", "code": `import sys; print('数"' * 300_000); sys.stderr.buffer.write(b"\xff\0" * 300_001)`})
	assert.True(t, large["stdout"] == strings.Repeat(`数"`, 300_000)+"\n" && large["stdoutBase64"] == nil)
	assert.True(t, large["stderr"] == strings.Repeat("\ufffd\x00", 300_001))
	assert.True(t, large["stderrBase64"] == base64.StdEncoding.EncodeToString([]byte(strings.Repeat("\xff\x00", 300_001))))
	sparse := run(fields{"command": []string{"truncate", "-s", "1T", "big"}, "collect": []string{"big"}})
	assert.Contains(t, sparse["files"].(fields)["big"].(fields)["error"], "limit")
	assert.Positive(t, s.metric("nsbox_pool_hits_total"))
}

func TestHTTPRefusesBadRequests(t *testing.T) {
	s := startServer(t, "--max-body", "1M")
	for body, message := range map[string]string{
		``:                                                  `give a "command"`,
		`{"command": "ls -l"}`:                              "command: expected a list",
		`{"command": []}`:                                   "names no program",
		`{"cmd": ["true"]}`:                                 `unknown field "cmd"; the fields are command,`,
		`{"command": ["true"]} {}`:                          "more after",
		`command=true`:                                      "not JSON",
		"{\"command\": [\"\xff\"]}":                         "not UTF-8",
		`{"code": "1"}`:                                     `"language"`,
		`{"language": "cobol", "code": "1"}`:                "python",
		`{"command": ["a\u0000"]}`:                          "NUL",
		`{"command": ["true"], "timeout": "soon"}`:          "timeout: ",
		`{"command": ["true"], "timeout": -5}`:              "timeout: ",
		`{"command": ["true"], "cwd": "nowhere"}`:           "cwd",
		`{"command": ["true"], "env": {"A=B": "c"}}`:        "env",
		`{"command": ["true"], "stdin": {"base64": "!"}}`:   "base64",
		`{"command": ["true"], "config": {"memory": "1G"}}`: "limits.mem",
		`{"config": ` + strings.Repeat("[", 100_000) + `]}`: "not JSON",
	} {
		s.call("POST /v1/run", body).fails(400, "invalid", message)
	}
	s.call("POST /v1/run", fields{"command": []string{"no-such-program"}}).fails(422, "command_not_found", "no-such-program")
	s.call("POST /v1/run", fields{"command": []string{"/etc/passwd"}}).fails(422, "not_executable", "/etc/passwd")
	assert.Contains(t, s.call("POST /v1/run", `{"env": {"A": 1}}`).raw, `"env: expected text, not number"`)
	s.call("GET /v1/run", nil).fails(405, "method_not_allowed", "POST")
	s.call("GET /v2", nil).fails(404, "not_found", "openapi.json")

	big := `{"command": ["true"], "stdin": "` + strings.Repeat("a", 8<<20) + `"}`
	s.call("POST /v1/run", big).fails(413, "too_large", "1048576")
	s.call("POST /v1/run", io.MultiReader(strings.NewReader(big))).fails(413, "too_large", "1048576")
}

func TestHTTPStreams(t *testing.T) {
	s := startServer(t)
	box, _ := s.sandbox(nil)
	request := script(`printf 'a\346\225'; until [ -e go ]; do sleep 0.01; done; printf '\260'; sleep 0.05; printf '\377' >&2; exit 2`)
	request["stream"] = true
	response, err := s.open(t.Context(), "POST "+box+"/exec", request)
	require.NoError(t, err)
	defer response.Body.Close()
	assert.Equal(t, "application/x-ndjson", response.Header.Get("Content-Type"))
	decoder := json.NewDecoder(response.Body)
	next := func() (event fields) {
		require.NoError(t, decoder.Decode(&event))
		return event
	}
	assert.Equal(t, fields{"type": "stdout", "text": "a"}, next(), "it arrives while the command runs")
	s.call("PUT "+box+"/files?path=go", "").ok()
	assert.Equal(t, fields{"type": "stdout", "text": "数"}, next())
	assert.Equal(t, fields{"type": "stderr", "text": "\ufffd", "base64": "/w=="}, next())
	assert.Equal(t, 2.0, next()["result"].(fields)["exitCode"])
	assert.False(t, decoder.More())

	s.call("POST /v1/run", fields{"command": []string{"nothing"}, "stream": true}).fails(422, "command_not_found", "nothing")
}

func TestHTTPDisconnectEndsTheRun(t *testing.T) {
	s := startServer(t, "--timeout", "unlimited")
	box, _ := s.sandbox(nil)
	for _, route := range []string{"POST /v1/run", "POST " + box + "/exec"} {
		for _, stream := range []bool{false, true} {
			marker := uniqueSleep()
			request := script("sleep " + marker + " & sleep " + marker)
			request["stream"] = stream
			ctx, hangUp := context.WithCancel(t.Context())
			go func() {
				if response, err := s.open(ctx, route, request); err == nil {
					_, _ = bufio.NewReader(response.Body).ReadByte()
					_ = response.Body.Close()
				}
			}()
			eventually(t, "the run to start", func() bool { return processesWith(marker) == 2 })
			hangUp()
			eventually(t, "the run to end", func() bool { return processesWith(marker) == 0 })
		}
	}
	assert.Equal(t, "spared", s.sh(box, "echo spared"))
}
