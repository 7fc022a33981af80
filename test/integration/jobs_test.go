//go:build linux

package integration

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

func TestJobOutlastsItsClient(t *testing.T) {
	ownRecords(t)
	id := detach(t)
	job := execScript(t, id, "echo one; until [ -e go ]; do sleep 0.01; done; echo two; echo oops >&2; exit 5", "-d").ok(t)
	d, err := nsbox.Fetch(id)
	require.NoError(t, err)
	var offset int64
	poll := func() string {
		data, next, err := d.ReadLog(job, nsbox.Stdout, offset, 100)
		require.NoError(t, err)
		offset = next
		return string(data)
	}
	eventually(t, "the first line", func() bool { return poll() == "one\n" })
	assert.Regexp(t, job+" +running", cli(t, "status", id).ok(t))
	execScript(t, id, "touch go").ok(t)
	assert.Equal(t, outcome{"one\ntwo\n", "oops\n", 0}, cli(t, "logs", "-f", "--job", job, id))
	assert.Equal(t, "two\n", poll())
	assert.Equal(t, 5, cli(t, "wait", "--job", job, id).code)

	marker := uniqueSleep()
	job = execScript(t, id, "setsid sleep "+marker+" & sleep "+marker, "-d").ok(t)
	eventually(t, "its processes", func() bool { return processesWith(marker) == 2 })
	cli(t, "kill", "--job", "", id).refused(t, "empty")
	cli(t, "kill", "--job", "../..", id).refused(t, "not found")
	cli(t, "kill", "--job", job, id).ok(t)
	assert.Zero(t, processesWith(marker))

	input := bytes.Repeat([]byte{0, 0xff}, 1<<20)
	counter, err := d.StartJob(t.Context(), nsbox.JobSpec{Args: []string{"wc", "-c"}, Stdin: input})
	require.NoError(t, err)
	assert.Equal(t, "2097152", cli(t, "logs", "-f", "--job", counter.ID, id).ok(t))
	assert.Equal(t, nsbox.ExitNotFound, cli(t, "exec", "-d", id, "no-such-program").code)

	job = execScript(t, id, "sleep 600", "-d").ok(t)
	crashSupervisor(t, id)
	jobs, err := d.Jobs()
	require.NoError(t, err)
	var reasons []nsbox.Reason
	for _, job := range jobs {
		reasons = append(reasons, job.Result.Reason)
	}
	assert.Equal(t, []nsbox.Reason{"exited", "killed", "exited", "lost"}, reasons)
	assert.Equal(t, nsbox.ExitFailure, cli(t, "wait", "--job", job, id).code)
}

func TestJobsAreBounded(t *testing.T) {
	ownRecords(t)
	d, err := nsbox.Start(t.Context(), nsbox.Config{})
	require.NoError(t, err)
	run := func(args ...string) (nsbox.Job, error) { return d.StartJob(t.Context(), nsbox.JobSpec{Args: args}) }
	var ids []string
	for range nsbox.MaxKeptJobs + 1 {
		job, err := run("true")
		require.NoError(t, err)
		_, err = d.WaitJob(t.Context(), job.ID)
		require.NoError(t, err)
		ids = append(ids, job.ID)
	}
	eventually(t, "the oldest to be forgotten", func() bool { _, err := d.Job(ids[0]); return err != nil })
	_, err = d.Job(ids[1])
	assert.NoError(t, err)

	var last nsbox.Job
	for range nsbox.MaxRunningJobs {
		last, err = run("sleep", "600")
		require.NoError(t, err)
	}
	_, err = run("true")
	assert.ErrorIs(t, err, nsbox.ErrBusy)
	require.NoError(t, d.Kill(t.Context()))
	result, err := d.WaitJob(t.Context(), last.ID)
	require.NoError(t, err)
	assert.Equal(t, nsbox.ReasonKilled, result.Reason)
}

