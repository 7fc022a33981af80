//go:build !linux

package nsbox

import (
	"errors"
	"io"
	"os"
)

func sameDestination(_, _ io.Writer) bool { return false }

func warmChannel() (ours, theirs *os.File, err error) { return nil, nil, errors.ErrUnsupported }
