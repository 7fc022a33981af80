//go:build linux

package runtimes_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/runtimes"
)

func put(t *testing.T, path, text string) {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o700))
}

// installPython lays out a Python 3.minor.micro whose executable leaves a mark if run.
func installPython(t *testing.T, prefix string, minor, micro int) string {
	t.Helper()
	name := fmt.Sprint("python3.", minor)
	put(t, prefix+"/bin/"+name, "#!/bin/sh\n: >"+os.Getenv("HOME")+"/ran\n")
	put(t, prefix+"/lib/"+name+"/os.py", "")
	put(t, prefix+"/include/"+name+"/patchlevel.h",
		fmt.Sprintf("#define PY_MAJOR_VERSION  3\n#define PY_MINOR_VERSION\t%d\n#define PY_MICRO_VERSION %d\n", minor, micro))
	require.NoError(t, os.Symlink(name, prefix+"/bin/python3"))
	return prefix
}

func freshHome(t *testing.T) string {
	t.Helper()
	home := t.TempDir()
	t.Setenv("HOME", home)
	for _, name := range strings.Fields("PATH PYENV_ROOT PYENV_VERSION XDG_DATA_HOME UV_PYTHON_INSTALL_DIR NVM_DIR CONDA_PREFIX MAMBA_ROOT_PREFIX") {
		t.Setenv(name, "")
	}
	return home
}

func lookup(t *testing.T, name string) *runtimes.Language {
	t.Helper()
	language, err := runtimes.Lookup(name)
	require.NoError(t, err)
	return language
}

func TestVersionPicksAmongManagers(t *testing.T) {
	home := freshHome(t)
	pyenv := installPython(t, home+"/.pyenv/versions/3.90.9", 90, 9)
	uv := installPython(t, home+"/.local/share/uv/python/cpython-3.90.10-linux-x86_64-gnu", 90, 10)
	conda := installPython(t, home+"/miniforge3/envs/my env", 91, 0)
	installPython(t, home+"/miniforge3/envs/newer", 90, 11)
	listed := installPython(t, home+"/elsewhere/env", 92, 0)
	put(t, home+"/.conda/environments.txt", listed+"\n/gone\n")
	python := lookup(t, "Python")

	for version, want := range map[string]string{"3.90": uv, "3.90.9": pyenv, "v3.91.x": conda, "3.92": listed, "system": "", "": ""} {
		found, err := python.Select(version, nil)
		require.NoError(t, err, version)
		assert.Equal(t, want, found.Prefix, version)
	}
	_, err := python.Select("3.90.1", nil)
	require.ErrorContains(t, err, "python3 3.90.1 is not installed; found ")
	require.ErrorContains(t, err, "3.90.9 ("+pyenv+"/bin/python3.90), 3.90.10 (")
	_, err = python.Select(">=3.9", nil)
	require.ErrorContains(t, err, "is not a version")

	found, err := python.Select("3.90", func(i runtimes.Interpreter) bool { return i.Prefix == uv })
	require.NoError(t, err)
	assert.Equal(t, pyenv, found.Prefix)

	put(t, home+"/.pyenv/version", "3.90.9\n")
	t.Setenv("PATH", "relative:"+home+"/.pyenv/shims:/usr/bin")
	for _, version := range []string{"", "3.90"} {
		found, err = python.Select(version, nil)
		require.NoError(t, err)
		assert.Equal(t, pyenv, found.Prefix, "the shell's choice comes first")
	}
	assert.NoFileExists(t, home+"/ran")
}

func TestAPrefixIsNeverAPersonalDirectory(t *testing.T) {
	home := freshHome(t)
	installPython(t, home, 90, 0)
	installPython(t, home+"/.local", 91, 0)
	tools := installPython(t, home+"/tools", 92, 0)
	require.NoError(t, os.Symlink(home, tools+"/alias"))
	t.Setenv("PATH", home+"/bin:"+tools+"/alias/bin:"+home+"/.local/bin:"+tools+"/bin")
	found, err := lookup(t, "python").Select("", nil)
	require.NoError(t, err)
	assert.Equal(t, tools, found.Prefix)
}

