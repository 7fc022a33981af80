// Package version says which nsbox this is.
package version

import "runtime/debug"

// String returns the version that Go recorded from the module or its checkout.
func String() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
