package kernel

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Table is the name of nsbox's inet table, in a sandbox and on the host.
const Table = "nsbox"

// maxTransaction keeps a write below the default size of a socket's buffer.
const maxTransaction = 160 << 10

// A Batch collects changes to the [Table].
type Batch struct {
	messages [][]byte
	err      error
}

// A Hook says where a base chain sees packets.
type Hook struct {
	Type     string
	Number   uint32
	Priority int32
	Policy   expr.VerdictKind
}

// Netfilter encodes a request to one of netfilter's subsystems.
func Netfilter(subsystem, kind, flags int, family uint8, resource uint16, attrs ...nl.NetlinkRequestData) []byte {
	header := &nl.Nfgenmsg{NfgenFamily: family, ResId: nl.Swap16(resource)}
	return Message(subsystem<<8|kind, flags, append([]nl.NetlinkRequestData{header}, attrs...)...)
}

func text(kind int, value string) *nl.RtAttr { return nl.NewRtAttr(kind, nl.ZeroTerminated(value)) }

func number(kind int, value uint32) *nl.RtAttr {
	return nl.NewRtAttr(kind, binary.BigEndian.AppendUint32(nil, value))
}

func nested(kind int, children ...nl.NetlinkRequestData) *nl.RtAttr {
	attr := nl.NewRtAttr(kind|unix.NLA_F_NESTED, nil)
	for _, child := range children {
		attr.AddChild(child)
	}
	return attr
}

func (b *Batch) add(kind, flags int, attrs ...nl.NetlinkRequestData) {
	// Attribute 1 names the table in every kind of message.
	attrs = append(attrs, text(unix.NFTA_TABLE_NAME, Table))
	b.messages = append(b.messages, Netfilter(unix.NFNL_SUBSYS_NFTABLES, kind, flags, unix.NFPROTO_INET, 0, attrs...))
}

// AddTable adds the table, unless it exists.
func (b *Batch) AddTable() { b.add(unix.NFT_MSG_NEWTABLE, unix.NLM_F_CREATE) }

// DeleteTable deletes the table and all that it holds.
func (b *Batch) DeleteTable() { b.add(unix.NFT_MSG_DELTABLE, 0) }

// AddChain adds a chain, which is a base chain if hook is not nil.
func (b *Batch) AddChain(name string, hook *Hook) {
	attrs := []nl.NetlinkRequestData{text(unix.NFTA_CHAIN_NAME, name)}
	if hook != nil {
		attrs = append(attrs, text(unix.NFTA_CHAIN_TYPE, hook.Type), number(unix.NFTA_CHAIN_POLICY, uint32(hook.Policy)),
			nested(unix.NFTA_CHAIN_HOOK, number(unix.NFTA_HOOK_HOOKNUM, hook.Number), number(unix.NFTA_HOOK_PRIORITY, uint32(hook.Priority))))
	}
	b.add(unix.NFT_MSG_NEWCHAIN, unix.NLM_F_CREATE, attrs...)
}

// AddRule appends a rule to a chain.
func (b *Batch) AddRule(chain string, parts ...Exprs) {
	list := nested(unix.NFTA_RULE_EXPRESSIONS)
	for _, part := range parts {
		for _, e := range part {
			data, err := marshal(e)
			b.err = errors.Join(b.err, err)
			list.AddRtAttr(unix.NFTA_LIST_ELEM|unix.NLA_F_NESTED, data)
		}
	}
	b.add(unix.NFT_MSG_NEWRULE, unix.NLM_F_CREATE|unix.NLM_F_APPEND, text(unix.NFTA_RULE_CHAIN, chain), list)
}

// AddSet adds a hash set of opaque keys, whose size is a multiple of four.
// With a capacity of zero it grows, which is slow for many keys at once.
func (b *Batch) AddSet(name string, keySize, capacity int) { b.addSet(name, keySize, capacity) }

func (b *Batch) addSet(name string, keySize, capacity int, attrs ...nl.NetlinkRequestData) {
	b.add(unix.NFT_MSG_NEWSET, unix.NLM_F_CREATE, append(attrs,
		text(unix.NFTA_SET_NAME, name), number(unix.NFTA_SET_KEY_LEN, uint32(keySize)), number(unix.NFTA_SET_ID, uint32(len(b.messages))),
		nested(unix.NFTA_SET_DESC, number(unix.NFTA_SET_DESC_SIZE, uint32(capacity))))...)
}

