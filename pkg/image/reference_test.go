package image

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestNormalize(t *testing.T) {
	digest := "@sha256:" + strings.Repeat("ab", 32)
	for short, want := range map[string]string{
		"alpine":                      "docker.io/library/alpine:latest",
		"python:3.12-slim":            "docker.io/library/python:3.12-slim",
		"index.docker.io/team/app:V1": "docker.io/team/app:V1",
		"a/b__c---d.e_f":              "docker.io/a/b__c---d.e_f:latest",
		"localhost/app":               "localhost/app:latest",
		"Registry.example:5000/a/b":   "registry.example:5000/a/b:latest",
		"[::1]:5000/a":                "[::1]:5000/a:latest",
		"alpine:3" + digest:           "docker.io/library/alpine" + digest,
	} {
		got, err := Normalize(short)
		require.NoError(t, err, short)
		assert.Equal(t, want, got)
		again, _ := Normalize(Familiar(got))
		assert.Equal(t, want, again)
	}
	assert.Equal(t, "alpine:latest", Familiar("docker.io/library/alpine:latest"))
	for _, bad := range []string{"", "Alpine", "a:", "../x", "a/../b", "a//b", "a+b", "a b", "a-", "a..b", "a___b", "a._b", "docker://a", "a@sha256:12", "a\x00", strings.Repeat("a", 300)} {
		_, err := Normalize(bad)
		assert.ErrorContains(t, err, "bad image reference", bad)
	}
}

func FuzzNormalize(f *testing.F) {
	for _, seed := range []string{"alpine", "localhost:5000/a/b:1", "a:1@sha256:" + strings.Repeat("ab", 32), "../a", "a+b/c", "A/b", "[::1]:1/a"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, reference string) {
		name, err := Normalize(reference)
		if err != nil {
			return
		}
		require.NotContains(t, name, "+", "the store writes a slash so")
		for _, form := range []string{name, Familiar(name)} {
			again, err := Normalize(form)
			require.NoError(t, err)
			require.Equal(t, name, again)
		}
	})
}
