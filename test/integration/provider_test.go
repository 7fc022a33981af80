//go:build linux

package integration

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/provider"
	"github.com/nsbox/nsbox/pkg/provider/gojaprovider"
	"github.com/nsbox/nsbox/pkg/provider/nsboxprovider"
	"github.com/nsbox/nsbox/pkg/provider/providertest"
	"github.com/nsbox/nsbox/test/testnet"
)

type providerMaker func(context.Context, nsboxprovider.Options) (*nsboxprovider.Provider, error)

func newProvider(t *testing.T, create providerMaker, options nsboxprovider.Options) *nsboxprovider.Provider {
	t.Helper()
	options.Pool.Size = 1
	p, err := create(t.Context(), options)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, p.Close()) })
	return p
}

func pythonProvider(t *testing.T, config nsbox.Config) *nsboxprovider.Provider {
	t.Helper()
	return newProvider(t, nsboxprovider.NewPython, nsboxprovider.Options{Config: config})
}

// verdictOf returns a program's value as JSON, or its failure as "kind: message".
func verdictOf(t *testing.T, p provider.Provider, req provider.Request) string {
	t.Helper()
	outcome, err := p.Exec(t.Context(), req)
	require.NoError(t, err)
	if !outcome.OK {
		return outcome.Err.Error()
	}
	return string(outcome.Value)
}

func TestProviderPythonConforms(t *testing.T) {
	providertest.Run(t, pythonProvider(t, nsbox.Config{}), providertest.Python())
}

func TestProviderNodeConforms(t *testing.T) {
	providertest.Run(t, newProvider(t, nsboxprovider.NewNode, nsboxprovider.Options{}), providertest.JavaScript())
}

func TestProviderMemoryClaimIsTheHosts(t *testing.T) {
	p := pythonProvider(t, nsbox.Config{})
	limit := provider.Budget{MaxMemory: 64 << 20}
	box, err := nsbox.New(t.Context(), nsbox.Config{Limits: nsbox.Limits{Memory: limit.MaxMemory}})
	require.Equal(t, err == nil, p.Supports(limit))
	if err != nil {
		return
	}
	require.NoError(t, box.Close())
	assert.Regexp(t, "^memory: ", verdictOf(t, p, provider.Request{Program: "b'x' * (100 << 20)", Budget: limit}))
	for _, tiny := range []int64{1, 1 << 20} {
		eventually(t, "a ready sandbox", func() bool { return p.Stats().Ready == 1 })
		assert.Regexp(t, "^memory: ", verdictOf(t, p, provider.Request{Program: "b'x' * (9 << 20)", Budget: provider.Budget{MaxMemory: tiny}}))
	}
}

func TestProviderSelection(t *testing.T) {
	registry, err := provider.NewRegistry(pythonProvider(t, nsbox.Config{}),
		newProvider(t, nsboxprovider.NewNode, nsboxprovider.Options{}), gojaprovider.New())
	require.NoError(t, err)
	for want, req := range map[string]provider.Request{
		"goja":         {Language: provider.JavaScript},
		"nsbox-node":   {Language: provider.JavaScript, Dir: t.TempDir()},
		"nsbox-python": {Language: provider.Python},
	} {
		req.Program, req.Egress = "6 * 7", provider.EgressDenied
		outcome, err := provider.Execute(t.Context(), registry, provider.LevelProcess, req)
		require.NoError(t, err)
		assert.Equal(t, want, outcome.Detail.Provider)
		assert.Equal(t, "42", string(outcome.Value))
	}
	_, err = registry.Select(provider.LevelMachine, provider.Request{})
	assert.ErrorIs(t, err, provider.ErrNoProvider)
}

