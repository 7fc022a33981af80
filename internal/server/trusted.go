//go:build linux

package server

import (
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

// A callerListener gives each connection its caller's working directory, as a
// link in /proc, for a remote address. The caller may have left the server's.
type callerListener struct{ *net.UnixListener }

type callerConn struct {
	*net.UnixConn
	pid int32
}

func (l callerListener) Accept() (net.Conn, error) {
	conn, err := l.AcceptUnix()
	if err != nil {
		return nil, err
	}
	caller := callerConn{UnixConn: conn}
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // without a pid, no relative path exists
			if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				caller.pid = peer.Pid
			}
		})
	}
	return caller, nil
}

func (c callerConn) RemoteAddr() net.Addr {
	return &net.UnixAddr{Net: "unix", Name: fmt.Sprintf("/proc/%d/cwd", c.pid)}
}

// extend takes the place of narrow where requests are the operator's own.
func (s *Server) extend(c *call, defaults nsbox.Config, request configText) (nsbox.Config, error) {
	dir, err := os.Readlink(c.request.RemoteAddr)
	if err != nil {
		dir = c.request.RemoteAddr
	}
	cfg, err := config.Extend(defaults, request, dir)
	if err != nil {
		return cfg, err
	}
	if cfg.ProjectDir != defaults.ProjectDir && cfg.ProjectDir != "" { // as for a config file
		err = os.MkdirAll(cfg.ProjectDir, 0o777)
	}
	if err == nil {
		err = s.Trust(cfg)
	}
	if err != nil {
		return cfg, invalid("%v", err)
	}
	return cfg, nil
}

// timeoutFor returns the timeout of a call in a long-lived sandbox.
func (s *Server) timeoutFor(asked timeout, box *nsbox.Sandbox) (time.Duration, error) {
	if s.Trust != nil && asked > 0 {
		return asked.within(box.Config().Limits.Timeout)
	}
	return asked.within(s.timeoutIn(box))
}
