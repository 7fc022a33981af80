package fetch

import (
	"archive/tar"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/treestore"
	"github.com/nsbox/nsbox/pkg/image"
)

// Import stores the images in an OCI layout, or in an archive of one, or in one
// from docker save. An archive may be compressed with gzip or zstd.
//
// If reference is empty, each image keeps the names that it has there.
// Otherwise it names the only image, or picks one of several by name or tag.
func Import(ctx context.Context, from, reference string, options Options) ([]image.Info, error) {
	file, err := os.Open(from)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	infos, err := importFile(ctx, file, reference, options)
	if err != nil {
		return infos, fmt.Errorf("import %s: %w", from, err)
	}
	return infos, nil
}

func importFile(ctx context.Context, file *os.File, reference string, options Options) ([]image.Info, error) {
	stat, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if stat.IsDir() {
		root, err := os.OpenRoot(file.Name())
		if err != nil {
			return nil, err
		}
		defer root.Close()
		return importAll(ctx, directoryFiles(root), reference, options)
	}
	var magic [5]byte
	if _, err := file.ReadAt(magic[:], 257); err != nil || string(magic[:]) != "ustar" {
		return ImportArchive(ctx, file, reference, options)
	}
	return importTar(ctx, file, reference, options)
}

// ImportArchive is like [Import], for an archive that arrives as a stream.
func ImportArchive(ctx context.Context, archive io.Reader, reference string, options Options) ([]image.Info, error) {
	// The list of layers comes last in it, so it has to be kept.
	dir, release, err := image.Scratch()
	if err != nil {
		return nil, err
	}
	defer release()
	spool, err := os.Create(filepath.Join(dir, "archive"))
	if err != nil {
		return nil, err
	}
	defer spool.Close()
	budget := options.maxSize()
	err = treestore.Fill(ctx, dir, func(ctx context.Context) error {
		return decompress(writerFunc(func(data []byte) (int, error) {
			n, err := spool.Write(data)
			return n, cmp.Or(err, ctx.Err())
		}), archive, &budget)
	})
	if err != nil {
		return nil, err
	}
	return importTar(ctx, spool, reference, options)
}

// A files opens a regular file of a layout or an archive, and gives its size.
type files func(name string) (io.ReadCloser, int64, error)

func directoryFiles(root *os.Root) files {
	return func(name string) (io.ReadCloser, int64, error) {
		file, err := root.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
		if err != nil {
			return nil, 0, err
		}
		stat, err := file.Stat()
		if err != nil || !stat.Mode().IsRegular() {
			file.Close()
			return nil, 0, fmt.Errorf("%q is not a regular file", name)
		}
		return file, stat.Size(), nil
	}
}

func importTar(ctx context.Context, file *os.File, reference string, options Options) ([]image.Info, error) {
	const maxMembers = 100_000
	type member struct {
		offset, size int64
		link         string // docker save links a layer that it has written already
	}
	members := map[string]member{}
	whole := io.NewSectionReader(file, 0, 1<<62)
	for archive := tar.NewReader(whole); len(members) < maxMembers && ctx.Err() == nil; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, fmt.Errorf("not a whole tar archive, plain or in gzip or zstd: %w", err)
		}
		name := path.Clean(header.Name)
		switch offset, _ := whole.Seek(0, io.SeekCurrent); {
		case len(name)+len(header.Linkname) > 1024: // No image has such a member.
		case header.Typeflag == tar.TypeReg:
			members[name] = member{offset: offset, size: header.Size}
		case header.Typeflag == tar.TypeSymlink:
			members[name] = member{link: path.Join(path.Dir(name), header.Linkname)}
		case header.Typeflag == tar.TypeLink:
			members[name] = member{link: path.Clean(header.Linkname)}
		}
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return importAll(ctx, func(name string) (io.ReadCloser, int64, error) {
		found, ok := members[path.Clean(name)]
		if found.link != "" {
			found, ok = members[found.link]
		}
		if !ok || found.link != "" {
			return nil, 0, fmt.Errorf("%.200q: %w", name, fs.ErrNotExist)
		}
		return io.NopCloser(io.NewSectionReader(file, found.offset, found.size)), found.size, nil
	}, reference, options)
}

func (open files) read(name string, want v1.Hash) ([]byte, error) {
	file, _, err := open(name)
	if err != nil {
		return nil, err
	}
	data, err := readDocument(file, want)
	if err != nil {
		return nil, fmt.Errorf("%.200q: %w", name, err)
	}
	return data, nil
}

// A candidate is one image of a layout or an archive.
type candidate struct {
	name string // its full name, if it has one
	tag  string // the bare tag that umoci and skopeo record in place of a name
	load func() (source, error)
}