// AddElements adds keys to a set.
func (b *Batch) AddElements(set string, keys [][]byte) {
	b.elements(unix.NFT_MSG_NEWSETELEM, unix.NLM_F_CREATE, set, keys)
}

// DeleteElements deletes keys, which must be there, from a set.
func (b *Batch) DeleteElements(set string, keys [][]byte) {
	b.elements(unix.NFT_MSG_DELSETELEM, 0, set, keys)
}

func (b *Batch) elements(kind, flags int, set string, keys [][]byte) {
	for chunk := range slices.Chunk(keys, 1024) { // an attribute holds under 64 KiB
		// Keys are of one size, so every element starts with the same three headers.
		first := nested(unix.NFTA_LIST_ELEM, nested(unix.NFTA_SET_ELEM_KEY, nl.NewRtAttr(unix.NFTA_DATA_VALUE, chunk[0]))).Serialize()
		list := make([]byte, 0, len(chunk)*len(first))
		for _, key := range chunk {
			list = append(append(list, first[:3*unix.NLA_HDRLEN]...), key...)
		}
		b.add(kind, flags, text(unix.NFTA_SET_ELEM_LIST_SET, set), nl.NewRtAttr(unix.NFTA_SET_ELEM_LIST_ELEMENTS|unix.NLA_F_NESTED, list))
	}
}

// Commit applies the changes in order: in one transaction, unless they are
// too large for one write.
func (b *Batch) Commit(s Netlink) error {
	for rest := b.messages; len(rest) > 0 && b.err == nil; {
		data := Netfilter(0, unix.NFNL_MSG_BATCH_BEGIN, 0, 0, unix.NFNL_SUBSYS_NFTABLES)
		for len(rest) > 0 && len(data)+len(rest[0]) < maxTransaction {
			data, rest = append(data, rest[0]...), rest[1:]
		}
		b.err = s.Send(append(data, Netfilter(0, unix.NFNL_MSG_BATCH_END, 0, 0, unix.NFNL_SUBSYS_NFTABLES)...))
	}
	return b.err
}

// A Chain describes a base chain.
type Chain struct {
	Table, Name string
	Hook        uint32
	Drops       bool // by its policy
	HasRules    bool
}

// BaseChains lists the base chains for IP in every table.
func BaseChains(s Netlink) (chains []Chain, err error) {
	request := Netfilter(unix.NFNL_SUBSYS_NFTABLES, unix.NFT_MSG_GETCHAIN, unix.NLM_F_DUMP, unix.NFPROTO_UNSPEC, 0)
	for err = ErrInterrupted; errors.Is(err, ErrInterrupted); {
		chains = nil
		err = s.Dump(request, func(body []byte) {
			family := body[0]
			if chain, isBase := parseChain(body[nl.SizeofNfgenmsg:]); isBase &&
				(family == unix.NFPROTO_INET || family == unix.NFPROTO_IPV4 || family == unix.NFPROTO_IPV6) {
				chains = append(chains, chain)
			}
		})
	}
	return chains, err
}

func parseChain(attrs []byte) (chain Chain, isBase bool) {
	for kind, value := range Attrs(attrs) {
		switch kind {
		case unix.NFTA_CHAIN_TABLE:
			chain.Table = unix.ByteSliceToString(value)
		case unix.NFTA_CHAIN_NAME:
			chain.Name = unix.ByteSliceToString(value)
		case unix.NFTA_CHAIN_POLICY:
			chain.Drops = binary.BigEndian.Uint32(value) == uint32(expr.VerdictDrop)
		case unix.NFTA_CHAIN_USE:
			chain.HasRules = binary.BigEndian.Uint32(value) > 0
		case unix.NFTA_CHAIN_HOOK:
			for kind, value := range Attrs(value) {
				if kind == unix.NFTA_HOOK_HOOKNUM {
					chain.Hook, isBase = binary.BigEndian.Uint32(value), true
				}
			}
		}
	}
	return chain, isBase
}
