//go:build linux

package server

import (
	"net/http"

	"github.com/nsbox/nsbox/pkg/overlay"
	"github.com/nsbox/nsbox/pkg/snapshot"
)

type changeList struct {
	Changes []overlay.Change `json:"changes"`
}

func (s *Server) diff(c *call, _ none) (changeList, error) {
	changes, err := c.sandbox.Diff(c.ctx)
	return changeList{orEmpty(changes)}, err
}

func (s *Server) patch(c *call, _ none) (written, error) {
	c.asDownload()
	err := c.sandbox.Patch(c.ctx, c)
	if err == nil {
		c.WriteHeader(http.StatusOK)
	}
	return written{}, err
}

func (s *Server) commit(c *call, in overlay.CommitOptions) (overlay.Report, error) {
	if in.Git && s.Ceiling.Overlay {
		return overlay.Report{}, denied("git: hooks would run on the host, which the operator's overlay guards; use nsbox commit there")
	}
	report, err := c.sandbox.Commit(c.ctx, in)
	if err != nil {
		return overlay.Report{}, err
	}
	return overlay.Report{Applied: orEmpty(report.Applied), Held: orEmpty(report.Held)}, nil
}

type snapshotRequest struct {
	Name string `json:"name"`
}

func (s *Server) snapshot(c *call, in snapshotRequest) (snapshot.Info, error) {
	if err := s.checkSnapshot(in.Name); err != nil {
		return snapshot.Info{}, err
	}
	return c.sandbox.Snapshot(c.ctx, in.Name)
}
