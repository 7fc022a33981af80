package hostpath

import (
	"os"

	"golang.org/x/sys/unix"
)

// Create opens a file to write, and fails if any part of its path has become a link.
func Create(resolved string) (*os.File, error) {
	const noFollowAny = 0x20000000 // O_NOFOLLOW_ANY
	return os.OpenFile(resolved, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|unix.O_NONBLOCK|noFollowAny, 0o666)
}
