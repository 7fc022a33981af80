package counter

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCounterMatchesWholeKeys(t *testing.T) {
	const text = "oom_kill_disable 1\nunder_oom 0\noom_kill 7\n"
	n, err := Counter{Key: "oom_kill", Scale: 1000}.parse(text)
	require.NoError(t, err)
	assert.EqualValues(t, 7000, n)
	_, err = Counter{Key: "oom", Scale: 1}.parse(text)
	assert.ErrorContains(t, err, `"oom" is missing`)
}
