package netfilter

import (
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/test/testnet"
)

func trackedFlows(t *testing.T) int {
	t.Helper()
	data, err := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_count")
	require.NoError(t, err)
	count, err := strconv.Atoi(strings.TrimSpace(string(data)))
	require.NoError(t, err)
	return count
}

func TestAVethTakesOnlyItsShareOfTheHostsFlows(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	if os.Geteuid() != 0 {
		t.Skip("a veth needs root")
	}
	world.Serve(t, "203.0.113.5:80", echo)
	const share, attempts = 40, 200
	flood := func(capacity int) (b *box, kept net.Conn, taken int) {
		maxFlows = func() int { return capacity }
		b = start(t, Config{AllowList: []string{"203.0.113.5"}, Uplink: UplinkVeth})
		before := trackedFlows(t)
		kept, err := b.dial("tcp", "203.0.113.5:80")
		require.NoError(t, err)
		t.Cleanup(func() { _ = kept.Close() })
		for i := range attempts / 2 {
			assert.False(t, b.reaches(fmt.Sprint("203.0.113.6:", 1000+i)), "what is refused takes no share")
			b.reaches("203.0.113.5:80") // once closed, it is still tracked
			conn, err := b.dial("udp", fmt.Sprint("203.0.113.5:", 1000+i))
			require.NoError(t, err)
			_, _ = conn.Write([]byte("x"))
			require.NoError(t, conn.Close())
		}
		return b, kept, trackedFlows(t) - before
	}

	full, kept, taken := flood(share)
	assert.InDelta(t, share, taken, 4)
	assert.False(t, full.reaches("203.0.113.5:80"))
	roundTrip(t, kept)

	roomy, _, taken := flood(1 << 20)
	assert.Greater(t, taken, attempts*9/10)
	assert.True(t, roomy.reaches("203.0.113.5:80"))
}
