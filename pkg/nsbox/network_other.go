//go:build !linux

package nsbox

import "net/netip"

// Listening has no meaning on this system.
func (*Sandbox) Listening() []netip.AddrPort { return nil }

// Uplink has no meaning on this system.
func (*Sandbox) Uplink() string { return "" }
