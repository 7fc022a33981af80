// Package bpftest runs seccomp filters in an interpreter, for tests.
package bpftest

import (
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/bpf"
)

// A Machine returns a filter's verdict on one system call.
type Machine func(arch, number uint32, args ...uint64) uint32

// New loads a little-endian array of struct sock_filter.
func New(t testing.TB, filter []byte) Machine {
	t.Helper()
	raw := make([]bpf.RawInstruction, len(filter)/binary.Size(bpf.RawInstruction{}))
	_, err := binary.Decode(filter, binary.LittleEndian, raw)
	require.NoError(t, err)
	program, _ := bpf.Disassemble(raw)
	vm, err := bpf.NewVM(program)
	require.NoError(t, err)

	return func(arch, number uint32, args ...uint64) uint32 {
		// The interpreter loads each word of struct seccomp_data as big-endian.
		var data [64]byte
		binary.BigEndian.PutUint32(data[0:], number)
		binary.BigEndian.PutUint32(data[4:], arch)
		for i, arg := range args {
			binary.BigEndian.PutUint32(data[16+8*i:], uint32(arg))
			binary.BigEndian.PutUint32(data[20+8*i:], uint32(arg>>32))
		}
		verdict, err := vm.Run(data[:])
		if err != nil {
			t.Fatal(err)
		}
		return uint32(verdict)
	}
}
