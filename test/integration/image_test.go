//go:build linux

package integration

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/test/testimage"
)

func smallImage(t *testing.T, config v1.Config) v1.Image {
	t.Helper()
	programs, err := testimage.Programs("sh", "cat", "ls", "rm", "echo")
	require.NoError(t, err)
	programs["app/old"], programs["app/data"] = "old", "from the image"
	image, err := testimage.New(config, programs, testimage.Files{"app/.wh.old": "", "app/new": "new"})
	require.NoError(t, err)
	return image
}

// importImage stores an image as "small", in a state directory of the test's own.
func importImage(t *testing.T, config v1.Config) {
	t.Helper()
	freshStores(t)
	archive := filepath.Join(t.TempDir(), "saved.tar")
	require.NoError(t, tarball.WriteToFile(archive, name.MustParseReference("small:latest"), smallImage(t, config)))
	assert.Equal(t, "small:latest", cli(t, "image", "import", archive).ok(t))
}

// localRegistry serves on loopback, and calls before ahead of each request.
func localRegistry(t *testing.T, before func(*http.Request)) string {
	t.Helper()
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	backend := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		before(r)
		backend.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

func TestImagePullSurvivesAKill(t *testing.T) {
	freshStores(t)
	image := smallImage(t, v1.Config{})
	manifest, err := image.Manifest()
	require.NoError(t, err)
	var stalled atomic.Bool
	reference := localRegistry(t, func(r *http.Request) {
		if r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, manifest.Layers[1].Digest.Hex) && !stalled.Swap(true) {
			<-r.Context().Done()
		}
	}) + "/team/app:1"
	tag, err := name.ParseReference(reference)
	require.NoError(t, err)
	require.NoError(t, remote.Write(tag, image))

	pull := cliCommand(t, "image", "pull", reference)
	require.NoError(t, pull.Start())
	eventually(t, "the second layer", stalled.Load)
	require.NoError(t, pull.Process.Kill())
	require.Error(t, pull.Wait())
	assert.Equal(t, "[]", cli(t, "image", "ls", "--json").ok(t))
	runShell(t, "true", "--image", reference).refused(t, "no such image", "nsbox image pull "+reference)

	pulled := cli(t, "image", "pull", reference)
	assert.Equal(t, reference, pulled.ok(t))
	assert.Contains(t, pulled.stderr, "layer 2 of 2")
	assert.Equal(t, 1, storedTrees(t, "images"), "the half image stayed")
	assert.Contains(t, cli(t, "image", "ls").ok(t), reference)
	assert.Equal(t, "/workspace\ndata\nnew", runShell(t, "pwd; ls /app", "--image", reference).ok(t))

	cli(t, "image", "rm", reference).ok(t)
	assert.Zero(t, storedTrees(t, "images"))
	cli(t, "image", "rm", reference).refused(t, "no such image")
}

func TestImageSettings(t *testing.T) {
	importImage(t, v1.Config{
		Env: []string{"PATH=/bin", "A=$image", "B=image"}, WorkingDir: "/app",
		Entrypoint: []string{"sh", "-c", `echo "$0 $A $B $PWD" $(ls)`}, Cmd: []string{"default"},
	})
	run := func(args ...string) string {
		return cli(t, append([]string{"run", "--image", "small"}, args...)...).ok(t)
	}
	assert.Equal(t, "default $image image /app data new", run())
	assert.Equal(t, "given $image mine /app data new", run("-e", "B=mine", "given"))
	assert.Equal(t, "default $image image /workspace f", run("-w", newProject(t, "touch f")))
	assert.Equal(t, "default $image image /made/here", run("--workdir", "/made/here"))
	assert.Equal(t, "default $image image /tmp", run("--workdir", "/tmp"))
	assert.Contains(t, run("--workdir", "/"), " / app bin")
	assert.Equal(t, "from the image", shell(t, newBox(t, nsbox.Config{Image: "small"}), "cat data"), "commands skip the entrypoint")
}

func TestImageRootIsWritablePerSandbox(t *testing.T) {
	importImage(t, v1.Config{WorkingDir: "/app"})
	config := nsbox.Config{Image: "small", Limits: nsbox.Limits{Disk: 64 << 10}}
	first, second := newBox(t, config), newBox(t, config)
	assert.Equal(t, "mine", shell(t, first, "echo mine >data; rm new; echo 1 >/bin/added; cat data"))
	assert.Equal(t, "from the imagenew", shell(t, second, "cat data new; test ! -e /bin/added"))
	assert.Contains(t, shell(t, second, "cat /bin/sh /bin/ls >/big || true"), "No space left")

	takeSnapshot(t, first, "installed")
	cli(t, "image", "rm", "small").ok(t)
	assert.Equal(t, "data\nnew", shell(t, second, "ls"), "a running sandbox lost its image")
	require.NoError(t, first.Close())
	require.NoError(t, second.Close())
	assert.Zero(t, storedTrees(t, "images"))
	assert.Equal(t, "data\nmine\n1", runShell(t, "ls; cat data /bin/added; echo 2 >/bin/added", "--from", "installed").ok(t))
	assert.Equal(t, "f\n1", runShell(t, "ls; cat /bin/added", "--from", "installed", "-w", newProject(t, "touch f")).ok(t))
	runShell(t, "true", "--from", "installed", "--rootfs", "/usr").refused(t, "has its own")
}

// The layout comes from test/debian-image, which make test-long runs.
func TestDebianImage(t *testing.T) {
	if !longTest() {
		t.Skip("needs make test-long")
	}
	layout, work := "../../bin/test/debian", t.TempDir()
	reference := localRegistry(t, func(*http.Request) {}) + "/debian:test"
	for target, get := range map[string][]string{
		"docker://" + reference:                               {"pull", reference},
		"docker-archive:" + work + "/docker.tar:" + reference: {"import", work + "/docker.tar"},
		"oci-archive:" + work + "/oci.tar:test":               {"import", work + "/oci.tar", reference},
		"oci:" + work + "/layout:test":                        {"import", work + "/layout", reference},
	} {
		freshStores(t)
		finish(t, hostCommand(t, "skopeo", "--insecure-policy", "--tmpdir", work, "copy", "--dest-tls-verify=false", "oci:"+layout+":test", target)).ok(t)
		assert.Equal(t, reference, cli(t, append([]string{"image"}, get...)...).ok(t))
		bash := cliCommand(t, "run", "--image", reference)
		bash.Stdin = strings.NewReader(`set -e; echo $GREETING $PWD; test ! -e /usr/share/doc
			dpkg --verify | grep -v ' /usr/share/doc' || true
			test /usr/bin/gunzip -ef /bin/uncompress; find / -xdev -perm /6000; awk 'BEGIN { print 6*7 }'`)
		assert.Equal(t, "hello /srv\n42", finish(t, bash).ok(t), target)
	}
}
