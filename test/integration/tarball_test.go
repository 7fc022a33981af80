//go:build linux

package integration

import (
	"archive/tar"
	"bytes"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/tarball"
)

// headersOnly returns an archive whose members have no content.
func headersOnly(t testing.TB, headers ...tar.Header) []byte {
	t.Helper()
	var data bytes.Buffer
	for _, header := range headers {
		header.Mode = 0o755
		require.NoError(t, tar.NewWriter(&data).WriteHeader(&header))
	}
	return data.Bytes()
}

func FuzzTarballUnpack(f *testing.F) {
	for _, headers := range [][]tar.Header{
		{{Name: "d/"}, {Name: "d/f"}, {Name: "h", Typeflag: tar.TypeLink, Linkname: "d/f"}},
		{{Name: "l", Typeflag: tar.TypeSymlink, Linkname: "/mnt"}, {Name: "l/kept"}},
		{{Name: "l", Typeflag: tar.TypeSymlink, Linkname: "l"}, {Name: "l/f"}},
		{{Name: "f"}, {Name: "f", Typeflag: tar.TypeLink, Linkname: "f"}},
		{{Name: "h", Typeflag: tar.TypeLink, Linkname: "../mnt/kept"}},
		{{Name: "cut", Size: 100}},
		{{Name: strings.Repeat("d/", 100_000) + "f"}},
	} {
		f.Add(headersOnly(f, headers...))
	}
	f.Add([]byte("\x1f\x8b\x08"))
	f.Fuzz(func(t *testing.T, data []byte) {
		dir := t.TempDir()
		kept := writeText(t, dir+"/kept", "kept")
		box := newBox(t, nsbox.Config{Volumes: []nsbox.Volume{{Source: dir, Target: "/mnt", ReadOnly: true}}, Limits: nsbox.Limits{Disk: 1 << 20}})
		err := tarball.Unpack(t.Context(), box, "", bytes.NewReader(data))
		require.NotErrorIs(t, err, nsbox.ErrClosed)
		require.Equal(t, "kept", readText(t, kept))
		require.Equal(t, "kept", shell(t, box, "cat /mnt/kept"))
	})
}

func TestTarballRefusesAHugeMemberUnread(t *testing.T) {
	box := newBox(t, nsbox.Config{})
	err := tarball.Unpack(t.Context(), box, "", bytes.NewReader(headersOnly(t, tar.Header{Name: "f", Size: tarball.MaxUnpacked + 1})))
	require.ErrorIs(t, err, nsbox.ErrInvalid)
	require.ErrorContains(t, err, "64 GiB")
	require.Empty(t, shell(t, box, "ls"))
}
