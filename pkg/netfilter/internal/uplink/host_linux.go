package uplink

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/netfilter/internal/kernel"
)

// setting reads a switch under /proc/sys/net.
func setting(name string) (bool, error) {
	value, err := os.ReadFile("/proc/sys/net/" + name)
	return err == nil && string(value) != "0\n", err
}

// enabled is setting, for where doubt only means using the relay.
func enabled(name string) bool {
	on, _ := setting(name)
	return on
}

// ShareOfFlows returns how much of the host's connection-tracking table one sandbox may fill.
func ShareOfFlows() int {
	const share, smallest = 4, 4096 // the kernel's default on a host with little memory
	value, _ := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_max")
	size, _ := strconv.Atoi(strings.TrimSpace(string(value)))
	return max(size, smallest) / share
}

func forwardingOf(link string) string { return "ipv4/conf/" + link + "/forwarding" }

// setForwarding writes only if it must, since /proc/sys may be read-only.
func setForwarding(link string, on bool) error {
	if was, err := setting(forwardingOf(link)); err != nil || was == on {
		return err
	}
	return os.WriteFile("/proc/sys/net/"+forwardingOf(link), map[bool][]byte{true: {'1'}, false: {'0'}}[on], 0)
}

// Obstacle says why a veth would not work on the host as it stands, or returns
// "" if it would.
func Obstacle(s *Survey) string {
	switch {
	case os.Geteuid() != 0:
		return "a veth needs root"
	case !s.Pool.IsValid():
		return "the host has routes into every range that a veth could use"
	case !enabled("ipv4/ip_forward"):
		return "the host does not forward (net.ipv4.ip_forward is 0)"
	}
	socket, err := kernel.Open(unix.NETLINK_NETFILTER)
	if err != nil {
		return "the host's firewall cannot be read: " + err.Error()
	}
	defer socket.CloseInBackground()
	chains, err := kernel.BaseChains(socket)
	if err != nil {
		return "the host's firewall cannot be read: " + err.Error()
	}
	for _, c := range chains {
		if c.Table != kernel.Table && (c.Hook == unix.NF_INET_FORWARD && (c.Drops || c.HasRules) || c.Hook == unix.NF_INET_LOCAL_IN && c.Drops) {
			return fmt.Sprintf("the host's firewall may drop a veth's packets (chain %s of table %s)", c.Name, c.Table)
		}
	}
	for _, list := range []string{"ip_tables_names", "ip6_tables_names"} {
		tables, err := os.ReadFile("/proc/net/" + list)
		if err != nil && !errors.Is(err, fs.ErrNotExist) || slices.Contains(strings.Fields(string(tables)), "filter") {
			return "the host's firewall may drop a veth's packets (legacy iptables)"
		}
	}
	return ""
}
