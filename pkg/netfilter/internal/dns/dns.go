// Package dns answers a sandbox's queries from its owner.
package dns

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

const (
	headerSize = 12
	plainSize  = 512  // the largest UDP reply without EDNS
	ednsSize   = 1232 // fits any path unfragmented
	maxAliases = 16
	fixedTTL   = 60
)

// An Answer is what a name resolved to.
type Answer struct {
	// Names are the name itself and then each alias.
	Names []string
	Addrs []netip.Addr
	TTL   time.Duration
}

// A Resolver forwards the queries that a policy permits.
type Resolver struct {
	Servers []netip.AddrPort

	// Fixed names are answered at once, whatever the policy.
	Fixed map[string]netip.Addr

	// Permit says whether a query for the name may leave.
	Permit func(name string, isAddress bool) bool

	// Admit sees each answer before the sandbox does, and may refuse it.
	Admit func(Answer) (bool, error)

	hosts hostsFile
}

type query struct {
	header   dnsmessage.Header
	question dnsmessage.Question
	edns     bool
	udpSize  int
}

// AnswerUDP returns the reply to a datagram, or nil if it deserves none.
func (r *Resolver) AnswerUDP(ctx context.Context, data []byte) []byte {
	return r.answer(ctx, data, true)
}

// ServeTCP answers the queries on conn until it ends or falls idle.
func (r *Resolver) ServeTCP(ctx context.Context, conn net.Conn) {
	for conn.SetDeadline(time.Now().Add(30*time.Second)) == nil {
		data, err := readFrame(conn)
		if err != nil {
			return
		}
		if reply := r.answer(ctx, data, false); reply == nil || writeFrame(conn, reply) != nil {
			return
		}
	}
}

func (r *Resolver) answer(ctx context.Context, data []byte, overUDP bool) []byte {
	var msg dnsmessage.Message
	if len(data) > ednsSize || msg.Unpack(data) != nil || msg.Response || len(msg.Questions) != 1 {
		return nil
	}
	q := query{header: msg.Header, question: msg.Questions[0], udpSize: plainSize}
	for _, extra := range msg.Additionals {
		if extra.Header.Type == dnsmessage.TypeOPT {
			q.edns, q.udpSize = true, max(plainSize, int(extra.Header.Class))
		}
	}
	reply := r.reply(ctx, q)
	if overUDP && len(reply) > q.udpSize {
		q.header.Truncated = true
		return q.respond(dnsmessage.RCodeSuccess)
	}
	return reply
}

func (r *Resolver) reply(ctx context.Context, q query) []byte {
	kind := q.question.Type
	if q.header.OpCode != 0 || q.question.Class != dnsmessage.ClassINET || kind == dnsmessage.TypeAXFR {
		return q.respond(dnsmessage.RCodeNotImplemented)
	}
	name, valid := policy.NormalName(q.question.Name.String())
	if addr, ok := r.Fixed[name]; ok {
		return q.respond(dnsmessage.RCodeSuccess, addr)
	}
	// Clients take "no such name" as final, where they would retry a refusal.
	if !valid || !r.Permit(name, kind == dnsmessage.TypeA || kind == dnsmessage.TypeAAAA) {
		return q.respond(dnsmessage.RCodeNameError)
	}
	reply, answer, err := r.resolve(ctx, name, q)
	admitted := false
	if err == nil {
		admitted, err = r.Admit(answer)
	}
	switch {
	case err != nil:
		return q.respond(dnsmessage.RCodeServerFailure)
	case !admitted:
		return q.respond(dnsmessage.RCodeNameError)
	}
	return reply
}

// resolve returns the reply to q, whose normal name is given, and its meaning.
func (r *Resolver) resolve(ctx context.Context, name string, q query) (reply []byte, answer Answer, err error) {
	if addrs := r.hosts.lookup(name); len(addrs) > 0 {
		reply = q.respond(dnsmessage.RCodeSuccess, addrs...)
	} else if reply, err = r.exchange(ctx, name, q.question.Type, q.edns); err != nil {
		return nil, answer, err
	} else {
		// Clients check both the id and the letter case of their question.
		binary.BigEndian.PutUint16(reply, q.header.ID)
		for i, c := range []byte(q.question.Name.String()) {
			if c != '.' {
				reply[headerSize+1+i] = c
			}
		}
	}
	answer, err = follow(name, reply)
	return reply, answer, err
}

// respond builds a reply that holds those of addrs that q asks for.
func (q query) respond(code dnsmessage.RCode, addrs ...netip.Addr) []byte {
	msg := dnsmessage.Message{
		Header: dnsmessage.Header{
			ID: q.header.ID, Response: true, OpCode: q.header.OpCode, RCode: code,
			Truncated: q.header.Truncated, RecursionDesired: q.header.RecursionDesired, RecursionAvailable: true,
		},
		Questions: []dnsmessage.Question{q.question},
	}
	header := dnsmessage.ResourceHeader{Name: q.question.Name, Class: dnsmessage.ClassINET, TTL: fixedTTL}
	for _, addr := range addrs {
		if addr.Is4() && q.question.Type == dnsmessage.TypeA {
			msg.Answers = append(msg.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AResource{A: addr.As4()}})
		} else if addr.Is6() && q.question.Type == dnsmessage.TypeAAAA {
			msg.Answers = append(msg.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AAAAResource{AAAA: addr.As16()}})
		}
	}
	reply, _ := msg.Pack() // nil, which is no reply, for a name that cannot be written
	return reply
}

// follow walks the aliases from name. Records about other names open nothing.
func follow(name string, reply []byte) (Answer, error) {
	var parser dnsmessage.Parser
	if _, err := parser.Start(reply); err != nil {
		return Answer{}, err
	}
	if err := parser.SkipAllQuestions(); err != nil {
		return Answer{}, err
	}
	records, err := parser.AllAnswers()
	answer := Answer{Names: []string{name}, TTL: 24 * time.Hour}
	for i := 0; i < len(answer.Names) && err == nil; i++ {
		for _, record := range records {
			if owner, _ := policy.NormalName(record.Header.Name.String()); owner != answer.Names[i] {
				continue
			}
			answer.TTL = min(answer.TTL, time.Duration(record.Header.TTL)*time.Second)
			switch body := record.Body.(type) {
			case *dnsmessage.AResource:
				answer.Addrs = append(answer.Addrs, netip.AddrFrom4(body.A))
			case *dnsmessage.AAAAResource:
				answer.Addrs = append(answer.Addrs, netip.AddrFrom16(body.AAAA))
			case *dnsmessage.CNAMEResource:
				if alias, ok := policy.NormalName(body.CNAME.String()); ok && !slices.Contains(answer.Names, alias) {
					answer.Names = append(answer.Names, alias)
				}
			}
		}
		if len(answer.Names) > maxAliases+1 {
			err = fmt.Errorf("%s has more than %d aliases", name, maxAliases)
		}
	}
	return answer, err
}

// Lookup resolves a normal name to the addresses of one family, for the owner.
func (r *Resolver) Lookup(ctx context.Context, name string, ipv6 bool) (Answer, error) {
	q := query{edns: true, question: dnsmessage.Question{Type: dnsmessage.TypeA, Class: dnsmessage.ClassINET}}
	if ipv6 {
		q.question.Type = dnsmessage.TypeAAAA
	}
	var err error
	if q.question.Name, err = dnsmessage.NewName(name + "."); err != nil {
		return Answer{}, err
	}
	_, answer, err := r.resolve(ctx, name, q)
	return answer, err
}
