package seatbelt

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

const verifyTimeout = 20 * time.Second

// probe prints the name of each action that succeeds.
const probe = `
read -r line <"$1" && echo granted
read -r line <"$2" && echo read
(exec 3<>"/dev/tcp/127.0.0.1/$3") && echo connect
exit 0`

// Verify checks that launcher, which is [Launcher] outside tests, really
// confines: a granted read succeeds, while a forbidden read and a forbidden
// connection, both of which succeed without it, fail.
func Verify(ctx context.Context, launcher string) error {
	if err := verify(ctx, launcher); err != nil {
		return fmt.Errorf("%s failed its self-check: %w", launcher, err)
	}
	return nil
}

func verify(ctx context.Context, launcher string) error {
	ctx, cancel := context.WithTimeout(ctx, verifyTimeout)
	defer cancel()
	temp, err := os.MkdirTemp("", "nsbox-verify-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(temp)
	dir, err := filepath.EvalSymlinks(temp)
	if err != nil {
		return err
	}
	granted, forbidden := filepath.Join(dir, "granted"), filepath.Join(dir, "forbidden")
	if err := errors.Join(os.WriteFile(granted, []byte("\n"), 0o600), os.WriteFile(forbidden, []byte("\n"), 0o600)); err != nil {
		return err
	}
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return err
	}
	defer listener.Close()

	command := []string{"/bin/bash", "-c", probe, "probe", granted, forbidden, strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)}
	args, err := Policy{Grants: []Grant{{Path: granted}}}.Args(command...)
	if err != nil {
		return err
	}
	free, _, err := runProbe(ctx, command[0], command[1:])
	if err != nil || free != "granted read connect" {
		return errors.Join(fmt.Errorf("the probe is no use here: unconfined, it reports %q", free), err)
	}
	confined, stderr, err := runProbe(ctx, launcher, args)
	switch {
	case err != nil:
		return fmt.Errorf("%w: %s (it cannot run inside another sandbox)", err, stderr)
	case strings.Contains(confined, "read"):
		return errors.New("a forbidden read succeeded")
	case strings.Contains(confined, "connect"):
		return errors.New("a forbidden connection succeeded")
	case confined != "granted":
		return fmt.Errorf("a granted read failed: %s", stderr)
	}
	return nil
}

// runProbe returns the probe's output and its errors, each on one line.
func runProbe(ctx context.Context, name string, args []string) (stdout, stderr string, err error) {
	var out, complaints bytes.Buffer
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = "/", []string{}, &out, &complaints
	err = cmd.Run()
	oneLine := func(b bytes.Buffer) string { return strings.Join(strings.Fields(b.String()), " ") }
	return oneLine(out), oneLine(complaints), err
}
