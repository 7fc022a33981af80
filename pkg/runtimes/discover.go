package runtimes

import (
	"cmp"
	"io"
	"iter"
	"os"
	"path/filepath"
	"strings"
)

// systemBins are the system's own directories, in order of preference.
func systemBins() []string { return []string{"/usr/local/bin", "/usr/bin"} }

func isSystem(path string) bool { return strings.HasPrefix(path, "/usr/") }

// inSystem finds command in /usr/local/bin and /usr/bin.
func inSystem(command string) iter.Seq[Interpreter] {
	return func(yield func(Interpreter) bool) {
		for _, bin := range systemBins() {
			found, ok := locate(filepath.Join(bin, command))
			if ok && found.Prefix == "" && !yield(found) {
				return
			}
		}
	}
}

// locate resolves the executable at path, and works out its prefix.
func locate(path string) (Interpreter, bool) {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() || info.Mode()&0o111 == 0 {
		return Interpreter{}, false
	}
	resolved, err := filepath.EvalSymlinks(path)
	if err != nil {
		return Interpreter{}, false
	}
	if isSystem(resolved) {
		return Interpreter{Executable: resolved}, true
	}
	// A prefix behind a link keeps the name that is built into its programs.
	if bin, err := filepath.EvalSymlinks(filepath.Dir(path)); err == nil && bin == filepath.Dir(resolved) && !isLink(filepath.Dir(path)) {
		resolved = filepath.Join(filepath.Dir(path), filepath.Base(resolved))
	}
	bin := filepath.Dir(resolved)
	prefix := filepath.Dir(bin)
	return Interpreter{Executable: resolved, Prefix: prefix}, filepath.Base(bin) == "bin" && standsAlone(prefix)
}

func isLink(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.Mode()&os.ModeSymlink != 0
}

// standsAlone rejects a prefix that holds personal files too, or whose programs
// need libraries from outside it.
func standsAlone(prefix string) bool {
	resolved, err := filepath.EvalSymlinks(prefix)
	if err != nil || resolved == "/" || resolved == "/opt" || resolved == "/root" || filepath.Base(prefix) == ".local" {
		return false
	}
	if own, err := filepath.EvalSymlinks(home()); err == nil && strings.HasPrefix(own+"/", resolved+"/") {
		return false
	}
	return filepath.Dir(resolved) != "/home" && !strings.HasPrefix(resolved, "/snap/") && !strings.Contains(resolved, "/Cellar/")
}

func home(elem ...string) string {
	dir, err := os.UserHomeDir()
	if err != nil {
		dir = "/nonexistent"
	}
	return filepath.Join(dir, filepath.Join(elem...))
}

func dataHome(elem ...string) string {
	return filepath.Join(cmp.Or(os.Getenv("XDG_DATA_HOME"), home(".local/share")), filepath.Join(elem...))
}

// A search yields what inspect finds in the directories of PATH, then in the
// system's, and then under the version managers' prefixes.
type search struct {
	// commands are the names to try in a system directory. Elsewhere only the
	// first is tried.
	commands []string

	// inspect fills in the version, and rejects what is not a whole installation.
	inspect func(*Interpreter) bool

	// unshim returns the directory that a version manager's shims lead to.
	unshim func(bin string) string

	// managed lists the prefixes that version managers keep.
	managed func() []string
}

func (s search) all(yield func(Interpreter) bool) {
	try := func(bin, command string, role Interpreter) (more bool) {
		if !filepath.IsAbs(bin) {
			return true
		}
		found, ok := locate(filepath.Join(bin, command))
		found.Active, found.Borrowed = role.Active, role.Borrowed
		return !ok || !s.inspect(&found) || yield(found)
	}
	for _, bin := range filepath.SplitList(os.Getenv("PATH")) {
		if s.unshim != nil {
			bin = s.unshim(bin)
		}
		if !try(bin, s.commands[0], Interpreter{Active: true}) {
			return
		}
	}
	for _, command := range s.commands {
		for _, bin := range systemBins() {
			if !try(bin, command, Interpreter{}) {
				return
			}
		}
	}
	managed := s.managed()
	for i, prefix := range append(managed, condaPrefixes()...) {
		if !try(filepath.Join(prefix, "bin"), s.commands[0], Interpreter{Borrowed: i >= len(managed)}) {
			return
		}
	}
}

// children lists the entries of each directory that exists.
func children(dirs ...string) (paths []string) {
	for _, dir := range dirs {
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths
}

func condaPrefixes() []string {
	prefixes := append(children(home(".conda/envs")), os.Getenv("CONDA_PREFIX"))
	prefixes = append(prefixes, strings.Split(readHead(home(".conda/environments.txt")), "\n")...)
	for _, root := range []string{
		os.Getenv("MAMBA_ROOT_PREFIX"), home("miniconda3"), home("anaconda3"), home("miniforge3"), home("mambaforge"),
		home("micromamba"), dataHome("mamba"), "/opt/conda",
	} {
		if root != "" {
			prefixes = append(append(prefixes, children(filepath.Join(root, "envs"))...), root)
		}
	}
	return prefixes
}

// readHead returns the start of a regular file, or nothing.
func readHead(path string) string {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return ""
	}
	file, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer file.Close()
	data, _ := io.ReadAll(io.LimitReader(file, 64<<10))
	return string(data)
}

// definedVersion joins the values of three macros in a C header, which tells a
// version without running anything.
func definedVersion(header string, macros ...string) string {
	text := readHead(header)
	var parts []string
	for _, macro := range macros {
		_, rest, _ := strings.Cut(text, "#define "+macro)
		part := leadingVersion(strings.TrimLeft(rest, " \t"))
		if part == "" {
			return ""
		}
		parts = append(parts, part)
	}
	return strings.Join(parts, ".")
}

// installRoot is the directory above an interpreter's bin.
func (i Interpreter) installRoot() string { return filepath.Dir(filepath.Dir(i.Executable)) }
