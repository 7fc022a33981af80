//go:build linux

package integration

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/runtimes"
	"github.com/nsbox/nsbox/test/testnet"
)

// A dialect says the same things in Python and in Node.
type dialect struct {
	language string
	codeFlag string
	indexEnv []string
	pin      string // between a package and its version

	manifestName, manifest string // the latter takes greeter's version
	install                string

	versionOf, variable, fetch, hog, serve, tamper string
}

var dialects = []dialect{{
	language: "python@system", codeFlag: "-c", pin: "==", install: "pip install -q ",
	indexEnv:     []string{"PIP_INDEX_URL=http://" + indexHost + "/simple", "PIP_TRUSTED_HOST=" + indexHost},
	manifestName: "requirements.txt", manifest: "\ufeff# pinned\r\ngreeter==%s\r\n",
	versionOf: "import %[1]s; print(%[1]s.version)",
	variable:  "import os; print(os.environ['GREETING'], os.environ.get('HOST_ONLY'))",
	fetch: "import sys, urllib.request\nfor host in sys.argv[1:]:\n try: print(urllib.request.urlopen('http://' + host).read().decode())\n" +
		" except OSError: print('refused')",
	hog: "b'x' * (300 << 20)",
	serve: "import socket; s = socket.create_server(('127.0.0.1', 19999)); print('up'); c, _ = s.accept(); c.sendall(b'hi'); c.close(); " +
		"import sys; sys.stdin.read()",
	tamper: "import greeter; open(greeter.__file__, 'a')",
}, {
	language: "node@system", codeFlag: "-e", pin: "@", install: "npm install --silent --no-audit ",
	indexEnv:     []string{"npm_config_registry=http://" + indexHost + "/npm/"},
	manifestName: "package.json", manifest: `{"dependencies": {"greeter": %q}, "scripts": {"prepare": "false"}}`,
	versionOf: "import('%[1]s').then(m => console.log(m.version === require('%[1]s').version && m.version))",
	variable:  "console.log(process.env.GREETING, process.env.HOST_ONLY ?? 'None')",
	fetch: "(async () => { for (const host of process.argv.slice(1)) " +
		"console.log(await fetch('http://' + host).then(r => r.text(), () => 'refused')) })()",
	hog:    "Buffer.alloc(300 << 20, 1)",
	serve:  "require('net').createServer(c => c.end('hi')).listen(19999, '127.0.0.1', () => console.log('up')); process.stdin.on('end', process.exit).resume()",
	tamper: "require('fs').appendFileSync(require.resolve('greeter'), '')",
}}

func (d dialect) args(code string, flags ...string) []string {
	args := []string{"--runtime", d.language}
	for _, entry := range d.indexEnv {
		args = append(args, "-e", entry)
	}
	return slices.Concat(args, flags, []string{"--", d.codeFlag, code})
}

func (d dialect) run(t *testing.T, code string, flags ...string) outcome {
	t.Helper()
	return cli(t, append([]string{"run"}, d.args(code, flags...)...)...)
}

func (d dialect) config() nsbox.Config {
	language, version, _ := strings.Cut(d.language, "@")
	return nsbox.Config{Runtime: nsbox.Runtime{Language: language, Version: version}, Env: d.indexEnv}
}

func (d dialect) project(t *testing.T, version string) string {
	t.Helper()
	return filepath.Dir(writeText(t, filepath.Join(t.TempDir(), d.manifestName), fmt.Sprintf(d.manifest, version)))
}

func eachDialect(t *testing.T, test func(*testing.T, dialect)) {
	t.Helper()
	for _, d := range dialects {
		t.Run(d.config().Runtime.Language, func(t *testing.T) {
			t.Setenv("NSBOX_STATE_DIR", t.TempDir())
			test(t, d)
		})
	}
}

