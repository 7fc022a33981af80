// Package config turns text into an [nsbox.Config]: flags, JSON and YAML files,
// and the requests of callers who are not trusted.
//
// One table of keys drives all of them, and the JSON Schema too.
package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/nsbox/nsbox/internal/document"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

// MaxSize bounds a file or a request, in bytes.
const MaxSize = 1 << 20

// maxYAMLTokens bounds the parser's time, which is quadratic in the empty values.
const maxYAMLTokens = 30_000

type parser func([]byte) (*node, error)

func parseEither(data []byte) (*node, error) { return document.Parse(data, maxYAMLTokens) }

// An Error is a fault in a file, a flag or a request.
type Error struct {
	File string // empty unless a file was loaded
	Line int    // zero if unknown
	Key  string // such as "limits.mem" or "--memory"; empty for a syntax error
	Err  error
}

func (e *Error) Error() string {
	var where string
	switch {
	case e.File != "" && e.Line > 0:
		where = fmt.Sprintf("%s:%d: ", e.File, e.Line)
	case e.File != "":
		where = e.File + ": "
	case e.Line > 0:
		where = fmt.Sprintf("line %d: ", e.Line)
	}
	if e.Key != "" {
		where += e.Key + ": "
	}
	return where + e.Err.Error()
}

func (e *Error) Unwrap() error { return e.Err }

// asError gives err a place, unless it has a more exact one already.
func asError(err error, key string, line int) *Error {
	if inner, ok := errors.AsType[*Error](err); ok {
		return inner
	}
	if inner, ok := errors.AsType[*document.Error](err); ok {
		line, err = inner.Line, inner.Err
	}
	return &Error{Line: line, Key: key, Err: err}
}

// Load reads a JSON or YAML file. Relative paths in it are relative to the file.
func Load(path string) (nsbox.Config, error) { return loadOver(nsbox.Config{}, path) }

func loadOver(base nsbox.Config, path string) (nsbox.Config, error) {
	cfg, err := load(base, path)
	if err != nil {
		located := asError(err, "", 0)
		located.File = path
		return nsbox.Config{}, located
	}
	return cfg, nil
}

func load(base nsbox.Config, path string) (nsbox.Config, error) {
	data, err := readHead(path, MaxSize+1)
	if pathErr, ok := errors.AsType[*os.PathError](err); ok {
		err = pathErr.Err
	}
	if err != nil {
		return nsbox.Config{}, err
	}
	dir := filepath.Dir(path)
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		dir = "" // a pipe such as /dev/stdin has no directory to speak of
	}
	if strings.EqualFold(filepath.Ext(path), ".json") {
		return decode(base, data, document.ParseJSON, dir)
	}
	return decode(base, data, parseEither, dir)
}

func readHead(path string, size int64) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, size))
}

// Decode reads JSON or YAML. Relative paths are relative to dir, or to the
// working directory if dir is empty.
//
// The text is trusted: it can name any host path. For other text, use [Narrow].
func Decode(data []byte, dir string) (nsbox.Config, error) {
	return decode(nsbox.Config{}, data, parseEither, dir)
}

func decode(cfg nsbox.Config, data []byte, syntax parser, dir string) (nsbox.Config, error) {
	if err := overlay(&cfg, data, syntax, source{dir: dir}); err != nil {
		return nsbox.Config{}, err
	}
	return cfg, nil
}

// overlay sets the keys that data holds, and leaves the rest of cfg alone.
func overlay(cfg *nsbox.Config, data []byte, syntax parser, src source) error {
	if len(data) > MaxSize {
		return &Error{Err: fmt.Errorf("larger than the limit of %s", formatSize(MaxSize))}
	}
	root, err := syntax(data)
	if err != nil {
		return asError(err, "", 0)
	}
	settings, err := collect(root, "")
	if err != nil {
		return err
	}
	return apply(cfg, settings, src)
}

// Encode returns cfg as indented JSON, which is YAML too. It leaves out the
// defaults and the values of secrets.
func Encode(cfg nsbox.Config) ([]byte, error) {
	root := object{}
	for _, k := range keys() {
		encoded := k.value(&cfg).encode()
		if encoded == nil {
			continue
		}
		section, name := splitKey(k.path)
		if section == "" {
			root[name] = encoded
			continue
		}
		if root[section] == nil {
			root[section] = object{}
		}
		root[section].(object)[name] = encoded
	}
	return marshal(root)
}

type object = map[string]any

func marshal(root object) ([]byte, error) {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	err := encoder.Encode(root)
	return out.Bytes(), err
}
