package uplink

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/netfilter/internal/kernel"
)

// runDir holds what all of a host's veth sandboxes share, whatever their state
// directories. It lasts as long as the kernel's settings do.
const runDir = "/run/nsbox"

const recordVersion = "nsbox-veth-v1"

// The locks of one network namespace, as offsets into the lock file.
const (
	lockUsers  = iota // shared by every lease
	lockChange        // held while the table or the record changes
	lockCount
)

// A lease is a share in the host's table, and in forwarding if nsbox turned it
// on. The last to be released undoes both.
type lease struct {
	socket  kernel.Netlink
	locks   *os.File
	cookie  uint64 // names the network namespace
	watcher *kernel.Reader
}

func openLease() (*lease, error) {
	socket, err := kernel.Open(unix.NETLINK_NETFILTER)
	if err != nil {
		return nil, err
	}
	l := &lease{socket: socket}
	if l.cookie, err = namespaceCookie(); err == nil {
		err = os.MkdirAll(runDir, 0o700)
	}
	if err == nil {
		l.locks, err = os.OpenFile(runDir+"/veth.lock", os.O_RDWR|os.O_CREATE, 0o600)
	}
	if err != nil {
		socket.Close()
		return nil, err
	}
	return l, nil
}

func namespaceCookie() (uint64, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	cookie, err := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	return cookie, errors.Join(err, unix.Close(fd))
}

func (l *lease) lock(command int, kind int16, which int64) error {
	for {
		err := unix.FcntlFlock(l.locks.Fd(), command, &unix.Flock_t{Type: kind, Start: int64(l.cookie)*lockCount + which, Len: 1})
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func (l *lease) changing(change func() error) error {
	if err := l.lock(unix.F_OFD_SETLKW, unix.F_WRLCK, lockChange); err != nil {
		return err
	}
	return errors.Join(change(), l.lock(unix.F_OFD_SETLK, unix.F_UNLCK, lockChange))
}

func takeLease(s *Survey) (*lease, error) {
	l, err := openLease()
	if err != nil {
		return nil, err
	}
	err = l.changing(func() error {
		return errors.Join(l.lock(unix.F_OFD_SETLK, unix.F_RDLCK, lockUsers), l.forward(s))
	})
	if err == nil {
		// A reloaded firewall takes the table with it. Should putting it back
		// fail, sandboxes lose their way out; their policy is not in it.
		l.watcher, err = kernel.Watch(unix.NETLINK_NETFILTER, 1<<(unix.NFNLGRP_NFTABLES-1), func() {
			_ = l.changing(func() error {
				guarded, err := l.recorded()
				return errors.Join(err, l.ensureTable(guarded))
			})
		})
	}
	if err != nil {
		l.release()
		return nil, fmt.Errorf("set up the host's NAT: %w", err)
	}
	return l, nil
}

// forward makes the host forward for sandboxes. Where it forwards nothing yet,
// each link is recorded and guarded before its own setting is turned on.
func (l *lease) forward(s *Survey) error {
	guarded, err := l.recorded()
	if err != nil {
		return err
	}
	off, err := notForwarding(s.links)
	if err != nil {
		return err
	}
	if off != nil || guarded == nil {
		guarded = slices.Compact(slices.Sorted(slices.Values(append(guarded, off...))))
		draft := recordPath(l.cookie) + ".new"
		if err := os.WriteFile(draft, []byte(recordVersion+"\n"+strings.Join(guarded, "\n")+"\n"), 0o600); err != nil {
			return err
		}
		if err := os.Rename(draft, recordPath(l.cookie)); err != nil {
			return err
		}
	}
	err = l.ensureTable(guarded)
	for _, name := range off {
		if err == nil {
			err = setForwarding(name, true)
		}
	}
	return err
}

func notForwarding(indexes []int) (names []string, err error) {
	if all, err := setting("ipv4/ip_forward"); all || err != nil {
		return nil, err
	}
	links, err := net.Interfaces()
	for _, link := range links {
		if slices.Contains(indexes, link.Index) {
			on, readErr := setting(forwardingOf(link.Name))
			if err = errors.Join(err, readErr); !on {
				names = append(names, link.Name)
			}
		}
	}
	return names, err
}

// recordPath names a file that exists while there may be something to undo.
func recordPath(cookie uint64) string { return fmt.Sprintf("%s/veth-%d", runDir, cookie) }

// recorded lists the links on which nsbox turned forwarding on. It is nil only
// if there is no record.
func (l *lease) recorded() ([]string, error) {
	data, err := os.ReadFile(recordPath(l.cookie))
	switch words := strings.Fields(string(data)); {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	case len(words) == 0 || words[0] != recordVersion:
		return nil, fmt.Errorf("%s is from another version of nsbox", recordPath(l.cookie))
	default:
		return words[1:], nil
	}
}

func (l *lease) ensureTable(guarded []string) error {
	chains, err := kernel.BaseChains(l.socket)
	if err != nil {
		return err
	}
	var batch kernel.Batch
	ensure := func(name string, hook kernel.Hook, rule ...kernel.Exprs) {
		if !slices.ContainsFunc(chains, func(c kernel.Chain) bool { return c.Table == kernel.Table && c.Name == name && c.HasRules }) {
			hook.Policy = expr.VerdictAccept
			batch.AddTable()
			batch.AddChain(name, &hook)
			batch.AddRule(name, rule...)
		}
	}
	const prioritySourceNAT = 100
	ensure("masquerade", kernel.Hook{Type: "nat", Number: unix.NF_INET_POST_ROUTING, Priority: prioritySourceNAT},
		kernel.Meta(expr.MetaKeyIIFNAME, []byte(linkPrefix)...), kernel.Exprs{&expr.Masq{}})
	for _, name := range guarded {
		ensure("guard-"+name, kernel.Hook{Type: "filter", Number: unix.NF_INET_FORWARD},
			kernel.Meta(expr.MetaKeyNFPROTO, unix.NFPROTO_IPV4), kernel.Meta(expr.MetaKeyIIFNAME, []byte(name+"\x00")...),
			kernel.Not(kernel.Meta(expr.MetaKeyOIFNAME, []byte(linkPrefix)...)), kernel.Verdict(expr.VerdictDrop))
	}
	return batch.Commit(l.socket)
}

// release leaves what it cannot undo to the next sweep.
func (l *lease) release() {
	if l.watcher != nil {
		l.watcher.CloseInBackground()
	}
	_ = l.changing(func() error {
		last := l.lock(unix.F_OFD_SETLK, unix.F_WRLCK, lockUsers) == nil
		if err := l.lock(unix.F_OFD_SETLK, unix.F_UNLCK, lockUsers); err != nil || !last {
			return err
		}
		return l.undo()
	})
	_ = l.locks.Close()
	l.socket.CloseInBackground()
}

func (l *lease) undo() error {
	names, err := l.recorded()
	if err != nil {
		return err
	}
	for _, name := range names {
		// If someone has since turned on all forwarding, it is theirs.
		all, err := setting("ipv4/ip_forward")
		if err == nil && !all {
			err = setForwarding(name, false)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err // the guard must stay
		}
	}
	var batch kernel.Batch
	batch.AddTable() // so that deleting it cannot fail
	batch.DeleteTable()
	if err := batch.Commit(l.socket); err != nil {
		return err
	}
	return os.Remove(recordPath(l.cookie))
}

// Sweep undoes the host's set-up if its last user was killed.
func Sweep() {
	if cookie, err := namespaceCookie(); err != nil || unix.Access(recordPath(cookie), unix.W_OK) != nil {
		return
	}
	if l, err := openLease(); err == nil {
		l.release()
	}
}