func TestRuntimeLimitsVariablesAndNetwork(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	for _, host := range []string{"a.example.org", "b.example.org"} {
		world.ServeHTTP(t, host, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.Host) }))
	}
	t.Setenv("HOST_ONLY", "leaked")
	eachDialect(t, func(t *testing.T, d dialect) {
		assert.Equal(t, "hello None", d.run(t, d.variable, "-e", "GREETING=hello").ok(t))

		d.run(t, d.hog).ok(t)
		_, result := runResult(t, d.args(d.hog, "--memory", "128M")...)
		assert.Equal(t, nsbox.ReasonOOM, result.Reason)

		fetch := func(flags ...string) string {
			return cli(t, slices.Concat([]string{"run"}, d.args(d.fetch, flags...), []string{"a.example.org", "b.example.org"})...).ok(t)
		}
		assert.Equal(t, "a.example.org\nrefused", fetch("--allow", "a.example.org:80"))
		assert.Equal(t, "refused\nb.example.org", fetch("--allow-internet", "--block", "a.example.org"))

		server := cliCommand(t, append([]string{"run"}, d.args(d.serve, "--listen", "19999")...)...)
		stdin, err := server.StdinPipe()
		require.NoError(t, err)
		stdout, err := server.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, server.Start())
		_, err = stdout.Read(make([]byte, 3))
		require.NoError(t, err)
		conn, err := net.Dial("tcp", "127.0.0.1:19999")
		require.NoError(t, err)
		reply, err := io.ReadAll(conn)
		require.NoError(t, err)
		assert.Equal(t, "hi", string(reply))
		conn.Close()
		stdin.Close()
		require.NoError(t, server.Wait())
	})
}

func TestRuntimeVenv(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	index := servePackageIndex(t, world)
	eachDialect(t, func(t *testing.T, d dialect) {
		index.downloads.Store(0)
		version := fmt.Sprintf(d.versionOf, "greeter")
		one, two := d.project(t, "1.0.0"), d.project(t, "2.0.0")
		d.run(t, version, "-w", one, "--venv", "app").refused(t, "build the venv app", "--allow")

		// A builder that is killed leaves nothing that the next ones use.
		killed := cliCommand(t, append([]string{"run"}, d.args(version, "-w", one, "--venv", "app", "--allow", indexHost)...)...)
		started := make(chan struct{})
		index.stall.Store(new(func() { <-started; _ = killed.Process.Kill() }))
		require.NoError(t, killed.Start())
		close(started)
		require.ErrorContains(t, killed.Wait(), "killed")

		var runs sync.WaitGroup
		for range 3 {
			runs.Go(func() {
				assert.Equal(t, outcome{stdout: "1.0.0\n"}, d.run(t, version, "-w", one, "--venv", "app", "--allow", indexHost))
			})
		}
		runs.Wait()
		assert.EqualValues(t, 1, index.downloads.Load())

		assert.Equal(t, "2.0.0", d.run(t, version, "-w", two, "--venv", "app", "--allow", indexHost).ok(t))
		assert.Equal(t, "1.0.0", d.run(t, version, "-w", one, "--venv", "app").ok(t), "it is cached, and the other project's is apart")
		assert.Regexp(t, "(?i)read-only file system|permission denied", d.run(t, d.tamper, "-w", one, "--venv", "app").stderr)
		entries, err := os.ReadDir(one)
		require.NoError(t, err)
		assert.Len(t, entries, 1, "the workspace is left alone")

		t.Run("installs for itself", func(t *testing.T) {
			config := d.config()
			config.Runtime.Packages, config.Network.AllowList = []string{"greeter" + d.pin + "1.0.0"}, []string{indexHost}
			box := newBox(t, config)
			run := func(box *nsbox.Sandbox, name string) string {
				output, _ := box.Program(t.Context(), nsbox.Program{Code: fmt.Sprintf(d.versionOf, name)}).Output()
				return strings.TrimSpace(string(output))
			}
			assert.Equal(t, "1.0.0", shell(t, box, "greeter"))
			shell(t, box, d.install+"extra greeter"+d.pin+"2.0.0")
			assert.Equal(t, "1.0.0 2.0.0", run(box, "extra")+" "+run(box, "greeter"))
			require.NoError(t, box.Program(t.Context(), nsbox.Program{Code: d.tamper}).Run(), "its own copy is writable")
			assert.Contains(t, shell(t, box, "grep ' "+runtimes.SharedDir+" ' /proc/self/mounts"), " ro,")
			other := newBox(t, config)
			assert.Equal(t, " 1.0.0", run(other, "extra")+" "+run(other, "greeter"))
		})
	})
}

