//go:build linux

package integration

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/internal/record"
	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/runtimes"
	"github.com/nsbox/nsbox/test/testnet"
)

func TestDetachedLifeThroughTheCLI(t *testing.T) {
	state := ownRecords(t)
	id := detach(t, "--name", "chat", "--memory", "128M", "-e", "GREETING=hello")
	marker := uniqueSleep()
	execScript(t, "chat", "echo kept >/tmp/note; sleep "+marker+" &").ok(t)
	assert.Equal(t, "kept hello", execScript(t, id[:6], "echo $(cat /tmp/note) $GREETING").ok(t))
	eventually(t, "the background process", func() bool { return processesWith(marker) == 1 })

	status := statusByCLI(t, id)
	assert.Equal(t, nsbox.StateRunning, status.State)
	assert.EqualValues(t, 128<<20, status.Limits.Memory)
	assert.Contains(t, status.Enforced, "memory")
	assert.Equal(t, 1, status.Usage.Pids)
	assert.Regexp(t, id+` +chat +running`, cli(t, "ps").ok(t))
	assert.Regexp(t, `limits: +memory 128M`, cli(t, "status", id).ok(t))
	assert.NotContains(t, allTextIn(t, state), "hello", "variables are stored only for a restart")
	require.NoError(t, filepath.WalkDir(state, func(path string, entry fs.DirEntry, _ error) error {
		info, err := entry.Info()
		assert.True(t, entry.Type() == fs.ModeSocket || info.Mode().Perm()&0o077 == 0, path)
		return err
	}))

	cli(t, "rm", id).refused(t, "still running", "rm -f")
	assert.Equal(t, nsbox.ExitTimeout, cli(t, "wait", "--timeout", "10ms", id).code)
	cli(t, "kill", "chat").ok(t)
	assert.Zero(t, processesWith(marker))
	assert.Equal(t, 137, cli(t, "wait", id).code)
	assert.Equal(t, nsbox.ReasonKilled, statusByCLI(t, id).Result.Reason)
	execScript(t, id, "true").refused(t, "not running", "killed")
	assert.Equal(t, "[]", cli(t, "ps", "--json").ok(t))
	assert.Equal(t, id, cli(t, "ps", "-aq", "--name", "chat").ok(t))
	cli(t, "rm", id).ok(t)
	cli(t, "status", id).refused(t, "not found")
	assert.Empty(t, allTextIn(t, state))
}

func TestDetachedEndsWithItsCommand(t *testing.T) {
	ownRecords(t)
	marker := uniqueSleep()
	id := detach(t, "sh", "-c", "sleep "+marker+" & exit 3")
	assert.Equal(t, 3, cli(t, "wait", id).code)
	assert.Zero(t, processesWith(marker))

	id = detach(t, "--memory", "32M", "sh", "-c", "head -c 100M /dev/zero | tail")
	assert.Contains(t, cli(t, "wait", "--json", id).stdout, `"reason":"oom"`)

	project := t.TempDir()
	id = detach(t, "-w", project, "sh", "-c", "trap 'exit 7' USR1; echo ready >ready; while :; do sleep 0.01; done")
	awaitText(t, project+"/ready", "ready\n")
	cli(t, "kill", "-s", "nope", id).refused(t, "no such signal")
	cli(t, "kill", "-s", "usr1", id).ok(t)
	assert.Equal(t, 7, cli(t, "wait", id).code)
}

func TestFailedStartLeavesNothing(t *testing.T) {
	state, project := ownRecords(t), t.TempDir()
	assert.Equal(t, nsbox.ExitNotFound, cli(t, "start", "-w", project, "no-such-program").code)
	cli(t, "start", "--name", "a\x1b[2J").refused(t, "printable")
	cli(t, "start", "echo", "\xff").refused(t, "UTF-8")

	_, err := nsbox.Start(t.Context(), nsbox.Config{ProjectDir: "/no/such"})
	var setup *nsbox.SetupError
	require.ErrorAs(t, err, &setup)
	assert.Equal(t, "/no/such", setup.Path)
	assert.ErrorIs(t, err, syscall.ENOENT)
	_, err = nsbox.Start(t.Context(), nsbox.Config{Volumes: []nsbox.Volume{{Source: "/", Target: "/host"}}})
	assert.ErrorIs(t, err, nsbox.ErrInvalid)
	marker := uniqueSleep()
	for delay := time.Duration(0); ; delay += time.Millisecond {
		ctx, cancel := context.WithTimeout(t.Context(), delay)
		d, err := nsbox.Start(ctx, nsbox.Config{StartCmd: "sleep", StartArgs: []string{marker}})
		if cancel(); err == nil {
			cli(t, "rm", "-f", d.ID()).ok(t)
			break
		}
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.Zero(t, processesWith(marker))
	}

	left, _ := filepath.Glob(state + "/sandboxes/*")
	logs, _ := filepath.Glob(project + "/logs/*")
	assert.Empty(t, append(left, logs...))
}

