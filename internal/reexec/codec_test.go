package reexec

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/cgroup/counter"
	"github.com/nsbox/nsbox/pkg/rootfs"
)

func samples() (filled, empty []Message) {
	return []Message{
		&Setup{
			Plan:      rootfs.Plan{{Kind: rootfs.Bind, Target: "/a", Source: "/b", Tree: 9, Data: "\x00", Size: 1 << 40, Mode: 0o755, Writable: true}},
			LeaveRoot: true, Filter: []byte{0, 1}, CgroupDir: -1, CgroupTasks: []int{4, 5},
			MaxData: 8, Counters: counter.Set{
				CPU: counter.Counter{FD: 6, Key: "usage_usec", Scale: 1000}, PeakMemory: counter.Counter{FD: -1}, OOMKills: counter.Counter{FD: 7},
			},
		},
		&Start{Session: 3, Args: []string{"a", ""}, Env: []string{"A=b"}, Dir: "/", Files: []int{0, -1, 2}, Rows: 1, Cols: 2, Clocks: Clocks{1, 2}, Last: true},
		&Staged{Ops: 2},
		&Control{Action: Rearm, Signal: 9, Clocks: Clocks{3, 4}},
		&Exit{Verdict: Killed, Status: 9, Wall: 1, CPU: 2, PeakMemory: 3},
		&Call{ReplyTo: 3, Op: Chtimes, Path: "a", Other: "b", Numbers: []int64{KeepTime, 1}, FDs: []int{4}},
		&Reply{Step: "a", Path: "b", Errno: 2, FDs: []int{3}},
	}, []Message{&Setup{}, &Start{}, &Staged{}, &Control{}, &Exit{}, &Call{}, &Reply{}}
}

func TestMessagesSurviveTheWire(t *testing.T) {
	filled, empty := samples()
	for i, message := range filled {
		data, fds, err := encode(message)
		require.NoError(t, err)
		require.NoError(t, decode(empty[i], data, fds))
		assert.Equal(t, message, empty[i])
		for size := range data {
			_, fresh := samples()
			assert.Error(t, decode(fresh[i], data[:size], fds), "%T cut to %d bytes", message, size)
		}
	}
}

func TestBadMessagesAreRefused(t *testing.T) {
	_, _, err := encode(&Start{Args: []string{"a\x00b"}})
	assert.ErrorIs(t, err, ErrNUL)
	_, _, err = encode(&Start{Dir: strings.Repeat("x", MaxMessage)})
	assert.ErrorIs(t, err, ErrTooBig)
	_, _, err = encode(&Reply{FDs: make([]int, MaxFDs+1)})
	assert.ErrorIs(t, err, ErrTooBig)
	assert.ErrorIs(t, decode(&Exit{}, []byte{magic, Version + 1}, nil), ErrVersion)
}

func FuzzDecode(f *testing.F) {
	filled, _ := samples()
	for i, message := range filled {
		data, fds, _ := encode(message)
		f.Add(uint8(i), uint8(len(fds)), data)
	}
	f.Fuzz(func(t *testing.T, kind, fdCount uint8, data []byte) {
		_, first := samples()
		_, second := samples()
		i := int(kind) % len(first)
		if decode(first[i], data, make([]int, fdCount%16)) != nil {
			return
		}
		data, fds, err := encode(first[i])
		require.NoError(t, err)
		require.NoError(t, decode(second[i], data, fds))
		assert.Equal(t, first[i], second[i])
	})
}

func TestInitDoesWithoutPackageOS(t *testing.T) {
	list := exec.Command("go", "list", "-deps", ".")
	list.Env = append(list.Environ(), "GOOS=linux")
	output, err := list.Output()
	require.NoError(t, err)
	imports := strings.Fields(string(output))
	assert.Contains(t, imports, "syscall")
	assert.NotContains(t, imports, "os")
}
