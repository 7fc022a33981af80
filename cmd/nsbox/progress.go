package main

import (
	"context"
	"io"
	"os"
	"strings"
	"unicode"

	"golang.org/x/term"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// withProgress shows the building of a venv to someone who is watching.
func withProgress(ctx context.Context) context.Context {
	if !term.IsTerminal(2) {
		return ctx
	}
	return nsbox.WithBuildLog(ctx, plainLines{os.Stderr})
}

// plainLines drops control characters, which a package could aim at the terminal.
type plainLines struct{ to io.Writer }

func (w plainLines) Write(p []byte) (int, error) {
	text := strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' {
			return -1
		}
		return r
	}, string(p))
	// The terminal may be raw already. If it is gone, the build still matters.
	_, _ = io.WriteString(w.to, strings.ReplaceAll(text, "\n", "\r\n"))
	return len(p), nil
}
