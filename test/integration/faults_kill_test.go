//go:build linux

package integration

import (
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/test/testnet"
)

// untilRunning measures how long a run takes to reach its workload, and a bit more.
func untilRunning(t *testing.T, flags ...string) time.Duration {
	began := time.Now()
	runShell(t, "true", flags...).ok(t)
	return time.Since(began) * 3 / 2
}

func TestFaultKillsTheOwnerOrInitAtRandomMoments(t *testing.T) {
	if testnet.Enter(t) == nil {
		return
	}
	watchCgroups(t)
	project, marker := t.TempDir(), uniqueSleep()
	kinds := [][]string{{"-w", project}, {"-w", project, "--overlay"}, {"--allow-internet", "--uplink", "relay"}, {"--allow-internet"}}
	spans, seen := map[int]time.Duration{}, map[string]int{}
	for i := range scaled(32, 1000) {
		kind, killInit := i/2%len(kinds), i%2 == 1
		if spans[kind] == 0 {
			spans[kind] = untilRunning(t, kinds[kind]...)
		}
		var stdout, stderr strings.Builder
		owner := cliCommand(t, append(append([]string{"run"}, kinds[kind]...), "sh", "-c", "setsid sleep $0 & echo ran; sleep $0", marker)...)
		owner.Stdout, owner.Stderr = &stdout, &stderr
		require.NoError(t, owner.Start())
		time.Sleep(rand.N(spans[kind]))
		if killInit {
			eventually(t, "init", func() bool { return killInitOf(owner.Process.Pid) })
		} else {
			require.NoError(t, owner.Process.Kill())
		}
		require.Error(t, owner.Wait())
		if killInit {
			assertWholeOrRefused(t, i, "ran\n", outcome{stdout.String(), stderr.String(), owner.ProcessState.ExitCode()}, "died", "has ended")
			assert.Zero(t, processesWith(marker), "the workload outlasted the report of its end")
		}
		eventually(t, "the workload to die", func() bool { return processesWith(marker) == 0 })
		seen[stdout.String()]++
	}
	t.Log(seen)
	assert.Len(t, seen, 2, "the kills should fall both before and after the start")
	assert.Empty(t, runShell(t, "ls -A", "-w", project).ok(t))
	requireCleanHost(t)
}

func killInitOf(owner int) bool {
	for _, pid := range children(owner) {
		if name, _ := os.ReadFile(procPath(pid, "cmdline")); string(name) == "nsbox-init\x00" {
			return syscall.Kill(pid, syscall.SIGKILL) == nil
		}
	}
	return false
}

func TestFaultKillsTheServerAtRandomMoments(t *testing.T) {
	watchCgroups(t)
	state, marker := serverState(t), uniqueSleep()
	restart := func() *apiServer { return startServerIn(t, state, nil) }
	s := restart()
	kept, _ := s.sandbox(fields{})
	began := time.Now()
	s.sandbox(fields{})
	span := 6 * time.Since(began)
	contents := []string{strings.Repeat("a", 1<<20), strings.Repeat("b", 1<<20)}
	s.call("PUT "+kept+"/files?path=big", contents[0]).ok()

	for range scaled(5, 200) {
		var clients sync.WaitGroup
		var created string
		// Each goes on until the server is gone, so only an answer that is an error is wrong.
		repeat := func(route string, body any, then func(apiReply)) {
			clients.Go(func() {
				for reply, err := s.fetch(route, body); err == nil; reply, err = s.fetch(route, body) {
					if assert.Less(t, reply.status, 300, reply.raw) && then != nil {
						then(reply)
					}
				}
			})
		}
		repeat("POST /v1/run", script("setsid sleep "+marker+" & sleep "+marker), nil)
		repeat("POST "+kept+"/exec", script("sleep "+marker), nil)
		repeat("POST /v1/sandboxes", fields{}, func(reply apiReply) { created = reply.json["id"].(string) })
		repeat("PUT "+kept+"/files?path=big", contents[0], nil)
		repeat("PUT "+kept+"/files?path=big", contents[1], nil)
		time.Sleep(rand.N(span))
		s.crash()
		clients.Wait()
		eventually(t, "the server's commands to die", func() bool { return processesWith(marker) == 0 })

		s = restart()
		assert.Contains(t, contents, s.call("GET "+kept+"/files?path=big", nil).raw, "a file is half written")
		assert.Equal(t, "big", s.sh(kept, "ls -A"))
		if created != "" {
			assert.Equal(t, "alive", s.sh("/v1/sandboxes/"+created, "echo alive"))
		}
		for _, box := range s.call("GET /v1/sandboxes", nil).ok()["sandboxes"].([]any) {
			if path := "/v1/sandboxes/" + box.(fields)["id"].(string); path != kept {
				s.call("DELETE "+path, nil).ok()
			}
		}
	}
}
