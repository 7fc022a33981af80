package dns

import (
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/dns/dnsmessage"
)

func record(name string, ttl uint32, body dnsmessage.ResourceBody) dnsmessage.Resource {
	return dnsmessage.Resource{Header: dnsmessage.ResourceHeader{Name: dnsmessage.MustNewName(name), Class: dnsmessage.ClassINET, TTL: ttl}, Body: body}
}

func pack(t testing.TB, msg dnsmessage.Message) []byte {
	data, err := msg.Pack()
	require.NoError(t, err)
	return data
}

func TestOnlyRecordsOnTheChainCount(t *testing.T) {
	answer, err := follow("a.test", pack(t, dnsmessage.Message{Answers: []dnsmessage.Resource{
		record("B.test.", 60, &dnsmessage.AResource{A: [4]byte{192, 0, 2, 1}}),
		record("stray.test.", 1, &dnsmessage.AResource{A: [4]byte{192, 0, 2, 2}}),
		record("a.test.", 30, &dnsmessage.CNAMEResource{CNAME: dnsmessage.MustNewName("b.TEST.")}),
		record("b.test.", 60, &dnsmessage.CNAMEResource{CNAME: dnsmessage.MustNewName("a.test.")}),
	}}))
	require.NoError(t, err)
	assert.Equal(t, Answer{[]string{"a.test", "b.test"}, []netip.Addr{netip.MustParseAddr("192.0.2.1")}, 30 * time.Second}, answer)
}

// server answers one query with each of the replies that respond makes.
func server(t *testing.T, respond func(dnsmessage.Message) []dnsmessage.Message) netip.AddrPort {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	go func() {
		var msg dnsmessage.Message
		buf := make([]byte, 2048)
		if n, from, err := conn.ReadFrom(buf); err == nil && msg.Unpack(buf[:n]) == nil {
			msg.Response = true
			for _, reply := range respond(msg) {
				data, _ := reply.Pack()
				_, _ = conn.WriteTo(data, from)
			}
		}
	}()
	return netip.MustParseAddrPort(conn.LocalAddr().String())
}

func TestAQueryIsRebuiltAndItsReplyChecked(t *testing.T) {
	failing := server(t, func(msg dnsmessage.Message) []dnsmessage.Message {
		msg.RCode = dnsmessage.RCodeServerFailure
		return []dnsmessage.Message{msg}
	})
	working := server(t, func(msg dnsmessage.Message) []dnsmessage.Message {
		assert.Equal(t, "api.example.org.", msg.Questions[0].Name.String())
		assert.Empty(t, msg.Additionals)
		forged := msg
		forged.ID++
		forged.Answers = []dnsmessage.Resource{record("api.example.org.", 60, &dnsmessage.AResource{A: [4]byte{192, 0, 2, 66}})}
		msg.Answers = []dnsmessage.Resource{record("api.example.org.", 60, &dnsmessage.AResource{A: [4]byte{192, 0, 2, 1}})}
		return []dnsmessage.Message{forged, msg}
	})
	resolver := Resolver{
		Servers: []netip.AddrPort{failing, working},
		Permit:  func(string, bool) bool { return true },
		Admit:   func(Answer) (bool, error) { return true, nil },
	}
	query := dnsmessage.Message{
		Header:      dnsmessage.Header{ID: 7},
		Questions:   []dnsmessage.Question{{Name: dnsmessage.MustNewName("ApI.example.ORG."), Type: dnsmessage.TypeA, Class: dnsmessage.ClassINET}},
		Additionals: []dnsmessage.Resource{record("smuggled.test.", 0, &dnsmessage.TXTResource{TXT: []string{"secret"}})},
	}
	var reply dnsmessage.Message
	require.NoError(t, reply.Unpack(resolver.AnswerUDP(t.Context(), pack(t, query))))
	assert.Equal(t, query.ID, reply.ID)
	assert.Equal(t, "ApI.example.ORG.", reply.Questions[0].Name.String())
	require.Len(t, reply.Answers, 1)
	assert.Equal(t, &dnsmessage.AResource{A: [4]byte{192, 0, 2, 1}}, reply.Answers[0].Body)
}

func FuzzAnswer(f *testing.F) {
	f.Add(pack(f, dnsmessage.Message{Questions: []dnsmessage.Question{{Name: dnsmessage.MustNewName("a.test."), Type: 1, Class: 1}}}))
	resolver := Resolver{Permit: func(string, bool) bool { return true }, Admit: func(Answer) (bool, error) { return true, nil }}
	f.Fuzz(func(t *testing.T, query []byte) {
		if reply := resolver.AnswerUDP(t.Context(), query); reply != nil {
			require.Equal(t, query[:2], reply[:2])
		}
	})
}
