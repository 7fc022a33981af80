//go:build linux

package integration

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/test/testnet"
)

const indexHost = "index.example.org"

// A packageIndex serves "greeter" 1.0.0 and 2.0.0, and "extra" 1.0.0, to both pip
// and npm. Each has a version and a command of its own name.
type packageIndex struct {
	downloads atomic.Int32

	// stall, if set, is called before each download.
	stall atomic.Pointer[func()]
}

func servePackageIndex(t *testing.T, world *testnet.World) *packageIndex {
	t.Helper()
	index := &packageIndex{}
	files := map[string][]byte{}
	for name, versions := range map[string][]string{"greeter": {"1.0.0", "2.0.0"}, "extra": {"1.0.0"}} {
		links, releases := "<!DOCTYPE html>", map[string]any{}
		for _, version := range versions {
			wheel, tarball := fmt.Sprintf("/files/%s-%s-py3-none-any.whl", name, version), fmt.Sprintf("/files/%s-%s.tgz", name, version)
			files[wheel], files[tarball] = makeWheel(t, name, version), makeNpmTarball(t, name, version)
			links += fmt.Sprintf("<a href=%q>%s</a>", wheel, strings.TrimPrefix(wheel, "/files/"))
			releases[version] = map[string]any{
				"name": name, "version": version, "bin": map[string]string{name: "cli.js"}, "hasInstallScript": true,
				"dist": map[string]string{"tarball": "http://" + indexHost + tarball},
			}
		}
		packument, err := json.Marshal(map[string]any{
			"name": name, "versions": releases, "dist-tags": map[string]string{"latest": versions[len(versions)-1]},
		})
		require.NoError(t, err)
		files["/simple/"+name+"/"], files["/npm/"+name] = []byte(links), packument
	}
	world.ServeHTTP(t, indexHost, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		data, ok := files[r.URL.Path]
		if !ok {
			http.NotFound(w, r)
			return
		}
		if strings.HasPrefix(r.URL.Path, "/files/") {
			if stall := index.stall.Swap(nil); stall != nil {
				(*stall)()
				return
			}
			index.downloads.Add(1)
		}
		_, _ = w.Write(data)
	}))
	return index
}

func makeWheel(t *testing.T, name, version string) []byte {
	t.Helper()
	info := name + "-" + version + ".dist-info/"
	files := map[string]string{
		name + ".py":              fmt.Sprintf("version = %q\ndef main(): print(version)\n", version),
		info + "METADATA":         fmt.Sprintf("Metadata-Version: 2.1\nName: %s\nVersion: %s\n", name, version),
		info + "WHEEL":            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		info + "entry_points.txt": fmt.Sprintf("[console_scripts]\n%[1]s = %[1]s:main\n", name),
		info + "RECORD":           "",
	}
	for path := range files {
		files[info+"RECORD"] += path + ",,\n"
	}
	var data bytes.Buffer
	archive := zip.NewWriter(&data)
	for path, text := range files {
		file, err := archive.Create(path)
		require.NoError(t, err)
		_, err = file.Write([]byte(text))
		require.NoError(t, err)
	}
	require.NoError(t, archive.Close())
	return data.Bytes()
}

// makeNpmTarball makes a package whose install script notes what it could see.
func makeNpmTarball(t *testing.T, name, version string) []byte {
	t.Helper()
	var data bytes.Buffer
	compressed := gzip.NewWriter(&data)
	archive := tar.NewWriter(compressed)
	for path, text := range map[string]string{
		"package.json": fmt.Sprintf(`{"name": %[1]q, "version": %q, "bin": {%[1]q: "cli.js"},
			"scripts": {"postinstall": "(cat /proc/sys/kernel/hostname; env; find /workspace /nsbox -name 'private*') >seen.txt 2>&1; true"}}`, name, version),
		"index.js": fmt.Sprintf("exports.version = %q", version),
		"cli.js":   "#!/usr/bin/env node\nconsole.log(require('./index.js').version)",
	} {
		require.NoError(t, archive.WriteHeader(&tar.Header{Name: "package/" + path, Mode: 0o755, Size: int64(len(text))}))
		_, err := archive.Write([]byte(text))
		require.NoError(t, err)
	}
	require.NoError(t, archive.Close())
	require.NoError(t, compressed.Close())
	return data.Bytes()
}
