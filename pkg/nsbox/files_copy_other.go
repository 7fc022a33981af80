//go:build !linux

package nsbox

import (
	"io"
	"os"
)

func nextData(_ *os.File, offset, size int64) (start, end int64) { return offset, size }
func transfer(to, from *os.File, size int64) (int64, error)      { return io.CopyN(to, from, size) }
