//go:build linux && cgo && libseccomp

package seccomp

import (
	"encoding/json"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	docker "github.com/moby/profiles/seccomp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func writeProfile(t *testing.T, source string) string {
	path := filepath.Join(t.TempDir(), "profile.json")
	require.NoError(t, os.WriteFile(path, []byte(source), 0o600))
	return path
}

func mustCompile(t *testing.T, source string) Filter {
	filter, err := Compile(writeProfile(t, source), "")
	require.NoError(t, err)
	return filter
}

func allowAllBut(rules string) string {
	return `{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [` + rules + `]}`
}

const denyUname = `{"names": ["uname"], "action": "SCMP_ACT_ERRNO"}`

func TestDockersDefaultProfile(t *testing.T) {
	source, err := json.Marshal(docker.DefaultProfile())
	require.NoError(t, err)
	checkVerdicts(t, mustCompile(t, string(source)),
		expect("read", pass, unix.SYS_READ),
		expect("needs a capability", eperm, unix.SYS_MOUNT),
		expect("needs only a recent kernel", pass, unix.SYS_PTRACE),
		expect("has its own errno", enosys, unix.SYS_CLONE3),
		expect("thread", pass, unix.SYS_CLONE, unix.CLONE_VM),
		expect("namespace", eperm, unix.SYS_CLONE, unix.CLONE_NEWUSER),
		expect("newer than the profile", enosys, 900),
	)
}

func TestCustomProfileOnTheKernel(t *testing.T) {
	filter := mustCompile(t, "\ufeff"+allowAllBut(denyUname)+"\r\n")
	onFilteredThread(t, filter, func() {
		assert.NoError(t, DenySetID().Load())
		assert.ErrorIs(t, unix.Uname(new(unix.Utsname)), unix.EPERM)
		assert.ErrorIs(t, unix.Chmod(t.TempDir(), 0o4700), unix.ENOSYS, "nobody listens")
	})
	assert.NoError(t, unix.Uname(new(unix.Utsname)))
}

func TestRepeatedArgumentListsAlternatives(t *testing.T) {
	filter := mustCompile(t, allowAllBut(`{"name": "dup", "action": "SCMP_ACT_ERRNO", "args": [
		{"index": 0, "value": 1, "op": "SCMP_CMP_EQ"}, {"index": 0, "value": 3, "op": "SCMP_CMP_EQ"}]}`))
	checkVerdicts(t, filter,
		expect("first", eperm, unix.SYS_DUP, 1), expect("neither", pass, unix.SYS_DUP, 2), expect("second", eperm, unix.SYS_DUP, 3))
}

func TestPodmansErrnoNames(t *testing.T) {
	checkVerdicts(t, mustCompile(t, `{"defaultAction": "SCMP_ACT_ERRNO", "defaultErrno": "ENOSYS", "listenerPath": "/unused", "syscalls": [
		{"name": "dup", "action": "SCMP_ACT_ERRNO", "errno": "EPERM", "errnoRet": 38},
		{"name": " READ ", "action": "SCMP_ACT_ERRNO", "errno": "1"},
		{"name": "write", "action": "SCMP_ACT_ERRNO", "errno": "EOPNOTSUPP"}]}`),
		expect("default", enosys, unix.SYS_UNAME), expect("name", eperm, unix.SYS_DUP), expect("number", eperm, unix.SYS_READ),
		expect("synonym", unix.SECCOMP_RET_ERRNO|uint32(unix.EOPNOTSUPP), unix.SYS_WRITE))
}

func TestOnlyThisMachinesFamilyCounts(t *testing.T) {
	withFamily := func(head string) Filter {
		return mustCompile(t, `{"defaultAction": "SCMP_ACT_ALLOW", "archMap": [
			{"architecture": "SCMP_ARCH_`+head+`", "subArchitectures": ["SCMP_ARCH_X86", "SCMP_ARCH_ARM"]}]}`)
	}
	alone := mustCompile(t, allowAllBut(""))
	assert.Equal(t, alone, withFamily("S390X"))
	assert.NotEqual(t, alone, withFamily(runtime.GOARCH))
}

