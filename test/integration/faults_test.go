//go:build linux

package integration

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/test/testnet"
)

// failEachCall runs nsbox once for each chosen call, which fails.
func failEachCall(t *testing.T, choose func([]call) []call, args ...string) (want string) {
	s := newSaboteur(t)
	good, calls, _ := s.run(call{}, 0, args...)
	good.ok(t)
	refusals := 0
	chosen := choose(calls)
	for _, target := range chosen {
		o, _, hit := s.run(target, syscall.ENOMEM, args...)
		if hit.name == "execve" && o.code == nsbox.ExitNotExecutable {
			o.code = nsbox.ExitFailure
		}
		causes := []string{syscall.ENOMEM.Error()}
		if strings.HasSuffix(hit.name, "msg") || hit.name == "pread64" { // init had no way to say why
			causes = append(causes, "died", "has ended")
		}
		if strings.HasPrefix(hit.name, "setres") || hit.name == "setgroups" { // Go aborts when its threads disagree
			causes = append(causes, "init failed")
		}
		assertWholeOrRefused(t, hit, good.stdout, o, causes...)
		if o.code != 0 {
			refusals++
		}
	}
	t.Logf("%d calls of %d failed in turn, and %d runs were refused", len(chosen), len(calls), refusals)
	assert.Positive(t, refusals)
	return good.stdout
}

// confinedRun returns arguments that use every kind of share.
func confinedRun(t *testing.T, script string, flags ...string) []string {
	private := t.TempDir()
	require.NoError(t, os.WriteFile(private+"/file", []byte("private\n"), 0o600))
	return slices.Concat([]string{"run", "-w", t.TempDir(), "--ro", private + ":/data", "--timeout", "1m"}, flags,
		[]string{"sh", "-c", describeConfinement + "cat /data/file; " + script})
}

func TestFaultAtEachCallOfARun(t *testing.T) {
	watchCgroups(t)
	want := failEachCall(t, func(calls []call) []call {
		// Those that look at the host could be taken to mean that it lacks something.
		looks := slices.DeleteFunc(slices.Clone(calls), func(c call) bool {
			return longTest() || c.process != "owner" || !filepath.IsAbs(c.path) || c.name == "mkdirat" || c.name == "unlinkat"
		})
		return append(looks, someOf(calls, 60)...)
	}, confinedRun(t, "")...)
	for _, part := range []string{"NoNewPrivs:\t1", "/usr ro,", "in ", "2147483648", "private"} {
		assert.Contains(t, want, part)
	}
}

func TestFaultAtEachCallOfTheNetwork(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	serveEcho(t, world, "203.0.113.10:80", "203.0.113.10:81", testnet.HostLAN+":80", testnet.LAN+":80")
	watchCgroups(t)
	eachUplink(t, func(t *testing.T, uplink string) {
		// An allowed connection may fail along with a call; a forbidden one never opens.
		args := []string{
			"run", "--uplink", uplink, "--allow-internet", "--block", ":81", "--listen", "0:8000", "bash", "-c", probeScript, "probe",
			"tcp/203.0.113.10/81", "tcp/" + testnet.HostLAN + "/80", "tcp/" + testnet.LAN + "/80",
		}
		assert.Equal(t, "refused\nrefused\nrefused\nopen", cli(t, append(args, "tcp/203.0.113.10/80")...).ok(t))
		failEachCall(t, func(calls []call) []call {
			network := []string{"socket", "bind", "listen", "connect", "setsockopt", "sendto", "sendmsg", "recvmsg", "ioctl", "setns", "flock"}
			return someOf(slices.DeleteFunc(calls, func(c call) bool {
				return !slices.Contains(network, c.name) && (!longTest() || c.process != "owner")
			}), 20)
		}, args...)
		require.NoError(t, sweepByCLI())
		requireCleanHost(t)
	})
}

func TestFaultKillsAtEachCallOfARun(t *testing.T) {
	watchCgroups(t)
	s, args := newSaboteur(t), confinedRun(t, "")
	good, calls, _ := s.run(call{}, 0, args...)
	good.ok(t)
	for _, target := range someOf(calls, 60) {
		o, _, hit := s.run(target, 0, args...)
		if hit.process != "init" && o.code == 128+int(syscall.SIGKILL) {
			o.code, o.stderr = nsbox.ExitFailure, "killed\n" // itself, or its command
		}
		assertWholeOrRefused(t, hit, good.stdout, o, "killed", "died", "has ended")
	}
}

func TestFaultAtEachCallOfAStart(t *testing.T) {
	watchCgroups(t)
	state, s := ownRecords(t), newSaboteur(t)
	args := []string{"start", "--name", "box", "-w", t.TempDir(), "--overlay", "sh", "-c", "echo 1 >made"}
	good, calls, _ := s.run(call{}, 0, args...)
	good.ok(t)
	cli(t, "rm", "box").ok(t)
	calls = slices.DeleteFunc(calls, func(c call) bool { return c.process != "owner" })
	for _, target := range someOf(calls, 25) {
		o, _, hit := s.run(target, syscall.ENOMEM, args...)
		found, err := nsbox.Query("")
		require.NoError(t, err)
		if o.code != 0 {
			assertWholeOrRefused(t, hit, "", o, syscall.ENOMEM.Error(), "died")
		} else {
			require.Len(t, found, 1, hit)
		}
		for _, d := range found {
			// Either the work is there, or the status says that it is not.
			status := d.Recorded()
			require.Contains(t, []nsbox.State{nsbox.StateEnded, nsbox.StateLost}, status.State, hit)
			if changes, _ := d.Diff(t.Context()); len(changes) != 1 {
				assert.True(t, o.code != 0 || status.State == nsbox.StateLost || status.Error != "", "%v: %+v", hit, status)
			}
			require.NoError(t, d.Remove(t.Context()), hit)
		}
	}
	cli(t, "restore").ok(t)
	records, _ := filepath.Glob(state + "/sandboxes/*")
	assert.Empty(t, records)
}
