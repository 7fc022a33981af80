package firewall

import (
	"time"

	"github.com/google/nftables/expr"

	"github.com/nsbox/nsbox/pkg/netfilter/internal/kernel"
)

const flowSet = "flows"

// The kernel's default times for which it tracks an idle flow.
const (
	briefFlow   = 2 * time.Minute // UDP, and TCP that is opening or closed
	stalledFlow = 5 * time.Minute // TCP with data unacknowledged
	openFlow    = 5 * 24 * time.Hour
)

// countFlows adds the chains that bound the flows through a veth, each of which
// takes an entry in the host's connection-tracking table. A set holds each for as
// long as that table does. "ct count" would leave out the closed ones.
func (c *compiler) countFlows() {
	if c.maxFlows == 0 {
		return
	}
	c.AddFlowSet(flowSet, c.maxFlows)
	c.AddChain("count", nil)
	c.AddRule("count", kernel.Meta32(expr.MetaKeyOIF, kernel.LoopbackIndex), accept())
	c.AddRule("count", kernel.New(), kernel.KeepFlow(flowSet, briefFlow), accept())
	c.AddRule("count", kernel.New(), refuse())
	for _, lifetime := range []time.Duration{briefFlow, stalledFlow} {
		c.AddRule("count", kernel.LapsesWithin(lifetime), kernel.KeepFlow(flowSet, lifetime), accept())
	}
	c.AddRule("count", kernel.KeepFlow(flowSet, openFlow))
	c.AddRule("count", accept())
}

// pass is the verdict on a packet that the policy lets in or out.
func (c *compiler) pass() kernel.Exprs {
	if c.maxFlows == 0 {
		return accept()
	}
	return kernel.Goto("count")
}
