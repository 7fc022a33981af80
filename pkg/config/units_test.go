package config

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

func requireBrief(t *testing.T, err error) {
	t.Helper()
	require.NotContains(t, err.Error(), "\n")
	require.Less(t, len(err.Error()), 1024)
}

func FuzzParseSize(f *testing.F) {
	for _, seed := range []string{
		"0", "256M", "256 MiB", "1.5g", "4096B", "unlimited", "-1", "-0M", "7", "0.1B", "1e400G", "2048P", "1ib", "NaNk",
		"7\n", strings.Repeat("9", 1<<20) + "M", strings.Repeat("0", 1<<20) + "7",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		size, err := ParseSize(text)
		if err != nil {
			requireBrief(t, err)
			return
		}
		require.True(t, size == nsbox.Unlimited || size >= 0 && size <= maxQuantity, size)
		again, err := ParseSize(formatSize(size))
		require.NoError(t, err)
		require.Equal(t, size, again)
	})
}

func FuzzParseDuration(f *testing.F) {
	for _, seed := range []string{
		"0", "500ms", "1h 30M", "2.5", "1e-9", "1e30", "-1", "-1s", "unlimited", "inf", "0.1ns", "1e-400", strings.Repeat("1s", 1<<19) + "x",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		d, err := ParseDuration(text)
		if err != nil {
			requireBrief(t, err)
			return
		}
		require.GreaterOrEqual(t, int64(d), int64(0))
		again, err := ParseDuration(d.String())
		require.NoError(t, err)
		require.Equal(t, d, again)
	})
}
