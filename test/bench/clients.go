//go:build linux

package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

func init() { register(Suite{Name: "clients", Run: benchClients}) }

// Each of these times one run for each line of input. Its arguments are the
// client's directory and the server's URL.
const (
	pythonClientProbe = `
import asyncio, sys, time
sys.path.insert(0, sys.argv[1] + "/python/src")
import nsbox

async def main():
    client = nsbox.%s(sys.argv[2])
    for _ in sys.stdin:
        start = time.perf_counter()
        (%sclient.run(["/bin/true"])).check()
        print((time.perf_counter() - start) * 1000, flush=True)
    %[2]sclient.close()

asyncio.run(main())`

	nodeClientProbe = `
import { createInterface } from "node:readline";
const { Client } = await import(process.argv[1] + "/node/src/index.js");
const client = new Client({ url: process.argv[2] });
for await (const _ of createInterface(process.stdin)) {
  const start = performance.now();
  if (!(await client.run(["/bin/true"])).ok) throw new Error("the run failed");
  console.log(String(performance.now() - start));
}`
)

func benchClients(b *Bench) error {
	root, err := exec.CommandContext(b.Context, "go", "list", "-m", "-f", "{{.Dir}}").Output()
	if err != nil {
		return fmt.Errorf("find the source tree: %w", err)
	}
	clients := filepath.Join(strings.TrimSpace(string(root)), "clients")
	url, err := b.privateServer()
	if err != nil {
		return err
	}
	bare, err := b.bareRequest(url)
	if err != nil {
		return err
	}
	// The pool refills between samples.
	rest := func() error { time.Sleep(10 * time.Millisecond); return nil }
	cases := []Case{{Name: "bytes on a kept socket", Measure: bare, Before: rest}}
	var added []Case
	for _, client := range []struct {
		name string
		args []string
	}{
		{"Python", []string{"python3", "-B", "-c", fmt.Sprintf(pythonClientProbe, "Client", "")}},
		{"Python, asyncio", []string{"python3", "-B", "-c", fmt.Sprintf(pythonClientProbe, "AsyncClient", "await ")}},
		{"Node", []string{"node", "--input-type=module", "-e", nodeClientProbe}},
	} {
		measure, err := b.lineProbe(append(client.args, clients, url)...)
		if err != nil {
			return err
		}
		rested := func() (float64, error) { _ = rest(); return bare() }
		cases = append(cases, Case{Name: client.name, Measure: measure, Before: rest})
		added = append(added, Case{Name: "added by " + client.name, Measure: difference(measure, rested), Before: rest, Target: Target{AtMost: 1}})
	}
	return b.Compare(Comparison{Title: "A pooled /bin/true through each client", Cases: append(cases, added...)})
}

// privateServer starts a server that ends with the suite, and returns its URL.
func (b *Bench) privateServer() (string, error) {
	cmd := exec.CommandContext(b.Context, b.Binary("nsbox"), "serve", "--private")
	cmd.Env, cmd.Stderr = commandEnv(), os.Stderr
	_, output, err := b.converse(cmd)
	if err != nil {
		return "", err
	}
	var ready struct{ URL string }
	err = json.NewDecoder(output).Decode(&ready)
	return ready.URL, err
}

// bareRequest returns a [Case.Measure] of a run with next to no client.
func (b *Bench) bareRequest(url string) (func() (float64, error), error) {
	const body = `{"command":["/bin/true"]}`
	request := fmt.Sprintf("POST /v1/run HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
	conn, err := net.Dial("unix", strings.TrimPrefix(url, "unix:"))
	if err != nil {
		return nil, err
	}
	b.Cleanup(func() { _ = conn.Close() })
	replies := bufio.NewReader(conn)
	return func() (float64, error) {
		start := time.Now()
		if _, err := io.WriteString(conn, request); err != nil {
			return 0, err
		}
		reply, err := http.ReadResponse(replies, nil)
		if err != nil {
			return 0, err
		}
		defer reply.Body.Close()
		if text, _ := io.ReadAll(reply.Body); reply.StatusCode != http.StatusOK {
			return 0, fmt.Errorf("%s: %s", reply.Status, text)
		}
		return Milliseconds(time.Since(start)), nil
	}, nil
}
