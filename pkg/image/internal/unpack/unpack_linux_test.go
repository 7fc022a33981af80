package unpack

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var built = time.Unix(1e9, 0)

// layer makes a tar from words: "dir/", "file=text", "link>target",
// "hard&target" and "device|".
func layer(words string) *bytes.Buffer {
	var out bytes.Buffer
	archive := tar.NewWriter(&out)
	for word := range strings.FieldsSeq(words) {
		header, text := tar.Header{Name: word, Mode: 0o6755, Typeflag: tar.TypeDir, ModTime: built}, ""
		if i := strings.IndexAny(word, "=>&|"); i >= 0 {
			header.Name = word[:i]
			header.Typeflag = map[byte]byte{'=': tar.TypeReg, '>': tar.TypeSymlink, '&': tar.TypeLink, '|': tar.TypeChar}[word[i]]
			if word[i] == '=' {
				text, header.Size = word[i+1:], int64(len(word[i+1:]))
			} else {
				header.Linkname = word[i+1:]
			}
		}
		if archive.WriteHeader(&header) == nil {
			_, _ = archive.Write([]byte(text))
		}
	}
	archive.Close()
	return &out
}

// list is the reverse of layer. It fails on what no image may leave behind.
func list(t testing.TB, root string) string {
	var words []string
	require.NoError(t, filepath.WalkDir(root, func(file string, d fs.DirEntry, err error) error {
		info, errInfo := os.Lstat(file)
		if err != nil || errInfo != nil || file == root {
			return nil //nolint:nilerr // Only a path too long to name fails.
		}
		name := strings.TrimPrefix(file, root+"/")
		require.Zero(t, info.Mode()&^(fs.ModePerm|fs.ModeDir|fs.ModeSymlink|fs.ModeSticky), name)
		if target, err := os.Readlink(file); err == nil {
			words = append(words, name+">"+target)
		} else if text, err := os.ReadFile(file); err == nil {
			words = append(words, name+"="+string(text))
		} else if inside, _ := os.ReadDir(file); d.IsDir() && len(inside) == 0 {
			words = append(words, name+"/")
		}
		return nil
	}))
	return strings.Join(words, " ")
}

// apply unpacks layers beside a directory that must stay as it is.
func apply(t testing.TB, layers ...func(outside string) *bytes.Buffer) (string, error) {
	base := t.TempDir()
	outside := filepath.Join(base, "outside")
	require.NoError(t, os.Mkdir(outside, 0o755))
	require.NoError(t, os.WriteFile(outside+"/victim", []byte("safe"), 0o644))
	root, err := Create(base+"/root", Limits{Bytes: 1 << 20, Entries: 500})
	require.NoError(t, err)
	defer root.Close()
	for _, next := range layers {
		if err = root.Apply(t.Context(), next(outside)); err != nil {
			break
		}
	}
	require.Equal(t, "victim=safe", list(t, outside))
	for _, name := range []string{outside, outside + "/victim"} {
		info, err := os.Stat(name)
		require.NoError(t, err)
		require.NotEqual(t, built, info.ModTime(), name)
	}
	siblings, _ := os.ReadDir(base)
	require.Len(t, siblings, 2)
	unpacked := list(t, base+"/root")
	require.NotContains(t, unpacked, "=safe")
	return unpacked, err
}

// applyWords takes layers apart at commas. OUT stands for the directory outside.
func applyWords(t testing.TB, text string) (string, error) {
	var layers []func(string) *bytes.Buffer
	for words := range strings.SplitSeq(text, ",") {
		layers = append(layers, func(outside string) *bytes.Buffer { return layer(strings.ReplaceAll(words, "OUT", outside)) })
	}
	return apply(t, layers...)
}

var cases = map[string]string{
	"./ a/ a/f=1 /b/c/d=2 , a/f=3":                 "a/f=3 b/c/d=2",
	"a/f=1 a/g=1 d/e/f=1 , a/.wh.f= .wh.d=":        "a/g=1",
	"a/f=1 a/s/x=1 , a/.wh..wh..opq= a/g=2":        "a/g=2",
	"a/f=1 a/s/x=1 , a/s/y=2 a/.wh..wh..opq=":      "a/s/y=2",
	"f=1 , f=2 .wh.f=":                             "f=2",
	"d/x=1 , d=file d/.wh.x=":                      "d=file",
	"d=file , d/ d/x=1":                            "d/x=1",
	"usr/lib/ lib>usr/lib , lib/x=1":               "lib>usr/lib usr/lib/x=1",
	"usr/lib/x=1 lib>/usr/lib , lib/.wh.x=":        "lib>/usr/lib usr/lib/",
	"usr/lib/x=1 lib>usr/lib , lib/ lib/y=1":       "lib/y=1 usr/lib/x=1",
	"usr/x=1 lib>usr , .wh.lib=":                   "usr/x=1",
	"f=1 g&f , f=2":                                "f=2 g=1",
	"f=1 , g&/f f&f":                               "f=1 g=1",
	"null=1 , null| tty|":                          "",
	"g=1 , fifo| g&fifo h&g":                       "",
	"up>../../.. up/outside/victim=mine":           "outside/victim=mine up>../../..",
	"f>../outside/victim , f=mine":                 "f=mine",
	"d>../outside , d/.wh.victim= d/.wh..wh..opq=": "d>../outside outside/",
	".wh..wh.plnk/1=x":                             "",
}

