// Package hostpath follows the host's links, but none that a workload can have made.
package hostpath

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/nsbox/nsbox/pkg/rootfs"
)

// A LinkError means that a path goes through a link in a directory that a workload can write to.
type LinkError struct{ Dir string }

func (e *LinkError) Error() string {
	return "it goes through a link in " + e.Dir + ", where a workload can make links"
}

// Resolve returns name as an absolute path without links. Its only errors are a
// [*LinkError] for a link in one of the writable directories, too many links, and
// an unknown working directory. What does not exist is left as it is.
func Resolve(name string, writable ...string) (string, error) {
	dirs := make([]string, len(writable))
	for i, dir := range writable {
		var err error
		if dirs[i], err = Resolve(dir); err != nil {
			return "", err
		}
	}
	if !filepath.IsAbs(name) {
		dir, err := syscall.Getwd() // unlike $PWD, it has no links
		if err != nil {
			return "", err
		}
		name = dir + "/" + name
	}
	const maxLinks = 40
	at, rest := "/", strings.Split(name, "/")
	for links := 0; len(rest) > 0; {
		next := filepath.Join(at, rest[0])
		rest = rest[1:]
		link, err := os.Readlink(next)
		if err != nil {
			at = next
			continue
		}
		for _, dir := range dirs {
			if rootfs.Within(at, dir) {
				return "", &LinkError{dir}
			}
		}
		if links++; links > maxLinks {
			return "", syscall.ELOOP
		}
		if rest = append(strings.Split(link, "/"), rest...); filepath.IsAbs(link) {
			at = "/"
		}
	}
	return at, nil
}