func importAll(ctx context.Context, open files, reference string, options Options) ([]image.Info, error) {
	candidates, err := dockerCandidates(open)
	if errors.Is(err, fs.ErrNotExist) {
		candidates, err = layoutCandidates(open)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, errors.New("neither an OCI layout (no index.json) nor from docker save (no manifest.json); " +
			"a plain root file system is used with --rootfs")
	} else if err != nil {
		return nil, err
	}
	if candidates, err = choose(candidates, reference); err != nil {
		return nil, err
	}
	var infos []image.Info
	for _, c := range candidates {
		src, err := c.load()
		if err != nil {
			return infos, err
		}
		info, err := add(ctx, c.name, src, options)
		if err != nil {
			return infos, err
		}
		infos = append(infos, info)
	}
	return infos, nil
}

// choose returns the candidates to import, each with its name.
func choose(candidates []candidate, reference string) ([]candidate, error) {
	if len(candidates) == 0 {
		return nil, errors.New("it holds no image")
	}
	if reference == "" {
		switch {
		case !slices.ContainsFunc(candidates, func(c candidate) bool { return c.name == "" }):
			return candidates, nil
		case len(candidates) == 1:
			return nil, errors.New("the image has no name there; give one after the path")
		}
		return nil, fmt.Errorf("not all of its images have names; give NAME:TAG after the path to pick one of %s", listOf(candidates))
	}
	full, err := image.Normalize(reference)
	if err != nil {
		return nil, err
	}
	for _, c := range candidates {
		name, _ := image.Normalize(c.name)
		if len(candidates) == 1 || name == full || c.tag != "" && strings.HasSuffix(full, ":"+c.tag) {
			return []candidate{{name: full, load: c.load}}, nil
		}
	}
	return nil, fmt.Errorf("none of its images has the name or the tag of %s: it has %s", reference, listOf(candidates))
}

func listOf(candidates []candidate) string {
	var known []string
	for _, c := range candidates {
		known = append(known, cmp.Or(c.name, c.tag))
	}
	return fmt.Sprintf("%.500q", strings.Join(known, ", "))
}

func dockerCandidates(open files) ([]candidate, error) {
	data, err := open.read("manifest.json", v1.Hash{})
	if err != nil {
		return nil, err
	}
	var manifest tarball.Manifest
	if err := json.Unmarshal(data, &manifest); err != nil {
		return nil, fmt.Errorf("manifest.json: %w", err)
	}
	var candidates []candidate
	for _, entry := range manifest {
		if len(entry.RepoTags) == 0 {
			entry.RepoTags = []string{""}
		}
		for _, name := range entry.RepoTags {
			candidates = append(candidates, candidate{name: name, load: func() (source, error) { return loadDocker(open, entry) }})
		}
	}
	return candidates, nil
}

func loadDocker(open files, entry tarball.Descriptor) (src source, err error) {
	// The configuration's file name is its digest.
	hex := strings.TrimPrefix(strings.TrimSuffix(path.Base(entry.Config), ".json"), "sha256:")
	if src.config, err = open.read(entry.Config, v1.Hash{Algorithm: "sha256", Hex: hex}); err != nil {
		return src, err
	}
	for _, name := range entry.Layers {
		file, size, err := open(name)
		if err != nil {
			return src, err
		}
		file.Close()
		src.layers = append(src.layers, v1.Descriptor{Size: size})
	}
	src.open = func(layer int) (io.ReadCloser, error) {
		file, _, err := open(entry.Layers[layer])
		return file, err
	}
	return src, nil
}

func layoutCandidates(open files) ([]candidate, error) {
	data, err := open.read("index.json", v1.Hash{})
	if err != nil {
		return nil, err
	}
	var index v1.IndexManifest
	if err := json.Unmarshal(data, &index); err != nil {
		return nil, fmt.Errorf("index.json: %w", err)
	}
	content := blobs(func(digest v1.Hash) (io.ReadCloser, error) {
		file, _, err := open(path.Join("blobs", digest.Algorithm, digest.Hex))
		return file, err
	})
	manifests, err := runnable(index.Manifests)
	var candidates []candidate
	for _, manifest := range manifests {
		c := candidate{name: manifest.Annotations["io.containerd.image.name"], tag: manifest.Annotations[tagAnnotation]}
		if strings.ContainsAny(c.tag, "/:") {
			c.name, c.tag = cmp.Or(c.name, c.tag), ""
		}
		c.load = func() (source, error) {
			document, err := content.read(manifest.Digest)
			if err != nil {
				return source{}, fmt.Errorf("the image's manifest: %w", err)
			}
			return follow(document, content, content)
		}
		candidates = append(candidates, c)
	}
	return candidates, err
}
