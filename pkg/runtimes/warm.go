package runtimes

import (
	_ "embed"
	"encoding/binary"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
)

var (
	//go:embed scripts/warm.py
	warmPythonScript string

	//go:embed scripts/warm.cjs
	warmNodeScript string
)

// A Warm says how to start an interpreter ahead of its program.
//
// The interpreter has a stream socket as descriptor 3. Each [Message] to it is
// a length and then fields that end in NUL. The first lists the modules to
// import. It is answered with one byte, after [Ready] on both stdout and stderr.
// The second is a [Request], which is answered with one byte just before the
// program runs. An interpreter that cannot run it exactly as a cold one would
// exits instead, having run nothing.
type Warm struct {
	// Script is written to a new directory under the name ScriptName. It
	// removes both before it is ready.
	Script, ScriptName string

	// Start returns the interpreter's arguments and further variables, given the
	// script's path and the sandbox's variables.
	Start func(script string, lookup func(string) (string, bool)) (args, env []string)

	// StartupEnv holds the prefixes of variables that are read only at the start.
	StartupEnv []string
}

// Ready ends what a warm interpreter wrote before its program.
const Ready = "\x00ready\x00"

// What a standard stream of a [Request] is.
const (
	Pipe       = '-' // the pipe that the interpreter started with
	Null       = 'n' // /dev/null
	LikeStdout = 'o' // the same pipe as stdout, which keeps their order
)

// Message encodes fields, none of which may hold a NUL.
func Message(fields ...string) []byte {
	message := make([]byte, 4)
	for _, field := range fields {
		message = append(append(message, field...), 0)
	}
	binary.BigEndian.PutUint32(message, uint32(len(message)-4))
	return message
}

// A Request is the program for a warm interpreter.
type Request struct {
	File, Code string
	Args, Env  []string
	Streams    [3]byte
}

// Encode returns the message for r, or false if r needs a cold interpreter.
func (w *Warm) Encode(r Request) ([]byte, bool) {
	for _, entry := range r.Env {
		name, _, _ := strings.Cut(entry, "=")
		starts := func(prefix string) bool { return strings.HasPrefix(name, prefix) }
		// The loader, libc and numerical libraries read these once.
		early := []string{"LD_", "LC_", "LANG", "GLIBC_", "MALLOC_", "OMP_", "OPENBLAS_", "MKL_", "NPY_", "OPENSSL_", "SSL_"}
		if name == "TZ" || name == "HOME" || name == "PATH" || slices.ContainsFunc(early, starts) || slices.ContainsFunc(w.StartupEnv, starts) {
			return nil, false
		}
	}
	fields := slices.Concat([]string{r.File, r.Code, string(r.Streams[:]), strconv.Itoa(len(r.Env))}, r.Env, r.Args)
	return Message(fields...), !slices.ContainsFunc(fields, func(field string) bool { return strings.ContainsRune(field, 0) })
}

func warmPython() *Warm {
	return &Warm{
		Script: warmPythonScript, ScriptName: "sitecustomize.py", StartupEnv: []string{"PYTHON"},
		Start: func(script string, lookup func(string) (string, bool)) (args, env []string) {
			search := path.Dir(script)
			if more, ok := lookup("PYTHONPATH"); ok {
				search += ":" + more
			}
			return []string{"/proc/self/fd/99"}, []string{"PYTHONPATH=" + search}
		},
	}
}

func warmNode() *Warm {
	return &Warm{
		Script: warmNodeScript, ScriptName: "warm.cjs", StartupEnv: []string{"NODE_", "UV_"},
		Start: func(script string, _ func(string) (string, bool)) (args, env []string) {
			return []string{"-e", fmt.Sprintf("require(%q)", script)}, nil
		},
	}
}
