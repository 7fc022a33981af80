//go:build linux

package integration

import (
	"bytes"
	"crypto/rand"
	"io"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestHTTPSandboxLifecycle(t *testing.T) {
	s := startServer(t, "--max-sandboxes", "2")
	idler, _ := s.sandbox(nil)
	service, _ := s.sandbox(fields{"name": "job", "startCmd": "sh", "startArgs": []string{"-c", `trap 'echo bye >&2; exit 7' TERM; echo up; while :; do sleep 0.01; done`}})
	full := s.call("POST /v1/sandboxes", nil)
	full.fails(429, "busy", "2 sandboxes")
	assert.Equal(t, "1", full.header.Get("Retry-After"))

	assert.Len(t, s.call("GET /v1/sandboxes", nil).ok()["sandboxes"], 2)
	assert.Len(t, s.call("GET /v1/sandboxes?name=job", nil).ok()["sandboxes"], 1)
	assert.Contains(t, s.call("GET "+service, nil).ok(), "usage")
	assert.NotContains(t, s.call("GET "+service, nil).raw, s.state)
	s.call("GET /v1/sandboxes/job", nil).fails(404, "not_found", "job")
	s.call("GET "+service[:len(service)-1], nil).fails(404, "not_found", "no sandbox")

	eventually(t, "its log", func() bool { return s.call("GET "+service+"/logs", nil).raw == "up\n" })
	assert.Equal(t, "running", s.call("POST "+service+"/wait", fields{"timeout": 0.05}).ok()["state"])
	s.call("POST "+service+"/kill", fields{"signal": "SIGNOPE"}).fails(400, "invalid", "SIGNOPE")
	s.call("POST "+service+"/kill", fields{"signal": "term"}).ok()
	assert.Equal(t, "bye\n", s.call("GET "+service+"/logs?stream=stderr&follow=true", nil).raw)
	assert.Equal(t, 7.0, s.call("POST "+service+"/wait", nil).ok()["result"].(fields)["exitCode"])
	s.call("POST "+service+"/exec", script("true")).fails(409, "ended", "ended")
	s.call("POST "+service+"/python", fields{"code": "1"}).fails(409, "ended", "ended")

	third, _ := s.sandbox(nil)
	assert.Equal(t, "ended", s.call("POST "+third+"/kill", nil).ok()["state"])
	s.call("DELETE "+idler, nil).ok()
	s.call("GET "+idler, nil).fails(404, "not_found", "no sandbox")
	assert.Zero(t, s.metric("nsbox_sandboxes"))
}

func TestHTTPExecAndBackground(t *testing.T) {
	s := startServer(t)
	box, _ := s.sandbox(nil)
	s.sh(box, "echo kept >/tmp/note")
	assert.Equal(t, "timeout", s.call("POST "+box+"/exec", fields{"command": []string{"sleep", "600"}, "timeout": 0.1}).ok()["reason"])
	assert.Equal(t, "kept\n\n", s.call("POST "+box+"/exec", fields{"language": "python", "code": "print(open('note').read())", "cwd": "/tmp"}).ok()["stdout"])
	s.call("POST "+box+"/exec", fields{"command": []string{"true"}, "timeout": 31}).fails(403, "denied", "at most 30s")

	marker := uniqueSleep()
	started := s.call("POST "+box+"/exec", fields{"language": "sh", "code": "echo $A; sleep " + marker + "; true", "env": fields{"A": "b"}, "background": true, "timeout": "1h"})
	require.Equal(t, 202, started.status, started.raw)
	job := box + "/commands/" + started.json["id"].(string)
	eventually(t, "its log", func() bool { return s.call("GET "+job+"/logs", nil).raw == "b\n" && processesWith(marker) == 1 })
	assert.Equal(t, "running", s.call("POST "+job+"/wait", fields{"timeout": 0}).ok()["state"])
	assert.Len(t, s.call("GET "+box+"/commands", nil).ok()["commands"], 1)
	assert.Equal(t, "killed", s.call("POST "+job+"/kill", nil).ok()["result"].(fields)["reason"])
	assert.Zero(t, processesWith(marker))
	s.call("GET "+box+"/commands/none/logs", nil).fails(404, "not_found", "none")
	s.call("POST "+box+"/exec", fields{"command": []string{"nothing"}, "background": true}).fails(422, "command_not_found", "nothing")
}

func TestHTTPFiles(t *testing.T) {
	s := startServer(t, "--max-upload", "8M", "--tmp", "1M")
	box, _ := s.sandbox(nil)
	files := box + "/files"

	data := make([]byte, 3<<20)
	_, _ = rand.Read(data)
	odd := "?path=" + url.QueryEscape("new dir/数据 & \r\n.html")
	assert.Subset(t, s.call("PUT "+files+odd+"&mode=750", bytes.NewReader(data)).ok(), fields{"size": float64(len(data)), "mode": "750", "type": "file"})
	page := s.call("GET "+files+odd, nil)
	assert.True(t, page.raw == string(data))
	for name, value := range map[string]string{"Content-Type": "application/octet-stream", "Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"} {
		assert.Equal(t, value, page.header.Get(name))
	}
	assert.Equal(t, string(data[5:10]), s.with("Range", "bytes=5-9").call("GET "+files+odd, nil).raw)
	s.with("Range", "bytes=9000000-").call("GET "+files+odd, nil).fails(416, "invalid", "Range")

	s.call("PUT "+files+"?path=a.txt", "one\ntwo\n").ok()
	s.call("PUT "+files+"?path=a.txt&append=true", "three\ntwo\n").ok()
	assert.Equal(t, fields{"text": "two\nthree\n", "more": true, "truncated": false}, s.call("GET "+files+"/read?path=a.txt&offset=1&limit=2", nil).ok())
	s.call("POST "+files+"/edit", fields{"path": "a.txt", "old": "two", "new": "2"}).fails(400, "invalid", "2 times")
	s.call("POST "+files+"/edit", fields{"path": "a.txt", "old": "one"}).fails(400, "invalid", `"new"`)
	assert.Equal(t, fields{"replacements": 2.0}, s.call("POST "+files+"/edit", fields{"path": "a.txt", "old": "two", "new": "2", "replaceAll": true}).ok())
	assert.Equal(t, []any{fields{"path": "a.txt", "line": 3.0, "text": "three", "before": []any{"2"}, "after": []any{}}},
		s.call("POST "+files+"/search", fields{"pattern": "^THR", "ignoreCase": true, "glob": "*.txt", "before": 1}).ok()["matches"])
	s.call("POST "+files+"/search", fields{"pattern": "("}).fails(400, "invalid", "pattern")

	s.call("POST "+files+"/mkdir", fields{"path": "x/y"}).ok()
	assert.Len(t, s.call("GET "+files+"/list", nil).ok()["entries"], 3)
	assert.Equal(t, []any{}, s.call("GET "+files+"/list?path=x/y", nil).ok()["entries"])
	s.call("DELETE "+files+"?path=x", nil).fails(409, "conflict", "not empty")
	s.call("DELETE "+files+"?path=x&recursive=true", nil).ok()
	s.call("GET "+files+"/stat?path=x", nil).fails(404, "not_found", "x")
	s.call("DELETE "+files+"?path=x&recursive=true", nil).fails(404, "not_found", "x")

	host := writeText(t, filepath.Join(t.TempDir(), "host"), "private")
	s.sh(box, "mkfifo pipe; ln -s "+host+" link")
	s.call("GET "+files+"?path=link", nil).fails(404, "not_found", "link")
	s.call("GET "+files+"?path=../.."+host, nil).fails(404, "not_found", "host")
	s.call("GET "+files+"?path=pipe", nil).fails(400, "invalid", "regular")
	s.call("GET "+files+"?path=/tmp", nil).fails(400, "invalid", "directory")
	s.call("GET "+files, nil).fails(400, "invalid", "path is missing")
	s.call("GET "+files+"?file=a", nil).fails(400, "invalid", `unknown parameter "file"`)
	s.call("PUT "+files+"?path=/usr/x", "a").fails(403, "denied", "read-only")
	s.call("PUT "+files+"?path=/tmp/x", bytes.NewReader(data)).fails(507, "no_space", "space")
	s.call("PUT "+files+"?path=a.txt", strings.Repeat("a", 9<<20)).fails(413, "too_large", "limit")

	// An upload that fails on the way leaves what was there.
	s.call("PUT "+files+"?path=a.txt", io.MultiReader(strings.NewReader(strings.Repeat("a", 9<<20)))).fails(413, "too_large", "limit")
	assert.Equal(t, "one\n2\nthree\n2\n", s.call("GET "+files+"?path=a.txt", nil).raw)
	s.sh(box, "chmod 700 a.txt; ln -s a.txt alias")
	s.call("PUT "+files+"?path=alias", "through").ok()
	s.call("PUT "+files+"?path=a.txt&append=true", " it").ok()
	assert.Equal(t, "through it", s.sh(box, "cat a.txt"))
	assert.Equal(t, "700", s.call("PUT "+files+"?path=a.txt", "again").ok()["mode"])
	assert.Equal(t, "a.txt alias link pipe", s.sh(box, "rm -r new*; echo $(ls -A . /tmp | grep -v :)"))
}

func TestHTTPSurvivesARestart(t *testing.T) {
	s := startServer(t, "--listen", "127.0.0.1:0")
	kept, token := s.sandbox(nil)
	lost, _ := s.sandbox(nil)
	cell := func(s *apiServer, box, code string) fields {
		return s.call("POST "+box+"/python", fields{"code": code}).ok()
	}
	assert.Subset(t, cell(s, kept, "x = 6; print('set')"), fields{"stdout": "set\n", "value": nil, "error": nil, "images": []any{}, "count": 1.0})
	cell(s, lost, "x = 6")
	request := script("until [ -e go ]; do sleep 0.01; done; echo done")
	request["background"] = true
	job := kept + "/commands/" + s.call("POST "+kept+"/exec", request).ok()["id"].(string)
	s.sh(lost, "kill -9 -1; true")

	for _, end := range []func(*apiServer){(*apiServer).stop, (*apiServer).crash} {
		end(s)
		s = startServerIn(t, s.state, []string{"NSBOX_TOKEN=" + operatorToken}, "--listen", "127.0.0.1:0")
		assert.Equal(t, 2.0, s.metric("nsbox_sandboxes"))
		assert.Subset(t, cell(s.as(token), kept, "x * 7"), fields{"value": "42", "stateLost": false})
	}
	after := cell(s, lost, "x")
	assert.Equal(t, true, after["stateLost"])
	assert.Equal(t, "NameError", after["error"].(fields)["name"])
	s.sh(kept, "touch go")
	assert.Equal(t, "done\n", s.call("GET "+job+"/logs?follow=true", nil).raw)

	s.call("DELETE "+kept+"/python", nil).ok()
	assert.Subset(t, cell(s, kept, "'x' in dir()"), fields{"value": "False", "stateLost": false})

	other := startServerIn(t, s.state, nil, "--instance", "other")
	other.call("GET "+kept, nil).fails(404, "not_found", "no sandbox")
	other.as(token).call("GET "+kept, nil).fails(401, "unauthorized", "token")
}

func TestHTTPIdleSandboxesExpire(t *testing.T) {
	t.Parallel()
	s := startServer(t, "--idle-timeout", "1s", "--keep-ended", "1s")
	box, token := s.sandbox(nil)
	s.call("POST "+box+"/python", fields{"code": "import time; time.sleep(1.2)"}).ok()
	for range 4 { // cells alone count as use
		time.Sleep(300 * time.Millisecond)
		s.call("POST "+box+"/python", fields{"code": "1"}).ok()
	}
	assert.Equal(t, "idle", s.call("POST "+box+"/wait", nil).ok()["endedBy"])
	eventually(t, "its removal", func() bool {
		time.Sleep(50 * time.Millisecond)
		return s.as(token).call("GET "+box, nil).status != 200
	})
	s.as(token).call("GET "+box, nil).fails(401, "unauthorized", "gone")
}

func TestHTTPPrivateServerLeavesNothing(t *testing.T) {
	state := serverState(t)
	start := func() (*apiServer, string) {
		s := startServerIn(t, state, nil, "--private")
		marker := uniqueSleep()
		s.sandbox(fields{"startCmd": "sleep", "startArgs": []string{marker}})
		return s, marker
	}
	killed, orphan := start()
	s, marker := start()
	killed.crash()
	assert.Equal(t, 1, processesWith(orphan))

	// The next server to start clears up after the killed one, and after no other.
	startServerIn(t, state, nil, "--private")
	eventually(t, "the orphan's end", func() bool { return processesWith(orphan) == 0 })
	assert.Equal(t, 1, processesWith(marker))

	require.NoError(t, s.stdin.Close())
	require.NoError(t, s.cmd.Wait())
	assert.Zero(t, processesWith(marker))
	assert.Empty(t, readText(t, s.log))
	_, err := os.Stat(path.Dir(strings.TrimPrefix(s.ready.URL, "unix:")))
	assert.ErrorIs(t, err, os.ErrNotExist)
}
