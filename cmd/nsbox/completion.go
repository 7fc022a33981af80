package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/pflag"
)

func completionCommand() command {
	return command{
		name:    "completion",
		usage:   "bash|zsh|fish",
		summary: "Print a shell's completion script",
		details: `Examples:
  source <(nsbox completion bash)
  nsbox completion zsh > "${fpath[1]}/_nsbox"
  nsbox completion fish > ~/.config/fish/completions/nsbox.fish`,
		define: func(*pflag.FlagSet) func([]string) error { return printCompletion },
	}
}

// Each script gets the commands' names, and a line for each command's flags.
var shells = map[string]struct{ script, flags string }{
	"bash": {`_nsbox() {
  local word=${COMP_WORDS[COMP_CWORD]} choices=
  if ((COMP_CWORD == 1)); then
    choices='%s'
  elif [[ $word == -* ]]; then
    case ${COMP_WORDS[1]} in
%s    esac
  fi
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}
complete -o default -F _nsbox nsbox
`, "      %s) choices='%s' ;;\n"},
	"zsh": {`#compdef nsbox
_nsbox() {
  if ((CURRENT == 2)); then
    compadd -- %s
  elif [[ $PREFIX == -* ]]; then
    case $words[2] in
%s    esac
  else
    _files
  fi
}
if [[ $funcstack[1] == _nsbox ]]; then _nsbox "$@"; else compdef _nsbox nsbox; fi
`, "      %s) compadd -- %s ;;\n"},
	"fish": {"complete -c nsbox -f -n __fish_use_subcommand -a '%s'\n%s",
		"complete -c nsbox -n '__fish_seen_subcommand_from %s' -a '%s'\n"},
}

func printCompletion(args []string) error {
	shell, ok := shells[strings.Join(args, " ")]
	if !ok {
		return errors.New("name one shell: bash, zsh or fish")
	}
	var names []string
	var lines strings.Builder
	for _, c := range commands() {
		names = append(names, c.name)
		flags, _ := c.flags()
		options := []string{"--help"}
		flags.VisitAll(func(flag *pflag.Flag) { options = append(options, "--"+flag.Name) })
		fmt.Fprintf(&lines, shell.flags, c.name, strings.Join(options, " "))
	}
	fmt.Printf(shell.script, strings.Join(names, " "), &lines)
	return nil
}
