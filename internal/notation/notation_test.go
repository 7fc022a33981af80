//go:build unix

package notation_test

import (
	"math"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/internal/notation"
)

func TestSize(t *testing.T) {
	for bytes, want := range map[int64]string{0: "0B", 1023: "1023B", 1024: "1K", 3 << 29: "1.5G", math.MaxInt64: "8E"} {
		assert.Equal(t, want, notation.Size(bytes))
	}
}

func TestParseSignal(t *testing.T) {
	for _, text := range []string{"TERM", "SIGTERM", "term", "sigterm", "15"} {
		signal, err := notation.ParseSignal(text)
		require.NoError(t, err, text)
		assert.Equal(t, syscall.SIGTERM, signal, text)
	}
	for _, text := range []string{"", "SIG", "0", "-9", "65", "NOPE"} {
		_, err := notation.ParseSignal(text)
		assert.Error(t, err, text)
	}
}
