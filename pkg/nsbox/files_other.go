//go:build !linux

package nsbox

import (
	"errors"
	"io/fs"
	"os"
)

func (s *Sandbox) openNameless(string, fs.FileMode) (*os.File, error) {
	return nil, errors.ErrUnsupported
}

func (s *Sandbox) linkNameless(*os.File, string, string) error { return errors.ErrUnsupported }
