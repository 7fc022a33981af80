//go:build linux

package integration

import (
	"bytes"
	"cmp"
	"context"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// runtimeConfig selects the system's interpreter, or the version that a variable
// such as NSBOX_TEST_PYTHON names.
func runtimeConfig(language string) nsbox.Config {
	version := cmp.Or(os.Getenv("NSBOX_TEST_"+strings.ToUpper(language)), "system")
	return nsbox.Config{Runtime: nsbox.Runtime{Language: language, Version: version}}
}

func warmPool(t *testing.T, config nsbox.Config, preload ...string) *nsbox.Pool {
	t.Helper()
	pool, err := nsbox.NewPool(context.WithoutCancel(t.Context()), config, nsbox.PoolOptions{Size: 1, Warm: true, Preload: preload})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, pool.Close()) })
	return pool
}

func warmBox(t *testing.T, pool *nsbox.Pool) *nsbox.Sandbox {
	t.Helper()
	eventually(t, "a ready sandbox", func() bool { return pool.Stats().Ready > 0 })
	box, err := pool.Get(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, box.Close()) })
	return box
}

// observed is all that a caller learns from a run.
type observed struct {
	Stdout, Stderr, Out, Files string
	Reason                     nsbox.Reason
	ExitCode                   int
}

var nodeOwnFrames = regexp.MustCompile(`(?m)^ +at .*(node:|\[eval\]-wrapper).*?( \{)?\n`)

// observe also reports whether the program ran in a warm interpreter.
func observe(t *testing.T, box *nsbox.Sandbox, s sample, script string) (o observed, warm bool) {
	t.Helper()
	for name, text := range s.files {
		require.NoError(t, box.WriteFile(name, []byte(text), 0o644))
	}
	program := nsbox.Program{Code: s.code, Args: []string{"-x", "", "é b"}}
	if script != "" {
		require.NoError(t, box.WriteFile(script, []byte(s.code), 0o644))
		program.Code, program.File = "", script
	}
	var stdout, stderr bytes.Buffer
	cmd := box.Program(t.Context(), program)
	cmd.Stdout, cmd.Stderr, cmd.Env, cmd.Timeout = &stdout, &stderr, s.env, patience
	if s.name == "order of streams" {
		cmd.Stderr = &stdout
	}
	if s.stdin != "" {
		cmd.Stdin = strings.NewReader(s.stdin)
	}
	require.NoError(t, cmd.Start())
	_ = cmd.Wait()
	out, _ := box.ReadFile("out")
	o = observed{
		Stdout: stdout.String(), Stderr: nodeOwnFrames.ReplaceAllString(stderr.String(), "$2"), Out: string(out),
		Reason: cmd.Result.Reason, ExitCode: cmd.Result.ExitCode,
	}
	entries, err := box.ReadDir(".")
	require.NoError(t, err)
	for _, entry := range entries {
		o.Files += entry.Name() + " "
	}
	return o, cmd.Warm()
}

func compareWarmAndCold(t *testing.T, config nsbox.Config, pool *nsbox.Pool, samples []sample, script string) {
	t.Helper()
	for _, s := range samples {
		t.Run(cmp.Or(script, "code")+"/"+s.name, func(t *testing.T) {
			want, _ := observe(t, newBox(t, config), s, script)
			got, warm := observe(t, warmBox(t, pool), s, script)
			assert.Equal(t, want, got)
			assert.Equal(t, !s.cold, warm, "whether it ran warm")
		})
	}
}

func TestWarmPythonMatchesCold(t *testing.T) {
	config := runtimeConfig("python")
	pool := warmPool(t, config)
	compareWarmAndCold(t, config, pool, pythonSamples, "")
	compareWarmAndCold(t, config, pool, pythonSamples[:scaled(7, len(pythonSamples))], "main.py")

	config.Env = []string{"PYTHONPATH=/workspace/lib", "PYTHONUNBUFFERED="}
	compareWarmAndCold(t, config, warmPool(t, config), pythonSamples[:scaled(1, 10)], "")
}

func TestWarmPreloadedPythonMatchesCold(t *testing.T) {
	config := runtimeConfig("python")
	compareWarmAndCold(t, config, warmPool(t, config, "json", "numpy", "this"), preloadedPythonSamples, "")
}

func TestWarmNodeMatchesCold(t *testing.T) {
	config := runtimeConfig("node")
	pool := warmPool(t, config)
	compareWarmAndCold(t, config, pool, nodeSamples, "")
	compareWarmAndCold(t, config, pool, nodeCodeSamples, "")
	compareWarmAndCold(t, config, pool, nodeSamples[:scaled(5, len(nodeSamples))], "main.js")
	compareWarmAndCold(t, config, pool, []sample{{name: "module", code: nodeCodeSamples[1].code}}, "main.mjs")
}

