package kernel

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// flowKeySize covers a destination address, two ports and a protocol.
const flowKeySize = 16 + 3*4

// defaultSetSize is the capacity of a set that rules add to, unless it names one.
const defaultSetSize = 0xffff

// AddFlowSet adds a set for [KeepFlow], which holds at most capacity flows, and
// never more than 65,535.
func (b *Batch) AddFlowSet(name string, capacity int) {
	if capacity >= defaultSetSize {
		capacity = 0 // a named size would be allocated at once
	}
	const sweep = 5 * time.Second
	b.addSet(name, flowKeySize, capacity,
		number(unix.NFTA_SET_FLAGS, unix.NFT_SET_TIMEOUT|unix.NFT_SET_EVAL), number(unix.NFTA_SET_GC_INTERVAL, uint32(sweep.Milliseconds())))
}

// KeepFlow holds the packet's flow in a set for lifetime from now. It matches
// unless the set is full.
func KeepFlow(set string, lifetime time.Duration) Exprs {
	return Exprs{
		&expr.Immediate{Register: unix.NFT_REG32_00, Data: make([]byte, 16)}, // IPv4 fills only the start
		original(unix.NFT_CT_DST, unix.NFT_REG32_00),
		original(unix.NFT_CT_PROTO_SRC, unix.NFT_REG32_04),
		original(unix.NFT_CT_PROTO_DST, unix.NFT_REG32_05),
		&expr.Ct{Key: expr.CtKeyPROTOCOL, Register: unix.NFT_REG32_06},
		&expr.Dynset{SrcRegKey: unix.NFT_REG32_00, SetName: set, Operation: unix.NFT_DYNSET_OP_UPDATE, Timeout: lifetime},
	}
}

// An encoded expression is one that package expr gets wrong.
type encoded struct {
	expr.Any
	data []byte
}

// original loads a part of the flow's first packet. Its direction is one byte,
// where [expr.Ct] sends four.
func original(key, register uint32) expr.Any {
	const directionOriginal = 0
	data := nested(unix.NFTA_EXPR_DATA, number(unix.NFTA_CT_KEY, key), number(unix.NFTA_CT_DREG, register),
		nl.NewRtAttr(unix.NFTA_CT_DIRECTION, []byte{directionOriginal}))
	return encoded{data: slices.Concat(text(unix.NFTA_EXPR_NAME, "ct").Serialize(), data.Serialize())}
}

func marshal(e expr.Any) ([]byte, error) {
	if own, ok := e.(encoded); ok {
		return own.data, nil
	}
	return expr.Marshal(unix.NFPROTO_INET, e)
}

// LapsesWithin matches packets after which an idle flow is tracked no longer than lifetime.
func LapsesWithin(lifetime time.Duration) Exprs {
	return Exprs{
		&expr.Ct{Key: expr.CtKeyEXPIRATION, Register: 1},
		&expr.Byteorder{SourceRegister: 1, DestRegister: 1, Op: expr.ByteorderHton, Len: 4, Size: 4},
		&expr.Cmp{Op: expr.CmpOpLte, Register: 1, Data: binary.BigEndian.AppendUint32(nil, uint32(lifetime.Milliseconds()))},
	}
}
