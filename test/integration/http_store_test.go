//go:build linux

package integration

import (
	"bytes"
	"net/http"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestHTTPReviewsAndCommitsChanges(t *testing.T) {
	dir := newProject(t, "echo old >a; echo old >b")
	s := startServer(t, "-w", dir, "--overlay")
	s.call("POST /v1/sandboxes", fields{"overlay": false}).fails(403, "denied", "no writes")
	box, token := s.sandbox(nil)
	assert.Equal(t, []any{}, s.as(token).call("GET "+box+"/diff", nil).ok()["changes"])
	s.sh(box, "echo new >a; echo new >b")
	assert.Len(t, s.as(token).call("GET "+box+"/diff", nil).ok()["changes"], 2)
	assert.Contains(t, s.as(token).call("GET "+box+"/patch", nil).raw, "-old\n+new\n")
	s.as(token).call("POST "+box+"/commit", nil).fails(403, "denied", "operator")
	s.call("POST "+box+"/commit", fields{"git": true}).fails(403, "denied", "hooks")

	s.call("POST "+box+"/kill", nil).ok()
	onHost(t, dir, "echo host >b")
	clash := s.call("POST "+box+"/commit", nil)
	clash.fails(409, "conflict", "b")
	assert.Equal(t, []any{"b"}, clash.json["error"].(fields)["paths"])
	assert.Equal(t, "old\n", readText(t, dir+"/a"))
	assert.Len(t, s.call("POST "+box+"/commit", fields{"force": true}).ok()["applied"], 2)
	assert.Equal(t, "new\n", readText(t, dir+"/b"))
}

func TestHTTPSnapshots(t *testing.T) {
	s := startServer(t, "--allow-snapshot", "team-*")
	box, token := s.sandbox(nil)
	s.sh(box, "echo kept >file")
	s.call("GET "+box+"/diff", nil).fails(400, "invalid", "overlay")
	s.call("GET "+box+"/patch", nil).fails(400, "invalid", "overlay")
	s.as(token).call("POST "+box+"/snapshot", fields{"name": "team-a"}).fails(403, "denied", "operator")
	s.call("POST "+box+"/snapshot", fields{"name": "other"}).fails(403, "denied", "--allow-snapshot")
	s.call("POST "+box+"/snapshot", fields{"name": "team-/../other"}).fails(400, "invalid", "name")
	s.call("POST /v1/sandboxes", fields{"from": "team-/../other"}).fails(400, "invalid", "name")
	s.call("POST "+box+"/snapshot", fields{"name": "team-a"}).ok()
	s.call("POST "+box+"/snapshot", fields{"name": "team-a"}).fails(409, "conflict", "exists")

	copied, _ := s.sandbox(fields{"from": "team-a"})
	assert.Equal(t, "kept", s.sh(copied, "cat file"))
	assert.Equal(t, "kept\n", s.call("POST /v1/run", fields{"command": []string{"cat", "file"}, "config": fields{"From": "team-a"}}).ok()["stdout"])
	assert.Len(t, s.call("GET /v1/snapshots", nil).ok()["snapshots"], 1)

	other := startServerIn(t, s.state, nil, "--instance", "other")
	assert.Empty(t, other.call("GET /v1/snapshots", nil).ok()["snapshots"])
	other.call("DELETE /v1/snapshots/team-a", nil).fails(403, "denied", "team-a")
	s.call("DELETE /v1/snapshots/team-a", nil).ok()
	s.call("POST /v1/sandboxes", fields{"from": "team-a"}).fails(404, "not_found", "team-a")
}

func TestHTTPImages(t *testing.T) {
	registry := localRegistry(t, func(*http.Request) {})
	image := smallImage(t, v1.Config{Cmd: []string{"cat", "/app/data"}})
	listed, unlisted := registry+"/team/app:1", registry+"/other/app:1"
	for _, reference := range []string{listed, unlisted} {
		parsed, err := name.ParseReference(reference)
		require.NoError(t, err)
		require.NoError(t, remote.Write(parsed, image))
	}
	s := startServer(t, "--allow-image", registry+"/team/*", "--allow-image", "small:*")

	s.call("POST /v1/images/pull", fields{"reference": unlisted}).fails(403, "denied", "--allow-image")
	s.call("POST /v1/images/pull", fields{"reference": registry + "/team/none"}).fails(502, "upstream", "none")
	s.call("POST /v1/sandboxes", fields{"image": listed}).fails(404, "not_found", "app")
	s.call("POST /v1/images/pull", fields{"reference": listed}).ok()
	assert.Equal(t, "from the image", s.call("POST /v1/run", fields{"config": fields{"image": listed}}).ok()["stdout"])

	var archive bytes.Buffer
	require.NoError(t, tarball.Write(name.MustParseReference("anything:1"), image, &archive))
	s.call("POST /v1/images/import?reference=small", "no archive").fails(400, "invalid", "")
	s.call("POST /v1/images/import?reference=small", &archive).ok()
	// This is a registry called small, not a tag of that image.
	s.call("POST /v1/sandboxes", fields{"image": "small:5000/app"}).fails(403, "denied", "--allow-image")
	box, _ := s.sandbox(fields{"image": "small"})
	assert.Equal(t, "new", s.sh(box, "cat /app/new"))

	assert.Len(t, s.call("GET /v1/images", nil).ok()["images"], 2)
	s.call("DELETE /v1/images?reference=small", nil).ok()
	s.call("DELETE /v1/images?reference=small", nil).fails(404, "not_found", "small")
}
