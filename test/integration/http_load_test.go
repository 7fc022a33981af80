//go:build linux

package integration

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// inBackground sends a request, and returns a function that waits for its reply.
func (s *apiServer) inBackground(route string, body any) func() apiReply {
	var reply apiReply
	done := make(chan error, 1)
	go func() {
		var err error
		reply, err = s.fetch(route, body)
		done <- err
	}()
	return func() apiReply {
		require.NoError(s.t, <-done)
		return reply
	}
}

func TestHTTPOverloadGets429(t *testing.T) {
	dir := t.TempDir()
	s := startServer(t, "-w", dir, "--max-active", "1", "--max-queue", "1", "--queue-timeout", "1m")
	box, _ := s.sandbox(nil)
	working := s.inBackground("POST /v1/run", script("until [ -e go ]; do sleep 0.01; done"))
	eventually(t, "the first to run", func() bool { return s.metric("nsbox_requests_active") == 1 })

	queued := s.inBackground("POST /v1/run", script("echo queued"))
	eventually(t, "the second to wait", func() bool { return s.metric("nsbox_requests_queued") == 1 })
	excess := s.call("POST /v1/run", script("touch ran"))
	writeText(t, dir+"/go", "")
	excess.fails(429, "busy", "queue is full")
	assert.Equal(t, "1", excess.header.Get("Retry-After"))
	working().ok()
	assert.Equal(t, "queued\n", queued().ok()["stdout"])
	assert.NoFileExists(t, dir+"/ran")

	hog := s.inBackground("POST "+box+"/exec", script("touch hogging; sleep 600"))
	eventually(t, "the hog to run", func() bool { _, err := os.Stat(dir + "/hogging"); return err == nil })
	s.call("DELETE "+box, nil).ok() // control passes a full gate
	assert.Contains(t, []any{"killed", "lost"}, hog().ok()["reason"])
}

func TestHTTPBoundsWaitsAndTokens(t *testing.T) {
	s := startServer(t, "--max-active", "1", "--queue-timeout", "100ms")
	box, token := s.sandbox(fields{"startCmd": "sleep", "startArgs": []string{"600"}})
	hog := s.inBackground("POST "+box+"/exec", script("sleep 600"))
	eventually(t, "the hog to run", func() bool { return s.metric("nsbox_requests_active") == 1 })
	s.call("POST /v1/run", script("true")).fails(429, "busy", "waited 100ms")

	holder := s.as(token)
	for range 32 {
		response, err := holder.open(t.Context(), "GET "+box+"/logs?follow=true", nil)
		require.NoError(t, err)
		require.Equal(t, http.StatusOK, response.StatusCode)
		defer response.Body.Close()
	}
	holder.call("GET "+box+"/logs", nil).fails(429, "busy", "32 requests")
	s.call("GET "+box+"/logs", nil).ok()
	holder.call("DELETE "+box, nil).ok()
	hog()
}

func TestHTTPDrainEndsWhatOverruns(t *testing.T) {
	s := startServer(t, "--drain-timeout", "200ms")
	box, _ := s.sandbox(fields{"startCmd": "sleep", "startArgs": []string{"600"}})
	marker := uniqueSleep()
	waiting := s.inBackground("POST "+box+"/wait", nil)
	following, err := s.open(t.Context(), "GET "+box+"/logs?follow=true", nil)
	require.NoError(t, err)
	defer following.Body.Close()
	running := s.inBackground("POST /v1/run", script("echo begun; sleep "+marker+"; true"))
	eventually(t, "the run to start", func() bool { return processesWith(marker) == 1 })
	s.stop()
	assert.Subset(t, running().ok(), fields{"reason": "killed", "stdout": "begun\n"})
	waiting().fails(503, "draining", "stopping")
	_, err = io.ReadAll(following.Body)
	require.ErrorIs(t, err, io.ErrUnexpectedEOF, "a cut log must not look complete")
	assert.Zero(t, processesWith(marker))
}

// No retries, so the balancer can hide no lost request and repeat none.
const haproxyConfig = `
defaults
  mode http
  retries 0
  timeout connect 30s
  timeout client 90s
  timeout server 90s
  timeout check 30s
listen nsbox
  bind fd@3
  balance roundrobin
  option httpchk GET /readyz
  http-response set-header X-Server %%s
  server a %s check inter 50ms fall 1
  server b %s check inter 50ms fall 1
`

func TestHTTPDrainBehindHAProxy(t *testing.T) {
	ledger := t.TempDir()
	flags := []string{"--listen", "127.0.0.1:0", "-w", ledger, "--drain-delay", "1s"}
	a, b := startServer(t, flags...), startServer(t, append(flags, "--drain-delay", "0")...)

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	socket, err := listener.(*net.TCPListener).File()
	require.NoError(t, err)
	config := fmt.Sprintf(haproxyConfig, strings.TrimPrefix(a.base, "http://"), strings.TrimPrefix(b.base, "http://"))
	haproxy := hostCommand(t, "/usr/sbin/haproxy", "-db", "-n", "256", "-f", writeText(t, filepath.Join(t.TempDir(), "haproxy.cfg"), config))
	haproxy.ExtraFiles = []*os.File{socket}
	require.NoError(t, haproxy.Start())
	defer func() { _, _ = haproxy.Process.Kill(), haproxy.Wait() }()
	require.NoError(t, socket.Close())
	require.NoError(t, listener.Close())
	front := b.with("", "")
	front.base = "http://" + listener.Addr().String()

	var sent, byA, byB atomic.Int64
	var enough atomic.Bool
	var clients sync.WaitGroup
	defer clients.Wait()
	defer enough.Store(true)
	for range 8 {
		clients.Go(func() {
			for !enough.Load() {
				id := fmt.Sprintln(sent.Add(1))
				reply, err := front.fetch("POST /v1/run", fields{"language": "sh", "code": "sleep 0.03; tee -a ledger", "stdin": id})
				if !assert.NoError(t, err) || !assert.Equal(t, http.StatusOK, reply.status, reply.raw) {
					return
				}
				assert.Equal(t, id, reply.json["stdout"])
				map[string]*atomic.Int64{"a": &byA, "b": &byB}[reply.header.Get("X-Server")].Add(1)
			}
		})
	}
	load := int64(scaled(30, 1000))
	eventually(t, "load on both", func() bool { return t.Failed() || min(byA.Load(), byB.Load()) >= load })

	// This one outlasts the listener.
	slow := a.inBackground("POST /v1/run", script("touch slow; until [ -e go ]; do sleep 0.01; done; echo finished"))
	eventually(t, "the slow run", func() bool { _, err := os.Stat(ledger + "/slow"); return err == nil })
	require.NoError(t, a.cmd.Process.Signal(syscall.SIGTERM))
	eventually(t, "a to stop listening", func() bool { _, err := a.fetch("GET /healthz", nil); return err != nil })
	writeText(t, ledger+"/go", "")
	assert.Equal(t, "finished\n", slow().ok()["stdout"])
	require.NoError(t, a.cmd.Wait())

	before := byB.Load()
	eventually(t, "load on b alone", func() bool { return t.Failed() || byB.Load() >= before+load })
	enough.Store(true)
	clients.Wait()

	runs := map[string]int{}
	for id := range strings.FieldsSeq(readText(t, ledger+"/ledger")) {
		runs[id]++
	}
	for id := int64(1); id <= sent.Load(); id++ {
		require.Equal(t, 1, runs[fmt.Sprint(id)], "runs of request %d", id)
	}
	t.Logf("%d requests: %d by a, %d by b", sent.Load(), byA.Load(), byB.Load())
}
