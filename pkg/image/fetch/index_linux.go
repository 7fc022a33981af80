package fetch

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// tagAnnotation names an entry of a layout's index.
const tagAnnotation = "org.opencontainers.image.ref.name"

var platform = v1.Platform{OS: "linux", Architecture: runtime.GOARCH}

// runnable returns an index's entries for this host, in order, and at least one.
// An index may also list signatures, attestations and types yet to be invented.
func runnable(entries []v1.Descriptor) (found []v1.Descriptor, err error) {
	var others []string
	portable := map[string]bool{}
	for _, entry := range entries {
		switch {
		case !isImage(entry):
			others = append(others, cmp.Or(entry.ArtifactType, string(entry.MediaType)))
		case entry.Platform != nil && !entry.Platform.Satisfies(platform):
			others = append(others, entry.Platform.String())
		default:
			found = append(found, entry)
			if !needsNewerCPU(entry) {
				portable[entry.Annotations[tagAnnotation]] = true
			}
		}
	}
	switch {
	case len(entries) == 0:
		return nil, errors.New("it holds no image")
	case len(found) == 0:
		return nil, fmt.Errorf("no image for %s, only %.300q", platform, strings.Join(others, ", "))
	}
	return slices.DeleteFunc(found, func(entry v1.Descriptor) bool {
		return needsNewerCPU(entry) && portable[entry.Annotations[tagAnnotation]]
	}), nil
}

// isImage is true too for an index of images. Some tools give an image's
// configuration as its artifact type.
func isImage(entry v1.Descriptor) bool {
	return (entry.MediaType.IsImage() || entry.MediaType.IsIndex()) &&
		(entry.ArtifactType == "" || types.MediaType(entry.ArtifactType).IsConfig())
}

// needsNewerCPU reports a variant, such as amd64/v3, that not every host can run.
func needsNewerCPU(entry v1.Descriptor) bool {
	baseline := map[string]string{"amd64": "v1", "arm64": "v8"}[platform.Architecture]
	return entry.Platform != nil && entry.Platform.Variant != "" && entry.Platform.Variant != baseline
}
