package config_test

import (
	"flag"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

var update = flag.Bool("update", false, "rewrite the published schema")

const sampleJSON = `{"projectDir": "data", "runtime": {"language": "python", "venv": "test", "version": 3.10},
"startArgs": ["-c", "print('Hello')\n"], "network": {"allowInternet": true, "allowListen": [19999]},
"envs": {"z": "1", "Path": "$z:007"}, "limits": {"cpu": 0.5, "mem": 0.25, "tmp": 64, "timeout": 2}}
`

const sampleYAML = `# A comment.
projectDir: data
runtime:
  language: python
  venv: test # another
  version: 3.10
startArgs:
  - -c
  - |
    print('Hello')
network:
  allowInternet: yes
  allowListen: [19999]
envs:
  z: 1
  Path: $z:007
limits: {cpu: 0.5, mem: 0.25, tmp: 64, timeout: 2}
`

func asUTF16(text string) string {
	var out []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		out = append(out, byte(unit), byte(unit>>8))
	}
	return string(out)
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	shout := strings.NewReplacer("projectDir", "PROJECTDIR", "limits", "Limits", "mem", "MEM", "allowInternet", "allowinternet", "python", "Python")
	forms := map[string]func(string) string{
		"clean":  func(s string) string { return s },
		"crlf":   func(s string) string { return strings.ReplaceAll(s, "\n", "\r\n") },
		"bom":    func(s string) string { return "\ufeff" + s },
		"utf-16": asUTF16,
		"case":   shout.Replace,
	}
	for name, sample := range map[string]string{"c.json": sampleJSON, "c.yaml": sampleYAML, "json.conf": sampleJSON, "doc.yml": "---\n" + sampleYAML + "...\n"} {
		for form, change := range forms {
			path := writeFile(t, name, change(sample))
			cfg, err := config.Load(path)
			require.NoError(t, err, name, form)
			assert.Equal(t, nsbox.Config{
				ProjectDir: filepath.Join(filepath.Dir(path), "data"),
				Runtime:    nsbox.Runtime{Language: "python", Venv: "test", Version: "3.10"},
				StartArgs:  []string{"-c", "print('Hello')\n"},
				Network:    nsbox.Network{AllowInternet: true, AllowListen: []string{"19999"}},
				Env:        []string{"z=1", "Path=$z:007"},
				Limits:     nsbox.Limits{CPU: 0.5, Memory: 256 << 20, Tmp: 64 << 20, Timeout: 2 * time.Second},
			}, cfg, "%s, %s", name, form)
		}
	}
}

func TestYAMLKeepsTextAsSpelled(t *testing.T) {
	cfg, err := config.Decode([]byte(`
runtime: node@20
gpu: [0, 1]
startArgs: [010, 0x1F, 1_000, 1e3, no, True, 2024-01-02, !!str 5, 'it''s', "a\tb"]
network:
  allowListen: [8080:80, 22:22]
  allowList:
    - :443
    - "*.example.org"
volumes:
  - &base {source: /a, readOnly: true}
  - <<: *base
    source: /b
limits:
`), "")
	require.NoError(t, err)
	assert.Equal(t, nsbox.Config{
		Runtime: nsbox.Runtime{Language: "node", Version: "20"}, GPU: "0,1",
		StartArgs: []string{"010", "0x1F", "1_000", "1e3", "no", "True", "2024-01-02", "5", "it's", "a\tb"},
		Network:   nsbox.Network{AllowListen: []string{"8080:80", "22:22"}, AllowList: []string{":443", "*.example.org"}},
		Volumes:   []nsbox.Volume{{Source: "/a", ReadOnly: true}, {Source: "/b", ReadOnly: true}},
	}, cfg)
}

