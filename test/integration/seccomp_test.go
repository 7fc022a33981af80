//go:build linux

package integration

import (
	"context"
	"encoding/json"
	"path/filepath"
	"syscall"
	"testing"

	docker "github.com/moby/profiles/seccomp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/seccomp"
)

// withProfile returns a config with that profile, unless this build refuses it.
func withProfile(t *testing.T, profile string) (config nsbox.Config, ok bool) {
	t.Helper()
	config.Seccomp = writeText(t, filepath.Join(t.TempDir(), "profile.json"), profile)
	if !seccomp.CanCompile {
		_, err := nsbox.New(t.Context(), config)
		assert.ErrorContains(t, err, "-tags libseccomp")
	}
	return config, seccomp.CanCompile
}

func TestSeccompProfileReplacesTheBuiltInFilter(t *testing.T) {
	config, ok := withProfile(t, `{"defaultAction": "SCMP_ACT_ALLOW",
		"syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}]}`)
	if !ok {
		return
	}
	const script = `exec 2>/dev/null; mkdir /tmp/d && echo mkdir; setarch -X true && echo personality; true`
	assert.Equal(t, "mkdir", shell(t, newBox(t, nsbox.Config{}), script))
	assert.Equal(t, "personality", shell(t, newBox(t, config), script))
}

func TestSeccompProfileCannotAllowSetIDOnTheHost(t *testing.T) {
	config, ok := withProfile(t, `{"defaultAction": "SCMP_ACT_ALLOW"}`)
	if !ok {
		return
	}
	const script = `touch file; chmod u+s file 2>/dev/null && echo set || echo refused`
	assert.Equal(t, "set", shell(t, newBox(t, config), script))
	config.ProjectDir = t.TempDir()
	assert.Equal(t, "refused", shell(t, newBox(t, config), script))
}

func TestSeccompProfileThatRefusesEvenToExit(t *testing.T) {
	if config, ok := withProfile(t, `{"defaultAction": "SCMP_ACT_ERRNO"}`); ok {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		require.ErrorIs(t, newBox(t, config).Command(ctx, "true").Run(), syscall.EPERM)
	}
}

// Docker's profile refuses clone3 and unshare, which starting a command needs.
func TestSeccompDockersProfileRuns(t *testing.T) {
	profile, err := json.Marshal(docker.DefaultProfile())
	require.NoError(t, err)
	if config, ok := withProfile(t, string(profile)); ok {
		assert.Equal(t, "ok", shell(t, newBox(t, config), "echo ok | cat"))
	}
}

func TestSeccompProfileThroughTheCLI(t *testing.T) {
	profile := func(call string) string {
		return writeText(t, filepath.Join(t.TempDir(), "profile.json"),
			`{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"name": "`+call+`", "action": "SCMP_ACT_ERRNO"}]}`)
	}
	if !seccomp.CanCompile {
		runShell(t, "uname", "--seccomp", profile("uname")).refused(t, "-tags libseccomp")
		return
	}
	runShell(t, "uname").ok(t)
	for range 2 { // compiled, then cached
		assert.Contains(t, runShell(t, "uname", "--seccomp", profile("uname")).stderr, "not permitted")
	}
	runShell(t, "uname", "--seccomp", profile("unmae")).refused(t, "profile.json", `cannot refuse "unmae"`)
}
