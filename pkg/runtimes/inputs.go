package runtimes

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/nsbox/nsbox/internal/document"
)

// maxInputs bounds the files that are read at every start to find a venv.
const maxInputs = 2000

// inputs gathers a project's files, and keeps the first error.
type inputs struct {
	project fs.FS
	names   []string
	visited map[string]bool // files and directories
	err     error
}

func newInputs(project fs.FS) *inputs { return &inputs{project: project, visited: map[string]bool{}} }

func isRelative(name string) bool {
	return name != "" && !path.IsAbs(name) && !strings.Contains(name, "://") && !strings.HasPrefix(name, "file:")
}

// exists is true too for what cannot be examined, so that adding it says why.
func (in *inputs) exists(name string) bool {
	_, err := fs.Lstat(in.project, name)
	return !errors.Is(err, fs.ErrNotExist)
}

// add adds a file, or all the files in a directory.
func (in *inputs) add(name string) {
	switch {
	case in.err != nil || in.visited[name]:
	case name == ".":
		in.err = errors.New("the project itself cannot go into a shared venv; install it from inside the sandbox")
	case !fs.ValidPath(name):
		in.err = fmt.Errorf("%s lies outside the project", name)
	default:
		in.err = fs.WalkDir(in.project, name, func(name string, entry fs.DirEntry, err error) error {
			switch {
			case err != nil:
				return err
			case entry.IsDir() && slices.Contains([]string{".git", "__pycache__", "node_modules"}, entry.Name()):
				return fs.SkipDir
			case in.visited[name] && entry.IsDir():
				return fs.SkipDir
			case in.visited[name]:
			case len(in.names) >= maxInputs:
				return fmt.Errorf("a venv is built from at most %d of the project's files", maxInputs)
			case !entry.IsDir():
				in.names = append(in.names, name)
			}
			in.visited[name] = true
			return nil
		})
	}
}

// text returns a manifest as UTF-8 with plain line ends.
func (in *inputs) text(name string) string {
	if in.err != nil {
		return ""
	}
	var data []byte
	data, in.err = fs.ReadFile(in.project, name)
	return string(document.Plain(data))
}
