package nsbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/nsbox/nsbox/internal/statedir"
	"github.com/nsbox/nsbox/internal/treestore"
	"github.com/nsbox/nsbox/pkg/runtimes"
	"github.com/nsbox/nsbox/pkg/venv"
)

const (
	buildTimeout = 30 * time.Minute
	buildOutput  = 64 << 20
)

// A recipe holds all that the installer of a venv gets to see.
type recipe struct {
	name    string
	command []string
	files   []runtimes.File // the inputs, and then the language's own
	config  Config

	// writable are the host paths that the caller's workload can change.
	writable []string
}

// ensureVenv returns the directory of the config's venv.
func ensureVenv(ctx context.Context, config Config, language *runtimes.Language, interpreter runtimes.Interpreter) (string, error) {
	r := recipe{name: cmp.Or(config.Runtime.Venv, "default"), writable: config.writablePaths()}
	if err := venv.CheckName(r.name); err != nil {
		return "", invalid("runtime", err.Error())
	}
	if err := r.readInputs(config, language); err != nil {
		return "", &SetupError{Step: "read the inputs of the venv", Path: r.name, Err: err}
	}
	if err := r.configure(config, language, interpreter); err != nil {
		return "", err
	}
	root, err := statedir.Path("venvs")
	if err != nil {
		return "", err
	}
	installed, err := os.Stat(interpreter.Executable)
	if err != nil {
		return "", err
	}
	// Only what can change the outcome of a build that succeeds.
	parts := []string{fmt.Sprintf("%q %q %q %#v", r.command, r.config.Env, r.config.Network.DNS, r.config.Volumes),
		fmt.Sprint(installed.Size(), installed.ModTime().Unix())}
	for _, secret := range r.config.Secrets {
		parts = append(parts, secret.Name+"@"+secret.Host)
	}
	for _, file := range r.files {
		parts = append(parts, file.Path, file.Data)
	}
	return venv.Ensure(ctx, root, r.name, venv.Digest(parts...), func(dir string) error {
		return treestore.Fill(ctx, dir, func(ctx context.Context) error { return r.build(ctx, dir) })
	})
}

// readInputs reads each file once, so that the digest and the build agree.
func (r *recipe) readInputs(config Config, language *runtimes.Language) error {
	var names []string
	if language.Inputs != nil {
		project, err := venv.OpenProject(config.ProjectDir)
		if err != nil {
			return err
		}
		defer project.Close()
		if names, err = language.Inputs(project, config.Runtime.Packages, config.Runtime.Venv != ""); err != nil {
			return err
		}
		slices.Sort(names)
		for _, name := range names {
			data, err := project.ReadFile(name)
			if err != nil {
				return err
			}
			r.files = append(r.files, runtimes.File{Path: path.Join(runtimes.OwnDir, name), Data: string(data), Mode: 0o755})
		}
	}
	if language.Install != nil {
		r.command = language.Install(config.Runtime.Packages, names)
	}
	return nil
}

// configure derives the installer's sandbox from the caller's.
func (r *recipe) configure(caller Config, language *runtimes.Language, interpreter runtimes.Interpreter) error {
	callerEnv, err := defaultEnvironment().expand(caller.Env)
	if err != nil {
		return err
	}
	passed := slices.DeleteFunc(callerEnv, func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return !language.InstallerSees(name)
	})
	slices.Sort(passed)
	mentioned := func(text string) bool {
		holds := func(in string) bool { return strings.Contains(in, text) }
		return slices.ContainsFunc(passed, holds) || slices.ContainsFunc(caller.Runtime.Packages, holds) ||
			slices.ContainsFunc(r.files, func(file runtimes.File) bool { return holds(file.Data) })
	}
	r.config = Config{
		WorkDir: runtimes.OwnDir, Network: caller.Network, Seccomp: caller.Seccomp, CgroupParent: caller.CgroupParent,
		Limits: Limits{Timeout: buildTimeout, Output: buildOutput},
		// A secret that a package could read might end up in the shared venv.
		Secrets: slices.DeleteFunc(slices.Clone(caller.Secrets), func(s Secret) bool { return s.Host == "" }),
	}
	r.config.Network.AllowListen = nil
	if memory := caller.Limits.Memory; memory > DefaultMemory || memory == Unlimited {
		r.config.Limits.Memory = memory
	}
	for _, volume := range caller.Volumes {
		if volume.ReadOnly && mentioned(volume.target()) {
			source, err := filepath.Abs(volume.Source)
			if err != nil {
				return err
			}
			r.config.Volumes = append(r.config.Volumes, Volume{Source: source, Target: volume.target(), ReadOnly: true})
		}
	}
	shown := func(v Volume) bool { return v.Target == interpreter.Prefix }
	if interpreter.Prefix != "" && !slices.ContainsFunc(r.config.Volumes, shown) {
		r.config.Volumes = append(r.config.Volumes, Volume{Source: interpreter.Prefix, ReadOnly: true})
	}

	setup := language.Complete(runtimes.Layout{Interpreter: interpreter, Building: true})
	r.files = append(append(r.files, setup.Files...), runtimes.File{Path: runtimes.TempDir, Mode: fs.ModeDir | 0o700})
	for _, entry := range defaultEnvironment().withSetup(setup).with(append(passed, "TMPDIR="+runtimes.TempDir)...) {
		name, value, _ := strings.Cut(entry, "=")
		r.config.Env = append(r.config.Env, LiteralEnv(name, value))
	}
	return nil
}

// build fills dir, which the installer sees as its workspace.
func (r *recipe) build(ctx context.Context, dir string) error {
	if err := writeFiles(dir, r.files); err != nil {
		return &SetupError{Step: "prepare the venv", Path: r.name, Err: err}
	}
	scratch := filepath.Join(dir, strings.TrimPrefix(runtimes.TempDir, runtimes.OwnDir))
	defer func() { _ = treestore.RemoveAll(scratch) }()
	if len(r.command) == 0 {
		return nil
	}
	var output tail
	var log io.Writer = &output
	if progress, ok := ctx.Value(buildLogKey{}).(io.Writer); ok {
		log = io.MultiWriter(log, progress)
	}
	r.config.ProjectDir = dir
	open := func(ctx context.Context) (*Sandbox, error) {
		return (&Sandbox{distrusted: r.writable}).create(ctx, r.config)
	}
	cmd := oneShot(ctx, open, r.command[0], r.command[1:])
	cmd.Stdout, cmd.Stderr = log, log
	err := cmd.Run()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	// Neither failure may pass for that of the caller's own command.
	if failure, ok := errors.AsType[*ExecError](err); ok {
		return &SetupError{Step: "build the venv", Path: r.name, Err: errors.New(failure.Error())}
	}
	if failure, ok := errors.AsType[*ExitError](err); ok {
		n := r.config.Network
		return &BuildError{r.name, failure.Result, output.String(), !n.AllowInternet && !n.AllowLocalNetwork && len(n.AllowList) == 0}
	}
	return err
}

func writeFiles(dir string, files []runtimes.File) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	for _, file := range files {
		name, ok := strings.CutPrefix(file.Path, runtimes.OwnDir+"/")
		if !ok {
			continue
		}
		if err = root.MkdirAll(path.Dir(name), 0o755); err != nil {
			return err
		}
		switch {
		case file.Mode.IsDir():
			err = root.MkdirAll(name, file.Mode.Perm())
		case file.Mode&fs.ModeSymlink != 0:
			err = root.Symlink(file.Data, name)
		default:
			err = root.WriteFile(name, []byte(file.Data), file.Mode.Perm())
		}
		if err != nil {
			return err
		}
	}
	return nil
}