func TestRuntimeInADetachedSandbox(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	servePackageIndex(t, world)
	d := dialects[0]
	id := cli(t, "start", "--runtime", d.language, "--venv", "empty", "--allow", indexHost, "-e", d.indexEnv[0], "-e", d.indexEnv[1]).ok(t)
	defer cli(t, "rm", "-f", id)
	cli(t, "exec", id, "pip", "install", "extra").ok(t)
	assert.Equal(t, "1.0.0", cli(t, "exec", id, "extra").ok(t))

	detached, err := nsbox.Fetch(id)
	require.NoError(t, err)
	box, err := detached.Connect(t.Context())
	require.NoError(t, err)
	defer box.Close()
	output, err := box.Program(t.Context(), nsbox.Program{Code: fmt.Sprintf(d.versionOf, "extra")}).Output()
	require.NoError(t, err)
	assert.Equal(t, "1.0.0\n", string(output))
	require.NoError(t, box.Interpreter(t.Context(), "-V").Run())
}

func TestRuntimeInstallerIsConfined(t *testing.T) {
	t.Setenv("NSBOX_STATE_DIR", t.TempDir())
	project := t.TempDir()
	writeText(t, project+"/private.txt", "")
	writeText(t, project+"/vendor/greeter.tgz", string(makeNpmTarball(t, "greeter", "1.0.0")))
	box := newBox(t, nsbox.Config{
		ProjectDir: project, Env: []string{"TOKEN=hunter2", "NPM_CONFIG_PASSED=yes"},
		Runtime: nsbox.Runtime{Language: "node", Packages: []string{"./vendor/greeter.tgz"}},
	})
	seen := shell(t, box, "cat /node_modules/greeter/seen.txt")
	assert.True(t, strings.HasPrefix(seen, "sandbox\n"), seen)
	assert.Contains(t, seen, "NPM_CONFIG_PASSED=yes")
	assert.NotContains(t, seen, "hunter2")
	assert.NotContains(t, seen, "private.txt")
	assert.Equal(t, "1.0.0", shell(t, box, "npm install -g --silent ./vendor/greeter.tgz && /nsbox/venv/bin/greeter"))

	outside := writeText(t, t.TempDir()+"/secret", "")
	require.NoError(t, os.Symlink(outside, project+"/requirements.txt"))
	cli(t, "run", "-w", project, "--runtime", "python", "--venv", "v", "--", "-V").refused(t, "requirements.txt", "escapes")
}

func systemPythonVersion(t *testing.T) string {
	t.Helper()
	return cli(t, "run", "--runtime", "python@system", "--", "-c", "import sys; print('%d.%d' % sys.version_info[:2])").ok(t)
}

func TestRuntimeFromAConfigFile(t *testing.T) {
	if testnet.Enter(t) == nil {
		return
	}
	file := writeText(t, t.TempDir()+"/sandbox.json", `{"projectDir": "data", "runtime": {"language": "python", "venv": "test", "version": "`+
		systemPythonVersion(t)+`"}, "startArgs": ["-c", "print('Hello')"], "network": {"allowInternet": true, "allowListen": [19999]},
		"limits": {"cpu": 0.5, "mem": 0.2}}`)
	assert.Equal(t, "Hello", cli(t, "run", "-f", file).ok(t))
	assert.DirExists(t, filepath.Dir(file)+"/data")
}

