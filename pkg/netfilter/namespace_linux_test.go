package netfilter

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const playInit = "NETFILTER_TEST_INIT"

func TestMain(m *testing.M) {
	if os.Getenv(playInit) != "" {
		serveSockets()
	}
	os.Exit(m.Run())
}

func serveSockets() {
	err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}})
	for kind := make([]byte, 3); err == nil; {
		var fd int
		if _, err = os.Stdin.Read(kind); err == nil {
			fd, err = unix.Socket(int(kind[0]), int(kind[1]), int(kind[2]))
		}
		if err == nil {
			err = unix.Sendmsg(0, kind, unix.UnixRights(fd), nil, 0)
			_ = unix.Close(fd)
		}
	}
	os.Exit(0)
}

// A box is a network namespace whose sockets the test uses as a workload would.
type box struct {
	*Network
	mu   sync.Mutex
	conn int
}

func (b *box) Sockets(kinds ...[3]int) (fds []int, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, kind := range kinds {
		request, oob := []byte{byte(kind[0]), byte(kind[1]), byte(kind[2])}, make([]byte, unix.CmsgSpace(4))
		if _, err := unix.Write(b.conn, request); err != nil {
			return nil, err
		}
		if _, _, _, _, err := unix.Recvmsg(b.conn, request, oob, unix.MSG_CMSG_CLOEXEC); err != nil {
			return nil, err
		}
		messages, _ := unix.ParseSocketControlMessage(oob)
		rights, _ := unix.ParseUnixRights(&messages[0])
		fds = append(fds, rights...)
	}
	return fds, nil
}

func start(t *testing.T, cfg Config) *box {
	t.Helper()
	plan, err := NewPlan(cfg)
	require.NoError(t, err)
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	theirs := os.NewFile(uintptr(pair[1]), "init")
	defer theirs.Close()
	cmd := exec.Command("/proc/self/exe")
	cmd.Env, cmd.Stdin = []string{playInit + "=1", "GORACE=atexit_sleep_ms=0"}, theirs
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
	}
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = unix.Close(pair[0])
		_ = cmd.Wait()
	})
	b := &box{conn: pair[0]}
	b.Network, err = plan.Start(b, cmd.Process.Pid)
	require.NoError(t, err)
	t.Cleanup(b.Close)
	return b
}

// dial connects from inside, to ADDR:PORT.
func (b *box) dial(network, address string) (net.Conn, error) {
	to := netip.MustParseAddrPort(address)
	kind := [3]int{unix.AF_INET6, map[string]int{"tcp": unix.SOCK_STREAM, "udp": unix.SOCK_DGRAM}[network], 0}
	var sockaddr unix.Sockaddr = &unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())}
	if to.Addr().Is4() {
		kind[0], sockaddr = unix.AF_INET, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	fds, err := b.Sockets(kind)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fds[0]), address)
	defer file.Close()
	_ = unix.SetsockoptTimeval(fds[0], unix.SOL_SOCKET, unix.SO_SNDTIMEO, &unix.Timeval{Sec: 5})
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Connect(fds[0], sockaddr)
	}
	if err != nil {
		return nil, err
	}
	return net.FileConn(file)
}

func eachUplink(t *testing.T, test func(t *testing.T, uplink string)) {
	t.Run(UplinkRelay, func(t *testing.T) { test(t, UplinkRelay) })
	if os.Geteuid() == 0 {
		t.Run(UplinkVeth, func(t *testing.T) { test(t, UplinkVeth) })
	}
}
