package config

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/nsbox/nsbox/internal/document"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

// A FlagSet is where flags are registered. A *pflag.FlagSet is one.
type FlagSet interface {
	FuncP(name, shorthand, usage string, set func(string) error)
	BoolFuncP(name, shorthand, usage string, set func(string) error)
}

// Flags collects the flags that describe a sandbox.
type Flags struct {
	file     string
	settings []setting
}

// NewFlags registers -f and the flag of every key. Call [Flags.Config] once set
// has parsed the command line.
func NewFlags(set FlagSet) *Flags {
	f := &Flags{}
	set.FuncP("file", "f", "read a JSON or YAML config `FILE`, or - for stdin; flags override it", func(path string) error {
		if path == "" {
			return errEmpty
		}
		if f.file != "" {
			return errRepeated
		}
		if f.file = path; path == "-" {
			f.file = "/dev/stdin"
		}
		return nil
	})
	f.register(set)
	return f
}

func (f *Flags) register(set FlagSet) {
	var scratch nsbox.Config
	for index, k := range keys() {
		if k.path == "volumes" {
			f.registerVolume(set, index, "ro", "show a host file or directory read-only, as `SRC[:DST]`")
			f.registerVolume(set, index, "rw", "show a host file or directory read-write, as `SRC[:DST]`")
		}
		if k.flag == "" {
			continue
		}
		name, shorthand, _ := strings.Cut(k.flag, ",")
		register := set.FuncP
		if _, ok := k.value(&scratch).(scalar[bool]); ok {
			register = set.BoolFuncP
		}
		register(name, shorthand, k.help, func(text string) error {
			f.settings = append(f.settings, setting{index, "--" + name, textNode("", text)})
			return nil
		})
	}
}

func (f *Flags) registerVolume(set FlagSet, index int, name, help string) {
	set.FuncP(name, "", help, func(text string) error {
		source, target := text, ""
		if i := strings.LastIndex(text, ":"); i >= 0 {
			source, target = text[:i], text[i+1:]
			if target == "ro" || target == "rw" {
				return fmt.Errorf("the flag says the mode, so write --%s %s", target, source)
			}
		}
		volume := &node{Kind: document.Mapping, Items: []*node{
			textNode("source", source), textNode("target", target), textNode("readOnly", strconv.FormatBool(name == "ro")),
		}}
		f.settings = append(f.settings, setting{index, "--" + name, volume})
		return nil
	})
}

// Config returns the file's config, overridden by the flags. A repeatable flag
// adds to the file's list. It creates the file's projectDir if that is missing.
//
// If there are args, they replace the main command. With a runtime, they are
// the arguments of its interpreter.
func (f *Flags) Config(args []string) (nsbox.Config, error) {
	return f.ConfigOver(nsbox.Config{}, args)
}

// ConfigOver is like [Flags.Config], with defaults for the keys that neither the
// file nor a flag sets.
func (f *Flags) ConfigOver(defaults nsbox.Config, args []string) (nsbox.Config, error) {
	cfg := clone(defaults)
	if f.file != "" {
		var err error
		if cfg, err = loadOver(cfg, f.file); err != nil {
			return nsbox.Config{}, err
		}
	}
	fromFile := cfg.ProjectDir
	if err := apply(&cfg, f.settings, source{flag: true}); err != nil {
		return nsbox.Config{}, err
	}
	if fromFile != "" && fromFile == cfg.ProjectDir {
		if err := os.MkdirAll(fromFile, 0o777); err != nil {
			return nsbox.Config{}, &Error{File: f.file, Key: "projectDir", Err: err}
		}
	}
	switch {
	case len(args) == 0:
	case cfg.Runtime.Language != "":
		cfg.StartCmd, cfg.StartArgs = "", slices.Clone(args)
	default:
		cfg.StartCmd, cfg.StartArgs = args[0], slices.Clone(args[1:])
	}
	return cfg, nil
}

// extraOptions are flags inside a file. They end up in the other fields.
type extraOptions struct{ cfg *nsbox.Config }

func (e extraOptions) decode(n *node, src source) error {
	var options, args []string
	if err := arguments(&options).decode(n, src); err != nil {
		return err
	}
	for _, option := range options {
		// People write a flag and its value in one string, as on a command line.
		if name, rest, ok := strings.Cut(option, " "); ok && strings.HasPrefix(name, "-") && !strings.Contains(name, "=") {
			args = append(args, name, strings.TrimSpace(rest))
		} else {
			args = append(args, option)
		}
	}
	var f Flags
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	set.SetOutput(io.Discard)
	f.register(set)
	if err := set.Parse(args); errors.Is(err, pflag.ErrHelp) {
		return errors.New("--help does not describe a sandbox")
	} else if err != nil {
		return err
	}
	if set.NArg() > 0 {
		return fmt.Errorf("%.80q is not a flag; the command goes in startCmd and startArgs", set.Arg(0))
	}
	src.flag = true
	return apply(e.cfg, f.settings, src)
}

func (extraOptions) encode() any { return nil }

func (extraOptions) schema() object { return arguments(nil).schema() }
