//go:build linux

package integration

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

func doctorChecks(t *testing.T, o outcome) map[string]nsbox.HostCheck {
	t.Helper()
	var report nsbox.HostReport
	require.NoError(t, json.Unmarshal([]byte(o.stdout), &report), o.stderr)
	assert.Equal(t, report.OK, o.code == 0)
	checks := map[string]nsbox.HostCheck{}
	for _, check := range report.Checks {
		checks[check.Name] = check
	}
	return checks
}

func TestDoctorPassesAGoodHost(t *testing.T) {
	cmd := cliCommand(t, "doctor", "--json")
	cmd.Dir = t.TempDir()
	checks := doctorChecks(t, finish(t, cmd))
	for _, name := range []string{"namespaces", "proc", "seccomp", "cgroup", "memory", "swap", "cpu", "pids", "cpu-time", "overlay", "sandbox"} {
		assert.Equal(t, nsbox.CheckOK, checks[name].Status, "%s: %+v", name, checks[name])
	}
}

func TestDoctorGivesEachFixOnce(t *testing.T) {
	text := finish(t, inOwnMounts(t, "mount -t tmpfs none /sys/fs/cgroup; exec nsbox doctor")).ok(t)
	assert.Regexp(t, `unavailable +cgroup +no cgroup filesystem.*\n +fix: .*mount .*\nunavailable +memory +see cgroup\n`, text)
}

func TestDoctorAndRunNameTheSameObstacle(t *testing.T) {
	for _, c := range []struct{ name, check, prelude, cause, fix string }{
		{"masked proc", "proc", `mount --bind /dev/null /proc/cpuinfo; exec nsbox "$@"`, "/proc/cpuinfo", "systempaths=unconfined"},
		{
			"no namespaces", "namespaces", // the limit is that of the new user namespace alone
			`exec unshare -r sh -ec 'echo 0 >/proc/sys/user/max_user_namespaces; exec nsbox "$@"' sh "$@"`,
			"user.max_user_namespaces is 0", "sysctl -w",
		},
		{
			"outer filter", "syscalls", `exec nsbox run --ro "$NSBOX_BIN_DIR:/tools" -- /tools/nsbox "$@"`,
			"outer seccomp filter", "seccomp=unconfined",
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			checks := doctorChecks(t, finish(t, inOwnMounts(t, c.prelude, "doctor", "--json")))
			assert.Equal(t, nsbox.CheckFailed, checks[c.check].Status)
			assert.Contains(t, checks[c.check].Detail, c.cause)
			assert.Contains(t, checks[c.check].Fix, c.fix)
			finish(t, inOwnMounts(t, c.prelude, "run", "true")).refused(t, checks["sandbox"].Detail, checks["sandbox"].Fix)
			assert.NotEmpty(t, checks["sandbox"].Fix)
		})
	}
}
