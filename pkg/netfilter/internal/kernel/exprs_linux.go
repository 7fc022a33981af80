package kernel

import (
	"encoding/binary"
	"net"
	"net/netip"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// Exprs is one match or action of a rule.
type Exprs []expr.Any

// LoopbackIndex is the index of lo in every namespace.
const LoopbackIndex = 1

// Not inverts a match that ends in a comparison for equality.
func Not(match Exprs) Exprs {
	last := len(match) - 1
	cmp, _ := match[last].(*expr.Cmp)
	return append(match[:last:last], &expr.Cmp{Op: expr.CmpOpNeq, Register: cmp.Register, Data: cmp.Data})
}

// Meta matches a packet's property whose value starts with the given bytes.
func Meta(key expr.MetaKey, value ...byte) Exprs {
	return Exprs{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Register: 1, Data: value}}
}

// Meta32 is Meta for a number.
func Meta32(key expr.MetaKey, value uint32) Exprs {
	return Meta(key, binary.NativeEndian.AppendUint32(nil, value)...)
}

// Family matches packets of addr's IP version.
func Family(addr netip.Addr) Exprs { return Meta(expr.MetaKeyNFPROTO, FamilyOf(addr)) }

// FamilyOf returns addr's address family, which is also its netfilter protocol.
func FamilyOf(addr netip.Addr) byte {
	if addr.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

// Proto matches a transport protocol.
func Proto(number byte) Exprs { return Meta(expr.MetaKeyL4PROTO, number) }

// Header matches a byte of the transport header, under a mask.
func Header(offset uint32, mask, value byte) Exprs {
	return Exprs{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 1, Mask: []byte{mask}, Xor: []byte{0}},
		&expr.Cmp{Register: 1, Data: []byte{value}},
	}
}

// LoadPrefix loads the first bits of the address at offset in the IP header.
func LoadPrefix(register, offset uint32, bits int) Exprs {
	size := (bits + 7) / 8
	load := Exprs{&expr.Payload{DestRegister: register, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: uint32(size)}}
	if bits%8 == 0 {
		return load
	}
	return append(load, &expr.Bitwise{
		SourceRegister: register, DestRegister: register, Len: uint32(size), Mask: net.CIDRMask(bits, 128)[:size], Xor: make([]byte, size),
	})
}

// In matches packets whose address at offset lies in prefix.
func In(offset uint32, prefix netip.Prefix) Exprs {
	return append(LoadPrefix(1, offset, prefix.Bits()), &expr.Cmp{Register: 1, Data: prefix.Addr().AsSlice()[:(prefix.Bits()+7)/8]})
}

// Established matches packets of flows that were let through before.
func Established() Exprs { return state(expr.CtStateBitESTABLISHED | expr.CtStateBitRELATED) }

// New matches packets that begin a flow.
func New() Exprs { return state(expr.CtStateBitNEW) }

// Invalid matches packets that fit no flow, such as those that come very late.
func Invalid() Exprs { return state(expr.CtStateBitINVALID) }

func state(bits uint32) Exprs {
	states := binary.NativeEndian.AppendUint32(nil, bits)
	return Exprs{
		&expr.Ct{Key: expr.CtKeySTATE, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: states, Xor: make([]byte, 4)},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: make([]byte, 4)},
	}
}

// Verdict ends a rule.
func Verdict(kind expr.VerdictKind) Exprs { return Exprs{&expr.Verdict{Kind: kind}} }

// Goto continues in another chain, and does not come back.
func Goto(chain string) Exprs { return Exprs{&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain}} }

// Log hands a copy of the packet's headers to the socket that is bound to group.
func Log(group uint16) Exprs {
	return Exprs{&expr.Log{Key: 1<<unix.NFTA_LOG_GROUP | 1<<unix.NFTA_LOG_QTHRESHOLD, Group: group, QThreshold: 1}}
}
