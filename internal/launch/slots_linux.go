package launch

import (
	"sync"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/reexec"
)

// A child copies its parent's descriptors up to the highest that it needs, and
// then closes them one by one. Beside a thousand sandboxes that takes longer than
// all the rest of a start, so an owner of many keeps some low numbers for passing.
var slots struct {
	sync.Mutex
	inits int

	// filler holds the numbers in free. It is 0 while none is kept.
	filler int
	free   []int
	lent   int
}

const manyInits, slotCount = 32, 24

// countInits notes that inits have come or gone.
func countInits(change int) {
	slots.Lock()
	defer slots.Unlock()
	slots.inits += change
	switch {
	case slots.filler == 0 && slots.inits == manyInits && change > 0:
		filler, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
		for err == nil && len(slots.free) < slotCount {
			var slot int
			if slot, err = unix.FcntlInt(uintptr(filler), unix.F_DUPFD_CLOEXEC, 0); err == nil {
				slots.free = append(slots.free, slot)
			}
		}
		slots.filler = max(filler, 0)
	case slots.filler != 0 && slots.inits < manyInits && slots.lent == 0:
		reexec.CloseAll(append(slots.free, slots.filler)...)
		slots.filler, slots.free = 0, nil
	}
}

// lower returns a low number for fd if one is free, and what gives that back.
func lower(fd int) (low int, giveBack func()) {
	slots.Lock()
	defer slots.Unlock()
	last := len(slots.free) - 1
	if last < 0 || unix.Dup3(fd, slots.free[last], unix.O_CLOEXEC) != nil {
		return fd, func() {}
	}
	low, slots.free = slots.free[last], slots.free[:last]
	slots.lent++
	return low, func() {
		slots.Lock()
		defer slots.Unlock()
		if slots.lent--; unix.Dup3(slots.filler, low, unix.O_CLOEXEC) == nil {
			slots.free = append(slots.free, low)
		} else {
			reexec.CloseAll(low)
		}
	}
}
