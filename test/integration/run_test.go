//go:build linux

package integration

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestRunPrintsFromInside(t *testing.T) {
	assert.Equal(t, "42 sandbox", runPython(t, "import socket; print(6*7, socket.gethostname())").ok(t))
}
