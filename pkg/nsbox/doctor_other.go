//go:build !linux

package nsbox

func hostChecks() []hostCheck { return nil }