func TestFetchTakesAnIDAPrefixOrAName(t *testing.T) {
	ownRecords(t)
	start := func(name string) *nsbox.Detached {
		d, err := nsbox.StartWith(t.Context(), nsbox.Config{Name: name}, nsbox.StartOptions{Labels: map[string]string{"for": name}})
		require.NoError(t, err)
		return d
	}
	fetch := func(reference string) *nsbox.Detached {
		d, err := nsbox.Fetch(reference)
		require.NoError(t, err)
		return d
	}
	first, second, other := start("twin"), start("twin"), start("名 ../x")
	assert.Equal(t, other.ID(), fetch("名 ../x").ID())
	assert.Equal(t, other.Key(), fetch(other.ID()[:10]).Key())
	assert.Equal(t, map[string]string{"for": "twin"}, fetch(first.ID()).Labels())
	assert.Len(t, first.Key(), 32)
	assert.NotEqual(t, first.Key(), second.Key())
	assert.NotContains(t, cli(t, "status", "--json", first.ID()).ok(t), "key")
	twins, err := nsbox.Query("twin")
	require.NoError(t, err)
	require.Len(t, twins, 2)
	assert.Equal(t, first.ID(), twins[0].ID())

	_, err = nsbox.Fetch("twin")
	assert.ErrorIs(t, err, nsbox.ErrAmbiguous)
	assert.ErrorIs(t, nsbox.Exec(t.Context(), "twin", "true").Run(), nsbox.ErrAmbiguous)
	for i := 0; ; i++ { // a name that only shares its tag with one in use
		if name := strconv.Itoa(i) + "x"; record.NameTag(name) == record.NameTag(other.Name()) {
			assert.ErrorIs(t, nsbox.Exec(t.Context(), name, "true").Run(), nsbox.ErrNotFound)
			break
		}
	}
	require.NoError(t, second.Kill(t.Context()))
	assert.Equal(t, first.ID(), fetch("twin").ID(), "the live one")
	require.NoError(t, first.Kill(t.Context()))
	assert.Equal(t, second.ID(), fetch("twin").ID(), "the newest")
	for _, reference := range []string{"", "..", "../sandboxes/" + first.ID(), "Twin"} {
		_, err = nsbox.Fetch(reference)
		assert.ErrorIs(t, err, nsbox.ErrNotFound, reference)
	}
	_, err = first.Connect(t.Context())
	assert.ErrorIs(t, err, nsbox.ErrClosed)
}

func TestExecGivesEachCommandItsOwnSettings(t *testing.T) {
	ownRecords(t)
	id := detach(t)
	t.Setenv("PASSED", "$HOME")
	assert.Equal(t, "/tmp $x $HOME", execScript(t, id, `echo $PWD $A $PASSED`, "--workdir", "/tmp", "-e", "A=$x", "-e", "PASSED").ok(t))
	assert.Equal(t, "/workspace", execScript(t, id, `echo $PWD $A $PASSED`).ok(t))
	assert.Equal(t, "/tmp", cli(t, "exec", id, "--workdir", "/tmp", "--", "pwd").ok(t))
	piped := cliCommand(t, "exec", id, "tr", "a-z", "A-Z")
	piped.Stdin = strings.NewReader("input")
	assert.Equal(t, "INPUT", finish(t, piped).ok(t))
	assert.Equal(t, "30 100", func() string {
		_, screen := startOnTerminal(t, cliCommand(t, "exec", id, "stty", "size"))
		screen.expect("\n")
		return strings.TrimSpace(screen.seen.String())
	}())
	assert.Equal(t, nsbox.ExitNotFound, cli(t, "exec", id, "no-such-program").code)
	assert.Len(t, execScript(t, id, "yes", "--max-output", "1K").stdout, 1024)

	bystander, doomed := uniqueSleep(), uniqueSleep()
	execScript(t, id, "sleep "+bystander+" &").ok(t)
	path := filepath.Join(t.TempDir(), "result.json")
	o := execScript(t, id, "setsid sleep "+doomed+" & sleep "+doomed, "--timeout", "300ms", "--result", path)
	assert.Equal(t, nsbox.ExitTimeout, o.code)
	assert.Contains(t, readText(t, path), `"reason":"timeout"`)
	assert.Zero(t, processesWith(doomed))

	client := cliCommand(t, "exec", id, "sh", "-c", "sleep "+doomed+"; :")
	require.NoError(t, client.Start())
	eventually(t, "the command", func() bool { return processesWith(doomed) == 1 })
	require.NoError(t, client.Process.Kill())
	require.Error(t, client.Wait())
	eventually(t, "the command to end with its client", func() bool { return processesWith(doomed) == 0 })
	assert.Equal(t, 1, processesWith(bystander))
}

