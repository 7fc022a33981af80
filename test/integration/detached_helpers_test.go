//go:build linux

package integration

import (
	"bytes"
	"context"
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// ownRecords gives the test a state directory, whose sandboxes its end removes.
// The path is too long for a socket's address.
func ownRecords(t *testing.T) string {
	t.Helper()
	dir := filepath.Join(t.TempDir(), string(bytes.Repeat([]byte("state"), 24)))
	t.Setenv("NSBOX_STATE_DIR", dir)
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		all, err := nsbox.Query("")
		assert.NoError(t, err)
		for _, d := range all {
			assert.NoError(t, d.Kill(ctx))
			assert.NoError(t, d.Remove(ctx))
		}
		eventually(t, "the supervisors to exit", func() bool { return len(supervisorsOf(dir)) == 0 })
	})
	return dir
}

// supervisorsOf returns the pids of the supervisors that use a state directory.
func supervisorsOf(state string) (pids []int) {
	paths, _ := filepath.Glob("/proc/[0-9]*")
	for _, path := range paths {
		if name, _ := os.ReadFile(path + "/cmdline"); string(name) == "nsbox-supervisor\x00" {
			if env, _ := os.ReadFile(path + "/environ"); bytes.Contains(env, []byte("NSBOX_STATE_DIR="+state+"\x00")) {
				pid, _ := strconv.Atoi(filepath.Base(path))
				pids = append(pids, pid)
			}
		}
	}
	return pids
}

// detach calls nsbox start, and returns the id.
func detach(t *testing.T, args ...string) string {
	t.Helper()
	return cli(t, append([]string{"start"}, args...)...).ok(t)
}

// execScript runs a script through nsbox exec.
func execScript(t *testing.T, box, script string, flags ...string) outcome {
	t.Helper()
	return cli(t, append(append([]string{"exec"}, flags...), box, "--", "sh", "-c", script)...)
}

func statusByCLI(t *testing.T, box string) (status nsbox.Status) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(cli(t, "status", "--json", box).ok(t)), &status))
	return status
}

// crashSupervisor kills a sandbox's supervisor, as a power cut would.
func crashSupervisor(t *testing.T, box string) {
	t.Helper()
	pid := statusByCLI(t, box).Pid
	require.Positive(t, pid)
	require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
	require.Equal(t, nsbox.ExitFailure, cli(t, "wait", box).code)
}

// alterRecord changes a stored record, to stage what only a reboot could bring.
func alterRecord(t *testing.T, id string, change func(data map[string]any)) {
	t.Helper()
	path := filepath.Join(os.Getenv("NSBOX_STATE_DIR"), "sandboxes", id, "record.json")
	var stored map[string]any
	require.NoError(t, json.Unmarshal([]byte(readText(t, path)), &stored))
	change(stored["data"].(map[string]any))
	data, err := json.Marshal(stored)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(path, data, 0o600))
}

// allTextIn returns the content of every file beneath dir.
func allTextIn(t *testing.T, dir string) string {
	t.Helper()
	var all bytes.Buffer
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			all.WriteString(readText(t, path))
		}
		return err
	}))
	return all.String()
}

// awaitText waits until a file has exactly this content.
func awaitText(t *testing.T, path, want string) {
	t.Helper()
	eventually(t, path+" to hold "+strconv.Quote(want), func() bool {
		data, _ := os.ReadFile(path)
		return string(data) == want
	})
}
