package testnet

import (
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"golang.org/x/net/dns/dnsmessage"
)

// DNS is the sealed network's recursive resolver, over UDP and TCP.
type DNS struct {
	mu      sync.Mutex
	records map[string][]dnsmessage.ResourceBody
	ttl     uint32
	asked   []string
}

func newDNS() *DNS {
	return &DNS{records: map[string][]dnsmessage.ResourceBody{}, ttl: 300}
}

// Set makes name resolve to values, each an address or, as an alias, a name.
func (d *DNS) Set(name string, values ...string) {
	var bodies []dnsmessage.ResourceBody
	for _, value := range values {
		switch addr, err := netip.ParseAddr(value); {
		case err != nil:
			bodies = append(bodies, &dnsmessage.CNAMEResource{CNAME: dnsmessage.MustNewName(value + ".")})
		case addr.Is4():
			bodies = append(bodies, &dnsmessage.AResource{A: addr.As4()})
		default:
			bodies = append(bodies, &dnsmessage.AAAAResource{AAAA: addr.As16()})
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.records[name+"."] = bodies
}

// SetTTL sets the lifetime of every later answer.
func (d *DNS) SetTTL(seconds uint32) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.ttl = seconds
}

// Asked returns every name that has reached the server.
func (d *DNS) Asked() []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.asked)
}

func (d *DNS) serve(w *World, address string) error {
	packets, err := w.ListenPacket(address)
	if err != nil {
		return err
	}
	listener, err := w.Listen(address)
	if err != nil {
		return err
	}
	go func() {
		buf := make([]byte, 4096)
		for {
			n, from, err := packets.ReadFrom(buf)
			if err != nil {
				return
			}
			_, _ = packets.WriteTo(d.answer(buf[:n], 512), from) // the client retries
		}
	}()
	go acceptAll(listener, func(conn net.Conn) {
		var size uint16
		for binary.Read(conn, binary.BigEndian, &size) == nil {
			query := make([]byte, size)
			if _, err := io.ReadFull(conn, query); err != nil {
				return
			}
			reply := d.answer(query, 65535)
			_, _ = conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
		}
	})
	return nil
}

func (d *DNS) answer(query []byte, limit int) []byte {
	var msg dnsmessage.Message
	if msg.Unpack(query) != nil || len(msg.Questions) != 1 {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	question := msg.Questions[0]
	d.asked = append(d.asked, strings.TrimSuffix(question.Name.String(), "."))
	msg.Response, msg.RecursionAvailable, msg.Additionals = true, true, nil
	for name, hops := question.Name, 1; hops > 0 && len(msg.Answers) < 1000; hops-- {
		bodies, known := d.records[strings.ToLower(name.String())]
		if !known {
			msg.RCode = dnsmessage.RCodeNameError
		}
		header := dnsmessage.ResourceHeader{Name: name, Class: dnsmessage.ClassINET, TTL: d.ttl}
		for _, body := range bodies {
			wanted := true
			switch body := body.(type) {
			case *dnsmessage.CNAMEResource:
				name, hops = body.CNAME, hops+1
			case *dnsmessage.AResource:
				wanted = question.Type == dnsmessage.TypeA
			case *dnsmessage.AAAAResource:
				wanted = question.Type == dnsmessage.TypeAAAA
			}
			if wanted {
				msg.Answers = append(msg.Answers, dnsmessage.Resource{Header: header, Body: body})
			}
		}
	}
	reply, _ := msg.Pack() // its parts were all checked when they were made
	if len(reply) > limit {
		msg.Truncated, msg.Answers = true, nil
		reply, _ = msg.Pack()
	}
	return reply
}
