package nsbox

import (
	"io/fs"
	"os"

	"github.com/nsbox/nsbox/internal/hostpath"
)

// writablePaths lists the host paths that a workload can change, under an
// overlay by way of a commit.
func (c Config) writablePaths() (paths []string) {
	for _, volume := range append([]Volume{{Source: c.ProjectDir}}, c.Volumes...) {
		if volume.Source != "" && !volume.ReadOnly {
			paths = append(paths, volume.Source)
		}
	}
	return paths
}

// CreateOnHost creates or empties a host file for writing. It follows no link in
// a directory that a workload under c can write to, even while one runs.
func (c Config) CreateOnHost(name string) (*os.File, error) {
	resolved, err := hostpath.Resolve(name, c.writablePaths()...)
	if err != nil {
		return nil, &fs.PathError{Op: "create", Path: name, Err: err}
	}
	return hostpath.Create(resolved)
}
