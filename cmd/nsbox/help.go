package main

import (
	"fmt"
	"io"
	"runtime"
	"strings"

	"github.com/spf13/pflag"

	"github.com/nsbox/nsbox/internal/version"
	"github.com/nsbox/nsbox/pkg/seccomp"
)

func printOverview(out io.Writer) {
	var list strings.Builder
	for _, c := range commands() {
		fmt.Fprintf(&list, "  %-11s %s\n", c.name, c.summary)
	}
	_, _ = fmt.Fprintf(out, `nsbox runs code that nobody trusts, in a sandbox of its own.

Usage: nsbox COMMAND [flags] [arguments]

Commands:
%s
Examples:
  nsbox run -- python3 -c 'print(6*7)'
  nsbox run -w . --memory 256M --timeout 30s -- make test
  nsbox run --allow api.example.org:443 -- curl https://api.example.org

For a command's flags, run: nsbox COMMAND --help
`, &list)
}

func (c command) printHelp(flags *pflag.FlagSet) {
	fmt.Printf("%s.\n\nUsage: %s\n", c.summary, strings.TrimSpace("nsbox "+c.name+" "+c.usage))
	if c.details != "" {
		fmt.Printf("\n%s\n", c.details)
	}
	if flags.HasFlags() {
		fmt.Printf("\nFlags:\n%s", flags.FlagUsages())
	}
}

var versionCommand = command{
	name:    "version",
	summary: "Print the version",
	define: func(*pflag.FlagSet) func([]string) error {
		return func([]string) error {
			build := "pure Go"
			if seccomp.CanCompile {
				build = "libseccomp"
			}
			fmt.Printf("nsbox %s (%s, %s/%s, %s)\n", version.String(), runtime.Version(), runtime.GOOS, runtime.GOARCH, build)
			return nil
		}
	},
}
