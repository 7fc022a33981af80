package fetch

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/compression"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/image"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func tarOf(file, text string) []byte {
	var out bytes.Buffer
	archive := tar.NewWriter(&out)
	must(0, archive.WriteHeader(&tar.Header{Name: file, Mode: 0o644, Size: int64(len(text))}))
	must(archive.Write([]byte(text)))
	archive.Close()
	return out.Bytes()
}

// sample has a gzip layer, and a zstd one that holds /text.
func sample(architecture, text string) v1.Image {
	layer := func(data []byte, kind compression.Compression) v1.Layer {
		open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil }
		return must(tarball.LayerFromOpener(open, tarball.WithCompression(kind)))
	}
	base := must(mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: architecture, Config: v1.Config{Env: []string{"A=1"}}, RootFS: v1.RootFS{Type: "layers"},
	}))
	return must(mutate.AppendLayers(base, layer(tarOf("text", "base"), compression.GZip), layer(tarOf("text", text), compression.ZStd)))
}

func isolate(t *testing.T) {
	for _, variable := range []string{"NSBOX_STATE_DIR", "DOCKER_CONFIG", "HOME"} {
		t.Setenv(variable, t.TempDir())
	}
}

func trees() []string { return must(filepath.Glob(os.Getenv("NSBOX_STATE_DIR") + "/images/trees/*")) }

func storedText(t *testing.T, reference string) string {
	stored, err := image.Open(reference)
	require.NoError(t, err)
	defer stored.Close()
	assert.Equal(t, []string{"A=1"}, stored.Env)
	return string(must(os.ReadFile(stored.Root() + "/text")))
}

// serve returns the reference of a multi-platform image, whose requests go
// through intercept first. That reports whether it has answered.
func serve(t *testing.T, intercept func(http.ResponseWriter, *http.Request) bool) string {
	isolate(t)
	var pushed atomic.Bool
	backend := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !pushed.Load() || !intercept(w, r) {
			backend.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(server.Close)
	var index v1.ImageIndex = empty.Index
	for _, architecture := range []string{"mips", platform.Architecture} {
		index = mutate.AppendManifests(index, mutate.IndexAddendum{
			Add:        sample(architecture, architecture),
			Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: architecture}},
		})
	}
	reference := server.Listener.Addr().String() + "/app:1"
	require.NoError(t, remote.WriteIndex(must(name.ParseReference(reference)), index))
	pushed.Store(true)
	return reference
}

func isTopLayer(r *http.Request) bool {
	top := must(sample(platform.Architecture, platform.Architecture).Layers())[1]
	return strings.HasSuffix(r.URL.Path, must(top.Digest()).String())
}

func TestPullUnpacksOnce(t *testing.T) {
	var fetched atomic.Int32
	reference := serve(t, func(_ http.ResponseWriter, r *http.Request) bool {
		if isTopLayer(r) {
			fetched.Add(1)
		}
		return false
	})
	var last Progress
	for range 2 {
		_, err := Pull(t.Context(), reference, Options{Progress: func(p Progress) { last = p }})
		require.NoError(t, err)
	}
	assert.Equal(t, platform.Architecture, storedText(t, reference))
	assert.Equal(t, Progress{2, 2, last.Total, last.Total}, last)
	assert.EqualValues(t, 1, fetched.Load())
	assert.Len(t, trees(), 1)
	require.NoError(t, image.Remove(reference))
	assert.Empty(t, trees())
}

func TestPullUsesDockerCredentials(t *testing.T) {
	reference := serve(t, func(w http.ResponseWriter, r *http.Request) bool {
		if user, password, _ := r.BasicAuth(); user == "me" && password == "pw" {
			return false
		}
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		w.WriteHeader(http.StatusUnauthorized)
		return true
	})
	_, err := Pull(t.Context(), reference, Options{})
	require.ErrorContains(t, err, "401")
	host, _, _ := strings.Cut(reference, "/")
	auths := fmt.Appendf(nil, `{"auths": {%q: {"auth": %q}}}`, host, base64.StdEncoding.EncodeToString([]byte("me:pw")))
	require.NoError(t, os.WriteFile(os.Getenv("DOCKER_CONFIG")+"/config.json", auths, 0o600))
	_, err = Pull(t.Context(), reference, Options{})
	require.NoError(t, err)
}

