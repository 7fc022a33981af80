package gojaprovider_test

import (
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/dop251/goja"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/provider"
	"github.com/nsbox/nsbox/pkg/provider/gojaprovider"
	"github.com/nsbox/nsbox/pkg/provider/providertest"
)

func TestConformance(t *testing.T) {
	providertest.Run(t, gojaprovider.New(), providertest.JavaScript())
}

func TestAdmitsWhatItLacks(t *testing.T) {
	_, err := gojaprovider.New().Exec(t.Context(), provider.Request{
		Language: provider.JavaScript, Dir: ".", Budget: provider.Budget{MaxMemory: 1 << 30},
	})
	assert.ErrorIs(t, err, provider.ErrNoProvider)
	assert.ErrorContains(t, err, "goja: has no files, so takes no Dir, cannot enforce MaxMemory")
}

func TestSourceMapCommentsReadNoHostFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "map")
	require.NoError(t, os.WriteFile(path, []byte(`{"version": 3, "sources": ["private"], "mappings": "AACA;AACA;AACA"}`), 0o600))
	source := "\nnew Error().stack\n//# sourceMappingURL=file://" + filepath.ToSlash(path)
	stack, err := goja.New().RunString(source)
	require.NoError(t, err)
	require.Contains(t, stack.String(), "private", "by default goja reads the file")

	for _, program := range []string{source, "eval(" + strconv.Quote(source) + ")"} {
		outcome, err := gojaprovider.New().Exec(t.Context(), provider.Request{Program: program})
		require.NoError(t, err)
		assert.True(t, outcome.OK)
		assert.NotContains(t, string(outcome.Value), "private")
	}
}
