package runtimes

import (
	"cmp"
	_ "embed"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed scripts/npm.sh
var npmShim string

const packageJSON = "package.json"

func node() *Language {
	return &Language{
		Command: "node",
		Find:    search{commands: []string{"node", "nodejs"}, inspect: inspectNode, managed: managedNodes}.all,
		CodeArgs: func(code string) []string {
			if code == "" || code[0] == '-' { // node would take it for a missing argument
				code = " " + code
			}
			return []string{"-e", code, "--"}
		},
		Loader: func(path string) string {
			return fmt.Sprintf("(0, eval)(require('fs').readFileSync(%q, 'utf8'))", path)
		},
		Setup:        setUpNode,
		Inputs:       nodeInputs,
		Install:      installNode,
		InstallerEnv: []string{"NPM_", "NODE_EXTRA_CA_CERTS"},
		Warm:         warmNode(),
	}
}

func managedNodes() []string {
	return children(filepath.Join(cmp.Or(os.Getenv("NVM_DIR"), home(".nvm")), "versions/node"), home(".config/nvm/versions/node"))
}

func inspectNode(found *Interpreter) bool {
	header := filepath.Join(found.installRoot(), "include/node/node_version.h")
	found.Version = definedVersion(header, "NODE_MAJOR_VERSION", "NODE_MINOR_VERSION", "NODE_PATCH_VERSION")
	return strings.HasPrefix(filepath.Base(found.Executable), "node") && (found.Version != "" || found.Prefix == "")
}

func setUpNode(l Layout) Setup {
	bin := path.Dir(l.Interpreter.Executable)
	setup := Setup{
		Env:   []string{"NPM_CONFIG_PREFIX=" + OwnDir, "NPM_CONFIG_UPDATE_NOTIFIER=false", "NODE_PATH=" + OwnDir + "/lib/node_modules"},
		Files: []File{{OwnDir + "/lib/node_modules", "", fs.ModeDir | 0o755}},
	}
	switch {
	case l.Building:
		setup.Env = append(setup.Env, "NPM_CONFIG_CACHE="+TempDir, "NPM_CONFIG_FETCH_RETRIES=1", "NPM_CONFIG_FETCH_RETRY_MINTIMEOUT=500")
	case l.Shared:
		// ES modules ignore NODE_PATH, but every lookup ends at /node_modules.
		setup.Path = append(setup.Path, SharedDir+"/node_modules/.bin")
		setup.Files = append(setup.Files,
			File{"/node_modules", SharedDir + "/node_modules", fs.ModeSymlink},
			File{OwnDir + "/bin/npm", npmShim, 0o755})
	}
	if l.Interpreter.Prefix != "" {
		setup.Path = append(setup.Path, bin)
	}
	return setup
}

func installNode(packages, inputs []string) []string {
	if len(packages) == 0 && !slices.Contains(inputs, packageJSON) {
		return nil
	}
	// The project's own scripts, such as "prepare", need files that are not here.
	const script = `test ! -e package.json || npm pkg delete scripts && exec npm install --install-links --no-audit --no-fund -- "$@"`
	return append([]string{"sh", "-c", script, "sh"}, packages...)
}

func nodeInputs(project fs.FS, packages []string, manifests bool) ([]string, error) {
	in := newInputs(project)
	specs := slices.Clone(packages)
	if manifests {
		for _, name := range []string{packageJSON, "package-lock.json", "npm-shrinkwrap.json", ".npmrc"} {
			if in.exists(name) {
				in.add(name)
			}
		}
	}
	if slices.Contains(in.names, packageJSON) {
		var manifest struct{ Dependencies, DevDependencies, OptionalDependencies map[string]string }
		if err := json.Unmarshal([]byte(in.text(packageJSON)), &manifest); err != nil && in.err == nil {
			return nil, fmt.Errorf("%s: %w", packageJSON, err)
		}
		for _, group := range []map[string]string{manifest.Dependencies, manifest.DevDependencies, manifest.OptionalDependencies} {
			for _, spec := range group {
				specs = append(specs, spec)
			}
		}
	}
	for _, spec := range specs {
		name, isFile := strings.CutPrefix(spec, "file:")
		if isRelative(name) && (isFile || strings.HasPrefix(name, ".") || strings.HasSuffix(name, ".tgz")) {
			in.add(path.Clean(name))
		}
	}
	return in.names, in.err
}
