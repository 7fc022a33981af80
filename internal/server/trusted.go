//go:build linux

package server

import (
	"os"
	"time"

	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

// extend takes the place of narrow where requests are the operator's own.
func (s *Server) extend(defaults nsbox.Config, request configText) (nsbox.Config, error) {
	cfg, err := config.Extend(defaults, request)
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
