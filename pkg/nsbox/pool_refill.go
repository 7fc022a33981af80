package nsbox

import (
	"runtime"
	"sync"
	"time"
)

// keepFilled makes the sandboxes that are wanted, and at the pool's end destroys
// those that are ready.
func (p *Pool) keepFilled() {
	var makers sync.WaitGroup
	for range min(cap(p.ready), runtime.GOMAXPROCS(0)) {
		makers.Go(p.refill)
	}
	makers.Wait()
	for {
		select {
		case box := <-p.ready:
			p.work.Go(func() { _ = box.destroy() })
		default:
			return
		}
	}
}

func (p *Pool) refill() {
	const firstPause, longestPause = 10 * time.Millisecond, 5 * time.Second
	pause := firstPause
	for {
		select {
		case <-p.wanted:
		case <-p.lifetime.Done():
			return
		}
		box, err := p.prepareAhead(p.lifetime)
		if err == nil {
			p.ready <- box
			pause = firstPause
			continue
		}
		// Meanwhile Get starts cold, and so reports the cause.
		p.wanted <- struct{}{}
		select {
		case <-time.After(pause):
			pause = min(2*pause, longestPause)
		case <-p.lifetime.Done():
			return
		}
	}
}
