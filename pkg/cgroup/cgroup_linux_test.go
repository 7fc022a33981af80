package cgroup

import (
	"errors"
	"math"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestQuota(t *testing.T) {
	for cores, want := range map[float64][2]int64{
		0.5: {50_000, 100_000}, 0.29: {29_000, 100_000}, 16: {1_600_000, 100_000},
		0.01: {1000, 100_000}, 0.001: {1000, 1_000_000},
	} {
		runtime, period := Limits{CPU: cores}.quota()
		assert.Equal(t, want, [2]int64{runtime, period}, cores)
	}
	for _, cores := range []float64{math.NaN(), math.Inf(1), 0.0009} {
		assert.ErrorContains(t, Limits{CPU: cores}.validate(), "outside the kernel's range")
	}
}

func TestMemoryPlusSwapNeverOverflows(t *testing.T) {
	assert.EqualValues(t, 30, Limits{Memory: 10, Swap: 20}.memoryPlusSwap())
	for _, l := range []Limits{{Memory: 10, Swap: -1}, {Swap: 20}, {Memory: 10, Swap: math.MaxInt64}} {
		assert.EqualValues(t, int64(math.MaxInt64), l.memoryPlusSwap(), l)
	}
}

func TestOnlyGroupsHaveGroupNames(t *testing.T) {
	namespace, pid, ok := parseName(namePrefix + newID())
	assert.True(t, ok)
	assert.Equal(t, pidNamespace(), namespace)
	assert.Equal(t, os.Getpid(), pid)
	for _, name := range []string{ownerLeaf, "nsbox-test-12", "nsbox-scope-" + newID() + ".scope", "nsbox-a-0-b", "nsbox-a-1-b-c", "a-1-b"} {
		_, _, ok := parseName(name)
		assert.False(t, ok, name)
	}
}

func TestHierarchyNeverGuessesADirectory(t *testing.T) {
	for _, c := range []struct{ root, cgroup, want string }{
		{"/", "/", "/m"},
		{"/", "/a/b", "/m/a/b"},
		{"/docker/abc", "/docker/abc", "/m"},
		{"/docker/abc", "/docker/abc/x", "/m/x"},
		{"/docker/abc", "/docker/abcd", ""},
		{"/..", "/", ""}, // a new cgroup namespace under the old mount
		{"/", "/../sibling", ""},
	} {
		d, err := hierarchy{mountpoint: "/m", root: c.root}.dir(c.cgroup)
		assert.Equal(t, c.want, d.path, c)
		assert.Equal(t, c.want == "", errors.Is(err, errors.ErrUnsupported), c)
	}
}

func TestANewScopeStaysInItsSlice(t *testing.T) {
	const user = "/user.slice/user-1000.slice"
	for _, c := range []struct {
		own        string
		uid        int
		unit, kept string
	}{
		{user + "/session-3.scope", 1000, user + "/session-3.scope", user},
		{user + "/session-3.scope", 0, user + "/session-3.scope", user},
		{user + "/session-3.scope", 1001, user + "/session-3.scope", "/user.slice"},
		{user + "/user@1000.service/app.slice/t.scope", 1000, user + "/user@1000.service/app.slice/t.scope", user + "/user@1000.service"},
		{user + "/user@1000.service/app.slice/t.scope", 0, user + "/user@1000.service/app.slice/t.scope", user},
		{"/system.slice/cron.service/sub", 0, "/system.slice/cron.service", "/system.slice"},
		{"/system.slice/cron.service", 1000, "/system.slice/cron.service", "/"},
		{"/init.scope", 0, "/init.scope", "/"},
		{"/by/hand", 0, "", "/"},
	} {
		assert.Equal(t, c.unit, unitOf(c.own), c)
		assert.Equal(t, c.kept, keptAncestor(c.own, c.uid), c)
	}
}

func TestAnUnusableHostGivesAnEmptyGroup(t *testing.T) {
	for version := range 3 {
		host := &Host{version: version}
		for f := range host.missing {
			host.missing[f] = errNotMounted
		}
		g, err := host.New(usual)
		require.NoError(t, err)
		dirFD, tasks := g.Entry()
		assert.Equal(t, []int{-1, -1, -1}, []int{dirFD, g.InitFD(), g.Counters().OOMKills.FD})
		assert.Empty(t, tasks)
		assert.Empty(t, g.Views())
		usage, err := g.Usage()
		assert.Zero(t, usage)
		require.NoError(t, errors.Join(err, g.Delegate(1, 1), g.Close(), g.Close()))
	}
}

func TestAMissingParentIsAnError(t *testing.T) {
	_, err := Open("nsbox-no-such-parent").New(usual)
	require.ErrorIs(t, err, errors.ErrUnsupported)
	assert.True(t, strings.HasPrefix(err.Error(), `cgroup parent "nsbox-no-such-parent": `), err)
}
