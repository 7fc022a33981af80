//go:build linux && cgo && libseccomp

package main

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"

	"golang.org/x/sys/unix"
)

// libseccomp tests each call's number in turn, and the kernel takes time in
// proportion to load the result, on every start. The code here rewrites its
// output as a binary search over runs of numbers that share a verdict.

const (
	opLoad   = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
	opAnd    = unix.BPF_ALU | unix.BPF_AND | unix.BPF_K
	opJump   = unix.BPF_JMP | unix.BPF_JA
	opIfEq   = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
	opIfGt   = unix.BPF_JMP | unix.BPF_JGT | unix.BPF_K
	opIfGe   = unix.BPF_JMP | unix.BPF_JGE | unix.BPF_K
	opReturn = unix.BPF_RET | unix.BPF_K

	// Offsets in struct seccomp_data.
	offsetNumber = 0
	offsetArch   = 4
)

// A node is an instruction that points to its successors. Only a conditional
// jump has an otherwise.
type node struct {
	op              uint16
	k               uint32
	next, otherwise *node
}

// A graph holds one copy of each node, so that equal code is shared.
type graph map[node]*node

func (g graph) add(n node) *node {
	if g[n] == nil {
		g[n] = &n
	}
	return g[n]
}

// parse returns the first node of a program.
func (g graph) parse(program []unix.SockFilter) (*node, error) {
	nodes := make([]*node, len(program))
	for pc, ins := range slices.Backward(program) {
		n := node{op: ins.Code, k: ins.K}
		switch ins.Code {
		case opReturn:
		case opLoad, opAnd:
			n.next = nodes[pc+1]
		case opIfEq, opIfGt, opIfGe:
			n.next, n.otherwise = nodes[pc+1+int(ins.Jt)], nodes[pc+1+int(ins.Jf)]
		case opJump:
			nodes[pc] = nodes[pc+1+int(ins.K)]
			continue
		default:
			return nil, fmt.Errorf("unexpected opcode %#x", ins.Code)
		}
		nodes[pc] = g.add(n)
		if test := n.testsNoBits(); test != nil {
			nodes[pc] = test.next
		}
	}
	return nodes[0], nil
}

// testsNoBits finds libseccomp's comparison of an argument's upper half under an
// empty mask, which always holds.
func (n *node) testsNoBits() *node {
	if n.op != opLoad || n.next.op != opAnd || n.next.k != 0 {
		return nil
	}
	if test := n.next.next; test.op == opIfEq && test.k == 0 && test.next.op != opIfEq && test.next.op != opAnd {
		return test
	}
	return nil
}

// follow runs a program for as long as it depends on nothing but arch and number.
func (n *node) follow(arch, number uint32) *node {
	var a uint32
	for {
		switch {
		case n.op == opLoad && n.k == offsetArch:
			a, n = arch, n.next
		case n.op == opLoad && n.k == offsetNumber:
			a, n = number, n.next
		case n.op == opIfEq && a == n.k, n.op == opIfGt && a > n.k, n.op == opIfGe && a >= n.k:
			n = n.next
		case n.otherwise != nil:
			n = n.otherwise
		default:
			return n
		}
	}
}

// A run gives the code for the calls from first up to the next run.
type run struct {
	first uint32
	code  *node
}

// compact returns one short program that acts as the two would if stacked.
func compact(arch uint32, allowlistProgram, guardsProgram []unix.SockFilter) ([]unix.SockFilter, error) {
	g := graph{}
	allowlist, err1 := g.parse(allowlistProgram)
	guards, err2 := g.parse(guardsProgram)
	if err := errors.Join(err1, err2); err != nil {
		return nil, err
	}

	// A verdict can only change at a number that some instruction mentions.
	edges := map[uint32]bool{0: true}
	for n := range g {
		edges[n.k], edges[n.k+1] = true, true
	}
	pass := g.add(node{op: opReturn, k: unix.SECCOMP_RET_ALLOW})
	var runs []run
	for _, number := range slices.Sorted(maps.Keys(edges)) {
		code, guard := allowlist.follow(arch, number), guards.follow(arch, number)
		if code == pass {
			code = guard
		} else if code.op != opReturn && guard != pass {
			return nil, fmt.Errorf("call %d has conditions in both the allowlist and the guards", number)
		}
		if len(runs) == 0 || runs[len(runs)-1].code != code {
			runs = append(runs, run{number, code})
		}
	}

	dispatch := g.add(node{op: opLoad, k: offsetNumber, next: g.search(runs)})
	checkArch := g.add(node{op: opIfEq, k: arch, next: dispatch, otherwise: allowlist.follow(0, 0)})
	return assemble(g.add(node{op: opLoad, k: offsetArch, next: checkArch}))
}

func (g graph) search(runs []run) *node {
	if len(runs) == 1 {
		return runs[0].code
	}
	low, high := runs[:len(runs)/2], runs[len(runs)/2:]
	return g.add(node{op: opIfGe, k: high[0].first, next: g.search(high), otherwise: g.search(low)})
}

// assemble lays the nodes out from the end, since BPF jumps only forwards.
func assemble(start *node) ([]unix.SockFilter, error) {
	var reversed []unix.SockFilter
	var err error
	position := map[*node]int{}
	distance := func(n *node) int { return len(reversed) - 1 - position[n] }

	var place func(n *node)
	place = func(n *node) {
		if _, placed := position[n]; placed || n == nil {
			return
		}
		place(n.otherwise)
		place(n.next)
		ins := unix.SockFilter{Code: n.op, K: n.k}
		if n.otherwise != nil {
			if max(distance(n.next), distance(n.otherwise)) > math.MaxUint8 {
				err = errors.New("the filter has outgrown BPF's conditional jumps")
			}
			ins.Jt, ins.Jf = uint8(distance(n.next)), uint8(distance(n.otherwise))
		} else if n.next != nil && distance(n.next) > 0 {
			reversed = append(reversed, unix.SockFilter{Code: opJump, K: uint32(distance(n.next))})
		}
		position[n] = len(reversed)
		reversed = append(reversed, ins)
	}
	place(start)
	slices.Reverse(reversed)
	return reversed, err
}
