//go:build !(linux && libseccomp)

package seccomp

import (
	"errors"
	"fmt"
)

// CanCompile reports whether this build can compile custom profiles.
const CanCompile = false

// Compile would compile a Docker or OCI profile. In this build it returns an
// error that wraps [errors.ErrUnsupported].
func Compile(profilePath, _ string) (Filter, error) {
	return nil, fmt.Errorf("seccomp profile %s: %w in the pure Go build; build with `make` or `go build -tags libseccomp`",
		profilePath, errors.ErrUnsupported)
}
