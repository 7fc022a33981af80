//go:build linux

package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/test/testnet"
)

//go:embed testdata/netprobe.c
var netprobeSource string

// netServer is a host on the sealed network's internet.
const netServer = "203.0.113.5"

// netPorts holds the server's port for each job of netprobe.
var netPorts = map[string]string{"connect": "7", "send": "9", "receive": "19"}

func init() { register(Suite{Name: "network", Run: benchNetwork, OwnNetwork: true}) }

type netBench struct {
	*Bench
	program string
	uplinks []string
}

// newNetBench builds the probe, and starts the server that it talks to.
func newNetBench(b *Bench) (*netBench, error) {
	dir, err := b.TempDir()
	if err != nil {
		return nil, err
	}
	n := &netBench{b, filepath.Join(dir, "netprobe"), []string{"relay"}}
	if os.Geteuid() == 0 {
		n.uplinks = append(n.uplinks, "veth")
	}
	compile := exec.CommandContext(b.Context, "cc", "-O2", "-o", n.program, "-x", "c", "-")
	compile.Stdin, compile.Stderr = strings.NewReader(netprobeSource), os.Stderr
	return n, errors.Join(compile.Run(), serveNetprobe())
}

func benchNetwork(b *Bench) error {
	n, err := newNetBench(b)
	if err != nil {
		return err
	}
	for _, step := range []func() error{n.firstConnect, n.blockList, n.throughput} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func serveNetprobe() error {
	world, err := testnet.Inside()
	if err != nil {
		return err
	}
	for job, port := range netPorts {
		listener, err := world.Listen(netServer + ":" + port)
		if err != nil {
			return err
		}
		go func() {
			buffer := make([]byte, 256<<10)
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				// The client closes first. Ports that the server held in TIME_WAIT would stall later cases.
				move := map[string]func(net.Conn, []byte) (int, error){"connect": net.Conn.Read, "send": net.Conn.Read, "receive": net.Conn.Write}[job]
				for err == nil {
					_, err = move(conn, buffer)
				}
				_ = conn.Close()
			}
		}()
	}
	return nil
}

func (n *netBench) probe(job string, amount int) []string {
	return []string{n.program, netServer, netPorts[job], job, strconv.Itoa(amount)}
}

func (n *netBench) cli(uplink string, args []string) []string {
	return slices.Concat([]string{n.Binary("nsbox"), "run", "--ro", n.program, "--uplink", uplink, "--allow", netServer, "--"}, args)
}

func (n *netBench) config(uplink string, blocked []string) nsbox.Config {
	return nsbox.Config{
		Volumes: []nsbox.Volume{{Source: n.program, ReadOnly: true}},
		Network: nsbox.Network{AllowInternet: true, BlockList: blocked, Uplink: uplink},
	}
}

// reading returns a [Case.Measure] for a program that prints its own figure.
func reading(output func() ([]byte, error)) func() (float64, error) {
	return func() (float64, error) {
		text, err := output()
		if err != nil {
			return 0, err
		}
		return strconv.ParseFloat(strings.TrimSpace(string(text)), 64)
	}
}

func hostReading(args []string) func() (float64, error) {
	return reading(func() ([]byte, error) { return exec.Command(args[0], args[1:]...).Output() })
}

func (n *netBench) firstConnect() error {
	connect := n.probe("connect", 1)
	cases := []Case{
		Bubblewrap("/bin/true"),
		{Name: "bubblewrap with slirp4netns", Measure: n.timeSlirpStart(connect), Unavailable: missingPeer("bwrap", "slirp4netns")},
		{Name: "nsbox run, no network", Run: Command(n.Binary("nsbox"), "run", "--", "/bin/true")},
	}
	var slowest time.Duration
	for _, uplink := range n.uplinks {
		run := Command(n.cli(uplink, connect)...)
		cases = append(cases, Case{Name: "nsbox run, " + uplink, Target: Target{Baseline: BubblewrapName, AtMost: 2}, Run: func() error {
			defer func(start time.Time) { slowest = max(slowest, time.Since(start)) }(time.Now())
			return run()
		}}, Case{Name: "nsbox package, " + uplink, Run: func() error {
			return nsbox.Command(context.Background(), n.config(uplink, nil), connect[0], connect[1:]...).Run()
		}})
	}
	if err := n.Compare(Comparison{Title: "Start, connect once and exit", Cases: cases, Idle: true}); err != nil {
		return err
	}
	return n.Figures("Stalls", Figure{Name: "slowest networked nsbox run above", Value: Milliseconds(slowest), Unit: "ms", Target: Target{AtMost: 500}})
}

func (n *netBench) blockList() error {
	var blocked []string
	for i := range 10_000 {
		blocked = append(blocked, fmt.Sprintf("11.%d.%d.0/%d", i>>8, i&255, 24+i%9))
	}
	var loads, connects []Case
	probe := n.probe("connect", 200)
	for _, uplink := range n.uplinks {
		for _, list := range [][]string{nil, blocked} {
			name, config := fmt.Sprintf("%s, %d rules", uplink, len(list)), n.config(uplink, list)
			loads = append(loads, Case{Name: name, Target: Target{AtMost: 100}, Run: func() error {
				return nsbox.Command(context.Background(), config, "/bin/true").Run()
			}})
			connects = append(connects, Case{Name: name, Measure: reading(func() ([]byte, error) {
				return nsbox.Command(context.Background(), config, probe[0], probe[1:]...).Output()
			})})
		}
		connects[len(connects)-1].Target = Target{Baseline: connects[len(connects)-2].Name, AtMost: 1.15}
	}
	return errors.Join(
		n.Compare(Comparison{Title: "A whole run with a block list", Cases: loads, Rounds: 30}),
		n.Compare(Comparison{Title: "One connection past a block list", Cases: connects, Rounds: 30, Unit: "µs"}),
	)
}

func (n *netBench) throughput() error {
	const slirp, plain = "slirp4netns, MTU 65520", "unfiltered veth with NAT"
	var peers []Case
	enter := map[string][]string{}
	for _, peer := range []struct {
		name, missing string
		connect       func(pid string) error
	}{
		{slirp, missingPeer("slirp4netns"), n.attachSlirp},
		{plain, missingPeer("ip", "nft"), attachPlainVeth},
	} {
		if os.Geteuid() != 0 {
			peer.missing = "it needs root"
		}
		if peers = append(peers, Case{Name: peer.name, Unavailable: peer.missing}); peer.missing != "" {
			continue
		}
		pid, err := n.holdNamespace()
		if err == nil {
			err = peer.connect(pid)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", peer.name, err)
		}
		enter[peer.name] = []string{"nsenter", "--net", "--target", pid}
	}
	targets := map[string]Target{"relay": {Baseline: slirp, AtLeast: 2}, "veth": {Baseline: plain, AtLeast: 0.9}}
	for _, job := range []string{"send", "receive"} {
		cases, probe := slices.Clone(peers), n.probe(job, 300)
		for i := range cases {
			cases[i].Measure = hostReading(slices.Concat(enter[cases[i].Name], probe))
		}
		for _, uplink := range n.uplinks {
			cases = append(cases, Case{Name: "nsbox, " + uplink, Measure: hostReading(n.cli(uplink, probe)), Target: targets[uplink]})
		}
		if err := n.Compare(Comparison{Title: "One TCP stream, " + job, Cases: cases, Rounds: 15, Unit: "Gbit/s"}); err != nil {
			return err
		}
	}
	return nil
}