func TestRefusalBeatsPermission(t *testing.T) {
	for _, errno := range []string{"1", "38"} {
		checkVerdicts(t, mustCompile(t, `{"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": `+errno+`, "syscalls": [
			{"names": ["uname", "dup"], "action": "SCMP_ACT_ALLOW"}, `+denyUname+`]}`),
			expect("both", eperm, unix.SYS_UNAME), expect("allowed", pass, unix.SYS_DUP))
	}
}

func TestBadProfilesNameTheCause(t *testing.T) {
	for cause, source := range map[string]string{
		"not a Docker or OCI profile": "defaultAction: yes",
		"defaultAction is missing":    "{}",
		"text follows":                allowAllBut("") + "}",
		"it is empty":                 "",
		"line 2: invalid JSON":        "{\n// a note\n}",
		"not the name of one call":    allowAllBut(`{"name": "read, write", "action": "SCMP_ACT_LOG"}`),
		"names no call":               allowAllBut(`{"names": [], "action": "SCMP_ACT_KILL"}`),
		"returns no errno":            allowAllBut(`{"name": "dup", "action": "SCMP_ACT_ALLOW", "errnoRet": 1}`),
		`unknown errno "ENOPE"`:       allowAllBut(`{"name": "dup", "action": "SCMP_ACT_ERRNO", "errno": "ENOPE"}`),
		"uname: allowed outright": allowAllBut(`{"name": "uname", "action": "SCMP_ACT_LOG"},
			{"name": "uname", "action": "SCMP_ACT_KILL", "args": [{"index": 0, "value": 1, "op": "SCMP_CMP_EQ"}]}`),
		`"SCMP_ACT_PERMIT"`:     `{"defaultAction": "SCMP_ACT_PERMIT"}`,
		`"arg"`:                 allowAllBut(`{"name": "dup", "action": "SCMP_ACT_ERRNO", "arg": []}`),
		`unknown op "=="`:       allowAllBut(`{"name": "dup", "action": "SCMP_ACT_ERRNO", "args": [{"op": "=="}]}`),
		`cannot refuse "unmae"`: allowAllBut(`{"name": "unmae", "action": "SCMP_ACT_ERRNO"}`),
		"no seccomp agent":      allowAllBut(`{"name": "dup", "action": "SCMP_ACT_NOTIFY"}`),
		`kernel version "new"`:  allowAllBut(`{"name": "dup", "action": "SCMP_ACT_ERRNO", "includes": {"minKernel": "new"}}`),
		"dup: allowed outright": `{"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [{"name": "dup", "action": "SCMP_ACT_ALLOW"},
			{"name": "dup", "action": "SCMP_ACT_KILL", "args": [{"index": 0, "value": 1, "op": "SCMP_CMP_EQ"}]}]}`,
	} {
		_, err := Compile(writeProfile(t, source), "")
		assert.ErrorContains(t, err, cause)
	}
	_, err := Compile("/dev/zero", "")
	assert.ErrorContains(t, err, "larger than 4 MiB")
	_, err = Compile("missing.json", "")
	assert.ErrorIs(t, err, os.ErrNotExist)
}

func TestCache(t *testing.T) {
	path, cache := writeProfile(t, allowAllBut(denyUname)), filepath.Join(t.TempDir(), "cache")
	compile := func() Filter {
		filter, err := Compile(path, cache)
		require.NoError(t, err)
		return filter
	}
	first := compile()
	entries, err := filepath.Glob(cache + "/*")
	require.NoError(t, err)
	require.Len(t, entries, 1)

	past := time.Unix(1e9, 0)
	require.NoError(t, os.Chtimes(entries[0], past, past))
	assert.Equal(t, first, compile())
	info, err := os.Stat(entries[0])
	require.NoError(t, err)
	assert.Equal(t, past, info.ModTime(), "a hit writes nothing")

	require.NoError(t, os.Truncate(entries[0], info.Size()-instructionSize))
	assert.Equal(t, first, compile(), "a cut entry is not used")

	require.NoError(t, os.WriteFile(path, []byte(allowAllBut("")), 0o600))
	checkVerdicts(t, compile(), expect("an edit takes effect", pass, unix.SYS_UNAME))
}
