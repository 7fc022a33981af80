//go:build linux

package integration

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

func TestRestoreRunsAgainOnlyWhatAskedForIt(t *testing.T) {
	ownRecords(t)
	project := t.TempDir()
	start := func(name, rest string, flags ...string) string {
		script := "echo $WORD >>" + name + "; echo $WORD; " + rest
		id := detach(t, append(flags, "--name", name, "-w", project, "-e", "WORD=ran", "sh", "-c", script)...)
		eventually(t, name, func() bool { return cli(t, "logs", id).stdout == "ran\n" })
		return id
	}
	alive, plain := start("alive", "sleep 600", "--auto-start"), start("plain", "sleep 600")
	service, killed := start("service", "sleep 600", "--auto-start"), start("killed", "sleep 600", "--auto-start")
	graceful := start("graceful", "trap 'exit 0' TERM; echo >trapping; sleep 600 & wait", "--auto-start")
	finished := start("finished", "exit 0", "--auto-start")
	crashSupervisor(t, plain)
	crashSupervisor(t, service)
	cli(t, "kill", killed).ok(t)
	awaitText(t, project+"/trapping", "\n")
	require.NoError(t, syscall.Kill(statusByCLI(t, graceful).Pid, syscall.SIGTERM))
	cli(t, "wait", graceful).ok(t)
	assert.Contains(t, cli(t, "ps", "-a", "--name", "graceful").ok(t), "shut down")
	cli(t, "wait", finished).ok(t)
	assert.Equal(t, nsbox.StateLost, statusByCLI(t, plain).State, "even before restore")

	assert.Equal(t, fmt.Sprintf("%s adopted alive\n%s lost plain\n%s started service\n%s started graceful", alive, plain, service, graceful),
		cli(t, "restore").ok(t))
	assert.Equal(t, 1, statusByCLI(t, service).Restarts)
	eventually(t, "the logs of both runs", func() bool { return cli(t, "logs", service).stdout == "ran\nran\n" })
	assert.Equal(t, 3, strings.Count(cli(t, "restore").ok(t), "adopted"))

	for _, id := range []string{plain, killed, finished} {
		alterRecord(t, id, func(data map[string]any) { data["supervisor"].(map[string]any)["epoch"] = "the last boot" })
	}
	assert.Contains(t, cli(t, "restore").ok(t), finished+" started")
	for name, runs := range map[string]int{"alive": 1, "plain": 1, "service": 2, "killed": 1, "graceful": 2, "finished": 2} {
		awaitText(t, filepath.Join(project, name), strings.Repeat("ran\n", runs))
	}
}

func TestRestoreKeepsTheInterpreter(t *testing.T) {
	ownRecords(t)
	prefix, path := t.TempDir(), os.Getenv("PATH")
	writeText(t, prefix+"/lib/python3.99/os.py", "")
	require.NoError(t, os.Chmod(writeText(t, prefix+"/bin/python3.99", "#!/bin/sh\necho mine; exec sleep 600\n"), 0o755))
	require.NoError(t, os.Symlink("python3.99", prefix+"/bin/python3"))
	t.Setenv("PATH", prefix+"/bin:"+path)
	id := detach(t, "--auto-start", "--runtime", "python", "--", "-c", "print('other')")
	t.Setenv("PATH", path)
	restart := func(logged string) {
		eventually(t, logged, func() bool { return cli(t, "logs", id).stdout == logged })
		crashSupervisor(t, id)
		cli(t, "restore").ok(t)
	}
	restart("mine\n")
	eventually(t, "the second run", func() bool { return strings.Count(cli(t, "logs", id).stdout, "\n") == 2 })
	require.NoError(t, os.Remove(prefix+"/bin/python3.99"))
	restart("mine\nmine\n")
	assert.Equal(t, "mine\nmine\nother", cli(t, "logs", "-f", id).ok(t))
}

func TestConcurrentRestoresStartOneCopy(t *testing.T) {
	ownRecords(t)
	marker := uniqueSleep()
	id := detach(t, "--auto-start", "sleep", marker)
	crashSupervisor(t, id)
	var all sync.WaitGroup
	for range 6 {
		all.Go(func() { assert.NoError(t, cliCommand(t, "restore").Run()) })
	}
	all.Wait()
	assert.Equal(t, 1, statusByCLI(t, id).Restarts)
	eventually(t, "one copy", func() bool { return processesWith(marker) == 1 })
}

func TestReusedPidIsLeftAlone(t *testing.T) {
	ownRecords(t)
	id := detach(t)
	crashSupervisor(t, id)
	time.Sleep(20 * time.Millisecond) // a later clock tick, as for any reused pid
	stranger := hostCommand(t, "sleep", "600")
	require.NoError(t, stranger.Start())
	impersonate := func(born string) {
		alterRecord(t, id, func(data map[string]any) {
			data["pid"] = stranger.Process.Pid
			for _, role := range []string{"supervisor", "init"} {
				process := data[role].(map[string]any)
				if process["pid"] = stranger.Process.Pid; born != "" {
					process["born"] = born
				}
			}
		})
	}
	stat := func() []string {
		return strings.Fields(readText(t, fmt.Sprint("/proc/", stranger.Process.Pid, "/stat")))
	}
	impersonate("")
	assert.Equal(t, nsbox.StateLost, statusByCLI(t, id).State)
	cli(t, "kill", id).ok(t)
	assert.Equal(t, id+" lost", cli(t, "restore").ok(t))
	assert.NotEqual(t, "Z", stat()[2])

	// With the same start time too, it is taken for the sandbox's init.
	impersonate(stat()[21])
	cli(t, "rm", id).ok(t)
	assert.EqualError(t, stranger.Wait(), "signal: killed")
}