func TestExecCannotLoosenTheSandboxsLimits(t *testing.T) {
	ownRecords(t)
	assert.Len(t, execScript(t, detach(t, "--max-output", "1K"), "yes", "--max-output", "unlimited").stdout, 1024)
	assert.Contains(t, execScript(t, detach(t, "--cpu-time", "100ms"), "while :; do :; done", "--cpu-time", "1h").stderr, "cpu_time")
	assert.Contains(t, execScript(t, detach(t, "--timeout", "100ms"), "sleep 600", "--timeout", "1h").stderr, "timeout")
}

func TestExecsRunSideBySide(t *testing.T) {
	ownRecords(t)
	d, err := nsbox.Start(t.Context(), nsbox.Config{})
	require.NoError(t, err)
	const clients = 12
	var all sync.WaitGroup
	for i := range clients {
		all.Go(func() {
			box, err := d.Connect(t.Context())
			if !assert.NoError(t, err) {
				return
			}
			defer box.Close()
			// None ends until all have begun.
			cmd := box.Command(t.Context(), "sh", "-c", fmt.Sprintf(`touch $N; until [ $(ls | wc -l) = %d ]; do sleep 0.05; done; echo $N; exit $N`, clients))
			cmd.Env, cmd.Timeout = []string{"N=" + strconv.Itoa(i)}, patience
			output, err := cmd.Output()
			assert.Equal(t, fmt.Sprintln(i), string(output))
			assert.Equal(t, i, nsbox.ExitCode(err))
		})
	}
	all.Wait()
}

func TestDetachedAnswersUnderHogs(t *testing.T) {
	ownRecords(t)
	id := detach(t, "--pids", "16", "--cpu", "0.2", "--memory", "64M")
	require.Subset(t, statusByCLI(t, id).Enforced, []string{"pids", "cpu", "memory"})
	execScript(t, id, "echo readable >note").ok(t)
	cli(t, "exec", "-d", "--timeout", "60s", id, "bash", "-c", "for i in {1..30}; do (while :; do :; done) & done; wait").ok(t)
	eventually(t, "the limit to be reached", func() bool { return statusByCLI(t, id).Usage.Pids == 16 })
	assert.Equal(t, "readable", cli(t, "cp", id+":note", "-").ok(t))
	cli(t, "rm", "-f", id).ok(t)
}

func TestKillEndsASandboxWhoseSupervisorIsStuck(t *testing.T) {
	if !longTest() {
		t.Skip("it waits for seconds, and runs under make test-long")
	}
	ownRecords(t)
	marker := uniqueSleep()
	id := detach(t, "--auto-start", "sleep", marker)
	require.NoError(t, syscall.Kill(statusByCLI(t, id).Pid, syscall.SIGSTOP))
	assert.Contains(t, statusByCLI(t, id).Error, "supervisor")
	cli(t, "kill", id).ok(t)
	assert.Zero(t, processesWith(marker))
	assert.Equal(t, id+" lost", cli(t, "restore").ok(t), "and not started")
}

func TestIdleExpiry(t *testing.T) {
	ownRecords(t)
	const idle = 700 * time.Millisecond
	start := func() *nsbox.Detached {
		d, err := nsbox.Start(t.Context(), nsbox.Config{IdleTimeout: idle, AutoStart: true})
		require.NoError(t, err)
		return d
	}
	connected := start()
	client, err := connected.Connect(t.Context())
	require.NoError(t, err)
	working := start()
	job, err := working.StartJob(t.Context(), nsbox.JobSpec{Args: []string{"sleep", "600"}})
	require.NoError(t, err)
	unused := start()
	passive, err := unused.ConnectPassive(t.Context())
	require.NoError(t, err)
	defer passive.Close()

	expire := func(d *nsbox.Detached) time.Time {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		_, err := d.Wait(ctx)
		require.NoError(t, err)
		status := statusByCLI(t, d.ID())
		assert.Equal(t, nsbox.EndedByIdle, status.EndedBy)
		return status.Ended
	}
	expire(unused)
	assert.ErrorIs(t, passive.Command(t.Context(), "true").Run(), nsbox.ErrClosed)
	released := time.Now()
	require.NoError(t, client.Close())
	require.NoError(t, working.SignalJob(t.Context(), job.ID, syscall.SIGKILL))
	assert.GreaterOrEqual(t, expire(connected).Sub(released), idle)
	assert.GreaterOrEqual(t, expire(working).Sub(released), idle)
	assert.Empty(t, cli(t, "restore").ok(t))
}

