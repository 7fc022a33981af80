package mount

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/spawn"
	"github.com/nsbox/nsbox/pkg/rootfs"
)

var system = []rootfs.Op{
	{Kind: rootfs.Bind, Target: "/usr", Source: "/usr"},
	{Kind: rootfs.Symlink, Target: "/bin", Data: "usr/bin"},
}

func scriptOf(plan rootfs.Plan) *Script { return NewScript(spawn.New(0, 0), plan) }

// left returns the ops that a script leaves for Build.
func left(t *testing.T, spec rootfs.Spec) rootfs.Plan {
	plan := rootfs.Compose(spec)
	ops, err := scriptOf(plan).Done(nil)
	require.NoError(t, err)
	return plan[ops:]
}

func TestScriptTakesAllOfADefaultRoot(t *testing.T) {
	assert.Empty(t, left(t, rootfs.Spec{System: system, Extra: []rootfs.Op{
		{Kind: rootfs.Tmpfs, Target: "/workspace", Writable: true},
		{Kind: rootfs.Bind, Target: "/sys/fs/cgroup", Source: "/sys/fs/cgroup/nsbox"},
		{Kind: rootfs.File, Target: "/tmp/a/b", Data: "text"},
	}}))
}

func TestScriptLeavesWhatALinkCouldRedirect(t *testing.T) {
	for _, op := range []rootfs.Op{
		{Kind: rootfs.Bind, Target: "/data", Source: "/a", Resolved: true},
		{Kind: rootfs.Bind, Target: "/data", Source: "/a", Tree: 7},
		{Kind: rootfs.Bind, Target: "/data", Source: "/a", Writable: true},
		{Kind: rootfs.Overlay, Target: "/data", Source: "/a"},
		{Kind: rootfs.Mask, Target: "/tmp/state"},
		{Kind: rootfs.File, Target: "/bin/behind-a-link"},
		{Kind: rootfs.Dir, Target: "/usr/in/the/hosts"},
		{Kind: rootfs.Tmpfs, Target: "/var/tmp/behind-a-link"},
	} {
		assert.Equal(t, rootfs.Plan{op}, left(t, rootfs.Spec{System: system, Extra: []rootfs.Op{op}}))
	}
	image := rootfs.Spec{Base: &rootfs.Op{Kind: rootfs.Overlay, Target: "/", Source: "/image"}}
	assert.Equal(t, rootfs.Compose(image), left(t, image))
}

func TestScriptHandsOverOnlyAnUntouchedOp(t *testing.T) {
	plan := rootfs.Compose(rootfs.Spec{System: system})
	s, usr := scriptOf(plan), slices.Index(plan, system[0])
	first := s.firstSteps[usr]

	ops, err := s.Done(&spawn.Error{Index: first, Errno: unix.EACCES, Stopped: true})
	require.NoError(t, err)
	assert.Equal(t, usr, ops)

	for _, failure := range []*spawn.Error{
		{Index: first + 1, Errno: unix.ENOMEM, Stopped: true},
		{Index: first, Errno: unix.ENOMEM},
	} {
		_, err = s.Done(failure)
		assert.EqualError(t, err, "mount /usr: cannot allocate memory")
	}
	_, err = s.Done(&spawn.Error{Index: first, Errno: unix.ECANCELED})
	assert.ErrorIs(t, err, unix.ECANCELED)
}
