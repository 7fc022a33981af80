//go:build linux

package integration

import (
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/nsbox/nsbox/test/testnet"
)

// buildSite makes a wheel, an npm package and a git repository, as static files.
const buildSite = `
mkdir -p simple/hello wheel/hello-1.0.dist-info package work
cd wheel
echo 'print("from pip")' >hello.py
printf 'Metadata-Version: 2.1\nName: hello\nVersion: 1.0\n' >hello-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >hello-1.0.dist-info/WHEEL
touch hello-1.0.dist-info/RECORD
/usr/bin/python3 -m zipfile -c ../simple/hello/hello-1.0-py3-none-any.whl *
cd ..
echo '{"name": "hello", "version": "1.0.0"}' >package/package.json
echo 'console.log("from npm")' >package/index.js
tar czf hello.tgz package
echo '{"name": "hello", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {"name": "hello", "version": "1.0.0",
  "dist": {"tarball": "https://files.example.org/hello.tgz"}}}}' >hello
echo 'from git' >work/README
git -C work init -q
git -C work add README
git -C work -c user.name=test -c user.email=test@example.org -c commit.gpgsign=false commit -qm test
git clone -q --bare work repo.git
git -C repo.git update-server-info
echo 'from curl' >file`

func TestClientsThroughANameRule(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	site := t.TempDir()
	build := hostCommand(t, "sh", "-ec", buildSite)
	build.Dir = site
	finish(t, build).ok(t)
	world.ServeHTTPS(t, "files.example.org", http.FileServer(http.Dir(site)))

	// The test's root takes the place of the system's, so clients find it as they find those.
	const roots = "/etc/ssl/certs/ca-certificates.crt"
	trust := []string{"--ro", filepath.Dir(writeText(t, filepath.Join(t.TempDir(), "certs", filepath.Base(roots)), readText(t, world.CAFile(t)))) +
		":" + filepath.Dir(roots), "-e", "NODE_EXTRA_CA_CERTS=" + roots}
	for client, script := range map[string]string{
		"curl": "curl -sS https://files.example.org/file",
		"git":  "git clone -q https://files.example.org/repo.git && cat repo/README",
		"pip":  "/usr/bin/python3 -m pip install -q --retries 0 --disable-pip-version-check -t . -i https://files.example.org/simple hello && python3 hello.py",
		"npm":  "npm install --silent --no-audit --fetch-retries 0 --registry https://files.example.org hello && node node_modules/hello",
	} {
		t.Run(client, func(t *testing.T) {
			eachUplink(t, func(t *testing.T, uplink string) {
				flags := append([]string{"--uplink", uplink, "--allow", "files.example.org:443"}, trust...)
				assert.Equal(t, "from "+client, runShell(t, script, flags...).ok(t))
			})
			if client == "curl" || longTest() {
				refused := runShell(t, script, append([]string{"--allow", "files.example.org:80"}, trust...)...)
				assert.NotZero(t, refused.code)
				assert.True(t, strings.HasSuffix(refused.stderr, "allow it with --allow files.example.org:443\n"), refused.stderr)
			}
		})
	}
}