func TestLogsAreKeptWhereTheConfigSays(t *testing.T) {
	state, project := ownRecords(t), t.TempDir()
	if isRoot() {
		require.NoError(t, os.Chown(project, 1234, 1234))
	}
	run := func(flags ...string) string {
		id := detach(t, append(flags, "sh", "-c", "echo out; sleep 0.05; echo err >&2")...)
		assert.Equal(t, outcome{"out\n", "err\n", 0}, cli(t, "logs", "-f", id))
		return id
	}
	untouched := t.TempDir()
	run("-w", untouched, "--overlay")
	cli(t, "wait", detach(t, "-w", untouched, "--no-log", "echo", "unlogged")).ok(t)
	assert.NoDirExists(t, untouched+"/logs")
	assert.NotContains(t, allTextIn(t, state), "unlogged\n")
	assert.Equal(t, "out\n", readText(t, state+"/sandboxes/"+func(id string) string { return id + "/logs/stdout_" + id }(run())+"_0001.log"))

	id := run("-w", project)
	cli(t, "rm", id).ok(t)
	path := project + "/logs/stderr_" + id + "_0001.log"
	assert.Equal(t, "err\n", readText(t, path))
	owner := func(path string) uint32 {
		info, err := os.Stat(path)
		require.NoError(t, err)
		return info.Sys().(*syscall.Stat_t).Uid
	}
	assert.Equal(t, []uint32{owner(project), owner(project)}, []uint32{owner(project + "/logs"), owner(path)})
}

func TestLogsAreRotatedAndCapped(t *testing.T) {
	ownRecords(t)
	project := t.TempDir()
	id := detach(t, "-w", project, "sh", "-c", "head -c 48M /dev/zero; echo the end")
	cli(t, "wait", id).ok(t)
	files, _ := filepath.Glob(project + "/logs/stdout_*.log")
	assert.Len(t, files, 4)
	output := cli(t, "logs", id).stdout
	assert.Equal(t, 24<<20+len("the end\n"), len(output))
	assert.True(t, strings.HasSuffix(output, "\x00the end\n"))
}

func TestLogsGoOnAfterTheWorkloadDeletesThem(t *testing.T) {
	ownRecords(t)
	id := detach(t, "-w", t.TempDir(), "sh", "-c", "rm -r logs; echo out; echo err >&2")
	assert.Equal(t, outcome{"out\n", "err\n", 0}, cli(t, "logs", "-f", id))
}

func TestLogsFollowNoPlantedLink(t *testing.T) {
	ownRecords(t)
	project, outside := t.TempDir(), t.TempDir()
	victim := writeText(t, outside+"/victim", "private")
	// Links for the file being read and for the next to be written, and a FIFO.
	const plant = `cd logs; first=$(echo stdout_*); rm "$first"; ln -s "$0" "$first"; ln -s "$0" "${first%1.log}2.log"
		fifo=$(echo stderr_*); rm "$fifo"; mkfifo "$fifo"; head -c 8M /dev/zero; echo second`
	id := detach(t, "-w", project, "sh", "-ec", plant, victim)
	cli(t, "wait", id).ok(t)
	require.Equal(t, "private", readText(t, project+"/logs/stdout_"+id+"_0001.log"), "the link leads there, and nothing was written")
	logged := cli(t, "logs", id)
	assert.Equal(t, outcome{"second\n", "", 0}, outcome{strings.TrimLeft(logged.stdout, "\x00"), logged.stderr, logged.code})

	id = detach(t, "-w", project, "sh", "-ec", `rm -r logs; ln -s "$0" logs; head -c 9M /dev/zero`, outside)
	cli(t, "wait", id).ok(t)
	assert.Contains(t, statusByCLI(t, id).Error, "missing from the logs")

	o := cli(t, "start", "-w", project, "echo", "next run")
	assert.Contains(t, o.stderr, "the logs are in the state directory")
	assert.Equal(t, "next run", cli(t, "logs", "-f", o.ok(t)).ok(t))
	entries, err := os.ReadDir(project + "/logs")
	require.NoError(t, err)
	assert.Len(t, entries, 1, "only the victim")
}
