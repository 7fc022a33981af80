package nsbox

import (
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestGlobBracesAreBounded(t *testing.T) {
	g, err := compileGlob(strings.Repeat("{a}", 32))
	require.NoError(t, err)
	require.True(t, g.match(strings.Repeat("a", 32)))
	_, err = compileGlob(strings.Repeat("{a}", 33))
	require.ErrorContains(t, err, "32 pairs of braces")
}

func FuzzGlob(f *testing.F) {
	f.Add("*.py", "src/a.py")
	f.Add("[a-c]?", "b1")
	f.Add("src/**/*.{js,ts}", "src/a/b.ts")
	f.Add("[", "[")
	f.Add(strings.Repeat("{a,b}", 30), "ab")
	f.Add(strings.Repeat("{", 2000)+strings.Repeat("}", 2000), "a")
	f.Add(strings.Repeat("**/a/", 400)+"b", strings.Repeat("a/", 2000)+"a")
	f.Add(strings.Repeat("*a", 2000)+"b", strings.Repeat("a", 255))
	f.Add(strings.Repeat("a", 4097), "a")
	f.Fuzz(func(t *testing.T, pattern, name string) {
		g, err := compileGlob(pattern)
		if err != nil {
			require.ErrorIs(t, err, ErrInvalid)
			return
		}
		require.LessOrEqual(t, len(pattern), 4096)
		require.LessOrEqual(t, len(g), 256)
		got := g.match(name)
		if pattern != "" && pattern != "**" && !strings.ContainsAny(pattern, "{/!") {
			want, _ := path.Match(pattern, name[strings.LastIndexByte(name, '/')+1:])
			require.Equal(t, want, got)
		}
	})
}
