//go:build !linux && !darwin

package hostpath

import (
	"errors"
	"os"
)

// Create fails, as no sandbox runs here.
func Create(string) (*os.File, error) { return nil, errors.ErrUnsupported }
