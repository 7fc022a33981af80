package nsbox

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestVariablesExpandFromTheSandboxAlone(t *testing.T) {
	t.Setenv("HOST_ONLY", "secret")
	env, err := environment{"PATH=/bin"}.expand([]string{"PATH=/opt:$PATH", "A=${PATH}x$HOST_ONLY", LiteralEnv("B", "$A$$")})
	require.NoError(t, err)
	assert.Equal(t, environment{"PATH=/opt:/bin", "A=/opt:/binx", "B=$A$$"}, env)
}

func TestVariablesCannotMultiplyWithoutBound(t *testing.T) {
	_, err := environment{"A=x"}.expand(slices.Repeat([]string{"A=$A$A$A$A"}, 100))
	assert.ErrorContains(t, err, "128 KiB")
}

func TestThreadPoolsFollowTheLimits(t *testing.T) {
	assert.Empty(t, threadVariables(Limits{}, 64))
	assert.Contains(t, threadVariables(Limits{CPU: 1.5, Pids: 1024}, 64), "OPENBLAS_NUM_THREADS=2")
	assert.Contains(t, threadVariables(Limits{Pids: 16}, 64), "OPENBLAS_NUM_THREADS=4")
}
