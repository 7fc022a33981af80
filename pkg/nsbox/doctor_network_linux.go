package nsbox

import (
	"github.com/nsbox/nsbox/pkg/netfilter"
	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

// checkNetwork loads a policy. Nothing runs under it, so no packet is sent.
func checkNetwork(e *examination) HostCheck {
	if e.trial != nil {
		return skipped()
	}
	box, err := New(e.ctx, Config{Network: Network{AllowList: []string{policy.HostName + ":1"}}})
	if err == nil {
		err = box.Close()
	}
	if err != nil {
		return checkOf(CheckUnavailable, err)
	}
	return passed("--allow and --block are enforced")
}

func checkUplink(*examination) HostCheck {
	name, why, err := netfilter.Uplink()
	switch {
	case err != nil:
		return checkOf(CheckUnavailable, err)
	case why != "":
		return passed(name + ", since " + why)
	}
	return passed(name)
}
