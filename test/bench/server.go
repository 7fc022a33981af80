//go:build linux

package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

func init() {
	register(Suite{Name: "http", Run: benchHTTP})
	register(Suite{Name: "overload", Run: benchOverload})
}

const servedPool = 4

// A served is a private server, logging each request as one in production does.
type served struct {
	pid    int
	socket string
}

func (b *Bench) serve(flags ...string) (*served, error) {
	cmd := exec.Command(b.Binary("nsbox"), append([]string{
		"serve", "--private", "--log-level", "info", "--memory", "256M", "--cpu", "2", "--pool", strconv.Itoa(servedPool),
	}, flags...)...)
	log, errLog := os.CreateTemp(b.dir, "")
	lifeline, errIn := cmd.StdinPipe()
	stdout, errOut := cmd.StdoutPipe()
	if err := errors.Join(errLog, errIn, errOut); err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Env, cmd.Stderr = commandEnv(), log
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	b.Cleanup(func() { _, _ = lifeline.Close(), cmd.Wait() })
	var ready struct{ URL string }
	if err := json.NewDecoder(stdout).Decode(&ready); err != nil {
		cause, _ := os.ReadFile(log.Name())
		return nil, fmt.Errorf("nsbox serve: %s", cause)
	}
	return &served{cmd.Process.Pid, strings.TrimPrefix(ready.URL, "unix:")}, nil
}

// A keptConnection is the thinnest client, so that the figures are the server's.
type keptConnection struct {
	net.Conn
	reader *bufio.Reader
}

func (s *served) dial(b *Bench) (*keptConnection, error) {
	conn, err := net.Dial("unix", s.socket)
	if err != nil {
		return nil, err
	}
	b.Cleanup(func() { _ = conn.Close() })
	return &keptConnection{conn, bufio.NewReader(conn)}, nil
}

func (c *keptConnection) send(route, body string) (status int, reply []byte, err error) {
	if _, err := fmt.Fprintf(c, "%s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s", route, len(body), body); err != nil {
		return 0, nil, err
	}
	response, err := http.ReadResponse(c.reader, nil)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	reply, err = io.ReadAll(response.Body)
	return response.StatusCode, reply, err
}

// expect returns a function that sends a request, and looks for part in the reply.
func (c *keptConnection) expect(route, body, part string) func() error {
	return func() error {
		_, reply, err := c.send(route, body)
		if err == nil && !bytes.Contains(reply, []byte(part)) {
			err = fmt.Errorf("%s: %.300s", route, reply)
		}
		return err
	}
}

// settled waits until the pool has refilled and torn down, so that its work is
// not charged to the next case.
func (c *keptConnection) settled() error {
	idle := fmt.Sprintf("nsbox_pool_active 0\n# HELP nsbox_pool_ready\n# TYPE nsbox_pool_ready gauge\nnsbox_pool_ready %d\n", servedPool)
	check := c.expect("GET /metrics", "", idle)
	for deadline := time.Now().Add(time.Minute); check() != nil; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			return errors.New("the pool did not refill")
		}
	}
	return nil
}

const (
	runTrue   = `{"command": ["/bin/true"]}`
	succeeded = `"reason":"exited","exitCode":0`
)

func benchHTTP(b *Bench) error {
	s, err := b.serve()
	if err != nil {
		return err
	}
	c, err := s.dial(b)
	if err != nil {
		return err
	}
	var created struct{ ID string }
	_, reply, err := c.send("POST /v1/sandboxes", "")
	if err := errors.Join(err, json.Unmarshal(reply, &created)); err != nil {
		return err
	}
	box := "/v1/sandboxes/" + created.ID
	within := func(ratio float64) Target { return Target{Baseline: BubblewrapName, AtMost: ratio} }
	const tool = `{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "python", "arguments": {"code": "6 * 7"}}}`
	mcp, err := b.mcpCall(tool, "42")
	if err != nil {
		return err
	}
	err = b.Compare(Comparison{Title: "Over HTTP", Idle: true, Chart: true, Cases: []Case{
		{Name: "pooled /bin/true", Run: c.expect("POST /v1/run", runTrue, succeeded), After: c.settled, Target: within(0.33)},
		{Name: "exec /bin/true", Run: c.expect("POST "+box+"/exec", runTrue, succeeded)},
		{Name: "Python cell", Run: c.expect("POST "+box+"/python", `{"code": "6 * 7"}`, `"value":"42"`), Target: within(0.25)},
		{Name: "Python cell, MCP on stdio", Run: mcp},
		{Name: "empty request", Run: c.expect("GET /healthz", "", "ok")},
		Bubblewrap("/bin/true"),
	}})
	if err != nil {
		return err
	}
	return benchTransfer(b, c, box)
}

