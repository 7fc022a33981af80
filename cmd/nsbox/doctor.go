package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/pflag"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

var doctorCommand = command{
	name:    "doctor",
	usage:   "[--json]",
	summary: "Say what this host can enforce, and how to get the rest",
	details: `Each check is ok, unavailable (sandboxes start, and refuse that feature) or failed
(no sandbox starts). The exit code is 1 if any failed. Run it as the user who is to
run sandboxes.

Examples:
  nsbox doctor
  nsbox doctor --json | jq '.checks[] | select(.fix)'`,
	define: func(flags *pflag.FlagSet) func([]string) error {
		asJSON := flags.Bool("json", false, "print the report as JSON")
		return func(args []string) error {
			if len(args) > 0 {
				return errors.New("doctor takes no arguments")
			}
			report := nsbox.Doctor(context.Background())
			if *asJSON {
				encoder := json.NewEncoder(os.Stdout)
				encoder.SetIndent("", "  ")
				encoder.SetEscapeHTML(false)
				if err := encoder.Encode(report); err != nil {
					return err
				}
			} else {
				printChecks(report.Checks)
			}
			if !report.OK {
				return exitStatus(1)
			}
			return nil
		}
	},
}

// printChecks gives each fix once, under the first check that needs it.
func printChecks(checks []nsbox.HostCheck) {
	firstWith := map[string]string{}
	for _, check := range checks {
		first, repeated := firstWith[check.Fix]
		if repeated {
			check.Detail = "see " + first
		}
		fmt.Printf("%-11s  %-10s  %s\n", check.Status, check.Name, check.Detail)
		if check.Fix != "" && !repeated {
			firstWith[check.Fix] = check.Name
			fmt.Printf("%25sfix: %s\n", "", check.Fix)
		}
	}
}
