package firewall

import (
	"errors"
	"maps"
	"net/netip"
	"sync"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/netfilter/internal/kernel"
	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

// MaxLearned bounds the entries that names contribute at one time.
const MaxLearned = 65536

// A Firewall is a program in force.
type Firewall struct {
	*Program

	mu      sync.Mutex
	socket  kernel.Netlink
	closed  bool
	own     map[key]bool
	learned map[key]time.Time // when each expires; zero for never
	expiry  *time.Timer
	due     time.Time
}

// A Ruleset is a program that is ready to load into one sandbox.
type Ruleset struct {
	*Program
	batch kernel.Batch
	own   map[key]bool
}

// Encode fits the program to a host and to a sandbox with the given addresses.
// It may have maxFlows through a veth, or has no veth if that is 0. The program
// serves no other afterwards.
func (p *Program) Encode(host policy.Host, addrs []netip.Addr, maxFlows int) *Ruleset {
	for _, prefix := range host.Own {
		p.shapes.declare(entry{role: hostsOwn, prefix: prefix})
	}
	own := p.hostKeys(host.Own)
	c := compiler{Program: p, host: host, own: addrs, maxFlows: maxFlows}
	c.AddTable()
	c.AddSet(fixedSet, len(key{}), max(len(p.keys), 1))
	c.AddElements(fixedSet, p.keys)
	c.AddSet(changingSet, len(key{}), 0)
	c.AddElements(changingSet, without(own, map[key]bool(nil)))
	p.keys = nil
	c.chains()
	return &Ruleset{p, c.Batch, own}
}

// Load puts the rules in force in the namespace of socket, which it takes over.
func (r *Ruleset) Load(socket kernel.Netlink) (*Firewall, error) {
	if err := r.batch.Commit(socket); err != nil {
		socket.Close()
		return nil, err
	}
	return &Firewall{Program: r.Program, socket: socket, own: r.own, learned: map[key]time.Time{}}, nil
}

func (p *Program) hostKeys(prefixes []netip.Prefix) map[key]bool {
	keys := map[key]bool{}
	for _, prefix := range prefixes {
		if k, ok := p.shapes.key(entry{role: hostsOwn, prefix: prefix}); ok {
			keys[k] = true
		}
	}
	return keys
}

// SetHostAddrs replaces the host's own addresses.
func (f *Firewall) SetHostAddrs(prefixes []netip.Prefix) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	own := f.hostKeys(prefixes)
	var batch kernel.Batch
	batch.AddElements(changingSet, without(own, f.own))
	batch.DeleteElements(changingSet, without(f.own, own))
	err := f.commit(&batch)
	if err == nil {
		f.own = own
	}
	return err
}

// without lists the keys of a that b lacks.
func without[A, B any](a map[key]A, b map[key]B) (keys [][]byte) {
	for k := range a {
		if _, ok := b[k]; !ok {
			keys = append(keys, k[:])
		}
	}
	return keys
}

func (f *Firewall) commit(batch *kernel.Batch) error {
	if f.closed {
		return errors.New("the sandbox's network is closed")
	}
	return batch.Commit(f.socket)
}

// Learn applies the rules for names to the addresses that they resolved to.
// What it allows lapses after lifetime; what it blocks stays blocked.
func (f *Firewall) Learn(names []string, addrs []netip.Addr, lifetime time.Duration) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	until := time.Now().Add(lifetime)
	entries := map[key]time.Time{}
	for _, addr := range addrs {
		prefix := single(policy.Canonical(addr))
		for _, service := range f.policy.Block.ForNames(names...) {
			k, _ := f.shapes.key(entry{blockedByName, prefix, service})
			entries[k] = time.Time{}
		}
		for _, service := range f.policy.Allow.ForNames(names...) {
			if k, _ := f.shapes.key(entry{allowedByName, prefix, service}); until.After(f.learned[k]) {
				entries[k] = until
			}
		}
	}
	fresh := without(entries, f.learned)
	if len(f.learned)+len(fresh) > MaxLearned {
		return errors.New("too many addresses are open by name")
	}
	var batch kernel.Batch
	batch.AddElements(changingSet, fresh)
	if err := f.commit(&batch); err != nil {
		return err
	}
	maps.Copy(f.learned, entries)
	if len(fresh) > 0 {
		f.expireBy(until)
	}
	return nil
}

// The owner expires entries, since kernels before 6.12 cannot extend a timeout.
func (f *Firewall) expireBy(when time.Time) {
	if f.expiry == nil || when.Before(f.due) {
		f.stopExpiry()
		f.due, f.expiry = when, time.AfterFunc(time.Until(when), f.expire)
	}
}

func (f *Firewall) stopExpiry() {
	if f.expiry != nil {
		f.expiry.Stop()
		f.expiry = nil
	}
}

func (f *Firewall) expire() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stopExpiry()
	if f.closed {
		return
	}
	now := time.Now()
	var lapsed [][]byte
	for k, until := range f.learned {
		switch {
		case until.IsZero():
		case until.After(now):
			f.expireBy(now.Add(max(until.Sub(now), time.Second)))
		default:
			lapsed = append(lapsed, k[:])
			delete(f.learned, k)
		}
	}
	var batch kernel.Batch
	batch.DeleteElements(changingSet, lapsed)
	if f.commit(&batch) != nil {
		_ = f.seal() // an address that should have closed is worse than no network
	}
}

// Seal refuses everything that would leave the sandbox from now on, on open
// connections too.
func (f *Firewall) Seal() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.seal()
}

func (f *Firewall) seal() error {
	var batch kernel.Batch
	batch.AddChain("seal", &kernel.Hook{Type: "filter", Number: unix.NF_INET_LOCAL_OUT, Priority: -1, Policy: expr.VerdictDrop})
	batch.AddRule("seal", jump("inside"))
	batch.AddRule("seal", refuse())
	return f.commit(&batch)
}

// Close lets go of the rules, which stay in force until their namespace ends.
func (f *Firewall) Close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stopExpiry()
	f.closed = true
	f.socket.Close()
}
