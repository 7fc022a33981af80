//go:build !(linux && libseccomp)

package seccomp

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestPureGoBuildRefusesProfiles(t *testing.T) {
	_, err := Compile("strict.json", t.TempDir())
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, "strict.json")
	assert.ErrorContains(t, err, "-tags libseccomp")
}
