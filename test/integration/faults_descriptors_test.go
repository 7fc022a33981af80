//go:build linux

package integration

import (
	"os"
	"strconv"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/test/testnet"
)

func TestFaultAtEachCountOfDescriptors(t *testing.T) {
	watchCgroups(t)
	args := confinedRun(t, "")
	// The limit is part of the description.
	args[len(args)-1] = "{ " + args[len(args)-1] + " } | grep -v 'open files'"
	want, enough := cli(t, args...).stdout, 0
	for limit := 3; enough < 3; limit++ {
		require.Less(t, limit, 64, "a run needs too many descriptors")
		o := finish(t, hostCommand(t, "prlimit", append([]string{"--nofile=" + strconv.Itoa(limit), binary("nsbox")}, args...)...))
		assertWholeOrRefused(t, limit, want, o, syscall.EMFILE.Error())
		if o.code == 0 {
			enough++
		}
	}
}

func openDescriptors(t *testing.T, pid int) map[int]bool {
	entries, err := os.ReadDir(procPath(pid, "fd"))
	require.NoError(t, err)
	open := map[int]bool{}
	for _, entry := range entries {
		if _, err := os.Readlink(procPath(pid, "fd/"+entry.Name())); err == nil {
			fd, _ := strconv.Atoi(entry.Name())
			open[fd] = true
		}
	}
	return open
}

// leaveDescriptors lets a process open only so many more.
func leaveDescriptors(t *testing.T, pid, count int) (restore func()) {
	open, limit := openDescriptors(t, pid), 0
	for ; count > 0; limit++ {
		if !open[limit] {
			count--
		}
	}
	var before unix.Rlimit
	require.NoError(t, unix.Prlimit(pid, unix.RLIMIT_NOFILE, nil, &before))
	require.NoError(t, unix.Prlimit(pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: uint64(limit), Max: before.Max}, nil))
	return func() { require.NoError(t, unix.Prlimit(pid, unix.RLIMIT_NOFILE, &before, nil)) }
}

// A process that once ran short must not go on to make weaker sandboxes.
func TestFaultAtEachCountOfAnEmbeddersDescriptors(t *testing.T) {
	world := testnet.Enter(t) // a new process, which has yet to look at the host
	if world == nil {
		return
	}
	serveEcho(t, world, "203.0.113.10:80", testnet.HostPublic+":80")
	watchCgroups(t)
	script := describeConfinement + "{ : </dev/tcp/" + testnet.HostPublic + "/80; } 2>/dev/null; echo $?"
	eachUplink(t, func(t *testing.T, uplink string) {
		project := t.TempDir()
		want := cli(t, "run", "-w", project, "--allow-internet", "--uplink", uplink, "bash", "-c", script).stdout
		config := nsbox.Config{ProjectDir: project, Network: networkOf("internet", uplink)}
		held := len(openDescriptors(t, os.Getpid()))
		for spare, enough := 0, 0; enough < 3; spare++ {
			require.Less(t, spare, 80, "a run needs too many descriptors")
			restore := leaveDescriptors(t, os.Getpid(), spare)
			output, err := nsbox.Command(t.Context(), config, "bash", "-c", script).Output()
			restore()
			if err == nil {
				enough++
				assert.Equal(t, want, string(output), "with %d", spare)
			} else {
				assert.ErrorIs(t, err, syscall.EMFILE, "with %d", spare)
			}
			eventually(t, "the descriptors to be closed", func() bool { return len(openDescriptors(t, os.Getpid())) <= held })
		}
		require.NoError(t, sweepByCLI())
		requireCleanHost(t)
	})
}

func TestFaultServerRecoversFromALackOfDescriptors(t *testing.T) {
	watchCgroups(t)
	s := startServer(t)
	box, _ := s.sandbox(fields{})
	requests := map[string]any{"POST /v1/run": script(describeConfinement), "POST " + box + "/exec": script(describeConfinement), "GET " + box: nil}
	want := s.call("POST /v1/run", script(describeConfinement)).ok()["stdout"]
	refused := 0
	for spare := 0; spare < 40; spare += scaled(4, 1) {
		restore := sync.OnceFunc(leaveDescriptors(t, s.cmd.Process.Pid, spare))
		t.Cleanup(restore)
		for route, body := range requests { // on the connection that is open already
			switch reply := s.call(route, body); {
			case reply.status != 200:
				refused++
				reply.fails(500, "internal", syscall.EMFILE.Error())
			case body != nil:
				assert.Equal(t, want, reply.json["stdout"], "%s with %d", route, spare)
			}
		}
		restore()
	}
	assert.Positive(t, refused)
	assert.Equal(t, want, s.call("POST /v1/run", script(describeConfinement)).ok()["stdout"])
	assert.Equal(t, "alive", s.sh(box, "echo alive"))
}
