// Package fetch fills the image store from registries and archives.
//
// It links a registry client, so programs that only run stored images should
// import package image alone.
package fetch

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	"github.com/nsbox/nsbox/internal/treestore"
	"github.com/nsbox/nsbox/pkg/image"
	"github.com/nsbox/nsbox/pkg/image/internal/unpack"
)

// The limits on one image.
const (
	DefaultMaxSize = 64 << 30
	MaxEntries     = 4 << 20
	MaxLayers      = 256

	maxDocument = 16 << 20 // a manifest, an index or a configuration
)

// Options adjust a pull or an import. The zero value is the safe one.
type Options struct {
	// MaxSize bounds the unpacked layers together, in bytes. Zero means
	// DefaultMaxSize.
	MaxSize int64

	// PlainHTTP lets a pull use a registry that has no TLS. One on a loopback
	// address may always.
	PlainHTTP bool

	// Progress, if set, is called as layers are read, one call at a time.
	Progress func(Progress)
}

// Progress says how far a pull or an import has come.
type Progress struct {
	// Layer counts from 1 to Layers: it is the one being unpacked.
	Layer, Layers int

	// Done and Total count the bytes of all layers, as they are stored.
	Done, Total int64
}

func (o Options) maxSize() int64 { return cmp.Or(o.MaxSize, DefaultMaxSize) }

// A source is an image whose configuration has been verified, and whose layers
// have not.
type source struct {
	config []byte
	layers []v1.Descriptor // a digest may be missing; the configuration has one too
	open   func(layer int) (io.ReadCloser, error)
}

func add(ctx context.Context, reference string, src source, options Options) (image.Info, error) {
	file, err := v1.ParseConfigFile(bytes.NewReader(src.config))
	switch {
	case err != nil:
		return image.Info{}, fmt.Errorf("the image's configuration: %w", err)
	case file.OS != platform.OS || file.Architecture != platform.Architecture:
		return image.Info{}, fmt.Errorf("the image is for %q, and this host is %s", file.OS+"/"+file.Architecture, platform)
	case file.RootFS.Type != "layers":
		return image.Info{}, fmt.Errorf(`the image's rootfs is of type %.80q, not "layers"`, file.RootFS.Type)
	case len(src.layers) != len(file.RootFS.DiffIDs):
		return image.Info{}, fmt.Errorf("the image has %d layers, and its configuration lists %d", len(src.layers), len(file.RootFS.DiffIDs))
	case len(src.layers) > MaxLayers:
		return image.Info{}, fmt.Errorf("the image has more than %d layers", MaxLayers)
	}
	progress := Progress{Layers: len(src.layers)}
	for _, layer := range src.layers {
		if layer.Size < 0 || layer.Size > options.maxSize()-progress.Total {
			return image.Info{}, fmt.Errorf("the image is larger than %d bytes", options.maxSize())
		}
		progress.Total += layer.Size
	}
	config := image.Config{
		ID:         digestOf(src.config).String(),
		Env:        file.Config.Env,
		Entrypoint: file.Config.Entrypoint,
		Cmd:        file.Config.Cmd,
		WorkingDir: file.Config.WorkingDir,
	}
	return image.Add(reference, config, func(dir string) (int64, error) {
		root, err := unpack.Create(dir, unpack.Limits{Bytes: options.maxSize(), Entries: MaxEntries})
		if err != nil {
			return 0, err
		}
		defer root.Close()
		u := unpacker{root: root, options: options, progress: progress, budget: options.maxSize()}
		err = treestore.Fill(ctx, dir, func(ctx context.Context) error {
			for i, diffID := range file.RootFS.DiffIDs {
				u.progress.Layer = i + 1
				if err := u.layer(ctx, src, i, diffID); err != nil {
					return fmt.Errorf("layer %d of %d: %w", i+1, len(src.layers), err)
				}
			}
			return nil
		})
		if err != nil {
			return 0, err
		}
		return root.Size(), root.Finish()
	})
}

type unpacker struct {
	root     *unpack.Root
	options  Options
	progress Progress
	budget   int64 // of uncompressed bytes, headers and padding included
}

func (u *unpacker) layer(ctx context.Context, src source, index int, diffID v1.Hash) error {
	blob, err := src.open(index)
	if err != nil {
		return err
	}
	defer blob.Close()
	want := src.layers[index]
	storedSum, plainSum := sha256.New(), sha256.New()
	stored := io.TeeReader(io.LimitReader(blob, want.Size), writerFunc(func(data []byte) (int, error) {
		if u.progress.Done += int64(len(data)); u.options.Progress != nil {
			u.options.Progress(u.progress)
		}
		storedSum.Write(data)
		return len(data), ctx.Err()
	}))

	// Decompressing and writing files each keep a core busy.
	plain := newReadAhead(func(out io.Writer) error {
		return decompress(io.MultiWriter(plainSum, out, writerFunc(func(data []byte) (int, error) { return len(data), ctx.Err() })), stored, &u.budget)
	})
	err = u.root.Apply(ctx, plain)
	if err == nil {
		_, err = io.Copy(io.Discard, plain)
	}
	if err != nil {
		blob.Close() // The producer may be waiting on it.
	}
	plain.Close()
	if err != nil {
		return err
	}
	if want.Digest != (v1.Hash{}) {
		err = verify(sumOf(storedSum), want.Digest)
	}
	return cmp.Or(err, verify(sumOf(plainSum), diffID))
}