func TestFailedPullLeavesNothing(t *testing.T) {
	for _, fault := range []string{"mismatch|error verifying|unexpected EOF", "canceled", "size limit|more than"} {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		var options Options
		if fault[0] == 's' {
			options.MaxSize = 3000
		}
		reference := serve(t, func(w http.ResponseWriter, r *http.Request) bool {
			switch {
			case !isTopLayer(r) || fault[0] == 's':
				return false
			case fault == "canceled":
				cancel()
			default:
				forged := must(sample(platform.Architecture, "evil").Layers())[1]
				_, _ = io.Copy(w, must(forged.Compressed()))
			}
			return true
		})
		_, err := Pull(ctx, reference, options)
		require.Error(t, err)
		assert.Regexp(t, "layer 2 of 2.*("+fault+")", err.Error())
		assert.Empty(t, must(image.List()))
		assert.Empty(t, trees())
	}
}

type answerAll struct{}

func (answerAll) RoundTrip(*http.Request) (*http.Response, error) {
	return httptest.NewRecorder().Result(), nil
}

func TestPlainHTTPIsRefused(t *testing.T) {
	request := httptest.NewRequest(http.MethodGet, "http://registry.test/v2/", nil)
	for _, allowed := range []bool{false, true} {
		response, err := transport{answerAll{}, allowed}.RoundTrip(request)
		if assert.Equal(t, allowed, err == nil) && allowed {
			response.Body.Close()
		}
	}
}

func TestImportDockerArchive(t *testing.T) {
	isolate(t)
	var plain, packed bytes.Buffer
	require.NoError(t, tarball.MultiRefWrite(map[name.Reference]v1.Image{
		must(name.ParseReference("one:1")): sample(platform.Architecture, "one"),
		must(name.ParseReference("two:2")): sample(platform.Architecture, "two"),
	}, &plain))
	zipper := gzip.NewWriter(&packed)
	must(zipper.Write(plain.Bytes()))
	zipper.Close()

	_, err := ImportArchive(t.Context(), &packed, "two:2", Options{})
	require.NoError(t, err)
	assert.Len(t, trees(), 1)
	file := t.TempDir() + "/saved.tar"
	require.NoError(t, os.WriteFile(file, plain.Bytes(), 0o600))
	assert.Len(t, must(Import(t.Context(), file, "", Options{})), 2)
	assert.Equal(t, "one", storedText(t, "one:1"))
	assert.Equal(t, "two", storedText(t, "docker.io/library/two:2"))

	_, err = Import(t.Context(), file, "three", Options{})
	require.ErrorContains(t, err, "none of its images")
	_, err = ImportArchive(t.Context(), bytes.NewReader(tarOf("bin/sh", "")), "x", Options{})
	require.ErrorContains(t, err, "--rootfs")
	_, err = ImportArchive(t.Context(), strings.NewReader("junk"), "x", Options{})
	require.ErrorContains(t, err, "not a whole tar")
}

func TestImportVerifiesEveryBlob(t *testing.T) {
	isolate(t)
	dir := t.TempDir()
	require.NoError(t, must(layout.Write(dir, empty.Index)).AppendImage(sample(platform.Architecture, "good")))
	blobs := must(filepath.Glob(dir + "/blobs/sha256/*"))
	require.Len(t, blobs, 4)
	for _, blob := range blobs {
		original := must(os.ReadFile(blob))
		damaged := bytes.Clone(original)
		damaged[5] ^= 1 // In gzip this is the time stamp, which only the digest covers.
		require.NoError(t, os.WriteFile(blob, damaged, 0o600))
		_, err := Import(t.Context(), dir, "app", Options{})
		require.Error(t, err)
		assert.Regexp(t, "digest mismatch|layer 2 of 2: frame size", err.Error())
		require.NoError(t, os.WriteFile(blob, original, 0o600))
	}
	assert.Empty(t, trees())
	_, err := Import(t.Context(), dir, "", Options{})
	require.ErrorContains(t, err, "no name")
	must(Import(t.Context(), dir, "app", Options{}))
	assert.Equal(t, "good", storedText(t, "app"))
}

func TestForeignPlatformIsRefused(t *testing.T) {
	isolate(t)
	var archive bytes.Buffer
	require.NoError(t, tarball.Write(must(name.ParseReference("a")), sample("mips", ""), &archive))
	_, err := ImportArchive(t.Context(), &archive, "", Options{})
	assert.ErrorContains(t, err, `is for "linux/mips"`)
}
