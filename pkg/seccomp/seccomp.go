// Package seccomp provides the system call filters that sandboxes run under.
//
// The built-in filters are compiled by libseccomp ahead of time, so using them
// needs no cgo and costs no start-up work. They exist for amd64 and arm64.
// Compiling a Docker or OCI profile needs the libseccomp build tag.
//
// Two kinds of call cannot be judged by their arguments, and go to the filter's
// listener: a prlimit that sets a limit by pid, and a chmod that names a set-ID
// bit. Without a listener they fail.
package seccomp

import "runtime"

//go:generate go run -tags libseccomp ./internal/gen filters_generated.go

// A Filter is a classic BPF program: the kernel's array of struct sock_filter.
type Filter []byte

const instructionSize = 8

// Builtin returns the default allowlist for the running architecture, or nil if
// there is none. A call that is not on the list fails with ENOSYS, and a call
// made through another architecture's convention kills the process.
//
// It does the work of [GuardInit], and with denySetID that of [DenySetID].
func Builtin(denySetID bool) Filter {
	if denySetID {
		return native(builtinDenySetIDAmd64, builtinDenySetIDArm64)
	}
	return native(builtinAmd64, builtinArm64)
}

// GuardInit returns a filter to stack beneath a custom one, or nil if there is
// none for the running architecture. It passes every call but a prlimit that
// could set a limit of init's.
func GuardInit() Filter {
	return native(guardInitAmd64, guardInitArm64)
}

// DenySetID is [GuardInit] that also refuses to give a file the set-user-ID or
// set-group-ID bit, and closes the routes by which a mode could get past it:
// openat2, io_uring, other architectures, and calls newer than itself.
func DenySetID() Filter {
	return native(denySetIDAmd64, denySetIDArm64)
}

func native(amd64, arm64 string) Filter {
	switch runtime.GOARCH {
	case "amd64":
		return Filter(amd64)
	case "arm64":
		return Filter(arm64)
	}
	return nil
}
