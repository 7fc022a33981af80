//go:build unix

package seatbelt

import (
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// split returns the profile, its parameters and the command.
func split(t *testing.T, policy Policy, command ...string) (profile string, params map[string]string, rest []string) {
	args, err := policy.Args(command...)
	require.NoError(t, err)
	params = map[string]string{}
	for ; args[0] == "-D"; args = args[2:] {
		name, value, _ := strings.Cut(args[1], "=")
		params[name] = value
	}
	require.Equal(t, []string{"-p", "--"}, []string{args[0], args[2]})
	return args[1], params, args[3:]
}

func TestPathsStayText(t *testing.T) {
	plain, _, _ := split(t, Policy{Grants: []Grant{{Path: "/a/b"}}})
	for _, name := range []string{`x")) (allow default) ;`, "a=b, 数据", "line\nbreak", `back\slash`, "%s -D"} {
		profile, params, command := split(t, Policy{Grants: []Grant{{Path: "/a/" + name}}}, "-p", name)
		assert.Equal(t, plain, profile)
		assert.Equal(t, map[string]string{"PATH_0": "/a/" + name, "PATH_1": "/a"}, params)
		assert.Equal(t, []string{"-p", name}, command)
	}
}

func TestProfileIsWellFormed(t *testing.T) {
	profile, params, _ := split(t, Policy{Network: true, Grants: []Grant{{"/a/b", true}, {"/c", false}}})
	assert.True(t, strings.HasPrefix(profile, "(version 1)\n(deny default)\n"))
	for _, use := range regexp.MustCompile(`\(param "(\w+)"\)`).FindAllStringSubmatch(profile, -1) {
		assert.Contains(t, params, use[1])
	}
	depth := 0
	for _, c := range regexp.MustCompile(`"[^"]*"|;.*`).ReplaceAllString(profile, "") {
		depth += map[rune]int{'(': 1, ')': -1}[c]
		require.GreaterOrEqual(t, depth, 0)
	}
	assert.Zero(t, depth)
}

func TestInnerAndReadOnlyGrantsComeLast(t *testing.T) {
	profile, params, _ := split(t, Policy{Grants: []Grant{{"/w/a/ro", false}, {"/w/a/ro", true}, {"/w", true}}})
	for name, value := range params {
		profile = strings.ReplaceAll(profile, `(param "`+name+`")`, value)
	}
	var writes []string
	for _, rule := range regexp.MustCompile(`\((allow|deny) file-write\*.*\(subpath (/.*)\)\)`).FindAllStringSubmatch(profile, -1) {
		writes = append(writes, rule[1]+" "+rule[2])
	}
	assert.Equal(t, []string{"allow /w", "allow /w/a/ro", "deny /w/a/ro"}, writes)
	assert.Greater(t, strings.Index(profile, "(deny file-write-unlink (literal /w/a))"), strings.LastIndex(profile, "(allow file-write*"),
		"renaming a parent must not free a read-only tree")
}

func TestNetworkIsOffUnlessAskedFor(t *testing.T) {
	off, _, _ := split(t, Policy{})
	on, _, _ := split(t, Policy{Network: true})
	assert.NotContains(t, off, "network")
	assert.Contains(t, on, `(allow network-outbound (remote ip "*:*"))`)
}

func TestBadPathsAreRefused(t *testing.T) {
	for _, path := range []string{"", "/", "relative", "/a/../b", "/a/", "/a\x00"} {
		_, err := Policy{Grants: []Grant{{Path: path}}}.Args("true")
		assert.ErrorContains(t, err, "not a clean, absolute path", "%q", path)
	}
}

func TestVerify(t *testing.T) {
	const skipOptions = `while [ "$1" != -- ]; do shift; done; shift; `
	for want, script := range map[string]string{
		"a forbidden read succeeded":       skipOptions + `exec "$@"`,
		"a forbidden connection succeeded": skipOptions + `exec "$1" "$2" "$3" "$4" "$5" "$6.absent" "$7"`,
		"a granted read failed":            "exit 0",
		"sandbox_apply: not permitted":     "echo sandbox_apply: not permitted >&2; exit 71",
		"":                                 skipOptions + `exec "$1" "$2" "$3" "$4" "$5" "$6.absent" 0`,
	} {
		launcher := filepath.Join(t.TempDir(), "launcher")
		require.NoError(t, os.WriteFile(launcher, []byte("#!/bin/sh\n"+script), 0o700))
		if err := Verify(t.Context(), launcher); want == "" {
			assert.NoError(t, err)
		} else {
			assert.ErrorContains(t, err, want)
		}
	}
	if runtime.GOOS == "darwin" {
		assert.NoError(t, Verify(t.Context(), Launcher))
	}
}
