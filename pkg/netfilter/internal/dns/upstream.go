package dns

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"time"

	"golang.org/x/net/dns/dnsmessage"
)

// exchange asks each server in turn. The query is built afresh, so that it
// carries nothing from the sandbox but the name and the type.
func (r *Resolver) exchange(ctx context.Context, name string, kind dnsmessage.Type, edns bool) ([]byte, error) {
	msg := dnsmessage.Message{
		Header:    dnsmessage.Header{ID: uint16(rand.Uint32()), RecursionDesired: true},
		Questions: []dnsmessage.Question{{Name: dnsmessage.MustNewName(name + "."), Type: kind, Class: dnsmessage.ClassINET}},
	}
	if edns {
		header := dnsmessage.ResourceHeader{Name: dnsmessage.MustNewName("."), Class: ednsSize}
		msg.Additionals = []dnsmessage.Resource{{Header: header, Body: &dnsmessage.OPTResource{}}}
	}
	request, err := msg.Pack()
	if err != nil {
		return nil, err
	}
	question := request[headerSize:][:len(name)+6] // two length bytes, the type and the class
	matches := func(reply []byte) bool {
		return len(reply) >= headerSize+len(question) && bytes.Equal(reply[:2], request[:2]) && reply[2]&0x80 != 0 &&
			bytes.EqualFold(reply[headerSize:][:len(question)], question)
	}
	err = errors.New("no DNS server is configured")
	for _, timeout := range []time.Duration{time.Second, 4 * time.Second} {
		for _, server := range r.Servers {
			var reply []byte
			if reply, err = ask(ctx, "udp", server, timeout, request, matches); err == nil && reply[2]&0x02 != 0 { // truncated
				reply, err = ask(ctx, "tcp", server, 4*time.Second, request, matches)
			}
			if err != nil {
				continue
			}
			code := dnsmessage.RCode(reply[3] & 15)
			if code == dnsmessage.RCodeSuccess || code == dnsmessage.RCodeNameError {
				return reply, nil
			}
			err = fmt.Errorf("%s answered %s", server, code)
		}
	}
	return nil, err
}

func ask(ctx context.Context, network string, server netip.AddrPort, timeout time.Duration, request []byte, matches func([]byte) bool) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, network, server.String())
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()
	read := readFrame
	if network == "tcp" {
		err = writeFrame(conn, request)
	} else {
		read = readDatagram
		_, err = conn.Write(request)
	}
	for err == nil {
		var reply []byte
		if reply, err = read(conn); err == nil && matches(reply) {
			return reply, nil
		}
	}
	return nil, err
}

func readDatagram(conn io.Reader) ([]byte, error) {
	data := make([]byte, 4096)
	n, err := conn.Read(data)
	return data[:n], err
}

func readFrame(conn io.Reader) ([]byte, error) {
	var size [2]byte
	if _, err := io.ReadFull(conn, size[:]); err != nil {
		return nil, err
	}
	data := make([]byte, binary.BigEndian.Uint16(size[:]))
	_, err := io.ReadFull(conn, data)
	return data, err
}

func writeFrame(conn io.Writer, data []byte) error {
	_, err := conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(data))), data...))
	return err
}