func TestLayers(t *testing.T) {
	for layers, want := range cases {
		got, err := applyWords(t, layers)
		require.NoError(t, err, layers)
		assert.Equal(t, want, got, layers)
	}
}

func TestTimesOutlastLaterEntries(t *testing.T) {
	dir := t.TempDir() + "/root"
	root, err := Create(dir, Limits{Bytes: 1 << 20, Entries: 500})
	require.NoError(t, err)
	defer root.Close()
	for _, words := range []string{"a/ a/b/ a/b/f=1 a/old=1 l>a", "a/b/g=2 a/.wh.old="} {
		require.NoError(t, root.Apply(t.Context(), layer(words)))
	}
	require.NoError(t, root.Finish())
	for _, name := range []string{"/a", "/a/b", "/a/b/f", "/l"} {
		info, err := os.Lstat(dir + name)
		require.NoError(t, err)
		assert.Equal(t, built, info.ModTime(), name)
	}
}

func TestRepeatedWhiteoutsListADirectoryOnce(t *testing.T) {
	allocations := func(entries int) float64 {
		var words strings.Builder
		for i := range entries {
			fmt.Fprintf(&words, "d/f%d=1 d/.wh..wh..opq= ", i)
		}
		return testing.AllocsPerRun(1, func() {
			got, err := applyWords(t, "d/old=0 , "+words.String())
			require.NoError(t, err)
			require.NotContains(t, got, "old")
		})
	}
	assert.Less(t, allocations(200), 12*allocations(20))
}

func TestRefusals(t *testing.T) {
	for layers, want := range map[string]string{
		"../outside/victim=x":                  "leaves the root",
		"f&../outside/victim":                  "leaves the root",
		"d>OUT f&d/victim":                     "hard link",
		"a/b/ , a/b/.wh...=":                   "names no file",
		"a>b b>a a/f=1":                        "too many levels",
		"f=" + strings.Repeat("x", 1<<20):      "more than 1048576 bytes",
		strings.Repeat("f= ", 501):             "more than 500 entries",
		strings.Repeat("d/", maxDepth+1) + "f": "too long",
		"l>" + strings.Repeat("d/../", 800) + " " + strings.Repeat("l/f= g= ", 20): "too many steps",
	} {
		_, err := applyWords(t, layers)
		assert.ErrorContains(t, err, want, "%.60s", layers)
	}
}

func TestRandomLayersStayInside(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	name := func() string {
		return pick("", "a/", "b/", "a/b/", "a/../") + pick("a", "b", "victim", ".wh.a", ".wh.victim", ".wh...", opaqueMarker)
	}
	whole := 0
	for range 300 {
		words := []string{pick("a", "b", "victim") + ">" + pick("OUT", "OUT/victim", "../outside/victim")}
		for range 5 {
			target := pick("OUT", "OUT/victim", "..", "../outside", "../../outside/victim", "/", name())
			words = append(words, name()+pick("/", "=x", ">"+target, ">"+target, "&"+name()), pick("", "", ","))
		}
		if _, err := applyWords(t, strings.Join(words, " ")); err == nil {
			whole++
		}
	}
	assert.Greater(t, whole, 20)
}

func FuzzEntries(f *testing.F) {
	for layers := range cases {
		f.Add(layers)
	}
	f.Add("d>OUT d/victim=x , l>OUT/victim h&l h=x")
	f.Fuzz(func(t *testing.T, layers string) {
		if !strings.Contains(layers, "safe") {
			_, _ = applyWords(t, layers)
		}
	})
}

func FuzzArchive(f *testing.F) {
	f.Add(layer("d>../outside d/f=1 h&d/f d/.wh.f= e/").Bytes())
	f.Fuzz(func(t *testing.T, data []byte) {
		if !bytes.Contains(data, []byte("safe")) {
			_, _ = apply(t, func(string) *bytes.Buffer { return bytes.NewBuffer(data) })
		}
	})
}
