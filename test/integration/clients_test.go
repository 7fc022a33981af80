//go:build linux

package integration

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A clientProject is a scratch directory in which a client is installed and used.
type clientProject struct {
	t   *testing.T
	dir string
}

// newClientProject copies parts of clients/NAME to src, since building writes there.
func newClientProject(t *testing.T, name string, parts ...string) clientProject {
	t.Parallel()
	source, err := filepath.Abs("../../clients/" + name)
	require.NoError(t, err)
	// Not t.TempDir, whose long name would overflow a socket's address.
	dir, err := os.MkdirTemp("", name)
	require.NoError(t, err)
	t.Cleanup(func() {
		defer os.RemoveAll(dir)
		eventually(t, "private servers to clean up", func() bool {
			left, _ := filepath.Glob(dir + "/state/servers-v1/private-*")
			return left == nil
		})
	})
	p := clientProject{t, dir}
	p.run(`mkdir src; to=$PWD/src; cd "$0"; cp -r README.md LICENSE src "$@" "$to"`, append([]string{source}, parts...)...)
	return p
}

func (p clientProject) run(script string, args ...string) string {
	p.t.Helper()
	cmd := hostCommand(p.t, "sh", append([]string{"-ec", script}, args...)...)
	cmd.Dir = p.dir
	cmd.Env = append(os.Environ(), "PATH="+os.Getenv("NSBOX_BIN_DIR")+":"+os.Getenv("PATH"), "NSBOX_URL=", "NSBOX_TOKEN=",
		"NSBOX_STATE_DIR="+p.dir+"/state", "npm_config_cache="+p.dir+"/npm", "npm_config_offline=true", "npm_config_audit=false")
	return finish(p.t, cmd).ok(p.t)
}

func TestClientPython(t *testing.T) {
	p := newClientProject(t, "python", "pyproject.toml", "tests")
	const pip = "/usr/bin/python3 -m pip -q --disable-pip-version-check "
	p.run(pip + "wheel --no-index --no-build-isolation ./src")
	p.run(pip + "install --no-index --target site nsbox-*.whl")
	assert.FileExists(t, p.dir+"/site/nsbox/py.typed")
	p.run("PYTHONPATH=$PWD/site /usr/bin/python3 -m unittest discover -s src/tests")
	if longTest() {
		p.run(pip + "install --no-index --no-build-isolation --target direct ./src; test -e direct/nsbox/_sync/client.py")
	}
}

func TestClientNode(t *testing.T) {
	p := newClientProject(t, "node", "package.json", "test")
	p.run(`mkdir linked; cd linked; npm install ../src; node -e 'import("nsbox")'`)
	writeText(t, p.dir+"/app/package.json", `{"type": "module"}`)
	p.run("cd app; npm install ./$(npm pack -s ../src); mv ../src/test .; rm -r ../src")
	assert.FileExists(t, p.dir+"/app/node_modules/nsbox/src/api.d.ts")
	p.run("cd app; node test/client.test.js")
}

func TestMCPThroughTheTypeScriptClient(t *testing.T) {
	p := newClientProject(t, "node", "package.json", "test")
	modules, err := filepath.Abs("../../clients/node/node_modules")
	require.NoError(t, err)
	require.DirExists(t, modules, "run: make clients/node/node_modules")
	p.run(`ln -s "$0" .; node src/test/mcp.test.js`, modules)
}
