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

// replaceSoon orders a sandbox in place of one that was taken. Making it would
// compete with a short run, so while enough are left that waits a moment, or
// until now is called.
func (p *Pool) replaceSoon() (now func()) {
	const headStart = 10 * time.Millisecond
	order := func() { p.wanted <- struct{}{} }
	if len(p.ready) < (cap(p.ready)+1)/2 {
		order()
		return func() {}
	}
	timer := time.AfterFunc(headStart, order)
	return func() {
		if timer.Stop() {
			order()
		}
	}
}
