//go:build linux

package main

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"syscall"
	"time"
)

// missingPeer returns a [Case.Unavailable] for a case that needs the programs.
func missingPeer(programs ...string) string {
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			return program + " is not installed"
		}
	}
	return ""
}

func killPeer(cmd *exec.Cmd) { _, _ = cmd.Process.Kill(), cmd.Wait() }

// holdNamespace returns the pid of a process with an empty network namespace.
func (n *netBench) holdNamespace() (string, error) {
	cmd := exec.Command("sleep", "infinity")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	if err := cmd.Start(); err != nil {
		return "", err
	}
	n.Cleanup(func() { killPeer(cmd) })
	return strconv.Itoa(cmd.Process.Pid), nil
}

func attachPlainVeth(pid string) error {
	return Command("sh", "-ec", `
ip link add plain type veth peer name eth0 netns "$0"
ip address add 10.77.0.1/30 dev plain
ip link set plain up
nsenter --net --target "$0" sh -ec 'ip address add 10.77.0.2/30 dev eth0; ip link set eth0 up; ip route add default via 10.77.0.1'
nft 'add table ip plain; add chain ip plain out { type nat hook postrouting priority 100; }; add rule ip plain out iifname plain masquerade'
`, pid)()
}

// startSlirp takes over ready, to which slirp4netns writes once it is.
func startSlirp(pid string, ready *os.File) (*exec.Cmd, error) {
	defer ready.Close()
	cmd := exec.Command("slirp4netns", "--configure", "--mtu=65520", "--ready-fd=3", pid, "tap0")
	cmd.ExtraFiles = []*os.File{ready}
	return cmd, cmd.Start()
}

func (n *netBench) attachSlirp(pid string) error {
	wait, ready, err := os.Pipe()
	if err != nil {
		return err
	}
	defer wait.Close()
	slirp, err := startSlirp(pid, ready)
	if err != nil {
		return err
	}
	n.Cleanup(func() { killPeer(slirp) })
	_, err = wait.Read(make([]byte, 1))
	return err
}

// timeSlirpStart times the first try that works. The two programs set up one
// namespace at the same time, and now and then fail.
func (n *netBench) timeSlirpStart(args []string) func() (float64, error) {
	return func() (ms float64, err error) {
		for range 10 {
			start := time.Now()
			if err = n.bubblewrapWithSlirp(args); err == nil {
				return Milliseconds(time.Since(start)), nil
			}
		}
		return 0, err
	}
}

func (n *netBench) bubblewrapWithSlirp(args []string) error {
	info, infoWriter, infoErr := os.Pipe()
	wait, ready, waitErr := os.Pipe()
	for _, file := range []*os.File{info, infoWriter, wait, ready} {
		defer file.Close()
	}
	args = BubblewrapArgs(slices.Concat([]string{"--ro-bind", n.program, n.program, "--info-fd", "3", "--block-fd", "4"}, args)...)
	bwrap := exec.Command(args[0], args[1:]...)
	bwrap.ExtraFiles = []*os.File{infoWriter, wait}
	if err := errors.Join(infoErr, waitErr, bwrap.Start(), infoWriter.Close()); err != nil {
		return err
	}
	var child struct {
		Pid int `json:"child-pid"`
	}
	if err := json.NewDecoder(info).Decode(&child); err != nil {
		killPeer(bwrap)
		return err
	}
	slirp, err := startSlirp(strconv.Itoa(child.Pid), ready)
	if err == nil {
		defer killPeer(slirp)
	}
	return errors.Join(err, bwrap.Wait())
}
