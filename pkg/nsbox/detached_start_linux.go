package nsbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/nsbox/nsbox/internal/launch"
	"github.com/nsbox/nsbox/internal/statedir"
	"github.com/nsbox/nsbox/pkg/cgroup"
	"github.com/nsbox/nsbox/pkg/runtimes"
)

// Start creates a detached sandbox and starts its main command, with whose end
// the sandbox ends. Without one it idles, for [Detached.Connect]. ctx bounds
// only the start. After an error, nothing is left.
//
// The supervisor is the calling program executed again, or the one that
// [SetInitProgram] names. It never reaches main.
func Start(ctx context.Context, config Config) (*Detached, error) {
	return StartWith(ctx, config, StartOptions{})
}

// StartWith is like [Start], with options.
func StartWith(ctx context.Context, config Config, options StartOptions) (*Detached, error) {
	if err := requireUTF8(slices.Concat(slices.Collect(maps.Keys(options.Labels)), slices.Collect(maps.Values(options.Labels)))); err != nil {
		return nil, err
	}
	order, err := prepareOrder(ctx, config, runtimes.Interpreter{})
	if err != nil {
		return nil, err
	}
	d, claim, err := createRecord(order.Config, options.Labels)
	if err != nil {
		return nil, err
	}
	defer func() { _ = claim.Close() }()
	if err := d.launch(ctx, order, claim); err != nil {
		_ = d.state().Remove() // restore sweeps what this cannot
		return nil, err
	}
	return d, nil
}

// An order is what a supervisor is told. It travels by socket, so that no secret
// shows in argv, in /proc/PID/environ or on disk.
type order struct {
	Dir     string
	Config  Config
	Runtime *resolvedRuntime

	// Secrets are the values of the Config's.
	Secrets [][]byte

	// environ is the supervisor's: the starter's, without the secrets.
	environ []string
}

// prepareOrder settles all that depends on the caller's directory, variables
// and registrations.
func prepareOrder(ctx context.Context, config Config, earlier runtimes.Interpreter) (*order, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	config, err := config.anchored()
	if err != nil {
		return nil, err
	}
	if err := config.storable(); err != nil {
		return nil, err
	}
	o := &order{Config: config}
	for i, secret := range config.Secrets {
		if secret, err = secret.resolve(i); err != nil {
			return nil, err
		}
		o.Secrets = append(o.Secrets, []byte(secret.Value))
	}
	state, err := statedir.Path()
	if err != nil {
		return nil, err
	}
	o.environ = append(slices.DeleteFunc(os.Environ(), o.withholds), stateVariable+"="+state)
	if o.Runtime, err = resolveRuntime(ctx, config.withDefaults(), earlier); err != nil {
		return nil, err
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	// On v2 this may move us, which must be before a second process shares our cgroup.
	cgroup.Open(cmp.Or(config.CgroupParent, os.Getenv("NSBOX_CGROUP_PARENT")))
	return o, nil
}

const stateVariable = "NSBOX_STATE_DIR"

// withholds reports whether a variable must not reach the supervisor as it is.
func (o *order) withholds(entry string) bool {
	key, value, _ := strings.Cut(entry, "=")
	for i, secret := range o.Config.Secrets {
		if key == secret.Name || value == string(o.Secrets[i]) {
			return true
		}
	}
	return key == stateVariable
}

// anchored returns the config with host paths that mean the same from any directory.
func (c Config) anchored() (Config, error) {
	c.Volumes, c.Devices = slices.Clone(c.Volumes), slices.Clone(c.Devices)
	paths := []*string{&c.ProjectDir, &c.Seccomp, &c.Rootfs}
	for i := range c.Volumes {
		paths = append(paths, &c.Volumes[i].Source)
	}
	for i := range c.Devices {
		paths = append(paths, &c.Devices[i])
	}
	for _, path := range paths {
		if *path == "" {
			continue
		}
		var err error
		if *path, err = filepath.Abs(*path); err != nil {
			return c, err
		}
	}
	return c, nil
}

// storable refuses what a record would not give back as it was.
func (c Config) storable() error {
	const maxName = 256
	if len(c.Name) > maxName || c.Name != "" && printable(c.Name) != c.Name {
		return invalid(fmt.Sprintf("name %.60q", c.Name), "it must be printable text of at most 256 bytes")
	}
	if c.IdleTimeout < Unlimited {
		return invalid("idle timeout", "it must not be negative")
	}
	texts := []string{c.Name, c.ProjectDir, c.WorkDir, c.StartCmd, c.Seccomp, c.Rootfs, c.CgroupParent}
	for _, volume := range c.Volumes {
		texts = append(texts, volume.Source, volume.Target)
	}
	return cmp.Or(requireUTF8(slices.Concat(texts, c.StartArgs, c.Devices)), requireUTF8Env(c.Env))
}

const notUTF8 = "what a supervisor runs must be UTF-8; convert it, or pass it in a file"

func requireUTF8(texts []string) error {
	for _, text := range texts {
		if !utf8.ValidString(text) {
			return invalid(fmt.Sprintf("text %.60q", text), notUTF8)
		}
	}
	return nil
}

func requireUTF8Env(entries []string) error {
	for _, entry := range entries {
		if key, _, _ := strings.Cut(entry, "="); !utf8.ValidString(entry) {
			return invalid(fmt.Sprintf("variable %.60q", key), notUTF8)
		}
	}
	return nil
}

// supervisorLog takes a supervisor's stderr, which is silent unless it crashes.
const supervisorLog = "supervisor.log"

// launch starts a supervisor, which shares claim, and waits until the sandbox
// runs. After an error, none of its processes is left.
func (d *Detached) launch(ctx context.Context, o *order, claim *os.File) error {
	supervisor, err := d.startSupervisor(o, claim)
	if err != nil {
		return publicError(err)
	}
	defer supervisor.Close()
	var running sandboxRecord
	_, err = receiveReply(ctx, supervisor.Conn, &running)
	if err == nil {
		d.known = running
		return nil
	}
	select {
	case <-supervisor.Ended():
	case <-ctx.Done():
		supervisor.Kill()
	}
	if r, readErr := d.read(); readErr == nil {
		_ = r.Init.End(context.WithoutCancel(ctx))
	}
	if errors.Is(err, ErrClosed) {
		words, _ := os.ReadFile(d.state().Path(supervisorLog))
		line, _, _ := strings.Cut(string(words), "\n")
		return &SetupError{Step: "start the sandbox", Err: fmt.Errorf("its supervisor died: %.200s", cmp.Or(line, "it was killed"))}
	}
	return err
}

func (d *Detached) startSupervisor(o *order, claim *os.File) (*launch.Supervisor, error) {
	o.Dir = d.dir
	body, err := json.Marshal(o)
	if err != nil {
		return nil, err
	}
	stderr, err := os.OpenFile(d.state().Path(supervisorLog), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	defer func() { _ = stderr.Close() }()
	listener, err := launch.Listen(d.dir)
	if err != nil {
		return nil, err
	}
	defer func() { _ = listener.Close() }()
	return launch.StartSupervisor(frame(opStart, body), o.environ, stderr, claim, listener)
}
