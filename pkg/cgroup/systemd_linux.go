package cgroup

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/shortage"
)

const scopeTimeout = 5 * time.Second

// leaveSystemdUnit returns a cgroup that the caller is in and may configure. If
// its present one is systemd's to manage, it asks for a delegated scope.
func leaveSystemdUnit(mount hierarchy, own string) (string, error) {
	unit := unitOf(own)
	if unit == "" || !at("/run/systemd").has("system") {
		return own, nil
	}
	d, err := mount.dir(unit)
	if err != nil || isDelegated(d, unit) {
		return own, err
	}
	fix := "add Delegate=yes to " + path.Base(unit) + ", or name a delegated cgroup in NSBOX_CGROUP_PARENT"
	if os.Getenv("SYSTEMD_EXEC_PID") == strconv.Itoa(os.Getpid()) && strings.HasSuffix(unit, ".service") {
		return "", &UnsupportedError{Cause: "systemd has not delegated the cgroup of this service", Fix: fix}
	}
	uid := os.Geteuid()
	kept := keptAncestor(own, uid)
	for cgroup := own; cgroup != kept; cgroup = path.Dir(cgroup) {
		if err := checkUnlimited(mount, cgroup); shortage.Is(err) {
			return "", err
		} else if err != nil {
			return "", &UnsupportedError{Cause: "cgroup " + cgroup + " is not delegated, and a new scope would escape its limits", Fix: fix}
		}
	}
	scope, err := enterScope(kept, uid)
	if shortage.Is(err) {
		return "", err
	}
	if err != nil {
		if uid != 0 {
			fix = fmt.Sprintf("install dbus-user-session, run \"loginctl enable-linger %d\", and set XDG_RUNTIME_DIR=/run/user/%[1]d", uid)
		}
		return "", &UnsupportedError{Cause: "systemd gave no delegated scope: " + err.Error(), Fix: fix}
	}
	return scope, nil
}

// unitOf returns the cgroup of the innermost service or scope that holds a
// cgroup, or "" if there is none.
func unitOf(cgroup string) string {
	for ; len(cgroup) > 1; cgroup = path.Dir(cgroup) {
		if ext := path.Ext(cgroup); ext == ".service" || ext == ".scope" {
			return cgroup
		}
	}
	return ""
}

func isDelegated(d dir, unit string) bool {
	for _, attribute := range []string{"user.delegate", "trusted.delegate"} {
		var value [1]byte
		if n, _ := unix.Getxattr(d.path, attribute, value[:]); n == 1 && value[0] == '1' {
			return true
		}
	}
	// A user's manager may set no mark, nor does any before version 251.
	if d.has(ownerLeaf) {
		return true
	}
	if os.Geteuid() == 0 || d.access(".", unix.W_OK) != nil {
		return false
	}
	if !strings.Contains(unit, "/user@") {
		return true // a system unit is handed to its user only if it is delegated
	}
	if pids, _ := d.words("cgroup.procs"); len(pids) > 1 {
		return false // such as a terminal's: too crowded to use, so not worth asking about
	}
	ctx, cancel := context.WithTimeout(context.Background(), scopeTimeout)
	defer cancel()
	out, _ := exec.CommandContext(ctx, "systemctl", "--user", "show", "--property=Delegate", "--", path.Base(unit)).Output()
	return string(out) == "Delegate=yes\n"
}

// keptAncestor returns the deepest cgroup that holds both own and a new scope of
// this user's.
func keptAncestor(own string, uid int) string {
	if uid != 0 {
		slice := fmt.Sprintf("/user.slice/user-%d.slice", uid)
		for _, ancestor := range []string{fmt.Sprintf("%s/user@%d.service", slice, uid), slice, "/user.slice"} {
			if isWithin(own, ancestor) {
				return ancestor
			}
		}
		return "/"
	}
	kept := "/"
	for name := range strings.SplitSeq(own[1:], "/") {
		if path.Ext(name) != ".slice" {
			break
		}
		kept = path.Join(kept, name)
	}
	return kept
}

// checkUnlimited ignores pids.max, which systemd sets on every unit, new scopes too.
func checkUnlimited(mount hierarchy, cgroup string) error {
	d, err := mount.dir(cgroup)
	if err != nil {
		return err
	}
	for _, file := range []string{"memory.max", "memory.high", "cpu.max"} {
		if words, err := d.words(file); shortage.Is(err) {
			return err
		} else if len(words) > 0 && words[0] != "max" {
			return errors.New(file + " is set")
		}
	}
	return nil
}

// enterScope has systemd move the caller into a new delegated scope, and returns
// its cgroup. It runs busctl, since a D-Bus client would slow every start.
func enterScope(slice string, uid int) (string, error) {
	name := namePrefix + "scope-" + newID() + ".scope"
	bus, properties := "--user", [][]string{
		{"PIDs", "au", "1", strconv.Itoa(os.Getpid())},
		{"Delegate", "b", "true"},
		{"CollectMode", "s", "inactive-or-failed"},
	}
	if uid == 0 {
		bus = "--system"
		if slice != "/" {
			properties = append(properties, []string{"Slice", "s", path.Base(slice)})
		}
	}
	args := []string{bus, "call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager",
		"StartTransientUnit", "ssa(sv)a(sa(sv))", name, "fail", strconv.Itoa(len(properties))}
	for _, property := range properties {
		args = append(args, property...)
	}
	ctx, cancel := context.WithTimeout(context.Background(), scopeTimeout)
	defer cancel()
	if out, err := exec.CommandContext(ctx, "busctl", append(args, "0")...).CombinedOutput(); err != nil {
		if line, _, _ := bytes.Cut(out, []byte("\n")); len(line) > 0 {
			return "", fmt.Errorf("busctl: %s", line)
		}
		return "", err
	}
	// The reply only says that the job is queued.
	for ; ctx.Err() == nil; time.Sleep(500 * time.Microsecond) {
		if own, err := ownV2(); err != nil || path.Base(own) == name {
			return own, err
		}
	}
	return "", fmt.Errorf("%s did not start within %v", name, scopeTimeout)
}
