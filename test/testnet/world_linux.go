package testnet

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// A process that [Seal] started is the keeper: it builds the namespaces, runs
// the real command as its child, and makes sockets for it in the far ones,
// which an ordinary user's test could not enter by itself.
const (
	keeperEnv = "NSBOX_TESTNET_KEEPER"
	insideEnv = "NSBOX_TESTNET_FD"
)

// A place is one of the network's namespaces.
type place byte

const (
	host place = iota
	internet
	lan
)

// Seal changes cmd to run inside a sealed network of its own, where it can
// call [Inside]. Tests use [Enter] instead.
func Seal(cmd *exec.Cmd) {
	cmd.Args = append([]string{"testnet", cmd.Path}, cmd.Args[1:]...)
	cmd.Path, cmd.Err = os.Executable()
	env := []string{keeperEnv + "=1"}
	for _, entry := range cmd.Environ() {
		if key, _, _ := strings.Cut(entry, "="); !strings.HasSuffix(strings.ToLower(key), "_proxy") {
			env = append(env, entry)
		}
	}
	cmd.Env = env
	attr := &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS, Pdeathsig: unix.SIGKILL}
	if uid, gid := os.Geteuid(), os.Getegid(); uid != 0 {
		attr.Cloneflags |= unix.CLONE_NEWUSER
		attr.UidMappings = []syscall.SysProcIDMap{{ContainerID: uid, HostID: uid, Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{ContainerID: gid, HostID: gid, Size: 1}}
		attr.AmbientCaps = []uintptr{unix.CAP_NET_ADMIN, unix.CAP_SYS_ADMIN}
	}
	cmd.SysProcAttr = attr
}

// Package initialisation stays on the main thread, which switching namespaces
// relies on.
func init() {
	if os.Getenv(keeperEnv) == "" {
		return
	}
	fmt.Fprintln(os.Stderr, "testnet:", keep())
	os.Exit(1)
}

