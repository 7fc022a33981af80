//go:build linux

package server

import (
	"context"
	"sync"
	"time"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// A connection is the server's lasting way into a sandbox. It is passive, so the
// sandbox can still expire. Use is reported by a lease, which is an active
// connection, and which requests do not wait for while expiry is far off.
type connection struct {
	mu     sync.Mutex
	box    *nsbox.Sandbox
	closed bool
	users  int
	leased bool

	// safeUntil is well before the sandbox can expire.
	safeUntil time.Time

	work sync.WaitGroup
}

// use returns the running sandbox, which cannot expire until release.
func (c *connection) use(ctx context.Context, d *nsbox.Detached) (_ *nsbox.Sandbox, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil, nsbox.ErrClosed
	}
	if c.box == nil {
		if c.box, err = d.ConnectPassive(ctx); err != nil {
			return nil, err
		}
	}
	if idle := time.Duration(d.Recorded().Limits.IdleTimeout); idle > 0 && !c.leased {
		var lease *nsbox.Sandbox
		if time.Now().After(c.safeUntil) {
			if lease, err = d.Connect(ctx); err != nil {
				return nil, err
			}
		}
		c.leased = true
		c.work.Go(func() { c.holdLease(d, lease, idle) })
	}
	c.users++
	c.work.Add(1)
	return c.box, nil
}

func (c *connection) release() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.users--
	c.work.Done()
}

// holdLease takes a lease if it has none, and keeps it until nobody uses the sandbox.
func (c *connection) holdLease(d *nsbox.Detached, lease *nsbox.Sandbox, idle time.Duration) {
	const patience = 5 * time.Second
	pause := min(idle/8, 50*time.Millisecond)
	for done := false; !done; {
		time.Sleep(pause)
		if lease == nil {
			ctx, cancel := context.WithTimeout(context.Background(), patience)
			lease, _ = d.Connect(ctx)
			cancel()
		}
		c.mu.Lock()
		if done = c.users == 0; done {
			if c.leased = false; lease != nil {
				c.safeUntil = time.Now().Add(idle / 2)
			}
		}
		c.mu.Unlock()
	}
	if lease != nil {
		_ = lease.Close()
	}
}

// close waits for the last user.
func (c *connection) close() {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	c.work.Wait()
	if c.box != nil {
		_ = c.box.Close()
	}
}

// connected gives a handler the call's running sandbox.
func connected[In, Out any](handle func(*call, *nsbox.Sandbox, In) (Out, error)) func(*call, In) (Out, error) {
	return func(c *call, in In) (out Out, err error) {
		box, err := c.sandbox.connection.use(c.ctx, c.sandbox.Detached)
		if err != nil {
			return out, err
		}
		defer c.sandbox.connection.release()
		return handle(c, box, in)
	}
}
