package nsbox

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"
	"syscall"
)

// diagnose fills in the Detail of an [ExecError]. The kernel's errno is the same
// for a missing program and for one whose first line is wrong.
func (c *Cmd) diagnose(err error) {
	failure, ok := errors.AsType[*ExecError](err)
	if !ok || !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOEXEC) {
		return
	}
	for _, name := range c.candidates() {
		if head, err := c.box.head(name); err == nil {
			failure.Detail = describeHead(head, failure.Err)
			return
		}
	}
	if name := c.Args[0]; !strings.Contains(name, "/") && strings.ContainsAny(name, " \n") {
		failure.Detail = "no program has that name; give it and its arguments separately, or use sh -c"
	}
}

// candidates returns the paths at which the command's program is looked for.
func (c *Cmd) candidates() []string {
	names := []string{c.Args[0]}
	if !strings.Contains(c.Args[0], "/") {
		names = nil
		for dir := range strings.SplitSeq(c.environment().get("PATH"), ":") {
			names = append(names, path.Join(dir, c.Args[0]))
		}
	}
	for i, name := range names {
		if !path.IsAbs(name) {
			names[i] = c.box.resolve(c.Dir) + "/" + name
		}
	}
	return names
}

// head returns as much of a file as the kernel reads to choose its interpreter.
func (s *Sandbox) head(name string) (string, error) {
	file, err := s.Open(name)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	head, err := io.ReadAll(io.LimitReader(file, 256))
	return string(head), err
}

func describeHead(head string, cause error) string {
	line, _, _ := strings.Cut(head, "\n")
	command, script := strings.CutPrefix(line, "#!")
	words := strings.FieldsFunc(command, func(r rune) bool { return r == ' ' || r == '\t' })
	missing := errors.Is(cause, fs.ErrNotExist)
	switch {
	case script && missing && len(words) > 0 && strings.HasSuffix(words[0], "\r"):
		return "it has CRLF line endings; save it with LF"
	case script && missing && len(words) > 0:
		return fmt.Sprintf("its interpreter %q is not in the sandbox", words[0])
	case script:
		return "its #! line names nothing that can run"
	case missing:
		return "the loader that it was linked for is not in the sandbox"
	case strings.HasPrefix(line, "\ufeff#!"):
		return "a byte order mark precedes its #! line; save it without one"
	case strings.Contains(head, "\x00"):
		return "it is not a program for this system and processor"
	}
	return "it has no #! line; add one, or name its interpreter first"
}
