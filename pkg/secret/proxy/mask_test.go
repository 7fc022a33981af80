package proxy

import (
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func masked(source io.Reader, values ...string) io.Reader {
	m := &mask{}
	for _, value := range values {
		m.addSpellings([]byte(value))
	}
	return &maskedBody{ReadCloser: io.NopCloser(source), mask: m, atEnd: func() {}}
}

func TestMaskCoversASecretWhereverTheStreamIsSplit(t *testing.T) {
	const value, text = "sk-12/34+5", "a sk-12/34+5, b sk-12%2F34%2B5, c sk-12\\/34+5, sk-12"
	const want = "a **********, b **************, c ***********, sk-12"
	for split := range len(text) {
		got, err := io.ReadAll(masked(io.MultiReader(strings.NewReader(text[:split]), strings.NewReader(text[split:])), value))
		require.NoError(t, err)
		require.Len(t, got, len(want))
		for i := range got {
			// Only a start too short to hold back may get through.
			early := i < split && split-i < minHeld
			require.True(t, got[i] == want[i] || early && got[i] == text[i], "split at %d: %s", split, got)
		}
	}
	got, err := io.ReadAll(masked(iotest.OneByteReader(strings.NewReader("<"+value+">")), value))
	require.NoError(t, err)
	assert.Equal(t, "<sk-*******>", string(got))
}

func TestMaskCoversOverlappingSecrets(t *testing.T) {
	got, err := io.ReadAll(masked(strings.NewReader("<abcdefghij>"), "abcdef", "defghij"))
	require.NoError(t, err)
	assert.Equal(t, "<**********>", string(got))
}

func TestMaskIsAWellBehavedReader(t *testing.T) {
	text := strings.Repeat("token-1 token-", 5000)
	assert.NoError(t, iotest.TestReader(masked(strings.NewReader(text), "token-2"), []byte(text)))
}

func TestMaskWithholdsAPartialSecretFromABrokenStream(t *testing.T) {
	got, err := io.ReadAll(masked(io.MultiReader(strings.NewReader("x sk-1234"), iotest.ErrReader(io.ErrUnexpectedEOF)), "sk-12345"))
	require.ErrorIs(t, err, io.ErrUnexpectedEOF)
	assert.Equal(t, "x ", string(got))
}
