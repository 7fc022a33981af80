//go:build linux

package integration

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// patience bounds any one wait. Emulation is slow.
const patience = 90 * time.Second

func TestMain(m *testing.M) {
	cleanUp, err := prepareEnvironment()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	code := m.Run()
	cleanUp()
	os.Exit(code)
}

// prepareEnvironment provides what test/run would, for a plain go test.
func prepareEnvironment() (cleanUp func(), err error) {
	if os.Getenv("NSBOX_BIN_DIR") != "" && os.Getenv("NSBOX_STATE_DIR") != "" {
		return func() {}, nil
	}
	dir, err := os.MkdirTemp("", "nsbox-test")
	if err != nil {
		return nil, err
	}
	err = errors.Join(os.Chmod(dir, 0o755), os.Setenv("NSBOX_STATE_DIR", filepath.Join(dir, "state")))
	if err == nil && os.Getenv("NSBOX_BIN_DIR") == "" {
		build := exec.Command("go", "build", "-o", dir, "../../cmd/...")
		build.Env, build.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
		err = errors.Join(build.Run(), os.Setenv("NSBOX_BIN_DIR", dir))
	}
	return func() { _ = os.RemoveAll(dir) }, err
}

func binary(name string) string { return filepath.Join(os.Getenv("NSBOX_BIN_DIR"), name) }

func isRoot() bool   { return os.Geteuid() == 0 }
func inGuest() bool  { return os.Getenv("NSBOX_TEST_GUEST") != "" }
func longTest() bool { return os.Getenv("NSBOX_TEST_LONG") != "" }

// scaled returns how often to repeat something: in full only under make test-long.
func scaled(quick, full int) int {
	if longTest() {
		return full
	}
	return quick
}

// An outcome is how a process on the host ended.
type outcome struct {
	stdout, stderr string
	code           int
}

// hostCommand prepares a process outside any sandbox, which the test's end kills.
func hostCommand(t *testing.T, name string, args ...string) *exec.Cmd {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.WaitDelay = time.Second
	return cmd
}

// cliCommand prepares a call of the nsbox binary.
func cliCommand(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	return hostCommand(t, binary("nsbox"), args...)
}

// finish runs cmd to its end, whatever its exit code.
func finish(t *testing.T, cmd *exec.Cmd) outcome {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		require.ErrorAs(t, err, new(*exec.ExitError), "%v\n%s", cmd.Args, &stderr)
	}
	return outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// cli calls nsbox.
func cli(t *testing.T, args ...string) outcome {
	t.Helper()
	return finish(t, cliCommand(t, args...))
}

// ok requires success, and returns stdout without the space around it.
func (o outcome) ok(t *testing.T) string {
	t.Helper()
	require.Zero(t, o.code, "stdout: %s\nstderr: %s", o.stdout, o.stderr)
	return strings.TrimSpace(o.stdout)
}

// refused requires that nsbox itself failed, with one line that holds each part.
func (o outcome) refused(t *testing.T, parts ...string) {
	t.Helper()
	require.Equal(t, nsbox.ExitFailure, o.code, "stdout: %s\nstderr: %s", o.stdout, o.stderr)
	require.Equal(t, 1, strings.Count(o.stderr, "\n"), o.stderr)
	for _, part := range parts {
		require.Contains(t, o.stderr, part)
	}
}

// runShell runs a script in a fresh sandbox.
func runShell(t *testing.T, script string, flags ...string) outcome {
	t.Helper()
	return cli(t, append(append([]string{"run"}, flags...), "--", "sh", "-c", script)...)
}

// runPython runs Python code in a fresh sandbox.
func runPython(t *testing.T, code string, flags ...string) outcome {
	t.Helper()
	return cli(t, append(append([]string{"run"}, flags...), "--", "python3", "-c", code)...)
}

// runResult calls nsbox run with args, and also returns what --result wrote.
func runResult(t *testing.T, args ...string) (outcome, nsbox.Result) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "result.json")
	o := cli(t, append([]string{"run", "--result", path}, args...)...)
	var result nsbox.Result
	require.NoError(t, json.Unmarshal([]byte(readText(t, path)), &result), o.stderr)
	return o, result
}

// newBox returns a sandbox that the test's end closes.
func newBox(t *testing.T, config nsbox.Config) *nsbox.Sandbox {
	t.Helper()
	box, err := nsbox.New(context.WithoutCancel(t.Context()), config)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, box.Close()) })
	return box
}

// shell runs a script in box, requires success, and returns its trimmed output.
func shell(t *testing.T, box *nsbox.Sandbox, script string) string {
	t.Helper()
	output, err := box.Command(t.Context(), "sh", "-c", script).CombinedOutput()
	require.NoError(t, err, "%s", output)
	return strings.TrimSpace(string(output))
}

func readText(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(data)
}

// writeText creates a file, with its parents, and returns its path.
func writeText(t *testing.T, path, text string) string {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	return path
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(5 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "gave up waiting for: %s", what)
	}
}

// uniqueSleep returns a duration for sleep by which processesWith finds it.
func uniqueSleep() string { return fmt.Sprintf("600.%d", time.Now().UnixNano()) }

// processesWith counts the host's processes that have an argument equal to marker.
func processesWith(marker string) int {
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	count := 0
	for _, path := range paths {
		if data, _ := os.ReadFile(path); bytes.Contains(data, []byte("\x00"+marker+"\x00")) {
			count++
		}
	}
	return count
}
