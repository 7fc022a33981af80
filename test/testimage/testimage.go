// Package testimage makes a small OCI image out of the host's own programs.
package testimage

import (
	"archive/tar"
	"bytes"
	"io"
	"maps"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

// Files maps each path in a layer to its content.
type Files map[string]string

// Programs returns the named programs under /bin, with their libraries.
func Programs(names ...string) (Files, error) {
	sources := map[string]string{}
	for _, name := range names {
		program, err := exec.LookPath(name)
		if err != nil {
			return nil, err
		}
		sources["/bin/"+name] = program
		libraries, _ := exec.Command("ldd", program).Output() // fails for a static one
		for word := range strings.FieldsSeq(string(libraries)) {
			if word[0] == '/' {
				sources[word] = word
			}
		}
	}
	files := Files{}
	for name, source := range sources {
		data, err := os.ReadFile(source)
		if err != nil {
			return nil, err
		}
		files[name[1:]] = string(data)
	}
	return files, nil
}

// New returns an image for this host. Every file in it is executable.
func New(config v1.Config, layers ...Files) (v1.Image, error) {
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, Config: config, RootFS: v1.RootFS{Type: "layers"},
	})
	if err != nil {
		return nil, err
	}
	for _, files := range layers {
		layer, err := files.layer()
		if err != nil {
			return nil, err
		}
		if image, err = mutate.AppendLayers(image, layer); err != nil {
			return nil, err
		}
	}
	return image, nil
}

func (f Files) layer() (v1.Layer, error) {
	var data bytes.Buffer
	archive := tar.NewWriter(&data)
	for _, name := range slices.Sorted(maps.Keys(f)) {
		if err := archive.WriteHeader(&tar.Header{Name: name, Mode: 0o755, Size: int64(len(f[name]))}); err != nil {
			return nil, err
		}
		if _, err := io.WriteString(archive, f[name]); err != nil {
			return nil, err
		}
	}
	if err := archive.Close(); err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data.Bytes())), nil }
	return tarball.LayerFromOpener(open, tarball.WithCompressedCaching)
}
