package nsbox

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// nextData returns the first stretch from offset on that is not a hole.
func nextData(file *os.File, offset, size int64) (start, end int64) {
	const smallFile = 64 << 10
	if size <= smallFile {
		return offset, size
	}
	start, err := file.Seek(offset, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) || start >= size {
		return size, size
	}
	if err == nil {
		end, err = file.Seek(start, unix.SEEK_HOLE)
	}
	if err != nil || end <= start {
		return offset, size
	}
	return start, min(end, size)
}

// transfer is io.CopyN, which between two file systems would leave the kernel.
func transfer(to, from *os.File, size int64) (int64, error) {
	if n, _ := unix.Sendfile(int(to.Fd()), int(from.Fd()), nil, int(size)); n > 0 {
		return int64(n), nil
	}
	return io.CopyN(to, from, size) // this names the cause, if there is one
}
