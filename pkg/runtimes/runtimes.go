// Package runtimes describes languages: where their interpreters are installed,
// what a sandbox needs in order to run one, and how packages are installed.
//
// It only reads the host. Package nsbox builds and runs what it describes.
package runtimes

import (
	"fmt"
	"io/fs"
	"iter"
	"maps"
	"slices"
	"strings"
	"sync"
)

// Where packages live inside a sandbox.
const (
	// OwnDir is private and writable. It takes what a sandbox installs for
	// itself, and what [Language.Install] installs for everyone.
	OwnDir = "/nsbox/venv"

	// SharedDir shows, read-only, what Install left in OwnDir.
	SharedDir = "/nsbox/packages"

	// TempDir is TMPDIR during Install. It is on disk, and is deleted afterwards.
	TempDir = OwnDir + "/.tmp"
)

// A Language tells nsbox how to run one language. Only Command is required.
type Language struct {
	// Command is the interpreter's name. In an image it is looked up in PATH.
	Command string

	// Find yields the host's interpreters, the preferred one first. If nil, it
	// looks for Command in /usr/local/bin and /usr/bin.
	Find iter.Seq[Interpreter]

	// CodeArgs returns the arguments that make the interpreter run code, as -c
	// does. The program's own follow them. If nil, code is run from a file.
	CodeArgs func(code string) []string

	// Loader returns code that runs the file at path as if CodeArgs had been
	// given its text. It serves programs that are too long for an argument.
	Loader func(path string) string

	// Setup returns what the interpreter needs beyond its prefix.
	Setup func(Layout) Setup

	// Inputs lists the files of the project that a named venv is built from, or
	// that packages name. With manifests false, only the latter count.
	Inputs func(project fs.FS, packages []string, manifests bool) ([]string, error)

	// Install returns the command that fills a venv, or nil if there is nothing
	// to install. It runs in a sandbox, in OwnDir, beside copies of the inputs.
	Install func(packages, inputs []string) []string

	// InstallerEnv holds the prefixes of the variables that Install gets to see.
	InstallerEnv []string

	// Warm is nil if the interpreter cannot be started ahead of its program.
	Warm *Warm
}

// A Layout is what [Language.Setup] has to go on.
type Layout struct {
	Interpreter Interpreter

	// Shared says that SharedDir exists, and Building that this is the sandbox
	// that fills it.
	Shared, Building bool
}

// A Setup adds to a sandbox.
type Setup struct {
	// Path goes in front of PATH, behind OwnDir/bin.
	Path []string

	// Env holds KEY=VALUE entries, which the config's can override.
	Env []string

	Files []File
}

// A File is made inside the sandbox, along with its directories. Those in
// OwnDir are writable.
type File struct {
	Path string
	Data string      // the content, or a link's target
	Mode fs.FileMode // with fs.ModeSymlink for a link, or fs.ModeDir
}

var registry struct {
	sync.Mutex
	languages map[string]*Language
}

// locked calls use with the registry, which is filled on first use because
// initialisers delay every sandbox.
func locked(use func(map[string]*Language)) {
	registry.Lock()
	defer registry.Unlock()
	if registry.languages == nil {
		registry.languages = map[string]*Language{"python": python(), "node": node()}
	}
	use(registry.languages)
}

// Register adds a language, or replaces the one of that name.
func Register(name string, language Language) {
	if name == "" || strings.ContainsAny(name, "@/ ") || language.Command == "" || strings.Contains(language.Command, "/") {
		panic(fmt.Sprintf("nsbox: the runtime %q needs a plain name and a plain Command", name))
	}
	if language.Find == nil {
		language.Find = inSystem(language.Command)
	}
	locked(func(languages map[string]*Language) { languages[strings.ToLower(name)] = &language })
}

func names() (sorted []string) {
	locked(func(languages map[string]*Language) { sorted = slices.Sorted(maps.Keys(languages)) })
	return sorted
}

// Lookup returns a language by its name, in any letter case, or by a common
// other name for it.
func Lookup(name string) (language *Language, err error) {
	lower := strings.ToLower(name)
	locked(func(languages map[string]*Language) {
		if language = languages[lower]; language != nil {
			return
		}
		switch lower {
		case "python3", "py":
			language = languages["python"]
		case "nodejs", "js", "javascript":
			language = languages["node"]
		}
	})
	if language == nil {
		return nil, fmt.Errorf("unknown runtime %.80q; the known ones are %s", name, strings.Join(names(), ", "))
	}
	return language, nil
}

// Executable is a link to the interpreter that a sandbox was given.
func (l *Language) Executable() string { return OwnDir + "/bin/" + l.Command }

// Complete returns Setup's result, with what every language gets.
func (l *Language) Complete(layout Layout) (setup Setup) {
	if l.Setup != nil {
		setup = l.Setup(layout)
	}
	setup.Path = append([]string{OwnDir + "/bin"}, setup.Path...)
	setup.Files = append(setup.Files, File{l.Executable(), layout.Interpreter.Executable, fs.ModeSymlink})
	return setup
}

// InstallerSees reports whether the variable called name reaches Install.
func (l *Language) InstallerSees(name string) bool {
	name = strings.ToUpper(name)
	return slices.Contains([]string{"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR",
		"GIT_SSL_CAINFO", "CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS"}, name) ||
		slices.ContainsFunc(l.InstallerEnv, func(prefix string) bool { return strings.HasPrefix(name, strings.ToUpper(prefix)) })
}

// SteersInstaller reports whether any language's Install sees the variable.
func SteersInstaller(name string) (steers bool) {
	locked(func(languages map[string]*Language) {
		for _, language := range languages {
			steers = steers || language.InstallerSees(name)
		}
	})
	return steers
}