func TestSupervisorGetsRegisteredRuntimesAndRelativePaths(t *testing.T) {
	ownRecords(t)
	nsbox.RegisterRuntime("detached-shell", runtimes.Language{
		Command:  "bash",
		CodeArgs: func(code string) []string { return []string{"-c", code} },
		Setup:    func(runtimes.Layout) runtimes.Setup { return runtimes.Setup{Env: []string{"FROM=setup"}} },
	})
	t.Chdir(t.TempDir())
	require.NoError(t, os.Mkdir("project", 0o755))
	d, err := nsbox.Start(t.Context(), nsbox.Config{
		ProjectDir: "project", Runtime: nsbox.Runtime{Language: "detached-shell"}, StartArgs: []string{"-c", "echo $FROM >out; sleep 600"},
	})
	require.NoError(t, err)
	awaitText(t, "project/out", "setup\n")
	box, err := d.Connect(t.Context())
	require.NoError(t, err)
	defer box.Close()
	output, err := box.Program(t.Context(), nsbox.Program{Code: "echo {1..3} $FROM"}).Output()
	require.NoError(t, err)
	assert.Equal(t, "1 2 3 setup\n", string(output))
}

func TestSupervisorStoresNoSecret(t *testing.T) {
	state := ownRecords(t)
	const value = "s3cret-\xff-value"
	t.Setenv("API_KEY", value)
	t.Setenv("COPY_OF_KEY", value)
	id := detach(t, "--auto-start", "--secret", "API_KEY")
	assert.Equal(t, value, execScript(t, id, "cat /run/secrets/API_KEY").ok(t))
	process := "/proc/" + strconv.Itoa(statusByCLI(t, id).Pid)
	assert.NotContains(t, allTextIn(t, state)+readText(t, process+"/environ")+readText(t, process+"/cmdline"), "s3cret")

	crashSupervisor(t, id)
	t.Setenv("API_KEY", "")
	cli(t, "restore").refused(t, id, "API_KEY", "export")
	assert.Contains(t, statusByCLI(t, id).Error, "API_KEY")
	t.Setenv("API_KEY", "renewed")
	cli(t, "restore").ok(t)
	assert.Equal(t, "renewed", execScript(t, id, "cat /run/secrets/API_KEY").ok(t))
	assert.Empty(t, statusByCLI(t, id).Error)

	d, err := nsbox.Start(t.Context(), nsbox.Config{Secrets: []nsbox.Secret{{Name: "GIVEN", Value: value}}})
	require.NoError(t, err)
	assert.Equal(t, value, execScript(t, d.ID(), "cat /run/secrets/GIVEN").ok(t))
}

func TestSupervisorKeepsTheNetwork(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	serveEcho(t, world, "203.0.113.5:80", "203.0.113.6:80")
	site := newSecretSite()
	world.ServeHTTPS(t, "api.example.org", site)
	t.Setenv("SSL_CERT_FILE", world.CAFile(t))
	t.Setenv("TOKEN", secretValue)
	eachUplink(t, func(t *testing.T, uplink string) {
		ownRecords(t)
		const greeter = "import socket\ns = socket.create_server(('127.0.0.1', 8000))\nprint('up')\nwhile True: c = s.accept()[0]; c.send(b'hi'); c.close()"
		id := detach(t, "--uplink", uplink, "--allow", "203.0.113.5:80", "--allow", "api.example.org:443", "--secret", "TOKEN@api.example.org",
			"--listen", "0:8000", "python3", "-c", greeter)
		eventually(t, "the server", func() bool { return cli(t, "logs", id).ok(t) == "up" })
		conn, err := net.Dial("tcp", statusByCLI(t, id).Listening[0].String())
		require.NoError(t, err)
		defer conn.Close()
		greeting, _ := io.ReadAll(conn)
		assert.Equal(t, "hi", string(greeting))
		assert.Equal(t, "ok", execScript(t, id, `curl -sS -H "Authorization: Bearer $TOKEN" https://api.example.org`).ok(t))
		assert.Equal(t, "Bearer "+secretValue, site.authorization(t))

		denied := func(address string) (targets []string) {
			path := filepath.Join(t.TempDir(), "result.json")
			cli(t, "exec", "--result", path, id, "bash", "-c", "echo >/dev/tcp/"+address+"/80")
			var result nsbox.Result
			require.NoError(t, json.Unmarshal([]byte(readText(t, path)), &result))
			assert.Equal(t, len(result.Denied) == 0, result.Success())
			for _, denial := range result.Denied {
				targets = append(targets, denial.Target)
			}
			return targets
		}
		assert.Equal(t, []string{"203.0.113.6:80/tcp"}, denied("203.0.113.6"))
		assert.Empty(t, denied("203.0.113.5"))
	})
}
