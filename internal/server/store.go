//go:build linux

package server

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/image"
	"github.com/nsbox/nsbox/pkg/image/fetch"
	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/snapshot"
)

// narrow is [config.Narrow], under a ceiling that also has the images and
// snapshots that the operator listed.
func (s *Server) narrow(c *call, ceiling nsbox.Config, request configText) (nsbox.Config, error) {
	if len(request) == 0 {
		return ceiling, nil
	}
	if s.Trust != nil {
		return s.extend(c, ceiling, request)
	}
	var asked struct{ Image, From string }
	_ = json.Unmarshal(request, &asked) // Narrow reports what is malformed
	if asked.Image != "" && asked.Image != ceiling.Image && ceiling.Rootfs == "" {
		if err := s.checkImage(asked.Image); err != nil {
			return ceiling, err
		}
		ceiling.Image = asked.Image
	}
	if asked.From != "" && asked.From != ceiling.From {
		if err := s.checkSnapshot(asked.From); err != nil {
			return ceiling, err
		}
		ceiling.From = asked.From
	}
	return config.Narrow(ceiling, request)
}

func (s *Server) checkPatterns() error {
	for _, pattern := range slices.Concat(s.Images, s.Snapshots) {
		if pattern == "" || strings.Contains(strings.TrimSuffix(pattern, "*"), "*") {
			return fmt.Errorf("the pattern %q must be a name, or the start of one and then *", pattern)
		}
	}
	for _, pattern := range s.Images {
		if fullPattern(pattern) == "" {
			return fmt.Errorf("the pattern %q can match no image; write one like python:3.12, python:* or registry.example.org/acme/*", pattern)
		}
	}
	return nil
}

func matches(pattern, name string) bool {
	prefix, open := strings.CutSuffix(pattern, "*")
	return name == pattern || open && strings.HasPrefix(name, prefix)
}

func (s *Server) checkSnapshot(name string) error {
	if !slices.ContainsFunc(s.Snapshots, func(pattern string) bool { return matches(pattern, name) }) {
		return denied("the operator has not allowed the snapshot %.200q; see --allow-snapshot", name)
	}
	return nil
}

func (s *Server) checkImage(reference string) error {
	full, err := image.Normalize(reference)
	if err != nil {
		return invalid("%v", err)
	}
	if !slices.ContainsFunc(s.Images, func(pattern string) bool { return matches(fullPattern(pattern), full) }) {
		return denied("the operator has not allowed the image %.200q; see --allow-image", reference)
	}
	return nil
}

// fullPattern spells a pattern of images as [image.Normalize] does a reference,
// so that "python:*" cannot match a registry called python.
func fullPattern(pattern string) string {
	prefix, open := strings.CutSuffix(pattern, "*")
	if !open {
		full, _ := image.Normalize(pattern)
		return full
	}
	if prefix == "" {
		return pattern
	}
	const filler = "zzzz"
	full, err := image.Normalize(prefix + filler)
	if err != nil {
		return ""
	}
	return full[:strings.LastIndex(full, filler)] + "*"
}

type snapshotList struct {
	Snapshots []snapshot.Info `json:"snapshots"`
}

func (s *Server) listSnapshots(*call, none) (snapshotList, error) {
	all, err := snapshot.List()
	return snapshotList{orEmpty(slices.DeleteFunc(all, func(i snapshot.Info) bool { return s.checkSnapshot(i.Name) != nil }))}, err
}

func (s *Server) removeSnapshot(c *call, _ none) (none, error) {
	name := c.request.PathValue("name")
	if err := s.checkSnapshot(name); err != nil {
		return none{}, err
	}
	return none{}, snapshot.Remove(name)
}

type imageRequest struct {
	Reference string `json:"reference"`
}

type imageList struct {
	Images []image.Info `json:"images"`
}

func (s *Server) listImages(*call, none) (imageList, error) {
	all, err := image.List()
	return imageList{orEmpty(slices.DeleteFunc(all, func(i image.Info) bool { return s.checkImage(i.Reference) != nil }))}, err
}

func (s *Server) removeImage(_ *call, in imageRequest) (none, error) {
	if err := s.checkImage(in.Reference); err != nil {
		return none{}, err
	}
	return none{}, image.Remove(in.Reference)
}

func (s *Server) pullImage(c *call, in imageRequest) (image.Info, error) {
	if err := s.checkImage(in.Reference); err != nil {
		return image.Info{}, err
	}
	info, err := fetch.Pull(c.ctx, in.Reference, fetch.Options{})
	return info, blame(err, upstream)
}

func (s *Server) importImage(c *call, in imageRequest) (imageList, error) {
	if err := s.checkImage(in.Reference); err != nil {
		return imageList{}, err
	}
	images, err := fetch.ImportArchive(c.ctx, c.body, in.Reference, fetch.Options{})
	return imageList{images}, blame(err, invalid)
}

// blame gives a failure of no known kind to the likeliest cause.
func blame(err error, cause kind) error {
	if err != nil && classify(err).status == http.StatusInternalServerError {
		return cause("%v", err)
	}
	return err
}