// decompress copies a stream that is in gzip, in zstd or neither, and takes
// what it wrote from a budget.
func decompress(out io.Writer, in io.Reader, budget *int64) error {
	buffered := bufio.NewReaderSize(in, 256<<10)
	in = buffered
	magic, err := buffered.Peek(4)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return err
	case bytes.HasPrefix(magic, []byte{0x1f, 0x8b}):
		if in, err = gzip.NewReader(buffered); err != nil {
			return err
		}
	case isZstd(magic):
		decoder, err := zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(256<<20))
		if err != nil {
			return err
		}
		defer decoder.Close()
		in = decoder
	}
	n, err := io.Copy(out, io.LimitReader(in, *budget))
	if *budget -= n; err == nil && *budget == 0 {
		err = errors.New("the image unpacks to more than the size limit")
	}
	return err
}

// isZstd also knows a skippable frame, with which parallel compressors begin.
func isZstd(magic []byte) bool {
	return string(magic) == "\x28\xb5\x2f\xfd" || len(magic) == 4 && magic[0]>>4 == 5 && string(magic[1:]) == "\x2a\x4d\x18"
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(data []byte) (int, error) { return f(data) }

func sumOf(sum hash.Hash) v1.Hash {
	return v1.Hash{Algorithm: "sha256", Hex: hex.EncodeToString(sum.Sum(nil))}
}

func digestOf(data []byte) v1.Hash {
	sum := sha256.New()
	sum.Write(data)
	return sumOf(sum)
}

func verify(got, want v1.Hash) error {
	if got.Algorithm != want.Algorithm {
		return fmt.Errorf("only %s digests are supported, not %s", got.Algorithm, want.Algorithm)
	}
	if got != want {
		return fmt.Errorf("digest mismatch: expected %s, got %s", want, got)
	}
	return nil
}

// readDocument reads and closes a small file, and verifies it if want is set.
func readDocument(file io.ReadCloser, want v1.Hash) ([]byte, error) {
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxDocument+1))
	switch {
	case err != nil:
		return nil, err
	case len(data) > maxDocument:
		return nil, fmt.Errorf("larger than %d bytes", maxDocument)
	case want != v1.Hash{}:
		return data, verify(digestOf(data), want)
	}
	return data, nil
}

// A blobs opens content by its digest.
type blobs func(v1.Hash) (io.ReadCloser, error)

func (open blobs) read(digest v1.Hash) ([]byte, error) {
	if digest == (v1.Hash{}) {
		return nil, errors.New("not an OCI or Docker schema 2 image: a digest is missing")
	}
	file, err := open(digest)
	if err != nil {
		return nil, err
	}
	return readDocument(file, digest)
}

// follow goes from a verified manifest, or through indexes, to this host's image.
func follow(document []byte, manifests, content blobs) (source, error) {
	const maxNesting = 4
	for range maxNesting {
		index, err := v1.ParseIndexManifest(bytes.NewReader(document))
		if err != nil {
			return source{}, err
		}
		if index.Manifests == nil {
			return fromManifest(document, content)
		}
		chosen, err := runnable(index.Manifests)
		if err != nil {
			return source{}, err
		}
		if document, err = manifests.read(chosen[0].Digest); err != nil {
			return source{}, fmt.Errorf("the image's manifest: %w", err)
		}
	}
	return source{}, errors.New("the image's indexes are nested too deeply")
}

func fromManifest(document []byte, content blobs) (source, error) {
	manifest, err := v1.ParseManifest(bytes.NewReader(document))
	if err != nil {
		return source{}, err
	}
	if kind := manifest.Config.MediaType; kind != "" && !kind.IsConfig() {
		return source{}, fmt.Errorf("it is an artifact of type %.200q, not an image", cmp.Or(manifest.ArtifactType, string(kind)))
	}
	config, err := content.read(manifest.Config.Digest)
	if err != nil {
		return source{}, fmt.Errorf("the image's configuration: %w", err)
	}
	open := func(layer int) (io.ReadCloser, error) { return content(manifest.Layers[layer].Digest) }
	return source{config: config, layers: manifest.Layers, open: open}, nil
}