func TestErrorsNameTheFileAndKey(t *testing.T) {
	bomb := "a: &a [1,1,1,1,1,1,1,1]\n"
	for _, pair := range []string{"ba", "cb", "dc", "ed", "fe", "gf"} {
		bomb += pair[:1] + ": &" + pair[:1] + " [" + strings.Repeat("*"+pair[1:]+", ", 8) + "1]\n"
	}
	for _, test := range []struct{ name, text, want string }{
		{"c.yaml", "name: a\nlimits:\n  memory: 1G", `:3: unknown key "limits.memory"; the nearest known key is "limits.mem"`},
		{"c.json", "{\n\"nettwork\": {}}", `:2: unknown key "nettwork"; the nearest known key is "network"`},
		{"c.yaml", "timeout: 1s", `nearest known key is "limits.timeout"`},
		{"c.yaml", "network: {allow_internet: true}", `nearest known key is "network.allowInternet"`},
		{"c.yaml", "limits.mem: 1", `put "mem" inside "limits"`},
		{"c.yaml", "volumes: [{source: /a, readonyl: true}]", `:1: volumes: item 1: unknown key "readonyl"; the nearest known key is "readOnly"`},
		{"c.yaml", "limits:\n  mem: lots", `:2: limits.mem: "lots" is not a size`},
		{"c.yaml", "limits: {mem: 268435456}", "counts units of 1G"},
		{"c.yaml", "limits: 5", "limits: want a mapping"},
		{"c.yaml", "startArgs: a b", "startArgs: want a list"},
		{"c.yaml", "envs: [HOME]", "use the flag -e HOME"},
		{"c.yaml", "secrets: [{name: K, value: x}]", `unknown key "value"`},
		{"c.yaml", "secrets: [{name: K, host: ''}]", "NAME[@HOST]"},
		{"c.yaml", "network:\n  allowList:\n    - *.example.org", `write "*.example.org" in quotes`},
		{"c.yaml", "extraOptions: [-f, other.yaml]", "extraOptions: unknown shorthand flag"},
		{"c.yaml", "extraOptions: [--memory, 5]", "extraOptions: --memory: the bare size"},
		{"c.yaml", "extraOptions: [ls]", "is not a flag"},
		{"c.yaml", "name: a\nnetwork: {allowList: [a.org:443, a.org:0]}", ":2: network.allowList: item 2: bad network rule"},
		{"c.yaml", "network:\n  blockList: http://a.org", ":2: network.blockList: bad network rule"},
		{"c.yaml", "network:\n  allowListen: [x]", ":2: network.allowListen: item 1: "},
		{"c.yaml", "network:\n  dns: a.org", ":2: network.dns: "},
		{"c.yaml", "name: a\nNAME: b", ":2: NAME: given twice"},
		{"c.yaml", "name: a\n---\nname: b", "more than one YAML document"},
		{"c.yaml", "name: \"a\nx: 1", "invalid YAML"},
		{"c.yaml", "name:\u00a0a\nnoLog: true", "line 1 has a no-break space"},
		{"c.yaml", "name: caf\xe9", "save it as UTF-8"},
		{"c.yaml", "name: &a [*a]", "levels deep"},
		{"c.yaml", "name: " + strings.Repeat("[", 10_000), "levels deep"},
		{"c.yaml", bomb, "aliases expand"},
		{"c.json", `{"name": "a\u0000"}`, "name: contains a NUL"},
		{"c.json", "{\"name\": \"a\",\n\"noLog\": true,}", ":2: invalid JSON"},
		{"c.json", `{"name": "a"`, "invalid JSON: unexpected EOF"},
		{"c.json", `{} {}`, "more text follows"},
		{"c.json", `[]`, "want a mapping, not a list"},
		{"c.json", strings.Repeat("[", 100_000), "levels deep"},
		{"c.json", strings.Repeat(" ", config.MaxSize+1), "limit of 1M"},
	} {
		path := writeFile(t, test.name, test.text)
		_, err := config.Load(path)
		var located *config.Error
		require.ErrorAs(t, err, &located, "%.60s", test.text)
		assert.Contains(t, err.Error(), test.want)
		assert.True(t, strings.HasPrefix(err.Error(), path+":"), err)
	}
}

func TestEmptyFileIsTheZeroConfig(t *testing.T) {
	for _, text := range []string{"", "\n", "# nothing\n", "{}", "null", "---\n"} {
		cfg, err := config.Decode([]byte(text), "")
		require.NoError(t, err, text)
		assert.Zero(t, cfg)
	}
}

// A field that is added to Config fails this test until it has a key.
func TestEveryFieldSurvivesEncoding(t *testing.T) {
	want := everything()
	want.StartCmd = "sh"
	var requireSet func(v reflect.Value)
	requireSet = func(v reflect.Value) {
		for i := range v.NumField() {
			if field := v.Type().Field(i); field.Type.Kind() == reflect.Struct {
				requireSet(v.Field(i))
			} else if field.IsExported() && field.Tag.Get("json") != "-" {
				require.False(t, v.Field(i).IsZero(), field.Name)
			}
		}
	}
	requireSet(reflect.ValueOf(want))

	withValue := want
	withValue.Secrets = []nsbox.Secret{want.Secrets[0], {Name: "L", Value: "hunter2"}}
	data, err := config.Encode(withValue)
	require.NoError(t, err)
	for _, text := range []string{string(data), "# now it is YAML\n" + string(data)} {
		got, err := config.Decode([]byte(text), "")
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
}

func TestPublishedSchemaIsCurrent(t *testing.T) {
	const path = "../../docs/config.schema.json"
	schema, err := config.Schema()
	require.NoError(t, err)
	if *update {
		require.NoError(t, os.WriteFile(path, schema, 0o644))
	}
	published, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, string(schema), string(published), "run: go test ./pkg/config -run Schema -update")
}

func TestManualListsEveryFlag(t *testing.T) {
	manual, err := os.ReadFile("../../docs/configuration.md")
	require.NoError(t, err)
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	config.NewFlags(set)
	set.VisitAll(func(f *pflag.Flag) {
		assert.Regexp(t, "--"+f.Name+"[ `]", string(manual))
	})
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte(sampleJSON))
	f.Add([]byte(sampleYAML))
	f.Add([]byte("volumes:\n- &a {source: /a}\n- <<: *a\nextraOptions: [--rw, '/a:/b', --secret, K@h]\ngpu: [0]"))
	f.Fuzz(func(t *testing.T, data []byte) {
		cfg, err := config.Decode(data, "/base")
		if err != nil {
			return
		}
		first, err := config.Encode(cfg)
		require.NoError(t, err)
		again, err := config.Decode(first, "/elsewhere")
		require.NoError(t, err)
		second, err := config.Encode(again)
		require.NoError(t, err)
		require.Equal(t, string(first), string(second))
	})
}