func TestRuntimeShowsOnlyItsPrefix(t *testing.T) {
	system := systemPythonVersion(t)
	home := t.TempDir()
	require.NoError(t, os.Chmod(home, 0o700))
	prefix := home + "/.pyenv/versions/mine"
	writeText(t, home+"/.ssh/id", "")
	writeText(t, home+"/.pyenv/versions/other/file", "")
	writeText(t, prefix+"/lib/python3.99/os.py", "")
	require.NoError(t, os.Chmod(writeText(t, prefix+"/bin/python3.99", "#!/bin/sh\nfind "+home+" -type f | sort\n"), 0o755))
	require.NoError(t, os.Symlink("python3.99", prefix+"/bin/python3"))
	t.Setenv("HOME", home)
	t.Setenv("PYENV_ROOT", "")

	assert.Equal(t, prefix+"/bin/python3.99\n"+prefix+"/lib/python3.99/os.py", cli(t, "run", "--runtime", "python@3.99").ok(t))
	cli(t, "run", "--runtime", "python@3.98").refused(t, "3.98 is not installed", "3.99 ("+prefix, system)
	cli(t, "run", "--runtime", "python@3.99", "-w", home+"/.pyenv").refused(t, "3.99 is not installed")
	cli(t, "run", "--runtime", "cobol").refused(t, "node, python")
	cli(t, "run", "--venv", "v", "true").refused(t, "needs a language")
	cli(t, "run", "--runtime", "python", "--venv", "../v").refused(t, "not a name")
}

func TestRuntimeProgram(t *testing.T) {
	for _, d := range dialects {
		box := newBox(t, d.config())
		comment, show, file := "#", "import sys, helper; print(*sys.argv[1:])", "helper.py"
		if d.codeFlag == "-e" {
			comment, show, file = "//", "require('./helper'); console.log(...process.argv.slice(1))", "helper.js"
		}
		require.NoError(t, box.WriteFile(file, nil, 0o644))
		for _, padding := range []int{0, 1 << 20} {
			code := show + "\n" + comment + strings.Repeat("é", padding)
			output, err := box.Program(t.Context(), nsbox.Program{Code: code, Args: []string{"--version", "b"}}).CombinedOutput()
			require.NoError(t, err, "%s", output)
			assert.Equal(t, "--version b\n", string(output))
		}
		assert.Empty(t, shell(t, box, "ls -A /tmp"))
		require.NoError(t, box.Program(t.Context(), nsbox.Program{}).Run())
		require.ErrorIs(t, box.Program(t.Context(), nsbox.Program{Code: "1", File: "a"}).Run(), nsbox.ErrInvalid)
	}
	require.ErrorContains(t, newBox(t, nsbox.Config{}).Interpreter(t.Context()).Run(), "no runtime")
}

// The language is the one in docs/runtimes.md.
func TestRuntimeRegistered(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	t.Setenv("NSBOX_STATE_DIR", t.TempDir())
	world.ServeHTTP(t, indexHost, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, "package Answer; sub value { 42 } 1")
	}))
	nsbox.RegisterRuntime("perl", runtimes.Language{
		Command:  "perl",
		CodeArgs: func(code string) []string { return []string{"-e", code, "--"} },
		Setup: func(runtimes.Layout) runtimes.Setup {
			return runtimes.Setup{Env: []string{"PERL5LIB=" + runtimes.OwnDir + ":" + runtimes.SharedDir}}
		},
		Install: func(packages, _ []string) []string {
			const fetch = `HTTP::Tiny->new->mirror($_, s{.*/}{}r)->{success} or die "cannot fetch $_\n" for @ARGV`
			return append([]string{"perl", "-MHTTP::Tiny", "-e", fetch, "--"}, packages...)
		},
	})
	pool, err := nsbox.NewPool(context.WithoutCancel(t.Context()), nsbox.Config{
		Runtime: nsbox.Runtime{Language: "perl", Version: "5", Packages: []string{"http://" + indexHost + "/Answer.pm"}},
		Network: nsbox.Network{AllowList: []string{indexHost}},
	}, nsbox.PoolOptions{Size: 1, Warm: true})
	require.NoError(t, err)
	defer pool.Close()
	output, err := pool.Program(t.Context(), nsbox.Program{Code: "use Answer; print Answer::value(), @ARGV", Args: []string{"-x"}}).CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Equal(t, "42-x", string(output))
}
