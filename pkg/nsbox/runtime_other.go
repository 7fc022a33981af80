//go:build !linux

package nsbox

import (
	"errors"
	"os"
)

func warmChannel() (ours, theirs *os.File, err error) { return nil, nil, errors.ErrUnsupported }
