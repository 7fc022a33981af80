//go:build linux && cgo && libseccomp

package main

import (
	"encoding/binary"
	"go/ast"
	"go/constant"
	"go/parser"
	"go/token"
	"go/types"
	"math/rand/v2"
	"runtime"
	"strings"
	"testing"
	"time"

	libseccomp "github.com/seccomp/libseccomp-golang"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/seccomp"
	"github.com/nsbox/nsbox/pkg/seccomp/internal/bpftest"
)

func encode(program []unix.SockFilter) []byte {
	raw, _ := binary.Append(nil, binary.LittleEndian, program)
	return raw
}

// embedded reads the generated constants of every architecture.
func embedded(t *testing.T) func(name string) []byte {
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, "../../filters_generated.go", nil, 0)
	require.NoError(t, err)
	pkg, err := new(types.Config).Check("seccomp", files, []*ast.File{file}, nil)
	require.NoError(t, err)
	return func(name string) []byte {
		return []byte(constant.StringVal(pkg.Scope().Lookup(name).(*types.Const).Val()))
	}
}

// Versions of libseccomp lay code out differently, so this compares verdicts and
// not bytes. The reference is libseccomp's own output, which checks compact too.
func TestEmbeddedFiltersAreCurrent(t *testing.T) {
	lookup := embedded(t)
	for _, arch := range architectures {
		for _, p := range policies(arch.goarch) {
			t.Run(p.name+arch.suffix, func(t *testing.T) {
				first, second, err := p.compile(arch)
				require.NoError(t, err)
				allowlist, guards := bpftest.New(t, encode(first)), bpftest.New(t, encode(second))
				filter := bpftest.New(t, lookup(p.name+arch.suffix))
				check := func(audit, number uint32, args ...uint64) {
					want := allowlist(audit, number, args...)
					if want == unix.SECCOMP_RET_ALLOW {
						want = guards(audit, number, args...)
					}
					if got := filter(audit, number, args...); got != want {
						t.Fatalf("call %d%#x: got %#x, want %#x; run go generate ./pkg/seccomp", number, args, got, want)
					}
				}
				for number := range uint32(600) {
					check(arch.audit, number)
					check(arch.audit, number|1<<30)
					check(arch.audit, ^number)
					check(unix.AUDIT_ARCH_I386, number)
				}
				forEachConditionalCall(p, arch, func(number uint32, values []uint64) {
					random := rand.New(rand.NewPCG(1, uint64(number)))
					pick := func() uint64 { return values[random.IntN(len(values))] }
					for range 3000 {
						check(arch.audit, number, pick(), pick(), pick(), pick())
					}
				})
			})
		}
	}
}

// forEachConditionalCall gives each call that has conditions, and argument
// values at and around theirs.
func forEachConditionalCall(p policy, arch architecture, do func(uint32, []uint64)) {
	archToken, _ := libseccomp.GetArchFromString(arch.goarch)
	values := map[uint32][]uint64{}
	for _, rule := range append(p.allowlist, p.guards...) {
		for _, name := range rule.Names {
			number, _ := libseccomp.GetSyscallFromNameByArch(name, archToken)
			for _, arg := range rule.Args {
				for _, v := range []uint64{arg.Value, arg.ValueTwo} {
					values[uint32(number)] = append(values[uint32(number)], v, v, v-1, v+1, v|1<<32)
				}
			}
		}
	}
	for number, list := range values {
		do(number, list)
	}
}

// A misspelt name in an allowlist would be skipped without a word.
func TestEveryListedCallExists(t *testing.T) {
	for _, name := range strings.Fields(allowed + privileged) {
		number, err := libseccomp.GetSyscallFromNameByArch(name, libseccomp.ArchAMD64)
		assert.True(t, err == nil && number >= 0, name)
	}
}

func BenchmarkLoad(b *testing.B) {
	for _, arch := range architectures {
		if arch.goarch != runtime.GOARCH {
			continue
		}
		tree, _, err := policies(arch.goarch)[0].compile(arch)
		require.NoError(b, err)
		for name, filter := range map[string]seccomp.Filter{"allowlist from libseccomp": encode(tree), "embedded": seccomp.Builtin(true)} {
			b.Run(name, func(b *testing.B) {
				var total time.Duration
				for b.Loop() {
					loaded := make(chan error)
					go func() {
						runtime.LockOSThread() // the thread ends with the goroutine
						start := time.Now()
						err := filter.Load()
						total += time.Since(start)
						loaded <- err
					}()
					require.NoError(b, <-loaded)
				}
				b.ReportMetric(float64(total)/float64(b.N), "ns/op")
				b.ReportMetric(float64(len(filter)/unix.SizeofSockFilter), "instructions")
			})
		}
	}
}
