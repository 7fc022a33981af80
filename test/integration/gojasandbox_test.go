//go:build linux

package integration

import (
	"context"
	"os"
	"testing"

	"github.com/dop251/goja"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/gojasandbox"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

const scriptHelpers = `
const shell = (script, more) => sandbox.start({startCmd: "sh", startArgs: ["-c", script], ...more});
const thrown = (action) => { try { action() } catch (e) { return [e.name, e.code, e.message].join(" ") } };`

// scriptHost returns a function that evaluates JavaScript in one runtime.
func scriptHost(t *testing.T, options gojasandbox.Options) func(source string) any {
	t.Helper()
	options.Owner = t.Name() + options.Owner
	module, err := gojasandbox.New(options)
	require.NoError(t, err)
	vm := goja.New()
	require.NoError(t, module.Install(context.WithoutCancel(t.Context()), vm))
	evaluate := func(source string) any {
		t.Helper()
		value, err := vm.RunString(source)
		require.NoError(t, err, source)
		return value.Export()
	}
	evaluate(scriptHelpers)
	t.Cleanup(func() { evaluate("sandbox.query().forEach(box => box.remove())") })
	return evaluate
}

func TestScriptRunsASandbox(t *testing.T) {
	js := scriptHost(t, gojasandbox.Options{})
	js(`const box = shell("echo $GREETING; echo err >&2; exit 3", {name: "job", envs: ["GREETING=你好"]})`)
	assert.Equal(t, "exited 3", js(`const result = box.wait(60000); result.reason + " " + result.exitCode`))
	assert.Equal(t, map[string]any{"stdout": "你好\n", "stderr": "err\n", "truncated": false}, js("box.logs()"))
	assert.Equal(t, "ended", js("sandbox.fetch(box.id).status().state"))
	assert.EqualValues(t, 3, js(`sandbox.query("job")[0].wait(0).exitCode`))
	assert.Equal(t, `["id","name"]`, js("JSON.stringify(Object.keys(box).sort())"))

	js("box.remove()")
	assert.Nil(t, js("sandbox.fetch(box.id)"))
}

func TestScriptWaitsAndKills(t *testing.T) {
	js := scriptHost(t, gojasandbox.Options{})
	js(`const box = shell("sleep 600")`)
	assert.Nil(t, js("box.wait(20)"))
	assert.Equal(t, "running", js("box.status().state"))
	assert.Equal(t, "killed", js("box.kill(); box.kill(); box.wait().reason"))
	for _, misuse := range []string{"box.wait(-1)", "box.wait('1s')", "sandbox.start('ls')", "sandbox.fetch()", "sandbox.query(null)"} {
		assert.Regexp(t, "^TypeError", js("thrown(() => "+misuse+")"), misuse)
	}
}

func TestScriptStaysUnderTheCeiling(t *testing.T) {
	dir := t.TempDir()
	js := scriptHost(t, gojasandbox.Options{Ceiling: nsbox.Config{Limits: nsbox.Limits{Tmp: 8 << 20}}})
	assert.Equal(t, "4096\n", js(`const box = shell("df -k --output=size /tmp | tail -1 | tr -dc 0-9; echo", {limits: {tmp: "4M"}}); box.wait(); box.logs().stdout`))
	for config, want := range map[string]string{
		`{limits: {tmp: "9M"}}`:            "denied limits.tmp",
		`{network: {allowInternet: true}}`: "denied network.allowInternet",
		`{projectDir: "` + dir + `"}`:      "denied projectDir",
		`{limits: {memmory: "1M"}}`:        "invalid .*memmory",
	} {
		assert.Regexp(t, "^SandboxError "+want, js(`thrown(() => shell("touch x", `+config+`))`))
	}
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Empty(t, entries)
	assert.Nil(t, js(`try { sandbox.start({gpu: "all"}) } catch (e) { e.value }`), "no Go value reaches a script")
}

func TestScriptSeesOnlyItsOwnersSandboxes(t *testing.T) {
	mine := scriptHost(t, gojasandbox.Options{Owner: "a"})
	id := mine(`sandbox.start({name: "shared"}).id`).(string)
	fetch := `sandbox.fetch("` + id + `")?.name`

	assert.Equal(t, "shared", scriptHost(t, gojasandbox.Options{Owner: "a"})(fetch))
	theirs := scriptHost(t, gojasandbox.Options{Owner: "b"})
	assert.Nil(t, theirs(fetch))
	assert.EqualValues(t, 0, theirs(`sandbox.query("shared").length + sandbox.query().length`))
}

func TestScriptSandboxesAreBounded(t *testing.T) {
	js := scriptHost(t, gojasandbox.Options{MaxRunning: 1, MaxEnded: 1})
	js(`const first = sandbox.start({name: "1"})`)
	assert.Regexp(t, "^SandboxError busy", js("thrown(() => sandbox.start())"))
	js(`first.kill(); sandbox.start({name: "2"}).kill(); sandbox.start({name: "3"})`)
	assert.Equal(t, "2,3", js("sandbox.query().map(box => box.name).join()"))
}

func TestScriptWaitEndsWithTheContext(t *testing.T) {
	id := scriptHost(t, gojasandbox.Options{})("sandbox.start().id").(string)
	module, err := gojasandbox.New(gojasandbox.Options{Owner: t.Name()})
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	vm := goja.New()
	require.NoError(t, module.Install(ctx, vm))
	_, err = vm.RunString(`sandbox.fetch("` + id + `").wait(600000)`)
	assert.ErrorContains(t, err, "context canceled")
}
