package cgroup

import (
	"testing"

	"github.com/stretchr/testify/require"
)

var usual = Limits{CPU: 1, Memory: 256 << 20, Pids: 64}

func BenchmarkOpen(b *testing.B) {
	for b.Loop() {
		open("")
	}
}

func BenchmarkNew(b *testing.B) {
	host := usableHost(b)
	for range b.N {
		g, err := host.New(usual)
		b.StopTimer()
		require.NoError(b, err)
		require.NoError(b, g.Close())
		b.StartTimer()
	}
}

func BenchmarkNewAndClose(b *testing.B) {
	host := usableHost(b)
	for b.Loop() {
		g, err := host.New(usual)
		require.NoError(b, err)
		require.NoError(b, g.Close())
	}
}

func BenchmarkSweepAmong1000(b *testing.B) {
	host := usableHost(b)
	for range 1000 {
		g, err := host.New(usual)
		require.NoError(b, err)
		g.Release()
		b.Cleanup(func() { require.NoError(b, g.Close()) })
	}
	for b.Loop() {
		host.Sweep()
	}
}
