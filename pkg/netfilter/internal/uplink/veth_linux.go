package uplink

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"strconv"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/netfilter/internal/kernel"
	"github.com/nsbox/nsbox/pkg/netfilter/policy"
)

// linkPrefix starts the names of the host's ends. The rest is the address's
// place in the pool, so the kernel's refusal of a second link with one name is
// what keeps addresses unique, across processes and after a crash.
const linkPrefix = "nsbox"

const minMTU6 = 1280

// A Veth is the host's side of one sandbox's link. The link itself ends with
// the sandbox's namespace; deleting it would make the caller wait for the kernel.
type Veth struct {
	// Addrs are the sandbox's. IPv6 is relayed unless the host forwards it:
	// turning that on would change how every one of its links behaves.
	Addrs []Address

	link    netlink.Link
	handle  *netlink.Handle
	lease   *lease
	sockets []socketList
}

// NewVeth links the host to the network namespace of the process pid.
func NewVeth(s *Survey, pid int) (*Veth, error) {
	v := new(Veth)
	if err := v.open(s, pid); err != nil {
		v.Close()
		return nil, err
	}
	return v, nil
}

func (v *Veth) open(s *Survey, pid int) (err error) {
	if !s.Pool.IsValid() {
		return fmt.Errorf("the host has routes into each of the ranges %v", pools())
	}
	if v.handle, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
		return err
	}
	ns, err := netns.GetFromPid(pid)
	if err != nil {
		return err
	}
	defer ns.Close()
	if v.lease, err = takeLease(s); err != nil {
		return err
	}
	mtu := s.mtu(v.handle)
	place, err := v.addLink(ns, mtu)
	if err != nil {
		return fmt.Errorf("add a veth link: %w", err)
	}
	if v.sockets, err = openSocketLists(pid); err != nil {
		return err
	}
	inside := v.link.Attrs().ParentIndex
	v.Addrs = Relayed(s.IPv6)
	v.Addrs[0] = Address{offset(s.Pool.Addr(), place), inside}
	if s.IPv6 && mtu >= minMTU6 && enabled("ipv6/conf/all/forwarding") && !enabled("ipv6/conf/default/disable_ipv6") {
		v.Addrs[1] = Address{offset(policy.SandboxRange6().Addr(), poolSize+place), inside}
	}
	return v.raise()
}

func offset(base netip.Addr, n int) netip.Addr {
	raw := base.AsSlice()
	low := raw[len(raw)-2:]
	binary.BigEndian.PutUint16(low, binary.BigEndian.Uint16(low)+uint16(n))
	addr, _ := netip.AddrFromSlice(raw)
	return addr
}

func (v *Veth) addLink(ns netns.NsHandle, mtu int) (place int, err error) {
	for range 1000 {
		place = 1 + rand.IntN(poolSize-2)
		hardware := net.HardwareAddr{2, 'n', 's', 'b', byte(place >> 8), byte(place)}
		// Without the counts, the kernel makes a queue for each CPU and then waits to drop them.
		attrs := netlink.LinkAttrs{
			Name: linkPrefix + strconv.Itoa(place), MTU: mtu, HardwareAddr: hardware, TxQLen: -1, NumTxQueues: 1, NumRxQueues: 1,
		}
		err = v.handle.LinkAdd(&netlink.Veth{
			LinkAttrs: attrs, PeerName: "eth0", PeerHardwareAddr: hardware, PeerNamespace: netlink.NsFd(ns), PeerTxQLen: -1,
		})
		if err == nil {
			v.link, err = v.handle.LinkByName(attrs.Name)
		}
		if !errors.Is(err, unix.EEXIST) {
			break
		}
	}
	return place, err
}

// raise brings up the host's end, which has no address of its own.
func (v *Veth) raise() error {
	_ = v.handle.LinkSetIP6AddrGenMode(v.link, nl.IN6_ADDR_GEN_MODE_NONE) // fails without IPv6, where it is moot
	errs := []error{v.handle.LinkSetARPOff(v.link), v.handle.LinkSetUp(v.link), setForwarding(v.link.Attrs().Name, true)}
	for _, a := range v.Addrs {
		if a.Link != kernel.LoopbackIndex {
			errs = append(errs, v.handle.RouteAdd(&netlink.Route{
				LinkIndex: v.link.Attrs().Index, Protocol: routeProtocol, Scope: netlink.SCOPE_LINK,
				Dst: &net.IPNet{IP: a.AsSlice(), Mask: net.CIDRMask(a.BitLen(), a.BitLen())},
			}))
		}
	}
	return errors.Join(errs...)
}

// AwaitCarrier returns when the host's end has noticed that the sandbox's is
// up. Until then it drops packets, and a lost SYN costs a second.
func (v *Veth) AwaitCarrier() error {
	defer v.handle.Close()
	for deadline := time.Now().Add(10 * time.Second); time.Now().Before(deadline); yield() {
		link, err := v.handle.LinkByIndex(v.link.Attrs().Index)
		if err != nil || link.Attrs().OperState == netlink.OperUp {
			return err
		}
	}
	return fmt.Errorf("%s has no carrier", v.link.Attrs().Name)
}

// yield leaves the CPU for a moment; time.Sleep would take a millisecond.
func yield() { _ = unix.Nanosleep(&unix.Timespec{Nsec: 20_000}, nil) }

// Close gives up the sandbox's share in the host's set-up.
func (v *Veth) Close() {
	if v.handle != nil {
		v.handle.Close()
	}
	for _, list := range v.sockets {
		list.close()
	}
	if v.lease != nil {
		v.lease.release()
	}
}