func TestWarmRunsShareNoRandomness(t *testing.T) {
	for language, test := range map[string]struct{ preload, code string }{
		"python": {"random", "import random; print(random.random(), hash('a'))"},
		"node":   {"node:os", "console.log(Math.random())"},
	} {
		pool := warmPool(t, runtimeConfig(language), test.preload)
		seen := map[string]bool{}
		for range 3 {
			cmd := warmBox(t, pool).Program(t.Context(), nsbox.Program{Code: test.code})
			output, err := cmd.Output()
			require.NoError(t, err)
			require.True(t, cmd.Warm())
			for _, number := range strings.Fields(string(output)) {
				assert.False(t, seen[number], number)
				seen[number] = true
			}
		}
	}
}

func TestWarmLimitsStartWithTheProgram(t *testing.T) {
	modules := t.TempDir()
	writeText(t, modules+"/slow.py", "import time\nwhile time.process_time() < 0.4: pass\nprint('noise' * 20000)")
	config := runtimeConfig("python")
	config.Volumes, config.Env = []nsbox.Volume{{Source: modules, Target: "/modules", ReadOnly: true}}, []string{"PYTHONPATH=/modules"}
	config.Limits = nsbox.Limits{CPUTime: 300 * time.Millisecond, Output: 1000, Memory: 128 << 20}
	pool := warmPool(t, config, "slow")
	for code, want := range map[string]nsbox.Reason{
		"import slow":                nsbox.ReasonExited,
		"while True: pass":           nsbox.ReasonCPUTime,
		"import time; time.sleep(9)": nsbox.ReasonTimeout,
		"print('x' * 2000)":          nsbox.ReasonOutputLimit,
		"b'x' * (300 << 20)":         nsbox.ReasonOOM,
	} {
		cmd := warmBox(t, pool).Program(t.Context(), nsbox.Program{Code: code})
		if want == nsbox.ReasonTimeout {
			cmd.Timeout = 100 * time.Millisecond
		}
		output, _ := cmd.Output()
		require.True(t, cmd.Warm(), code)
		assert.Equal(t, want, cmd.Result.Reason, code)
		assert.NotContains(t, string(output), "noise")
	}
}

func TestWarmInterpreterGivesWay(t *testing.T) {
	config := runtimeConfig("python")
	pool := warmPool(t, config, "numpy")
	run := func(box *nsbox.Sandbox) (warm bool) {
		cmd := box.Program(t.Context(), nsbox.Program{Code: "print(1)"})
		output, err := cmd.Output()
		require.NoError(t, err)
		require.Equal(t, "1\n", string(output))
		return cmd.Warm()
	}
	box := warmBox(t, pool)
	assert.True(t, run(box))
	assert.False(t, run(box), "it serves one program")

	box = warmBox(t, pool)
	assert.NotContains(t, shell(t, box, "cat /proc/[0-9]*/comm"), "python")
	assert.False(t, run(box))

	eventually(t, "a ready sandbox", func() bool { return pool.Stats().Ready > 0 })
	config.Limits.Memory = 16 << 20
	box, err := pool.GetFor(t.Context(), config)
	require.NoError(t, err)
	defer box.Close()
	assert.False(t, run(box), "it would not fit the lower limit")
}

func TestWarmInterpreterThatDiedIsReplaced(t *testing.T) {
	modules := t.TempDir()
	writeText(t, modules+"/doomed.py", "import signal\nsignal.setitimer(signal.ITIMER_REAL, 0.3)")
	config := runtimeConfig("python")
	config.ProjectDir, config.Env = modules, []string{"PYTHONPATH=/workspace"}
	box := warmBox(t, warmPool(t, config, "doomed"))
	eventually(t, "its end", func() bool {
		usage, err := box.Usage()
		return err == nil && usage.Pids == 0
	})
	output, err := box.Program(t.Context(), nsbox.Program{Code: "print(1)"}).Output()
	require.NoError(t, err)
	assert.Equal(t, "1\n", string(output))
}

func TestWarmPoolReportsABadPreload(t *testing.T) {
	for _, language := range []string{"python", "node"} {
		_, err := nsbox.NewPool(t.Context(), runtimeConfig(language), nsbox.PoolOptions{Preload: []string{"no_such_module"}})
		require.ErrorContains(t, err, "no_such_module")
	}
	_, err := nsbox.NewPool(t.Context(), nsbox.Config{}, nsbox.PoolOptions{Warm: true})
	require.ErrorContains(t, err, "needs a runtime")
}

func TestWarmPythonSkipsTeardownThatNothingNeeds(t *testing.T) {
	config := runtimeConfig("python")
	config.Env = []string{"PYTHONVERBOSE=1"}
	for _, preload := range [][]string{nil, {"numpy"}} {
		pool := warmPool(t, config, preload...)
		for code, tornDown := range map[string]bool{"import json": false, "f = open('out', 'w')": true} {
			output, err := warmBox(t, pool).Program(t.Context(), nsbox.Program{Code: code}).CombinedOutput()
			require.NoError(t, err)
			assert.Equal(t, tornDown, strings.Contains(string(output), "# cleanup"), "%s with %s", code, preload)
		}
	}
}
