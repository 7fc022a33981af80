//go:build linux

package server

import (
	"context"
	"sync/atomic"
	"time"
)

// A gate bounds the requests at work, and those that wait for their turn. It
// comes before a body is read, so a waiting request holds next to no memory.
type gate struct {
	slots    chan struct{}
	waiting  atomic.Int64
	maxQueue int64
	patience time.Duration
}

func newGate(active, queue int, patience time.Duration) *gate {
	return &gate{slots: make(chan struct{}, active), maxQueue: int64(queue), patience: patience}
}

// enter takes a slot, for leave to give back.
func (g *gate) enter(ctx context.Context) error {
	select {
	case g.slots <- struct{}{}:
		return nil
	default:
	}
	defer g.waiting.Add(-1)
	if g.waiting.Add(1) > g.maxQueue {
		return busy("%d requests are at work, and the queue is full", cap(g.slots))
	}
	timer := time.NewTimer(g.patience)
	defer timer.Stop()
	select {
	case g.slots <- struct{}{}:
		return nil
	case <-timer.C:
		return busy("the request waited %s for its turn", g.patience)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (g *gate) leave() { <-g.slots }
