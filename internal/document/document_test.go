package document

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func outline(n *Node) string {
	var items []string
	for _, item := range n.Items {
		items = append(items, strings.TrimPrefix(item.Name+"="+outline(item), "="))
	}
	if n.Kind == Text {
		return n.Text
	}
	return "(" + strings.Join(items, " ") + ")"
}

func TestColonsInWords(t *testing.T) {
	for text, want := range map[string]string{
		"n: {allow: [a.org:443, :80, 127.0.0.1:8000:80], dns: ::1}": "(n=(allow=(a.org:443 :80 127.0.0.1:8000:80) dns=::1))",
		`n: {"a":1, 'b':c:d, e:[f], g: "h:i"}`:                      "(n=(a=1 b=c:d e=(f) g=h:i))",
		"a:b: |\n  http://c:1\n":                                    "(a:b=http://c:1\n)",
	} {
		root, err := Parse([]byte(text), 100)
		require.NoError(t, err, text)
		assert.Equal(t, want, outline(root))
	}
}

func numbered(format string, count int) string {
	var text strings.Builder
	for i := range count {
		fmt.Fprintf(&text, format, i)
	}
	return text.String()
}

func TestYAMLRefusals(t *testing.T) {
	var staircase string
	for depth := range 40 {
		staircase += strings.Repeat(" ", depth) + "a:\n"
	}
	for text, want := range map[string]string{
		"a:\n\tb: 1":                               "line 2: invalid YAML: a tab cannot indent",
		"a: {b:1}":                                 "put a space after",
		"a:\n" + numbered("  k%d: v\n", 9000):      "line 1002: more than 1000 keys",
		numbered("k%d:\n- a: 1\n# note\n", 1001):   "more than 1000 keys",
		numbered("k%d: |\n  a\n  b\n", 1001):       "more than 1000 keys",
		numbered("&a%d k: {a: 1,\n b: 2}\n", 1001): "more than 1000 keys",
		strings.Repeat("k", 257) + ": [a]":         "longer than 256 bytes",
		"[&a " + strings.Repeat("x", 20_000) + strings.Repeat(", *a", 900) + "]": "more than 16 MiB",
		"? k\n: [a]":                    "explicit key",
		staircase:                       "line 33: nested more than 32",
		strings.Repeat("- ", 40):        "nested more than 32",
		strings.Repeat("- a\n", 20_000): "more than 30000 YAML tokens",
	} {
		_, err := Parse([]byte(text), 30_000)
		assert.ErrorContains(t, err, want, "%.40q", text)
	}
}

func TestKeysAreCountedForEachMapping(t *testing.T) {
	for _, text := range []string{
		numbered("k%d: v\n", 1000),
		numbered("- a: %d\n  b: 1\n", 1001),
		numbered("k%d:\n  a: 1\n  b: 2\n", 600),
		"a: {" + numbered("k%d: v, ", 2000) + "z: v}",
	} {
		_, err := Parse([]byte(text), 30_000)
		assert.NoError(t, err, "%.40q", text)
	}
}

func TestPlain(t *testing.T) {
	for _, data := range []string{"a\nb", "\ufeffa\r\nb", "a\rb", "\xff\xfea\x00\r\x00\n\x00b\x00", "\xfe\xff\x00a\x00\n\x00b"} {
		assert.Equal(t, "a\nb", string(Plain([]byte(data))), "%q", data)
	}
}
