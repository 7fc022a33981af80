package fetch

import (
	"bytes"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func importIndex(t *testing.T, entries ...mutate.IndexAddendum) error {
	isolate(t)
	dir := t.TempDir()
	must(layout.Write(dir, mutate.AppendManifests(empty.Index, entries...)))
	_, err := Import(t.Context(), dir, "app", Options{})
	return err
}

func variant(name string) mutate.IndexAddendum {
	return mutate.IndexAddendum{
		Add:        sample(platform.Architecture, "variant "+name),
		Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: platform.Architecture, Variant: name}},
	}
}

const chartType = "application/vnd.example.chart.v1+json"

func TestIndexYieldsTheImageThatRunsAnywhere(t *testing.T) {
	artifact := mutate.IndexAddendum{Add: mutate.ConfigMediaType(sample("", "chart"), chartType)}
	entries := []mutate.IndexAddendum{artifact, variant("v9"), variant("")}
	nested := mutate.IndexAddendum{Add: mutate.AppendManifests(empty.Index, entries...)}
	for _, index := range [][]mutate.IndexAddendum{entries, {nested}} {
		require.NoError(t, importIndex(t, index...))
		assert.Equal(t, "variant ", storedText(t, "app"))
	}
	require.NoError(t, importIndex(t, variant("v9")))
	assert.Equal(t, "variant v9", storedText(t, "app"))
	assert.ErrorContains(t, importIndex(t, artifact), chartType)
}

func TestUnknownEntriesAreIgnored(t *testing.T) {
	known := v1.Descriptor{MediaType: "application/vnd.oci.image.manifest.v1+json"}
	assert.Equal(t, []v1.Descriptor{known}, must(runnable([]v1.Descriptor{{MediaType: "application/xml"}, known})))
}

func TestWhatIsNoImageIsNamed(t *testing.T) {
	good := sample(platform.Architecture, "")
	_, err := fromManifest(must(mutate.ConfigMediaType(good, chartType).RawManifest()), nil)
	require.ErrorContains(t, err, `an artifact of type "`+chartType)

	file := must(good.ConfigFile()).DeepCopy()
	file.RootFS.Type = "blocks"
	require.ErrorContains(t, importIndex(t, mutate.IndexAddendum{Add: must(mutate.ConfigFile(good, file))}), `of type "blocks"`)

	assert.ErrorContains(t, verify(digestOf(nil), v1.Hash{Algorithm: "sha512"}), "only sha256 digests")
}

func TestZstdMayBeginWithASkippableFrame(t *testing.T) {
	stream := must(zstd.NewWriter(nil)).EncodeAll([]byte("text"), []byte("\x50\x2a\x4d\x18\x01\x00\x00\x00?"))
	var out bytes.Buffer
	require.NoError(t, decompress(&out, bytes.NewReader(stream), new(int64(100))))
	assert.Equal(t, "text", out.String())
}

func TestTagsToPickFromAreListed(t *testing.T) {
	_, err := choose([]candidate{{tag: "v1"}, {tag: "v2"}}, "")
	assert.ErrorContains(t, err, `pick one of "v1, v2"`)
}
