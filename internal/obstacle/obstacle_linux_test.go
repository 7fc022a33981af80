package obstacle

import (
	"maps"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/launch"
)

const (
	usualMounts = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:5 / /proc rw - proc proc rw\n" +
		"3 2 0:6 / /proc/sys/fs/binfmt_misc rw - binfmt_misc none rw\n"
	adminStatus = "CapEff:\t000001ffffffffff\n"
)

type files map[string]string

func hostWith(changes files) Host {
	all := files{"self/status": "CapEff:\t0000000000000000\n", "self/uid_map": "0 0 4294967295\n", "self/mountinfo": usualMounts}
	maps.Copy(all, changes)
	proc := fstest.MapFS{}
	for name, text := range all {
		proc[name] = &fstest.MapFile{Data: []byte(text)}
	}
	return Host{Proc: proc, Program: "/opt/bin/app"}
}

func ubuntu(label string) files {
	return files{"sys/kernel/apparmor_restrict_unprivileged_userns": "1\n", "self/attr/apparmor/current": label + "\n"}
}

func TestEachObstacleExplainsItsFailure(t *testing.T) {
	for _, c := range []struct {
		host       files
		step, path string
		errno      unix.Errno
		fix        string
	}{
		{ubuntu("unconfined"), launch.StepMapUser, "", unix.EPERM, `profile nsbox.opt.bin.app "/opt/bin/app" flags=(unconfined) { userns, }`},
		{ubuntu("unconfined"), "set the host name", "", unix.EPERM, "apparmor_parser -r /etc/apparmor.d/nsbox.opt.bin.app"},
		{ubuntu("docker-default (enforce)"), "mount", "/", unix.EACCES, "apparmor=unconfined"},
		{files{"sys/kernel/unprivileged_userns_clone": "0\n"}, launch.StepNamespaces, "", unix.EPERM, "unprivileged_userns_clone=1"},
		{files{"sys/user/max_net_namespaces": "0\n"}, launch.StepNamespaces, "", unix.ENOSPC, "user.max_net_namespaces=65536"},
		{nil, launch.StepNamespaces, "", unix.ENOSPC, "fewer sandboxes"},
		{files{"self/uid_map": ""}, launch.StepNamespaces, "", unix.EINVAL, "CONFIG_USER_NS"},
		{files{"self/mountinfo": "2 1 0:5 / /proc rw - proc proc rw\n"}, launch.StepNamespaces, "", unix.EPERM, "pivot_root"},
		{files{"self/mountinfo": usualMounts + "4 2 0:7 /null /proc/kcore rw - tmpfs tmpfs rw\n"}, "mount", "/proc", unix.EPERM, "systempaths=unconfined"},
	} {
		found, _ := hostWith(c.host).behind(c.step, c.path, c.errno)
		assert.Contains(t, found.Fix, c.fix)
	}
}

func TestTheHostIsNotBlamedForOtherFailures(t *testing.T) {
	asRoot := ubuntu("unconfined")
	asRoot["self/status"] = adminStatus
	for _, host := range []files{nil, asRoot, ubuntu("nsbox (unconfined)")} {
		assert.Empty(t, hostWith(host).All())
	}
	_, blamed := hostWith(ubuntu("custom (enforce)")).behind(`mount "/srv" at`, "/data", unix.EACCES)
	assert.False(t, blamed)
	_, blamed = hostWith(nil).behind("mount", "/tmp", unix.ENOSPC)
	assert.False(t, blamed)
}

func TestAPathStaysTextInTheProfileCommand(t *testing.T) {
	assert.Contains(t, profileCommand(`/a b/'$x"*`), `profile nsbox.a_b.__x__ "/a\x20b/\x27\x24x\x22\x2a" flags`)
}