// mcpCall returns a function that sends one message to nsbox mcp.
func (b *Bench) mcpCall(message, part string) (func() error, error) {
	cmd := exec.Command(b.Binary("nsbox"), "mcp")
	stdin, errIn := cmd.StdinPipe()
	stdout, errOut := cmd.StdoutPipe()
	if err := errors.Join(errIn, errOut, cmd.Start()); err != nil {
		return nil, err
	}
	b.Cleanup(func() { _, _ = stdin.Close(), cmd.Wait() })
	reader := bufio.NewReader(stdout)
	exchange := func(message, part string) error {
		_, errWrite := fmt.Fprintln(stdin, message)
		line, err := reader.ReadString('\n')
		if err = errors.Join(errWrite, err); err == nil && !strings.Contains(line, part) {
			err = errors.New(line)
		}
		return err
	}
	const initialize = `{"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": {"protocolVersion": "2025-06-18", "capabilities": {}}}`
	return func() error { return exchange(message, part) }, exchange(initialize, "nsbox")
}

func benchTransfer(b *Bench, c *keptConnection, box string) error {
	const mebibytes = 64
	content := strings.Repeat("a", mebibytes<<20)
	rate := func(route, body string) func() (float64, error) {
		return func() (float64, error) {
			start := time.Now()
			_, errHead := fmt.Fprintf(c, "%s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n", route, len(body))
			_, errBody := io.WriteString(c, body)
			response, err := http.ReadResponse(c.reader, nil)
			if err := errors.Join(errHead, errBody, err); err != nil {
				return 0, err
			}
			defer response.Body.Close()
			if response.StatusCode != http.StatusOK {
				return 0, errors.New(response.Status)
			}
			_, err = io.CopyBuffer(struct{ io.Writer }{io.Discard}, response.Body, make([]byte, 1<<20))
			return mebibytes / time.Since(start).Seconds(), err
		}
	}
	upload := rate("PUT "+box+"/files?path=big", content)
	if _, err := upload(); err != nil {
		return err
	}
	return b.Compare(Comparison{Title: "Files over HTTP", Unit: "MiB/s", Rounds: 10, Cases: []Case{
		{Name: "upload", Measure: upload},
		{Name: "download", Measure: rate("GET "+box+"/files?path=big", "")},
	}})
}

// benchOverload offers ten times the rate that the server was just seen to sustain.
func benchOverload(b *Bench) error {
	const active, queue, overload = 16, 32, 10
	s, err := b.serve("--max-active", strconv.Itoa(active), "--max-queue", strconv.Itoa(queue))
	if err != nil {
		return err
	}
	connections := make([]*keptConnection, overload*(active+queue))
	for i := range connections {
		if connections[i], err = s.dial(b); err != nil {
			return err
		}
	}
	span := time.Duration(b.Scale(10_000)) * time.Millisecond
	full, err := s.offer(connections[:active], 0, span/2)
	if err != nil {
		return err
	}
	capacity := full.served
	pause := time.Duration(float64(len(connections)) / (overload * capacity) * float64(time.Second))
	first, errFirst := s.offer(connections, pause, span)
	second, errSecond := s.offer(connections, pause, span)
	if err := errors.Join(errFirst, errSecond); err != nil {
		return err
	}
	const firstHalf = "peak memory, first half"
	return b.Figures("Overload over HTTP, /bin/true",
		Figure{Name: "capacity", Value: capacity, Unit: "/s"},
		Figure{Name: "offered", Value: second.served + second.refused, Unit: "/s"},
		Figure{Name: "served", Value: second.served, Unit: "/s"},
		Figure{Name: "refused with 429", Value: second.refused, Unit: "/s"},
		Figure{Name: "peak memory, at capacity", Value: full.memory, Unit: "MiB"},
		Figure{Name: firstHalf, Value: first.memory, Unit: "MiB"},
		Figure{Name: "peak memory, second half", Value: second.memory, Unit: "MiB", Target: Target{Baseline: firstHalf, AtMost: 1.1}},
	)
}

type offered struct{ served, refused, memory float64 }

// offer has each connection send a run once in every pause. Any reply but a
// success or a 429 is an error.
func (s *served) offer(connections []*keptConnection, pause, span time.Duration) (result offered, err error) {
	var served, refused atomic.Int64
	var clients sync.WaitGroup
	failures := make([]error, len(connections))
	start := time.Now()
	for i, c := range connections {
		clients.Go(func() {
			for due := start.Add(pause * time.Duration(i) / time.Duration(len(connections))); time.Since(start) < span; due = due.Add(pause) {
				time.Sleep(time.Until(due))
				switch status, reply, err := c.send("POST /v1/run", runTrue); {
				case bytes.Contains(reply, []byte(succeeded)):
					served.Add(1)
				case status == http.StatusTooManyRequests:
					refused.Add(1)
				default:
					failures[i] = errors.Join(err, fmt.Errorf("status %d: %s", status, reply))
					return
				}
			}
		})
	}
	for time.Since(start) < span {
		var size, resident float64
		statm, _ := os.ReadFile(fmt.Sprintf("/proc/%d/statm", s.pid))
		if _, err := fmt.Sscan(string(statm), &size, &resident); err == nil {
			result.memory = max(result.memory, resident*float64(os.Getpagesize())/(1<<20))
		}
		time.Sleep(50 * time.Millisecond)
	}
	clients.Wait()
	seconds := time.Since(start).Seconds()
	result.served, result.refused = float64(served.Load())/seconds, float64(refused.Load())/seconds
	return result, errors.Join(failures...)
}
