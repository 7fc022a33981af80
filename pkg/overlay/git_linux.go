package overlay

import (
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// gitControls are the entries of a git directory that name programs to run, or
// that point git at another place to find such names.
var gitControls = []string{"config", "config.worktree", "commondir", "hooks", "rebase-merge", "sequencer"}

// A gitScope says where in a repository a directory lies.
type gitScope struct {
	dotGit  bool // it is called .git
	inside  bool // it is, or is beneath, one called .git
	gitDir  bool // git could take it for a git directory
	control bool // it holds hooks or configuration
	hooks   bool // it is a git directory's own hooks
	blocked bool // it is itself held, so nothing can be put in it
}

// enter looks at a directory's contents. Git takes any directory with a HEAD
// for a bare repository. One that goes altogether can run nothing.
func (s *gitScope) enter(upper, lower *dir) {
	s.gitDir = upper != nil && (s.dotGit || has(upper, "HEAD") || has(lower, "HEAD"))
}

func has(d *dir, name string) bool {
	st, err := d.lstat(name)
	return err != nil || st.exists() && !st.whiteout()
}

// A gitGuard finds the changes that git on the host would act on by itself.
type gitGuard struct {
	// elsewhere lists hooks and configuration that the host keeps in the
	// working tree, by way of core.hooksPath, include.path or a link.
	elsewhere []string
}

// holds reports whether to hold an entry, and moves its scope to its contents.
func (g gitGuard) holds(e *entry) bool {
	parent, name := e.git, strings.ToLower(e.name)
	dotGit := name == ".git"
	notDir := e.now.exists() && !e.now.isDir()
	control := parent.control ||
		dotGit && (notDir || e.now.exists() && e.old.exists() && !e.old.isDir()) ||
		parent.gitDir && slices.Contains(gitControls, name) ||
		parent.inside && e.now.fileType() == Symlink ||
		name == "head" && notDir && !e.old.exists() && slices.ContainsFunc(gitControls, func(n string) bool { return has(e.lower, n) })
	for _, kept := range g.elsewhere {
		// A link in place of an ancestor would redirect it.
		control = control || e.upper != nil && (e.path == kept || notDir && strings.HasPrefix(kept, e.path+"/"))
	}

	// A new directory runs nothing, nor do the samples that git init puts there.
	sample := parent.hooks && e.now.fileType() == File && strings.HasSuffix(name, ".sample")
	held := parent.blocked || control && (e.old.exists() || !e.now.isDir() && !sample)
	e.git = gitScope{
		dotGit: dotGit, inside: parent.inside || dotGit, control: control,
		hooks: parent.gitDir && name == "hooks", blocked: held && !e.old.isDir(),
	}
	return held
}

func newGitGuard(root *dir) gitGuard {
	var g gitGuard
	base, err := os.Readlink(procPath(root.fd))
	if err != nil {
		return g
	}
	g.readConfig(root, base, ".git/config", 0)
	for _, hooks := range append([]string{".git/hooks"}, g.elsewhere...) {
		g.followLinks(root, base, hooks)
	}
	return g
}

// keep adds a place that is named relative to from, unless it lies outside.
func (g *gitGuard) keep(base, from, name string) (string, bool) {
	if !path.IsAbs(name) {
		name = path.Join(base, from, name)
	}
	name, err := filepath.Rel(base, name)
	if err != nil || !filepath.IsLocal(name) || slices.Contains(g.elsewhere, name) {
		return "", false
	}
	g.elsewhere = append(g.elsewhere, name)
	return name, true
}

// readConfig takes the paths from a configuration file. Reading too much into
// a line only holds more back, so sections and conditions are ignored.
func (g *gitGuard) readConfig(root *dir, base, name string, depth int) {
	const maxDepth, maxSize = 10, 1 << 20
	at := newCursor(root)
	defer at.close()
	parent, last, err := at.parent(name)
	if err != nil || depth > maxDepth {
		return
	}
	if target, err := parent.readlink(last); err == nil {
		if target, ok := g.keep(base, parent.path, target); ok {
			g.readConfig(root, base, target, depth+1)
		}
	}
	file, _, err := parent.open(last)
	if err != nil {
		return
	}
	defer file.Close()
	text, _ := io.ReadAll(io.LimitReader(file, maxSize))
	for line := range strings.Lines(string(text)) {
		key, value := configEntry(line)
		switch {
		case value == "":
		case key == "hookspath":
			// Husky points git at DIR/_, whose hooks run those in DIR.
			g.keep(base, ".", strings.TrimSuffix(path.Clean(value), "/_"))
		case key == "fsmonitor":
			g.keep(base, ".", value)
		case key == "path":
			if included, ok := g.keep(base, parent.path, value); ok {
				g.readConfig(root, base, included, depth+1)
			}
		}
	}
}

func configEntry(line string) (key, value string) {
	key, value, _ = strings.Cut(line, "=")
	key = key[strings.LastIndexByte(key, ']')+1:]
	value = strings.TrimSpace(value)
	if quoted, ok := strings.CutPrefix(value, `"`); ok {
		value, _, _ = strings.Cut(quoted, `"`)
	} else if comment := strings.IndexAny(value, "#;"); comment >= 0 {
		value = strings.TrimSpace(value[:comment])
	}
	return strings.ToLower(strings.TrimSpace(key)), value
}

// followLinks keeps the targets of a hooks directory that is a link, and of
// the links in it.
func (g *gitGuard) followLinks(root *dir, base, name string) {
	at := newCursor(root)
	defer at.close()
	parent, last, err := at.parent(name)
	if err != nil {
		return
	}
	follow := func(d *dir, name string) {
		if target, err := d.readlink(name); err == nil {
			if target, ok := g.keep(base, d.path, target); ok {
				g.followLinks(root, base, target)
			}
		}
	}
	follow(parent, last)
	if hooks, err := parent.sub(last); err == nil {
		defer hooks.close()
		names, _ := hooks.names()
		for _, hook := range names {
			follow(hooks, hook)
		}
	}
}