func TestNodeFromNvm(t *testing.T) {
	prefix := freshHome(t) + "/.nvm/versions/node/v99.1.2"
	put(t, prefix+"/bin/node", "")
	put(t, prefix+"/include/node/node_version.h", "#define NODE_MAJOR_VERSION 99\n#define NODE_MINOR_VERSION 1\n#define NODE_PATCH_VERSION 2\n")
	found, err := lookup(t, "javascript").Select("99", nil)
	require.NoError(t, err)
	assert.Equal(t, runtimes.Interpreter{Executable: prefix + "/bin/node", Prefix: prefix, Version: "99.1.2"}, found)
}

func TestRegisteredLanguageAsksTheSystemsVersion(t *testing.T) {
	_, err := runtimes.Lookup("cobol")
	require.ErrorContains(t, err, "node, p")
	runtimes.Register("Perl", runtimes.Language{Command: "perl"})
	found, err := lookup(t, "perl").Select("5", nil)
	require.NoError(t, err)
	assert.Regexp(t, `^5\.\d+\.\d+$`, found.Version)
	assert.Panics(t, func() { runtimes.Register("empty", runtimes.Language{}) })
}

func project(files ...string) fstest.MapFS {
	tree := fstest.MapFS{}
	for i := 0; i < len(files); i += 2 {
		tree[files[i]] = &fstest.MapFile{Data: []byte(files[i+1])}
	}
	return tree
}

func TestPythonInputs(t *testing.T) {
	tree := project(
		"requirements.txt", "\ufeff-r req/base.txt # why\r\n# ./no.whl\r\nflask>=3 ; os_name == 'a/b'\r\nx @ https://example.org/x.whl\r\n./local[extra]\r\n-f \\\r\n wheels\r\n",
		"req/base.txt", "--constraint=pins.txt\n-r../requirements.txt\n", "req/pins.txt", "",
		"local/setup.py", "", "local/__pycache__/x.pyc", "", "wheels/a.whl", "", "b.whl", "", "main.py", "")
	python := lookup(t, "python")
	names, err := python.Inputs(tree, []string{"b.whl", "requests"}, true)
	require.NoError(t, err)
	assert.ElementsMatch(t, []string{"requirements.txt", "req/base.txt", "req/pins.txt", "local/setup.py", "wheels/a.whl", "b.whl"}, names)

	names, err = python.Inputs(tree, []string{"requests"}, false)
	require.NoError(t, err)
	assert.Empty(t, names)

	for text, want := range map[string]string{"-e .": "the project itself", "-r ../x.txt": "outside the project", "-r gone.txt": "gone.txt"} {
		_, err = python.Inputs(project("requirements.txt", text), nil, true)
		assert.ErrorContains(t, err, want)
	}
}

func TestADirectoryNamedOftenIsWalkedOnce(t *testing.T) {
	allocations := func(count int) float64 {
		files := []string{"requirements.txt", strings.Repeat("./local\n", count)}
		for i := range count {
			files = append(files, "local/"+strings.Repeat("a", i+1), "")
		}
		tree := project(files...)
		return testing.AllocsPerRun(1, func() {
			names, err := lookup(t, "python").Inputs(tree, nil, true)
			require.NoError(t, err)
			require.Len(t, names, count+1)
		})
	}
	assert.Less(t, allocations(200), 12*allocations(20))
}

func TestNodeInputs(t *testing.T) {
	node := lookup(t, "node")
	names, err := node.Inputs(project(
		"package.json", "\ufeff"+`{"dependencies": {"a": "^1", "b": "file:vendor/b"}, "devDependencies": {"c": "user/repo"}}`,
		"package-lock.json", "{}", "vendor/b/index.js", "", "index.js", ""), nil, true)
	require.NoError(t, err)
	assert.ElementsMatch(t, []string{"package.json", "package-lock.json", "vendor/b/index.js"}, names)

	_, err = node.Inputs(project("package.json", "{"), nil, true)
	assert.ErrorContains(t, err, "package.json: ")
}