// keep returns only if it fails.
func keep() error {
	places, err := build()
	if err != nil {
		return err
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	err = errors.Join(os.Unsetenv(keeperEnv), unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0))
	if err != nil {
		return err
	}
	cmd := exec.Command(os.Args[1], os.Args[2:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.ExtraFiles = []*os.File{os.NewFile(uintptr(pair[1]), "testnet")}
	cmd.Env = append(os.Environ(), insideEnv+"=3")
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL}
	if err := cmd.Start(); err != nil {
		return err
	}
	go func() {
		_ = cmd.Wait() // its status becomes ours
		os.Exit(cmd.ProcessState.ExitCode())
	}()
	for {
		if err := serveSocket(pair[0], places); err != nil && !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// serveSocket answers one request: a place, a domain and a type.
func serveSocket(conn int, places []netns.NsHandle) error {
	var request [3]byte
	if _, err := unix.Read(conn, request[:]); err != nil {
		return err
	}
	if err := netns.Set(places[request[0]]); err != nil {
		return err
	}
	fd, err := unix.Socket(int(request[1]), int(request[2])|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	return errors.Join(unix.Sendmsg(conn, request[:], unix.UnixRights(fd), nil, 0), unix.Close(fd))
}

// nat64 is 203.0.113.0/24 as a NAT64 gateway would offer it.
const nat64 = "64:ff9b::cb00:7100/120"

// A port is one end of a link, with what is configured on it.
type port struct {
	name   string
	addrs  []string
	routes [][2]string // destination and gateway, if any
	owns   []string    // ranges that are local as a whole
}

var layout = map[place][]port{
	host: {
		{name: "wan0", addrs: []string{"198.51.100.2/24", "2001:db8:1::2/64"},
			routes: [][2]string{{"0.0.0.0/0", "198.51.100.1"}, {"::/0", "2001:db8:1::1"}}},
		{name: "lan0", addrs: []string{"192.168.77.1/24", "fd00:77::1/64"},
			routes: [][2]string{{"169.254.77.0/24", ""}}},
	},
	internet: {
		{name: "eth0", addrs: []string{"198.51.100.1/24", "2001:db8:1::1/64"},
			routes: [][2]string{{"192.168.77.0/24", "198.51.100.2"}},
			owns:   []string{"203.0.113.0/24", "2001:db8:2::/64", nat64}},
	},
	lan: {
		{name: "eth0", addrs: []string{"192.168.77.10/24", "fd00:77::10/64", "169.254.77.10/24"},
			routes: [][2]string{{"0.0.0.0/0", "192.168.77.1"}},
			owns:   []string{"192.168.77.128/25"}},
	},
}

func build() ([]netns.NsHandle, error) {
	if links, err := netlink.LinkList(); err != nil || links[0].Attrs().Flags&net.FlagUp != 0 {
		return nil, errors.Join(err, errors.New("not in a fresh network namespace"))
	}
	var places []netns.NsHandle
	for _, open := range []func() (netns.NsHandle, error){netns.Get, netns.New, netns.New} {
		ns, err := open()
		if err != nil {
			return nil, err
		}
		places = append(places, ns)
		if err := prepareNamespace(); err != nil {
			return nil, err
		}
	}
	if err := netns.Set(places[host]); err != nil {
		return nil, err
	}
	for i, far := range []place{internet, lan} {
		// Ends with equal indexes would take up to a second to come up.
		attrs := netlink.LinkAttrs{Name: layout[host][i].name, Index: 100 + i, TxQLen: -1, NumTxQueues: 1, NumRxQueues: 1}
		veth := &netlink.Veth{LinkAttrs: attrs, PeerName: "eth0", PeerNamespace: netlink.NsFd(places[far]), PeerTxQLen: -1}
		if err := netlink.LinkAdd(veth); err != nil {
			return nil, fmt.Errorf("add %s: %w", attrs.Name, err)
		}
	}
	for _, at := range []place{internet, lan, host} {
		if err := netns.Set(places[at]); err != nil {
			return nil, err
		}
		for _, p := range layout[at] {
			if err := p.configure(); err != nil {
				return nil, fmt.Errorf("configure %s: %w", p.name, err)
			}
		}
	}
	return places, errors.Join(Sysctl("ipv4/ip_forward", "1"), Sysctl("ipv6/conf/all/forwarding", "1"), mountResolvConf())
}

func prepareNamespace() error {
	return errors.Join(
		netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}),
		Sysctl("ipv4/ip_unprivileged_port_start", "0"),
		Sysctl("ipv6/ip_nonlocal_bind", "1"),
		Sysctl("ipv6/conf/default/accept_dad", "0"),
	)
}

func (p port) configure() error {
	link, err := netlink.LinkByName(p.name)
	if err != nil {
		return err
	}
	errs := []error{netlink.LinkSetUp(link)}
	for _, addr := range p.addrs {
		errs = append(errs, netlink.AddrAdd(link, &netlink.Addr{IPNet: ipNet(addr), Flags: unix.IFA_F_NODAD}))
	}
	for _, route := range p.routes {
		errs = append(errs, netlink.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Dst: ipNet(route[0]), Gw: net.ParseIP(route[1])}))
	}
	for _, owned := range p.owns {
		errs = append(errs, netlink.RouteAdd(&netlink.Route{
			LinkIndex: 1, Dst: ipNet(owned), Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_LOCAL, Scope: netlink.SCOPE_HOST,
		}))
	}
	return errors.Join(errs...)
}

func ipNet(cidr string) *net.IPNet {
	parsed, err := netlink.ParseIPNet(cidr)
	if err != nil {
		panic(err)
	}
	return parsed
}

// Sysctl writes a setting under net/ in the caller's namespace, which must be
// a sealed one. A test needs root for it.
func Sysctl(name, value string) error {
	if os.Getenv(keeperEnv) == "" && os.Getenv(insideEnv) == "" {
		return errors.New("testnet: not inside a sealed network")
	}
	return os.WriteFile("/proc/sys/net/"+name, []byte(value), 0)
}

func mountResolvConf() error {
	file, err := os.CreateTemp("", "nsbox-resolv")
	if err != nil {
		return err
	}
	_, err = file.WriteString("nameserver 127.0.0.53\nsearch " + SearchDomain + "\n")
	if err = errors.Join(err, file.Chmod(0o644), file.Close(), unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "")); err == nil {
		err = unix.Mount(file.Name(), "/etc/resolv.conf", "", unix.MS_BIND, "")
	}
	return errors.Join(err, os.Remove(file.Name()))
}
