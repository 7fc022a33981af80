package relay

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

func FuzzParse(f *testing.F) {
	for _, address := range []string{"192.0.2.1:53", "[2001:db8::1]:53"} {
		flow := Flow{netip.MustParseAddrPort(address), netip.MustParseAddrPort(address)}
		for _, p := range []Packet{datagram(flow, []byte("odd")), unreachable(flow), {flow, policy.TCP, make([]byte, 20)}} {
			data := p.encode()
			f.Add(data)
			f.Add(data[:len(data)-4])
			f.Add(append([]byte{0x4f}, data[1:]...)) // the longest IPv4 header
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		p, ok := Parse(data)
		if !ok || p.Proto == policy.Ping {
			return
		}
		again, ok := Parse(p.encode())
		require.True(t, ok)
		require.Equal(t, p.Flow, again.Flow)
		require.Len(t, again.Segment, len(p.Segment))
	})
}