func TestProviderEgressFollowsTheConfig(t *testing.T) {
	if testnet.Enter(t) == nil {
		return
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	port := listener.Addr().(*net.TCPAddr).Port
	connect := provider.Request{Args: port, Program: `import socket
try: reached = bool(socket.create_connection(("host.nsbox.internal", args)))
except OSError: reached = False
reached`}

	closed := pythonProvider(t, nsbox.Config{})
	assert.Equal(t, provider.EgressDenied, closed.EgressMode())
	assert.Equal(t, "false", verdictOf(t, closed, connect))
	named := pythonProvider(t, nsbox.Config{Network: nsbox.Network{AllowList: []string{fmt.Sprint("host.nsbox.internal:", port)}}})
	assert.Equal(t, provider.EgressProxy, named.EgressMode())
	assert.Equal(t, "true", verdictOf(t, named, connect))
	for _, network := range []nsbox.Network{{AllowInternet: true}, {AllowList: []string{":443"}}, {AllowList: []string{"203.0.113.0/24"}}} {
		assert.Equal(t, provider.EgressUnrestricted, pythonProvider(t, nsbox.Config{Network: network}).EgressMode())
	}
}

func TestProviderFailsAtStartUp(t *testing.T) {
	for _, create := range []providerMaker{nsboxprovider.NewPython, nsboxprovider.NewNode} {
		_, err := create(t.Context(), nsboxprovider.Options{Preload: []string{"no_such_module"}})
		assert.ErrorContains(t, err, "no_such_module")
	}
	_, err := nsboxprovider.NewPython(t.Context(), nsboxprovider.Options{Config: nsbox.Config{Env: []string{"PATH=/tmp"}}})
	assert.ErrorContains(t, err, "python3: command not found")
}

func TestProviderPreloadAndRuntime(t *testing.T) {
	p := newProvider(t, nsboxprovider.NewPython, nsboxprovider.Options{
		Preload: []string{"decimal"}, Config: nsbox.Config{Runtime: nsbox.Runtime{Language: "python", Version: "system"}},
	})
	assert.Equal(t, `[true,["-c"]]`, verdictOf(t, p, provider.Request{Program: "import sys\n'decimal' in sys.modules, sys.argv"}))
}

func TestProviderDirKeepsUnflushedFiles(t *testing.T) {
	dir := t.TempDir()
	writeText(t, filepath.Join(dir, "helper.py"), "log = open('log', 'w')")
	program := "import helper\nhelper.log.write('kept')"
	assert.Equal(t, "4", verdictOf(t, pythonProvider(t, nsbox.Config{}), provider.Request{Program: program, Dir: dir}))
	assert.Equal(t, "kept", readText(t, filepath.Join(dir, "log")))
}

func TestProviderConfigTimeoutStartsWithTheProgram(t *testing.T) {
	const timeout = 300 * time.Millisecond
	p := pythonProvider(t, nsbox.Config{Limits: nsbox.Limits{Timeout: timeout}})
	time.Sleep(timeout)
	assert.Equal(t, "deadline: ran for more than 300ms",
		verdictOf(t, p, provider.Request{Program: "while True: pass", Budget: provider.Budget{WallClock: time.Hour}}))
	assert.Zero(t, p.Stats().Misses, "the waiting runner was not timed out")
}

func TestProviderPythonPrograms(t *testing.T) {
	p := pythonProvider(t, nsbox.Config{})
	for program, want := range map[string]string{
		"def f(x):\n  return 1 / x\nf(0)": `(?s)^runtime: Traceback[^\n]*\n  File "<program>", line 3.*return 1 / x.*ZeroDivisionError`,
		"bytearray(1 << 60)":              "^memory: ",
		"import os\nos.abort()":           "^runtime: .*SIGABRT",
		"import os\nos.fork() > 0":        "^true$",
		"'x' * (17 << 20)":                "^bytes: ",
		"{1, 2}":                          "(?s)^runtime: .*not JSON serializable",

		"import subprocess\nsubprocess.Popen(['sleep', '600'], close_fds=False)\n1":                               "^1$",
		"import concurrent.futures as c\ndef f(x): return -x\nlist(c.ProcessPoolExecutor(2).map(f, [1]))":         `^\[-1\]$`,
		"import os, time\nos.write(3, b'not a message')\ntime.sleep(600)":                                         "^protocol: ",
		"import os, time\nos.write(3, b'\\xff\\xff\\xff\\xffV0000')\ntime.sleep(600)":                             "^bytes: ",
		"import os\nos.write(3, b'\\0\\0\\0\\x01V0000{')\nos._exit(0)":                                            "^runtime: .*not JSON",
		"import atexit, os, threading\natexit.register(os._exit, 3)\nthreading.Timer(.01, print).start()\n'done'": "^runtime: .*3",
	} {
		assert.Regexp(t, want, verdictOf(t, p, provider.Request{Program: program}), program)
	}
}

func TestProviderNodePrograms(t *testing.T) {
	p := newProvider(t, nsboxprovider.NewNode, nsboxprovider.Options{Config: nsbox.Config{Env: []string{"NODE_OPTIONS=--max-old-space-size=32"}}})
	for program, want := range map[string]string{
		"await new Promise(done => setTimeout(done, 1)); return 1":       "^1$",
		"(await import('node:path')).sep; return require('path').sep":    `^"/"$`,
		"setTimeout(() => { throw new Error('late') }); 1":               "^runtime: Error: late",
		"const all = []; for (;;) all.push(new Array(1e5).fill(all))":    "^memory: ",
		"require('fs').writeSync(3, 'not a message'); setInterval(Date)": "^protocol: ",
	} {
		assert.Regexp(t, want, verdictOf(t, p, provider.Request{Program: program}), program)
	}
	outcome, err := p.Exec(t.Context(), provider.Request{Program: "console.log('x'.repeat(1 << 20)); throw 1"})
	require.NoError(t, err)
	assert.Equal(t, 1<<20+1, len(outcome.Detail.Stdout), "a failure loses no output")
}

func TestProviderCallsFromThreadsOverlap(t *testing.T) {
	const threads = 8
	var arrived sync.WaitGroup
	arrived.Add(threads)
	meet := func(_ context.Context, argument json.RawMessage) (any, error) {
		arrived.Done()
		arrived.Wait()
		return argument, nil
	}
	assert.Equal(t, "[0,1,2,3,4,5,6,7]", verdictOf(t, pythonProvider(t, nsbox.Config{}), provider.Request{
		Program:   "import concurrent.futures as c\nlist(c.ThreadPoolExecutor(args).map(lambda n: host.call('meet', n), range(args)))",
		Args:      threads,
		Functions: map[string]provider.Func{"meet": meet},
	}))
}

func TestProviderCloseEndsARunningProgram(t *testing.T) {
	p := pythonProvider(t, nsbox.Config{})
	shut := func(context.Context, json.RawMessage) (any, error) { return nil, p.Close() }
	_, err := p.Exec(t.Context(), provider.Request{Program: "host.call('shut')", Functions: map[string]provider.Func{"shut": shut}})
	assert.ErrorIs(t, err, nsbox.ErrClosed)
}

func TestProviderLeaksNoDescriptor(t *testing.T) {
	sockets := func() int {
		links, err := filepath.Glob("/proc/self/fd/*")
		require.NoError(t, err)
		count := 0
		for _, link := range links {
			if target, _ := os.Readlink(link); strings.HasPrefix(target, "socket:") {
				count++
			}
		}
		return count
	}
	before := sockets()
	p := pythonProvider(t, nsbox.Config{})
	assert.Equal(t, "1", verdictOf(t, p, provider.Request{Program: "1"}))
	assert.Greater(t, sockets(), before)
	require.NoError(t, p.Close())
	eventually(t, "every socket to close", func() bool { return sockets() <= before })
}
