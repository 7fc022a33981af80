package treestore

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/notation"
)

// The reserve is a twentieth of the file system, up to these.
const (
	reservedBytes = 1 << 30
	reservedFiles = 100_000
)

// Fill runs fill, and stops it with ENOSPC if dir's file system gets down to the
// reserve that is kept for the host and for the records of sandboxes.
func Fill(ctx context.Context, dir string, fill func(context.Context) error) error {
	if err := checkReserve(dir); err != nil {
		return err
	}
	filling, stop := context.WithCancel(ctx)
	defer stop()
	shortage := make(chan error, 1)
	go func() {
		var err error
		for tick := time.Tick(20 * time.Millisecond); err == nil && filling.Err() == nil; {
			select {
			case <-filling.Done():
			case <-tick:
				err = checkReserve(dir)
			}
		}
		stop()
		shortage <- err
	}()
	err := fill(filling)
	stop()
	return cmp.Or(<-shortage, checkReserve(dir), err)
}

func checkReserve(dir string) error {
	var fs unix.Statfs_t
	if err := unix.Statfs(dir, &fs); err != nil {
		return fmt.Errorf("measure the free space in %s: %w", dir, err)
	}
	const share = 20
	// A file system that does not count one or the other gives a total of zero.
	if reserve := min(int64(fs.Blocks)*fs.Frsize/share, reservedBytes); int64(fs.Bavail)*fs.Frsize < reserve {
		return fmt.Errorf("%w: nsbox keeps %s free where its state directory is", unix.ENOSPC, notation.Size(reserve))
	}
	if reserve := min(fs.Files/share, reservedFiles); fs.Ffree < reserve {
		return fmt.Errorf("%w: nsbox keeps %d inodes free where its state directory is", unix.ENOSPC, reserve)
	}
	return nil
}
