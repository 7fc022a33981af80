//go:build linux && cgo && libseccomp

package seccomp

import (
	"runtime"

	"github.com/nsbox/nsbox/pkg/seccomp/internal/profile"
)

func compilerVersion() (string, error) { return profile.LibraryVersion(), nil }

func compileSource(source []byte, kernel string) (Filter, error) {
	parsed, err := profile.Parse(source)
	if err != nil {
		return nil, err
	}
	return parsed.Compile(profile.Target{Arch: runtime.GOARCH, Kernel: kernel})
}
