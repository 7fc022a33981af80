//go:build linux

package integration

import (
	"encoding/json"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/test/testnet"
)

// cpythonDifferences are the tests that pass outside and not inside, by the rule of
// docs/compatibility.md that they follow from.
var cpythonDifferences = map[string][]string{
	"Only one user and one group exist": {
		"*.test_chown_without_permission", "*.POSIXProcessTestCase.test_user", "*.POSIXProcessTestCase.test_group",
	},
	"No set-ID files in host directories": {"*.test_exist_ok_s_isgid_directory"},
}

func cpythonSuites() []string {
	if !longTest() {
		return []string{
			"test_posix", "test_os.ChownFileTests test_os.MakedirTests test_os.PseudoterminalTests test_os.TestScandir test_os.MemfdTests",
			"test_socket.GeneralModuleTests test_socket.TestUnixDomain test_signal.PosixTests test_threading.TimerTests",
			"test_asyncio.test_subprocess.SubprocessPidfdWatcherTests.test_stdin_stdout test_multiprocessing_fork.WithProcessesTestSharedCTypes",
		}
	}
	return strings.Fields(`test_multiprocessing_spawn test_multiprocessing_forkserver test_multiprocessing_fork test_concurrent_futures
		test_asyncio test_subprocess test_signal test_socket test_threading test_os test_posix`)
}

// startVerdicts starts CPython's tests through a prefix, in a directory of their own.
func startVerdicts(t *testing.T, prefix, names []string) (wait func() map[string]string) {
	dir, err := os.MkdirTemp("", "cpython")
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(dir)) })
	require.NoError(t, os.Chmod(dir, 0o777))
	writeText(t, dir+"/verdicts.py", readText(t, "testdata/verdicts.py"))
	args := slices.Concat(prefix, []string{"/usr/bin/python3", "verdicts.py"}, names)
	cmd, output := exec.CommandContext(t.Context(), args[0], args[1:]...), new(strings.Builder)
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = dir, output, output, patience
	require.NoError(t, cmd.Start())
	return func() (verdicts map[string]string) {
		require.NoError(t, cmd.Wait(), output)
		require.NoError(t, json.Unmarshal([]byte(readText(t, filepath.Join(dir, "verdicts.json"))), &verdicts))
		return verdicts
	}
}

func documentedDifference(t *testing.T, name string) bool {
	for rule, patterns := range cpythonDifferences {
		if slices.ContainsFunc(patterns, func(pattern string) bool { matches, _ := path.Match(pattern, name); return matches }) {
			return assert.Contains(t, readText(t, "../../docs/compatibility.md"), rule)
		}
	}
	return false
}

func TestCPythonPassesInsideWhatItPassesOutside(t *testing.T) {
	if testnet.Enter(t) == nil {
		return
	}
	inside := []string{binary("nsbox"), "run", "-w", ".", "--"}
	outside := []string{"env", "-i", "PATH=/usr/bin:/bin", "LANG=C.UTF-8"}
	if isRoot() {
		outside = append(outside, "setpriv", "--reuid", "65534", "--regid", "65534", "--clear-groups")
	}
	for _, suite := range cpythonSuites() {
		names := strings.Fields(strings.ReplaceAll(" "+suite, " ", " test."))
		t.Run(names[0], func(t *testing.T) {
			t.Parallel()
			awaitInside := startVerdicts(t, inside, names)
			want, got := startVerdicts(t, outside, names)(), awaitInside()
			maps.DeleteFunc(want, func(_, verdict string) bool { return verdict != "pass" })
			require.NotEmpty(t, want, "install libpython3.11-testsuite")
			differing := 0
			for name := range want {
				if got[name] == "pass" {
					continue
				}
				if documentedDifference(t, name) {
					differing++
				} else { // some depend on timing
					assert.Equal(t, "pass", startVerdicts(t, inside, []string{name})()[name], "%s, at first %s", name, got[name])
				}
			}
			t.Logf("%d pass outside, and %d of them differ inside as documented", len(want), differing)
		})
	}
}
