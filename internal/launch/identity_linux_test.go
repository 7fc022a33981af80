package launch

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestSpareIDIsNeverRootOrAnAccount(t *testing.T) {
	assert.Equal(t, 0x7000_0000+42, spareID([]idRange{{0, 0, 1<<32 - 1}}, 42))
	for _, pid := range []int{1, 32765, 32766, 1 << 22} {
		id := spareID([]idRange{{0, 1000, 1}, {1, 100000, 65535}}, pid)
		assert.True(t, 32768 <= id && id < 65534, id)
	}
	assert.Zero(t, spareID([]idRange{{0, 0, 1}}, 42))
}

func TestSwapMapLeavesOtherIDsAsTheyAre(t *testing.T) {
	assert.Equal(t, "0 70 1\n70 0 1\n1 1 69\n71 71 29\n", swapMap([]idRange{{0, 0, 100}}, 70, 0))
	assert.Equal(t, "5 5 1\n0 0 5\n6 6 4\n", swapMap([]idRange{{0, 0, 10}}, 5, 5))
}
