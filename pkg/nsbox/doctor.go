package nsbox

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/nsbox/nsbox/pkg/cgroup"
)

// A HostReport says what this host can enforce for the calling user.
type HostReport struct {
	// OK says that no check failed, so sandboxes can start.
	OK     bool        `json:"ok"`
	Checks []HostCheck `json:"checks"`
}

// A HostCheck is the outcome for one thing that sandboxes rely on.
type HostCheck struct {
	Name   string      `json:"name"`
	Status CheckStatus `json:"status"`
	Detail string      `json:"detail"`

	// Fix says what to do, unless the status is CheckOK or CheckSkipped.
	Fix string `json:"fix,omitempty"`
}

// A CheckStatus grades a [HostCheck].
type CheckStatus string

// The grades of a check.
const (
	CheckOK          CheckStatus = "ok"
	CheckUnavailable CheckStatus = "unavailable" // sandboxes start, and refuse this feature
	CheckFailed      CheckStatus = "failed"      // no sandbox can start
	CheckSkipped     CheckStatus = "skipped"     // it can be tried only once sandboxes start
)

// An examination is what the checks share.
type examination struct {
	ctx context.Context

	// trial is why a default sandbox could not run a command, or nil.
	trial error
}

// A hostCheck names one check. Its function leaves the outcome's Name empty.
type hostCheck struct {
	name string
	run  func(*examination) HostCheck
}

// Doctor examines the host, in part by starting sandboxes on it.
func Doctor(ctx context.Context) HostReport {
	e := &examination{ctx: ctx, trial: Command(ctx, Config{}, "true").Run()}
	var report HostReport
	for _, check := range append(hostChecks(), hostCheck{"sandbox", checkTrial}) {
		outcome := check.run(e)
		outcome.Name = check.name
		report.Checks = append(report.Checks, outcome)
	}
	report.OK = !slices.ContainsFunc(report.Checks, func(c HostCheck) bool { return c.Status == CheckFailed })
	return report
}

func checkTrial(e *examination) HostCheck {
	if e.trial != nil {
		return checkOf(CheckFailed, e.trial)
	}
	return passed("a command ran in a sandbox with the defaults")
}

func passed(detail string) HostCheck { return HostCheck{Status: CheckOK, Detail: detail} }

func skipped() HostCheck { return HostCheck{Status: CheckSkipped, Detail: "no sandbox starts"} }

// checkOf splits an error into its cause and its fix.
func checkOf(status CheckStatus, err error) HostCheck {
	check := HostCheck{Status: status, Detail: err.Error(), Fix: fixOf(err)}
	check.Detail = strings.TrimSuffix(check.Detail, "; "+check.Fix)
	return check
}

func fixOf(err error) string {
	if lack, ok := errors.AsType[*cgroup.UnsupportedError](err); ok {
		return lack.Fix
	}
	if failure, ok := errors.AsType[*SetupError](err); ok {
		return failure.Fix
	}
	return ""
}
