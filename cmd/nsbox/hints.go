package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/pflag"
)

// flagError adds to a parse error what was probably meant.
func flagError(flags *pflag.FlagSet, err error) error {
	hint := "see nsbox " + flags.Name() + " --help"
	if unknown, ok := errors.AsType[*pflag.NotExistError](err); ok {
		typed := strings.ToLower(unknown.GetSpecifiedName())
		var similar []string
		flags.VisitAll(func(flag *pflag.Flag) {
			if len(typed) > 1 && (strings.Contains(flag.Name, typed) || strings.HasPrefix(typed, flag.Name)) {
				similar = append(similar, "--"+flag.Name)
			}
		})
		if flags.Changed("runtime") || flags.Changed("file") {
			hint = "put -- before flags that are the interpreter's, or " + hint
		}
		if similar != nil {
			hint = "did you mean " + strings.Join(similar, " or ") + "? Otherwise, " + hint
		}
	}
	return fmt.Errorf("%w; %s", err, hint)
}
