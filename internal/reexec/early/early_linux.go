// Package early hands control to init before other packages are initialised.
//
// Go initialises whichever package sorts first among those whose imports are
// done. This one imports only what package os waits for too, so it precedes os
// and all that use it. Package reexec cannot: x/sys comes late in that order.
package early

import (
	_ "io" // init uses io.EOF
	"syscall"
	_ "time"   // and timers
	_ "unsafe" // for go:linkname
)

// Marker is the variable, set to "1", that makes process 1 run as init.
const Marker = "NSBOX_INIT"

// runInit is defined in package reexec, and never returns.
//
//go:linkname runInit
func runInit()

func init() {
	if value, _ := syscall.Getenv(Marker); value == "1" && syscall.Getpid() == 1 {
		runInit()
	}
}
