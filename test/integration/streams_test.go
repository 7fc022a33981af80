//go:build linux

package integration

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// hostShell runs a script on the host, in a new directory, with $RUN for nsbox run.
func hostShell(t *testing.T, script string) outcome {
	t.Helper()
	cmd := hostCommand(t, "bash", "-c", script)
	cmd.Dir, cmd.Env = t.TempDir(), append(os.Environ(), "RUN="+binary("nsbox")+" run")
	return finish(t, cmd)
}

func TestStreamsCanBeReopenedByName(t *testing.T) {
	const reopen = `$RUN sh -c 'echo a >/dev/stdout; echo b >/dev/stderr; cat /dev/stdin'`
	assert.Equal(t, outcome{"a\nc\n", "b\n", 0}, hostShell(t, "echo c | "+reopen))
	assert.Equal(t, "a\nc\nb", hostShell(t, "umask 077; echo c >in; "+reopen+" <in >out 2>err; cat out err").ok(t))
}

func TestStreamsKeepTheirOrderInOneDestination(t *testing.T) {
	output := hostShell(t, `$RUN sh -c 'for i in $(seq 200); do echo o; echo e >&2; done' 2>&1`).ok(t)
	assert.Equal(t, strings.Repeat("o\ne\n", 200), output+"\n")
}

func TestStreamsCarryBulkBinaryData(t *testing.T) {
	data := make([]byte, 8<<20+17)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	path := writeText(t, filepath.Join(t.TempDir(), "data"), string(data))
	want := fmt.Sprintf("%x  -", sha256.Sum256(data))
	assert.Equal(t, want, hostShell(t, "$RUN cat <"+path+" | sha256sum").ok(t))
	assert.Equal(t, want, hostShell(t, "cat "+path+" | $RUN cat | sha256sum").ok(t))
}

func TestStreamsLeaveUnreadInputForTheNextReader(t *testing.T) {
	const readers = `{ $RUN true; $RUN sh -c 'read line; echo inside $line'; head -n 1; }`
	assert.Equal(t, "inside 1\n2", hostShell(t, "seq 100000 | "+readers).ok(t))
	assert.Equal(t, "inside 1\n2", hostShell(t, "seq 100000 >in; "+readers+" <in").ok(t))
}

func TestStreamsEndQuietlyWhenTheReaderLeaves(t *testing.T) {
	assert.Equal(t, outcome{stdout: "y\n141\n"}, hostShell(t, `$RUN yes | head -1; echo ${PIPESTATUS[0]}`))
}

func TestStreamsReportAFailedWrite(t *testing.T) {
	hostShell(t, `$RUN echo lost >/dev/full`).refused(t, "no space")
	hostShell(t, `$RUN yes >/dev/full`).refused(t, "no space")
}

func TestStreamsReportAFailedRead(t *testing.T) {
	hostShell(t, `exec 7</proc/self/mem; $RUN cat <&7; exit`).refused(t, "input/output error")
}

func TestStreamsDoNotWaitForBackgroundProcesses(t *testing.T) {
	marker := uniqueSleep()
	assert.Equal(t, "done", runShell(t, "sleep "+marker+" & echo done").ok(t))
	assert.Zero(t, processesWith(marker))
}

func TestStreamsDeliverWhatPrecededATimeout(t *testing.T) {
	o := runPython(t, "import time; print('before'); time.sleep(100)", "--timeout", "2s")
	assert.Equal(t, "before\n", o.stdout)
	assert.Equal(t, 124, o.code)
}

// A dialogue reads a running command's output.
type dialogue struct {
	t      *testing.T
	output *bufio.Reader
	seen   bytes.Buffer
}

func (d *dialogue) expect(text string) {
	d.t.Helper()
	for d.seen.Reset(); !strings.HasSuffix(d.seen.String(), text); {
		_, err := io.CopyN(&d.seen, d.output, 1)
		require.NoError(d.t, err, "wanted %q after %q", text, &d.seen)
	}
}

func startOnTerminal(t *testing.T, cmd *exec.Cmd) (*os.File, *dialogue) {
	t.Helper()
	terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 30, Cols: 100})
	require.NoError(t, err)
	t.Cleanup(func() { _ = terminal.Close() })
	return terminal, &dialogue{t: t, output: bufio.NewReader(terminal)}
}

const interruptible = `
import time
try:
    print("ready")
    time.sleep(100)
except KeyboardInterrupt:
    print("handled")
    exit(7)`

func TestSignalsReachTheCommand(t *testing.T) {
	for signal, code := range map[syscall.Signal]int{syscall.SIGINT: 7, syscall.SIGTERM: 143, syscall.SIGUSR1: 138} {
		cmd := hostCommand(t, "env", "--default-signal", binary("nsbox"), "run", "python3", "-c", interruptible)
		output, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		(&dialogue{t: t, output: bufio.NewReader(output)}).expect("ready\n")
		require.NoError(t, cmd.Process.Signal(signal))
		require.Error(t, cmd.Wait())
		assert.Equal(t, code, cmd.ProcessState.ExitCode(), signal)
	}
}

func TestTerminalPassesKeysAndSizes(t *testing.T) {
	cmd := cliCommand(t, "run", "-t", "python3", "-c", `
import os, signal
size = lambda *_: os.write(1, b"size %d %d\n" % tuple(os.get_terminal_size()))
signal.signal(signal.SIGWINCH, size)
size()
open("/dev/stdout", "w").write("got " + open("/dev/stdin").readline())`+interruptible)
	terminal, d := startOnTerminal(t, cmd)
	d.expect("size 100 30")
	_, _ = terminal.WriteString("line\r")
	d.expect("got line")
	d.expect("ready")
	require.NoError(t, pty.Setsize(terminal, &pty.Winsize{Rows: 40, Cols: 120}))
	d.expect("size 120 40")
	_, _ = terminal.WriteString("\x03")
	d.expect("handled")
	require.Error(t, cmd.Wait())
	assert.Equal(t, 7, cmd.ProcessState.ExitCode())
}

func TestTerminalIsRestoredAndNeverShared(t *testing.T) {
	script := `before=$(stty -g); "$0" run sh -c 'stty raw; tty'; test "$before" = "$(stty -g)" && echo restored
		: </dev/tty && "$0" run sh -c ': </dev/tty' 2>&1 | cat`
	cmd := hostCommand(t, "sh", "-c", script, binary("nsbox"))
	_, d := startOnTerminal(t, cmd)
	d.expect("/dev/pts/0")
	d.expect("restored")
	d.expect("No such device or address")
	require.NoError(t, cmd.Wait())
}

func TestTerminalWithoutOneOutside(t *testing.T) {
	assert.Contains(t, hostShell(t, `printf 'no newline' | $RUN -t sh -c 'test -t 0 && wc -c'`).ok(t), "10")
}
