//go:build linux

package main

import (
	"bufio"
	"errors"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
)

// converse starts cmd on two pipes. The suite's end closes its input, and waits for it.
func (b *Bench) converse(cmd *exec.Cmd) (io.Writer, io.Reader, error) {
	input, err := cmd.StdinPipe()
	if err != nil {
		return nil, nil, err
	}
	output, err := cmd.StdoutPipe()
	if err != nil {
		return nil, nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, nil, err
	}
	b.Cleanup(func() { _, _ = input.Close(), cmd.Wait() })
	return input, output, nil
}

// lineProbe starts a program that answers each line with a figure, and returns
// a [Case.Measure] that asks it.
func (b *Bench) lineProbe(args ...string) (func() (float64, error), error) {
	cmd := exec.CommandContext(b.Context, args[0], args[1:]...)
	cmd.Env, cmd.Stderr = commandEnv(), os.Stderr
	input, output, err := b.converse(cmd)
	if err != nil {
		return nil, err
	}
	lines := bufio.NewReader(output)
	return func() (float64, error) {
		if _, err := io.WriteString(input, "\n"); err != nil {
			return 0, err
		}
		line, err := lines.ReadString('\n')
		if err != nil {
			return 0, err
		}
		return strconv.ParseFloat(strings.TrimSpace(line), 64)
	}, nil
}

// difference returns a [Case.Measure] of how much a exceeds b.
func difference(a, b func() (float64, error)) func() (float64, error) {
	return func() (float64, error) {
		first, errA := a()
		second, errB := b()
		return first - second, errors.Join(errA, errB)
	}
}
