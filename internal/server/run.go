//go:build linux

package server

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/runtimes"
)

// maxFiles bounds a request's files, and those that it collects.
const maxFiles = 10_000

// A program is what to run, in a fresh sandbox or a long-lived one.
type program struct {
	Command  []string           `json:"command,omitempty" jsonschema:"the program and its arguments; no shell is involved"`
	Language string             `json:"language,omitempty" jsonschema:"the language of code, such as python, python@3.12, node, sh or bash"`
	Code     *string            `json:"code,omitempty" jsonschema:"source to run in place of a command"`
	Args     []string           `json:"args,omitempty" jsonschema:"the arguments of code"`
	Stdin    *content           `json:"stdin,omitempty"`
	Env      map[string]string  `json:"env,omitempty" jsonschema:"literal variables, on top of the sandbox's"`
	Cwd      string             `json:"cwd,omitempty"`
	Timeout  timeout            `json:"timeout,omitempty"`
	Files    map[string]content `json:"files,omitempty" jsonschema:"files to write first, by path"`
	Collect  []string           `json:"collect,omitempty" jsonschema:"files to read afterwards"`
	Stream   bool               `json:"stream,omitempty" jsonschema:"reply with one JSON event a line"`
}

type runRequest struct {
	program
	Config configText `json:"config,omitempty"`
}

type execRequest struct {
	program
	Background bool `json:"background,omitempty" jsonschema:"reply at once, with a command to poll"`
}

type runReply struct {
	nsbox.Result
	output
	Files map[string]collectedFile `json:"files,omitempty"`
}

type collectedFile struct {
	Base64 []byte `json:"base64,omitzero"`
	Error  string `json:"error,omitempty"`
}

func (s *Server) run(c *call, in runRequest) (*runReply, error) {
	if err := in.validate(); err != nil {
		return nil, err
	}
	cfg, err := s.narrow(c, s.pools.ceiling, in.Config)
	if err == nil && in.Code != nil && !in.isShell() {
		cfg, err = withLanguage(cfg, in.Language)
	}
	if err != nil {
		return nil, err
	}
	if in.Code == nil && in.Command == nil && cfg.StartCmd == "" && len(cfg.StartArgs) == 0 && cfg.Image == "" {
		return nil, errNoProgram
	}
	if s.Trust != nil && in.Timeout > 0 {
		cfg.Limits.Timeout = time.Duration(in.Timeout)
	}
	limit, err := in.Timeout.within(cfg.Limits.Timeout)
	if err != nil {
		return nil, err
	}
	box, err := s.pools.get(c.ctx, cfg)
	if err != nil {
		return nil, err
	}
	defer func() {
		// Teardown would compete with the reply for a core, but does not wait for a slow reader.
		const headStart = 10 * time.Millisecond
		timer := time.AfterFunc(headStart, func() { _ = box.Close() })
		c.afterwards = func() {
			timer.Stop()
			_ = box.Close()
		}
	}()
	return in.execute(c, box, limit)
}

// withLanguage keeps the config's runtime, with its packages, if that is the language.
func withLanguage(cfg nsbox.Config, name string) (nsbox.Config, error) {
	own, _ := runtimes.Lookup(cfg.Runtime.Language)
	if asked, err := runtimes.Lookup(name); err == nil && asked == own {
		return cfg, nil
	}
	request, _ := json.Marshal(map[string]string{"runtime": name})
	return config.Narrow(cfg, request)
}

func (s *Server) exec(c *call, box *nsbox.Sandbox, in execRequest) (*runReply, error) {
	if err := in.validate(); err != nil {
		return nil, err
	}
	if in.Code == nil && in.Command == nil {
		return nil, errNoProgram
	}
	if in.Background {
		job, err := in.startJob(c, box)
		if err == nil {
			c.writeJSON(http.StatusAccepted, job)
		}
		return nil, err
	}
	limit, err := s.timeoutFor(in.Timeout, box)
	if err != nil {
		return nil, err
	}
	return in.execute(c, box, limit)
}

// timeoutIn is the bound on what a request waits for in a long-lived sandbox.
func (s *Server) timeoutIn(box *nsbox.Sandbox) time.Duration {
	return cmp.Or(box.Config().Limits.Timeout, s.Timeout)
}

var errNoProgram = invalid(`give a "command", or a "language" and its "code"`)

func (p *program) validate() error {
	switch {
	case p.Command != nil && (p.Code != nil || p.Language != "" || p.Args != nil):
		return invalid(`"command" goes without "language", "code" and "args"`)
	case p.Command != nil && (len(p.Command) == 0 || p.Command[0] == ""):
		return invalid("command: it names no program")
	case (p.Code == nil) != (p.Language == ""), p.Code == nil && p.Args != nil:
		return errNoProgram
	case len(p.Files) > maxFiles || len(p.Collect) > maxFiles:
		return invalid("files and collect take at most %d paths each", maxFiles)
	}
	for name := range p.Env {
		if name == "" || strings.Contains(name, "=") {
			return invalid("env: %.80q is not a variable's name", name)
		}
	}
	return nil
}

