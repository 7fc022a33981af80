//go:build cgo && libseccomp

package main

import (
	"context"
	"errors"
	"os"

	"github.com/nsbox/nsbox/pkg/seccomp"
)

func init() { commands = append(commands, command{seccomp.ChildCommand, "", runCompileSeccomp}) }

func runCompileSeccomp(context.Context, []string) error {
	filter, err := seccomp.Compile("/dev/stdin", "")
	if err != nil {
		return errors.Unwrap(err) // the caller knows the profile's name
	}
	_, err = os.Stdout.Write(filter)
	return err
}
