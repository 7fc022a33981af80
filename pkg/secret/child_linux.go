package secret

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/daemon"
)

// ChildCommand is the argument with which nsboxd must call [RunChild].
const ChildCommand = "secret-proxy"

// The child reads an order from stdin, and writes its CA or an error to stdout.
// On its channel the owner then calls with connections to serve, and the child
// with hosts to dial. It exits when the channel closes.
const (
	orderVersion = 1
	channelFD    = 3
)

type order struct {
	Version  int
	Bindings []Binding
}

// Start starts a proxy for bindings.
func Start(bindings []Binding, dial Dial) (Proxy, error) {
	if linked != nil {
		return linked(bindings, dial)
	}
	path, err := daemon.Path()
	if err != nil {
		return nil, fmt.Errorf("a secret with a host needs %w", err)
	}
	input, err := json.Marshal(order{orderVersion, bindings})
	if err != nil {
		return nil, err
	}
	own, peer, err := newChannel()
	if err != nil {
		return nil, err
	}
	defer peer.Close()
	c := &child{channel: own, cmd: exec.Command(path, ChildCommand)}
	c.cmd.Stdin, c.cmd.ExtraFiles, c.cmd.Dir = bytes.NewReader(input), []*os.File{peer}, "/"
	c.cmd.Env = trustVariables()
	// In a session of its own, it outlasts a Ctrl-C that the workload handles.
	c.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if c.output, err = c.cmd.StdoutPipe(); err == nil {
		err = c.cmd.Start()
	}
	if err != nil {
		return nil, errors.Join(err, own.Close())
	}
	go own.answer(func(ctx context.Context, host string, _ *net.TCPConn) (*net.TCPConn, error) { return dial(ctx, host) })
	return c, nil
}

// trustVariables are all that the child gets of the owner's environment.
func trustVariables() []string {
	env := []string{}
	dir, _ := os.Getwd()
	for _, key := range []string{"SSL_CERT_FILE", "SSL_CERT_DIR"} {
		if value := os.Getenv(key); strings.HasPrefix(value, "/") {
			env = append(env, key+"="+value)
		} else if value != "" {
			env = append(env, key+"="+dir+"/"+value)
		}
	}
	return env
}

type child struct {
	channel channel
	cmd     *exec.Cmd
	output  io.ReadCloser
}

func (c *child) CA(ctx context.Context) ([]byte, error) {
	defer context.AfterFunc(ctx, func() { _ = c.output.Close() })()
	output, _ := io.ReadAll(c.output)
	switch {
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case bytes.HasPrefix(output, []byte("-----BEGIN CERTIFICATE-----")):
		return output, nil
	}
	return nil, fmt.Errorf("%s did not start the proxy (%.200q); install nsbox and nsboxd of one version", c.cmd.Path, output)
}

func (c *child) Serve(conn *net.TCPConn, host string) {
	_, _ = c.channel.call(context.Background(), host, conn)
}

func (c *child) Close() error {
	_ = c.cmd.Process.Kill()
	_ = c.cmd.Wait() // it reports the kill
	return c.channel.Close()
}

// RunChild is the child's side of [Start]. The program must import package proxy.
func RunChild() error {
	own, err := openChannel(channelFD)
	if err != nil {
		return errors.New(ChildCommand + " is started by nsbox, for --secret NAME@HOST")
	}
	proxy, ca, err := obeyOrder(own)
	if err != nil {
		ca = []byte(err.Error())
	}
	_, _ = os.Stdout.Write(ca)
	if err := errors.Join(err, os.Stdout.Close()); err != nil {
		return err
	}
	own.answer(func(_ context.Context, host string, conn *net.TCPConn) (*net.TCPConn, error) {
		if conn != nil {
			proxy.Serve(conn, host)
		}
		return nil, nil
	})
	return proxy.Close()
}

func obeyOrder(own channel) (Proxy, []byte, error) {
	// The values stay out of core dumps, and away from the user's other programs.
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return nil, nil, err
	}
	var o order
	if json.NewDecoder(os.Stdin).Decode(&o) != nil || o.Version != orderVersion || linked == nil {
		return nil, nil, errors.New("it does not understand this version of nsbox")
	}
	proxy, err := linked(o.Bindings, func(ctx context.Context, host string) (*net.TCPConn, error) { return own.call(ctx, host, nil) })
	if err != nil {
		return nil, nil, err
	}
	ca, err := proxy.CA(context.Background())
	return proxy, ca, err
}