func (p *program) isShell() bool {
	return strings.EqualFold(p.Language, "sh") || strings.EqualFold(p.Language, "bash")
}

func (p *program) environment() []string {
	var entries []string
	for _, name := range slices.Sorted(maps.Keys(p.Env)) {
		entries = append(entries, name+"="+p.Env[name])
	}
	return entries
}

// prepare writes the files and returns the command.
func (p *program) prepare(ctx context.Context, box *nsbox.Sandbox) (*nsbox.Cmd, error) {
	cmd, err := p.command(ctx, box)
	if err != nil {
		return nil, err
	}
	cmd.Env, cmd.Dir = append(cmd.Env, p.environment()...), p.Cwd
	for _, name := range slices.Sorted(maps.Keys(p.Files)) {
		file := p.Files[name]
		options := nsbox.PutOptions{InPlace: true}
		if file.Executable {
			options.Mode = new(fs.FileMode(0o755))
		}
		if err := box.Put(name, bytes.NewReader(file.Base64), options); err != nil {
			return nil, err
		}
	}
	return cmd, checkDirectory(box, p.Cwd)
}

func (p *program) command(ctx context.Context, box *nsbox.Sandbox) (*nsbox.Cmd, error) {
	switch {
	case p.Command != nil:
		return box.Command(ctx, p.Command[0], p.Command[1:]...), nil
	case p.Code == nil:
		return box.Main(ctx), nil
	}
	*p.Code = strings.TrimPrefix(*p.Code, "\ufeff")
	if p.isShell() {
		shell := strings.ToLower(p.Language)
		return box.Command(ctx, shell, append([]string{"-c", *p.Code, shell}, p.Args...)...), nil
	}
	return p.interpret(ctx, box)
}

// interpret uses the sandbox's runtime if that is the language, and otherwise
// the interpreter on its PATH.
func (p *program) interpret(ctx context.Context, box *nsbox.Sandbox) (*nsbox.Cmd, error) {
	name, version, _ := strings.Cut(p.Language, "@")
	language, err := runtimes.Lookup(name)
	if err != nil {
		return nil, invalid("language: %v, sh and bash", err)
	}
	runtime := box.Config().Runtime
	own, _ := runtimes.Lookup(runtime.Language)
	switch {
	case own == language && (version == "" || version == runtime.Version):
		return box.Program(ctx, nsbox.Program{Code: *p.Code, Args: p.Args}), nil
	case version != "" || language.CodeArgs == nil:
		return nil, invalid("language: the sandbox was not created with the runtime %.80q", p.Language)
	}
	return box.Command(ctx, language.Command, append(language.CodeArgs(*p.Code), p.Args...)...), nil
}

func checkDirectory(box *nsbox.Sandbox, name string) error {
	if name == "" {
		return nil
	}
	info, err := box.Stat(name)
	if has[*fs.PathError](err) && !errors.Is(err, nsbox.ErrClosed) || err == nil && !info.IsDir() {
		return invalid("cwd: %.200q is not a directory in the sandbox", name)
	}
	return err
}

func (p *program) execute(c *call, box *nsbox.Sandbox, limit time.Duration) (*runReply, error) {
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	cmd, err := p.prepare(ctx, box)
	if err != nil {
		return nil, err
	}
	var out sink = &bufferSink{}
	if p.Stream {
		out = newStreamSink(c, cancel)
	} else if box.Config().Limits.Output <= 0 {
		cmd.MaxOutput = nsbox.DefaultOutput
	}
	cmd.Timeout = limit
	cmd.Stdout, cmd.Stderr = out.writers()
	if p.Stdin != nil {
		cmd.Stdin = bytes.NewReader(p.Stdin.Base64)
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	out.started()
	if err := cmd.Wait(); err != nil && !has[*nsbox.ExitError](err) {
		return out.finish(nil, err)
	}
	c.server.meters.countCommand(cmd.Result.Reason)
	return out.finish(&runReply{Result: *cmd.Result, Files: collect(box, p.Collect, c.server.MaxBody)}, nil)
}

// collect reads files until they fill the budget.
func collect(box *nsbox.Sandbox, names []string, budget int64) map[string]collectedFile {
	files := make(map[string]collectedFile, len(names))
	left := budget
	for _, name := range names {
		data, err := readAtMost(box, name, left)
		if errors.Is(err, errTooLong) {
			err = tooLarge("the collected files are above their limit of %d bytes in all", budget)
		}
		if err != nil {
			files[name] = collectedFile{Error: err.Error()}
			continue
		}
		files[name], left = collectedFile{Base64: data}, left-int64(len(data))
	}
	return files
}

var errTooLong = errors.New("too long")

func readAtMost(box *nsbox.Sandbox, name string, limit int64) ([]byte, error) {
	file, err := box.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err == nil && info.Size() > limit {
		return nil, errTooLong
	}
	return io.ReadAll(io.LimitReader(file, limit))
}
