package overlay

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// eachExtent calls visit with each part of a file's first size bytes that is
// not a hole. Holes cost a workload nothing, so they must cost the host nothing.
func eachExtent(file *os.File, size int64, visit func(offset, length int64) error) error {
	for offset := int64(0); offset < size; {
		start, err := file.Seek(offset, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) || err == nil && start >= size {
			return nil
		} else if err != nil {
			return err
		}
		end, err := file.Seek(start, unix.SEEK_HOLE)
		if err != nil {
			return err
		}
		offset = min(max(end, start+1), size)
		if err := visit(start, offset-start); err != nil {
			return err
		}
	}
	return nil
}

func copyContent(dst, src *os.File, st *stat) error {
	if !st.sparse() {
		_, err := io.Copy(dst, io.LimitReader(src, st.Size))
		return err
	}
	var written int64
	err := eachExtent(src, st.Size, func(offset, length int64) error {
		if _, err := src.Seek(offset, io.SeekStart); err != nil {
			return err
		}
		if _, err := dst.Seek(offset, io.SeekStart); err != nil {
			return err
		}
		n, err := io.Copy(dst, io.LimitReader(src, length))
		written = offset + n
		return err
	})
	if err != nil || written == st.Size {
		return err
	}
	return dst.Truncate(st.Size)
}

// sameContent compares two files or two links of one name, type and size.
func sameContent(upper, lower *dir, name string, st *stat) (bool, error) {
	if st.fileType() == Symlink {
		a, err := upper.readlink(name)
		if err != nil {
			return false, err
		}
		b, err := lower.readlink(name)
		return a == b, err
	}
	a, _, err := upper.open(name)
	if err != nil {
		return false, err
	}
	defer a.Close()
	b, _, err := lower.open(name)
	if errors.Is(err, fs.ErrPermission) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer b.Close()

	chunk := min(st.Size, 64<<10)
	left, right := make([]byte, chunk), make([]byte, chunk)
	compare := func(offset, length int64) error {
		for end := offset + length; offset < end; offset += chunk {
			n := min(chunk, end-offset)
			_, errA := a.ReadAt(left[:n], offset)
			_, errB := b.ReadAt(right[:n], offset)
			if err := errors.Join(errA, errB); err != nil {
				return err
			}
			if !bytes.Equal(left[:n], right[:n]) {
				return io.EOF
			}
		}
		return nil
	}
	err = eachExtent(a, st.Size, compare)
	if err == nil && st.sparse() {
		err = eachExtent(b, st.Size, compare)
	}
	if errors.Is(err, io.EOF) {
		return false, nil
	}
	return err == nil, err
}

const deletedSum = "deleted"

// checksum sums up an entry so that a later change to it is noticed. It need
// not resist forgery: a forged match only keeps a change from being committed.
func checksum(d *dir, name string, st *stat) (string, error) {
	switch {
	case !st.exists() || st.whiteout():
		return deletedSum, nil
	case st.fileType() == Symlink:
		target, err := d.readlink(name)
		return linkChecksum(target), err
	case st.isDir():
		return dirChecksum(st.perm()), nil
	}
	file, _, err := d.open(name)
	if err != nil {
		return "", err
	}
	defer file.Close()
	return fileChecksum(file, st)
}

func dirChecksum(perm uint32) string { return fmt.Sprintf("dir-%o", perm) }

func linkChecksum(target string) string {
	return fmt.Sprintf("link-%x", crc32.ChecksumIEEE([]byte(target)))
}

// fileChecksum gives the same sum wherever a file system puts the holes.
func fileChecksum(file *os.File, st *stat) (string, error) {
	const block = 512
	var sum uint32
	buffer := make([]byte, min(st.Size, 128*block))
	err := eachExtent(file, st.Size, func(offset, length int64) error {
		for end := offset + length; offset < end; {
			n, err := file.ReadAt(buffer[:min(int64(len(buffer)), end-offset)], offset)
			if err != nil {
				return err
			}
			for data := buffer[:n]; len(data) > 0; {
				piece := data[:min(block, len(data))]
				if len(bytes.TrimLeft(piece, "\x00")) > 0 {
					sum = crc32.Update(sum+uint32(offset/block), crc32.IEEETable, piece)
				}
				data, offset = data[len(piece):], offset+int64(len(piece))
			}
		}
		return nil
	})
	return fmt.Sprintf("file-%o-%d-%x", st.perm(), st.Size, sum), err
}

// A flusher makes written files durable: a few by themselves, so as not to wait
// for other programs' data, and many with their whole file system.
type flusher struct {
	files []*os.File
	many  bool
}

// add takes over a file, and starts writing it out so that finish waits once for all.
func (f *flusher) add(file *os.File) error {
	const few = 32
	if len(f.files) == few {
		f.many = true
		return file.Close()
	}
	_ = unix.SyncFileRange(int(file.Fd()), 0, 0, unix.SYNC_FILE_RANGE_WRITE)
	f.files = append(f.files, file)
	return nil
}

func (f *flusher) finish(root *dir) (err error) {
	if f.many {
		err = root.fail("sync", ".", unix.Syncfs(root.fd))
	}
	for _, file := range f.files {
		if !f.many {
			err = errors.Join(err, file.Sync())
		}
		err = errors.Join(err, file.Close())
	}
	return err
}