func TestUnreadableRecordsHideNoOthers(t *testing.T) {
	state := ownRecords(t)
	good, damaged, newer := detach(t), detach(t, "true"), detach(t, "true")
	cli(t, "wait", damaged).ok(t)
	cli(t, "wait", newer).ok(t)
	writeText(t, state+"/sandboxes/"+damaged+"/record.json", `{"version":1,"da`)
	writeText(t, state+"/sandboxes/"+newer+"/record.json", `{"version":2,"data":{"state":7}}`)
	assert.Regexp(t, good+" +running", cli(t, "ps").ok(t))
	assert.Equal(t, nsbox.StateUnknown, statusByCLI(t, damaged).State)
	cli(t, "wait", newer).refused(t, "another version")
	assert.Contains(t, cli(t, "restore").stdout, good+" adopted")
	cli(t, "rm", damaged, newer).ok(t)

	require.NoError(t, os.Chmod(state+"/sandboxes", 0o777))
	cli(t, "restore").refused(t, "writable by no other")
	require.NoError(t, os.Chmod(state+"/sandboxes", 0o700))
}

// A crashRound is one sandbox, and one call of nsbox on it that is cut short.
type crashRound struct {
	t             *testing.T
	name, project string
	autoStart     bool

	// span is about how long an uninterrupted call takes.
	span time.Duration
}

// startArgs give a command that counts its runs, and tells if two overlap.
func (r crashRound) startArgs(rest string) []string {
	script := `exec 3>>$0.lock; flock -n 3 || touch overlap; echo >>$0.runs; echo started; ` + rest
	return []string{"start", "--name", r.name, "-w", r.project, "--auto-start=" + strconv.FormatBool(r.autoStart), "sh", "-c", script, r.name}
}

// interrupt kills the CLI, a supervisor or both at a random moment. The
// supervisor is the given one, or else the CLI's child.
func (r crashRound) interrupt(supervisor *os.Process, args ...string) {
	call := cliCommand(r.t, args...)
	require.NoError(r.t, call.Start())
	victims := rand.N(3)
	for deadline := time.Now().Add(rand.N(r.span)); time.Now().Before(deadline); time.Sleep(50 * time.Microsecond) {
		if supervisor == nil && victims > 0 {
			supervisor = firstChild(call)
		}
	}
	if victims > 0 && supervisor != nil {
		_ = supervisor.Kill()
	}
	if victims != 1 || supervisor == nil {
		_ = call.Process.Kill()
	}
	_ = call.Wait()
}

// firstChild returns a handle that never means a later process with the same pid.
func firstChild(parent *exec.Cmd) *os.Process {
	lists, _ := filepath.Glob(fmt.Sprint("/proc/", parent.Process.Pid, "/task/*/children"))
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		for child := range strings.FieldsSeq(string(children)) {
			pid, _ := strconv.Atoi(child)
			process, _ := os.FindProcess(pid)
			if again, _ := os.ReadFile(list); string(again) == string(children) {
				return process
			}
		}
	}
	return nil
}

func TestSIGKILLAtRandomMoments(t *testing.T) {
	parent, cgroupDir := ownCgroup(t)
	t.Setenv("NSBOX_CGROUP_PARENT", parent)
	state, project, marker := ownRecords(t), t.TempDir(), uniqueSleep()
	began := time.Now()
	cli(t, "wait", detach(t, "--name", "timing", "true")).ok(t)
	span := time.Since(began)
	cli(t, "rm", "timing").ok(t)

	seen := map[string]int{}
	for i := range scaled(32, 500) {
		round := crashRound{t: t, name: "r" + strconv.Itoa(i), project: project, autoStart: i%8 >= 4 || i%4 == 3, span: span}
		switch sleeper := round.startArgs("exec sleep " + marker); i % 4 {
		case 0:
			round.interrupt(nil, sleeper...)
		case 1:
			round.interrupt(nil, round.startArgs("exit 0")...)
		case 2:
			supervisor, _ := os.FindProcess(statusByCLI(t, cli(t, sleeper...).ok(t)).Pid)
			round.span /= 2
			round.interrupt(supervisor, "rm", "-f", round.name)
		case 3:
			crashSupervisor(t, cli(t, sleeper...).ok(t))
			round.interrupt(nil, "restore")
		}
		for range 2 {
			found, err := nsbox.Query("")
			require.NoError(t, err)
			for _, d := range found {
				require.NotEqual(t, nsbox.StateUnknown, d.Recorded().State, d.Recorded().Error)
				seen[string(d.Recorded().State)]++
			}
			cli(t, "restore").ok(t)
		}

		allowed := 1 // if rm got as far as the record, or start did not
		if d, err := nsbox.Fetch(round.name); err == nil {
			require.NoError(t, d.Kill(t.Context()))
			status := statusByCLI(t, d.ID())
			allowed += status.Restarts
			require.True(t, round.autoStart || status.Restarts == 0)
			require.NoError(t, d.Remove(t.Context()))
		} else if i%4 < 2 {
			allowed = 0
		}
		runs, _ := os.ReadFile(filepath.Join(project, round.name+".runs"))
		require.LessOrEqual(t, len(runs), allowed, round.name)
		require.Zero(t, processesWith(marker), round.name)
		seen[fmt.Sprint("runs=", len(runs))]++
	}
	t.Log(seen)
	assert.Positive(t, seen["lost"])
	assert.NoFileExists(t, project+"/overlap")
	eventually(t, "nothing to be left", func() bool {
		cli(t, "restore").ok(t)
		records, _ := filepath.Glob(state + "/sandboxes/*")
		return len(records)+len(supervisorsOf(state))+len(subdirectories(cgroupDir)) == 0
	})
}
