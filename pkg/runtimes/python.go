package runtimes

import (
	"cmp"
	_ "embed"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

//go:embed scripts/pip.py
var pipShim string

const requirements = "requirements.txt"

func python() *Language {
	commands := []string{"python3"}
	for minor := 6; minor < 25; minor++ {
		commands = append(commands, "python3."+strconv.Itoa(minor))
	}
	return &Language{
		Command:  "python3",
		Find:     search{commands: commands, inspect: inspectPython, unshim: unshimPyenv, managed: managedPythons}.all,
		CodeArgs: func(code string) []string { return []string{"-c", code} },
		Loader: func(path string) string {
			return fmt.Sprintf("exec(compile(__import__('pathlib').Path(%q).read_text('utf-8'), '<string>', 'exec'))", path)
		},
		Setup:        setUpPython,
		Inputs:       pythonInputs,
		Install:      installPython,
		InstallerEnv: []string{"PIP_", "REQUESTS_CA_BUNDLE", "CMAKE_"},
		Warm:         warmPython(),
	}
}

func pyenvRoot(elem string) string {
	return filepath.Join(cmp.Or(os.Getenv("PYENV_ROOT"), home(".pyenv")), elem)
}

func managedPythons() []string {
	return children(pyenvRoot("versions"), cmp.Or(os.Getenv("UV_PYTHON_INSTALL_DIR"), dataHome("uv/python")))
}

// unshimPyenv follows pyenv's global choice. It ignores .python-version, which
// a workload could have written.
func unshimPyenv(bin string) string {
	if filepath.Base(bin) != "shims" || filepath.Clean(bin) != pyenvRoot("shims") {
		return bin
	}
	chosen := strings.Fields(strings.ReplaceAll(cmp.Or(os.Getenv("PYENV_VERSION"), readHead(pyenvRoot("version"))), ":", " "))
	if len(chosen) == 0 {
		return ""
	}
	return filepath.Join(pyenvRoot("versions"), chosen[0], "bin")
}

func inspectPython(found *Interpreter) bool {
	name := filepath.Base(found.Executable)
	found.Version = leadingVersion(strings.TrimPrefix(name, "python"))
	if !strings.HasPrefix(found.Version, "3.") || strings.TrimSuffix(name, "m") != "python"+found.Version {
		return false
	}
	root := found.installRoot()
	if _, err := os.Stat(filepath.Join(root, "lib", "python"+found.Version, "os.py")); err != nil && found.Prefix != "" {
		return false
	}
	for _, abi := range []string{"", "m"} {
		header := filepath.Join(root, "include", "python"+found.Version+abi, "patchlevel.h")
		if full := definedVersion(header, "PY_MAJOR_VERSION", "PY_MINOR_VERSION", "PY_MICRO_VERSION"); full != "" {
			found.Version = full
			break
		}
	}
	return true
}

// setUpPython makes OwnDir a virtual environment that sees the shared one's
// packages behind its own. The shared one was built at OwnDir too, so its
// scripts start the sandbox's own interpreter and see both.
func setUpPython(l Layout) Setup {
	parts := strings.SplitN(l.Interpreter.Version, ".", 3)
	name := "python" + strings.Join(parts[:2], ".")
	sitePackages := "/lib/" + name + "/site-packages"
	base := l.Interpreter.Executable
	pip := "#!/bin/sh\nexec " + OwnDir + "/bin/python -m pip \"$@\"\n"

	setup := Setup{
		Env: []string{"VIRTUAL_ENV=" + OwnDir, "PIP_DISABLE_PIP_VERSION_CHECK=1"},
		Files: []File{
			{OwnDir + "/pyvenv.cfg", fmt.Sprintf("home = %s\ninclude-system-site-packages = %t\nversion = %s\n",
				path.Dir(base), !l.Shared && !l.Building, l.Interpreter.Version), 0o644},
			{OwnDir + "/bin/python", base, fs.ModeSymlink},
			{OwnDir + "/bin/" + name, base, fs.ModeSymlink},
			{OwnDir + "/bin/pip", pip, 0o755},
			{OwnDir + "/bin/pip3", pip, 0o755},
			{OwnDir + "/lib64", "lib", fs.ModeSymlink},
			{OwnDir + sitePackages + "/pip.py", pipShim, 0o644},
		},
	}
	switch {
	case l.Building:
		setup.Env = append(setup.Env, "PIP_NO_CACHE_DIR=1", "PIP_NO_INPUT=1", "PIP_RETRIES=2")
	case l.Shared:
		setup.Path = append(setup.Path, SharedDir+"/bin")
		// A plain path would leave the shared packages' own .pth files unread.
		line := fmt.Sprintf("import site; site.addsitedir(%q)\n", SharedDir+sitePackages)
		setup.Files = append(setup.Files, File{OwnDir + sitePackages + "/nsbox.pth", line, 0o644})
	case l.Interpreter.Prefix != "":
		setup.Path = append(setup.Path, path.Dir(base))
	}
	return setup
}

func installPython(packages, inputs []string) []string {
	command := []string{"python", "-m", "pip", "install"}
	if slices.Contains(inputs, requirements) {
		command = append(command, "-r", requirements)
	} else if len(packages) == 0 {
		return nil
	}
	return append(append(command, "--"), packages...)
}

func pythonInputs(project fs.FS, packages []string, manifests bool) ([]string, error) {
	in := newInputs(project)
	for _, spec := range packages {
		in.addPythonPath(spec)
	}
	if manifests && in.exists(requirements) {
		in.addRequirements(requirements)
	}
	return in.names, in.err
}

// addRequirements adds a requirements file and the local files that it names.
func (in *inputs) addRequirements(name string) {
	if in.visited[name] {
		return
	}
	in.add(name)
	for line := range strings.Lines(strings.ReplaceAll(in.text(name), "\\\n", "")) {
		line, _, _ = strings.Cut(" "+line, " #")
		option, argument := splitOption(strings.TrimSpace(line))
		switch option {
		case "-r", "--requirement", "-c", "--constraint":
			if isRelative(argument) {
				in.addRequirements(path.Join(path.Dir(name), argument))
			}
		case "-f", "--find-links":
			if local := path.Join(path.Dir(name), argument); isRelative(argument) && in.exists(local) {
				in.add(local)
			}
		case "", "-e", "--editable":
			in.addPythonPath(argument)
		}
	}
}

// splitOption splits "-r x", "-rx" and "--requirement=x".
func splitOption(line string) (option, argument string) {
	end := 0
	if strings.HasPrefix(line, "--") {
		end = strings.IndexAny(line+" ", "= \t")
	} else if strings.HasPrefix(line, "-") {
		end = min(2, len(line))
	}
	return line[:end], strings.Trim(line[end:], "= \t\"'")
}

// addPythonPath adds what a requirement names, if pip would take it for a path.
func (in *inputs) addPythonPath(spec string) {
	if end := strings.IndexAny(spec, "[;"); end >= 0 {
		spec = spec[:end]
	}
	spec, _, _ = strings.Cut(spec, " --")
	spec = strings.TrimSpace(spec)
	isArchive := slices.Contains([]string{".whl", ".gz", ".zip"}, path.Ext(spec))
	if isRelative(spec) && !strings.Contains(spec, "@") && (isArchive || strings.HasPrefix(spec, ".") || strings.Contains(spec, "/")) {
		in.add(path.Clean(spec))
	}
}
