// Package tarball streams trees into and out of a sandbox as tar archives. It
// needs no program inside, and does only what the workload could do itself.
//
// It is apart from package nsbox so that other programs need not link archive/tar.
package tarball

import (
	"archive/tar"
	"bufio"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"time"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// Pack writes the content of the directory name, or the file name, to w. Links
// in a directory stay links, and FIFOs, sockets and devices are left out.
func Pack(ctx context.Context, box *nsbox.Sandbox, name string, w io.Writer) error {
	archive := tar.NewWriter(w)
	var prefix *string
	err := box.Walk(ctx, name, func(file string, info fs.FileInfo, err error) error {
		switch {
		case err != nil:
			return err
		case prefix != nil:
			return pack(ctx, box, archive, file, strings.TrimPrefix(file, *prefix), info)
		case !info.IsDir() && !info.Mode().IsRegular():
			return &fs.PathError{Op: "pack", Path: file, Err: nsbox.ErrSpecialFile}
		case !info.IsDir():
			return pack(ctx, box, archive, file, path.Base(file), info)
		}
		prefix = new(strings.TrimRight(file, "/") + "/")
		return nil
	})
	if err != nil {
		return err
	}
	return archive.Close()
}

func pack(ctx context.Context, box *nsbox.Sandbox, archive *tar.Writer, file, member string, info fs.FileInfo) (err error) {
	header := &tar.Header{Name: member, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime().Truncate(time.Second)}
	switch info.Mode().Type() {
	case 0:
		return packFile(ctx, box, archive, file, header)
	case fs.ModeDir:
		header.Typeflag, header.Name = tar.TypeDir, member+"/"
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = box.Readlink(file); err != nil {
			return err
		}
	default:
		return nil
	}
	return archive.WriteHeader(header)
}

func packFile(ctx context.Context, box *nsbox.Sandbox, archive *tar.Writer, name string, header *tar.Header) error {
	file, err := box.Open(name)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	header.Typeflag, header.Size = tar.TypeReg, info.Size()
	if err := archive.WriteHeader(header); err != nil {
		return err
	}
	if _, err = io.CopyN(archive, interruptible{ctx, file}, header.Size); errors.Is(err, io.EOF) {
		return &fs.PathError{Op: "pack", Path: name, Err: errors.New("it shrank while it was being read")}
	}
	return err
}

type interruptible struct {
	ctx context.Context
	io.Reader
}

func (r interruptible) Read(p []byte) (int, error) {
	if r.ctx.Err() != nil {
		return 0, context.Cause(r.ctx)
	}
	return r.Reader.Read(p)
}

// MaxUnpacked bounds the files of one archive together, and MaxMembers their number.
const (
	MaxUnpacked = 64 << 30
	MaxMembers  = 1_000_000
)

// Unpack adds a tar archive, plain or gzipped, to the directory dir, which it
// creates if need be. FIFOs and devices are left out, and a hard link becomes a
// copy. The error for a bad archive wraps [nsbox.ErrInvalid].
func Unpack(ctx context.Context, box *nsbox.Sandbox, dir string, r io.Reader) error {
	buffered := bufio.NewReader(interruptible{ctx, r})
	r = buffered
	if magic, _ := buffered.Peek(2); string(magic) == "\x1f\x8b" {
		var err error
		if r, err = gzip.NewReader(buffered); err != nil {
			return malformed(err)
		}
	}
	if dir == "" {
		dir = "."
	}
	if err := box.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	u := unpacker{box: box, dir: dir, archive: tar.NewReader(r)}
	for range MaxMembers + 1 {
		header, err := u.archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return malformed(err)
		}
		if err := u.unpack(header); err != nil {
			return err
		}
	}
	return malformed(errors.New("it has more than 1,000,000 members"))
}

func malformed(err error) error { return fmt.Errorf("%w tar archive: %w", nsbox.ErrInvalid, err) }

type unpacker struct {
	box     *nsbox.Sandbox
	dir     string
	archive *tar.Reader
	size    int64
}

func (u *unpacker) place(member string) (string, error) {
	name := path.Clean(strings.TrimLeft(member, "/"))
	if name == ".." || strings.HasPrefix(name, "../") {
		return "", malformed(fmt.Errorf("%.80q leads out of the directory", member))
	}
	return u.dir + "/" + name, nil
}

func (u *unpacker) unpack(header *tar.Header) error {
	name, err := u.place(header.Name)
	if err != nil {
		return err
	}
	perm := header.FileInfo().Mode().Perm()
	switch header.Typeflag {
	case tar.TypeDir:
		return u.box.MkdirAll(name, perm|0o700)
	case tar.TypeSymlink:
		return u.replace(name, func() error { return u.box.Symlink(header.Linkname, name) })
	case tar.TypeReg, tar.TypeGNUSparse:
		return u.write(name, header, u.archive, header.Size)
	case tar.TypeLink:
		original, err := u.place(header.Linkname)
		if err != nil {
			return err
		}
		file, err := u.box.Open(original)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		info, err := file.Stat()
		if err != nil {
			return err
		}
		return u.write(name, header, io.LimitReader(file, info.Size()), info.Size())
	}
	return nil
}

// replace calls create, and if need be makes room for it and calls it again.
func (u *unpacker) replace(name string, create func() error) error {
	err := create()
	switch parent, _ := path.Split(name); {
	case errors.Is(err, fs.ErrNotExist):
		err = u.box.MkdirAll(parent, 0o755)
	case errors.Is(err, fs.ErrExist):
		err = u.box.Remove(name)
	default:
		return err
	}
	if err != nil {
		return err
	}
	return create()
}

func (u *unpacker) write(name string, header *tar.Header, content io.Reader, size int64) error {
	if size > MaxUnpacked-u.size {
		return malformed(errors.New("its files are over 64 GiB together"))
	}
	u.size += size
	var file *nsbox.File
	err := u.replace(name, func() (err error) {
		file, err = u.box.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, header.FileInfo().Mode().Perm())
		return err
	})
	if err != nil {
		return err
	}
	if _, err = io.Copy(file, content); errors.Is(err, io.ErrUnexpectedEOF) {
		err = malformed(err)
	}
	if err = errors.Join(err, file.Close()); err != nil {
		return errors.Join(err, u.box.Remove(name))
	}
	return u.box.Chtimes(name, time.Time{}, header.ModTime)
}
