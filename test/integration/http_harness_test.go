//go:build linux

package integration

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"io"
	"maps"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/internal/treestore"
)

type fields = map[string]any

const operatorToken = "operator-token-for-tests"

// An apiServer is a running nsbox serve, and a client of it.
type apiServer struct {
	t      *testing.T
	cmd    *exec.Cmd
	stdin  io.Closer
	state  string
	log    string // the path of its stderr
	ready  struct{ URL, TokenFile string }
	base   string
	client *http.Client
	header http.Header
}

// serverState returns a state directory whose sandboxes the test's end removes.
// Its path is short enough for a socket.
func serverState(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "s")
	require.NoError(t, err)
	t.Cleanup(func() {
		nsbox := func(args ...string) []byte {
			cmd := exec.Command(binary("nsbox"), args...)
			cmd.Env = append(os.Environ(), "NSBOX_STATE_DIR="+dir)
			output, err := cmd.Output()
			assert.NoError(t, err)
			return output
		}
		var left []struct{ ID string }
		assert.NoError(t, json.Unmarshal(nsbox("ps", "-a", "--json"), &left))
		for _, box := range left {
			nsbox("rm", "-f", box.ID)
		}
		assert.NoError(t, treestore.RemoveAll(dir))
	})
	return dir
}

func startServer(t *testing.T, flags ...string) *apiServer {
	t.Helper()
	return startServerIn(t, serverState(t), []string{"NSBOX_TOKEN=" + operatorToken}, flags...)
}

func startServerIn(t *testing.T, state string, env []string, flags ...string) *apiServer {
	t.Helper()
	s := &apiServer{t: t, state: state, log: filepath.Join(t.TempDir(), "log"), header: http.Header{}}
	s.cmd = exec.Command(binary("nsbox"), append([]string{"serve", "--pool", "1", "--drain-timeout", "20s"}, flags...)...)
	s.cmd.Env = append(append(os.Environ(), "NSBOX_STATE_DIR="+state), env...)
	log, err := os.Create(s.log)
	require.NoError(t, err)
	defer log.Close()
	s.cmd.Stderr = log
	s.stdin, err = s.cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := s.cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, s.cmd.Start())
	t.Cleanup(func() {
		if s.cmd.ProcessState == nil {
			s.stop()
		}
	})
	line, err := bufio.NewReader(stdout).ReadBytes('\n')
	require.NoError(t, err, readText(t, s.log))
	require.NoError(t, json.Unmarshal(line, &s.ready))

	transport := &http.Transport{MaxIdleConnsPerHost: 64}
	s.base, s.client = s.ready.URL, &http.Client{Transport: transport, Timeout: patience}
	if socket, ok := strings.CutPrefix(s.ready.URL, "unix:"); ok {
		s.base = "http://nsbox"
		transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		}
	} else {
		s.header.Set("Authorization", "Bearer "+operatorToken)
	}
	return s
}

func (s *apiServer) stop() {
	s.t.Helper()
	s.client.CloseIdleConnections()
	require.NoError(s.t, s.cmd.Process.Signal(syscall.SIGTERM))
	require.NoError(s.t, s.cmd.Wait(), readText(s.t, s.log))
}

func (s *apiServer) crash() {
	require.NoError(s.t, s.cmd.Process.Kill())
	require.Error(s.t, s.cmd.Wait())
}

// with returns a client that sends another header, or leaves it out.
func (s *apiServer) with(name, value string) *apiServer {
	other := *s
	if other.header = s.header.Clone(); value == "" {
		other.header.Del(name)
	} else {
		other.header.Set(name, value)
	}
	return &other
}

func (s *apiServer) as(token string) *apiServer { return s.with("Authorization", "Bearer "+token) }

// open sends "METHOD PATH". A string is sent as it is, and another body as JSON.
func (s *apiServer) open(ctx context.Context, route string, body any) (*http.Response, error) {
	method, path, _ := strings.Cut(route, " ")
	var reader io.Reader
	switch body := body.(type) {
	case nil:
	case string:
		reader = strings.NewReader(body)
	case io.Reader:
		reader = body
	default:
		data, _ := json.Marshal(body)
		reader = bytes.NewReader(data)
	}
	request, err := http.NewRequestWithContext(ctx, method, s.base+path, reader)
	if err != nil {
		return nil, err
	}
	maps.Copy(request.Header, s.header)
	if host := s.header.Get("Host"); host != "" {
		request.Host = host
	}
	return s.client.Do(request)
}

type apiReply struct {
	t      *testing.T
	status int
	header http.Header
	raw    string
	json   fields
}

func (s *apiServer) fetch(route string, body any) (apiReply, error) {
	response, err := s.open(s.t.Context(), route, body)
	if err != nil {
		return apiReply{}, err
	}
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	reply := apiReply{t: s.t, status: response.StatusCode, header: response.Header, raw: string(data)}
	if err == nil && response.Header.Get("Content-Type") == "application/json" {
		err = json.Unmarshal(data, &reply.json)
	}
	return reply, err
}

// call also holds every reply against the OpenAPI document.
func (s *apiServer) call(route string, body any) apiReply {
	s.t.Helper()
	reply, err := s.fetch(route, body)
	require.NoError(s.t, err, route)
	s.checkDocumented(route, reply)
	return reply
}

func (r apiReply) ok() fields {
	r.t.Helper()
	require.Less(r.t, r.status, 300, r.raw)
	return r.json
}

func (r apiReply) fails(status int, code, message string) {
	r.t.Helper()
	if assert.Equal(r.t, status, r.status, "%.300s", r.raw) {
		failure := r.json["error"].(fields)
		assert.Equal(r.t, code, failure["code"])
		assert.Contains(r.t, failure["message"], message)
	}
}

// sandbox creates one, and returns its path and its token.
func (s *apiServer) sandbox(config any) (path, token string) {
	s.t.Helper()
	created := s.call("POST /v1/sandboxes", config).ok()
	return "/v1/sandboxes/" + created["id"].(string), created["token"].(string)
}

func script(text string) fields { return fields{"command": []string{"sh", "-c", text}} }

// sh requires success, and returns the trimmed output.
func (s *apiServer) sh(box, text string) string {
	s.t.Helper()
	reply := s.call("POST "+box+"/exec", script(text)).ok()
	require.Zero(s.t, reply["exitCode"], reply)
	return strings.TrimSpace(reply["stdout"].(string))
}

func (s *apiServer) metric(name string) float64 {
	for line := range strings.Lines(s.call("GET /metrics", nil).raw) {
		if text, ok := strings.CutPrefix(line, name+" "); ok {
			value, _ := strconv.ParseFloat(strings.TrimSpace(text), 64)
			return value
		}
	}
	return 0
}

var openAPI struct {
	once       sync.Once
	Components struct{ Schemas map[string]*jsonschema.Schema }
	Paths      map[string]map[string]struct {
		Security  *[]any
		Responses map[string]struct {
			Content map[string]struct{ Schema *jsonschema.Schema }
		}
	}
}

func (s *apiServer) loadOpenAPI() {
	openAPI.once.Do(func() {
		document, err := s.fetch("GET /openapi.json", nil)
		require.NoError(s.t, err)
		require.NoError(s.t, json.Unmarshal([]byte(strings.ReplaceAll(document.raw, "#/components/schemas/", "#/$defs/")), &openAPI))
	})
}

var pathParameter = regexp.MustCompile(`\{\w+\}`)

func (s *apiServer) checkDocumented(route string, reply apiReply) {
	s.t.Helper()
	s.loadOpenAPI()
	method, path, _ := strings.Cut(route, " ")
	path, _, _ = strings.Cut(path, "?")
	schema := &jsonschema.Schema{Ref: "#/$defs/ErrorReply"}
	for pattern, operations := range openAPI.Paths {
		if matches, _ := filepath.Match(pathParameter.ReplaceAllString(pattern, "*"), path); !matches || reply.status >= 400 {
			continue
		}
		response, ok := operations[strings.ToLower(method)].Responses[strconv.Itoa(reply.status)]
		require.True(s.t, ok, "%s answered %d, which is not documented", route, reply.status)
		mediaType, _, _ := strings.Cut(reply.header.Get("Content-Type"), ";")
		content, ok := response.Content[mediaType]
		require.True(s.t, ok || reply.raw == "", "%s answered %s, which is not documented", route, mediaType)
		if schema = content.Schema; schema == nil || reply.json == nil {
			return
		}
	}
	resolved, err := (&jsonschema.Schema{Ref: schema.Ref, Defs: openAPI.Components.Schemas}).CloneSchemas().Resolve(nil)
	require.NoError(s.t, err)
	require.NoError(s.t, resolved.Validate(reply.json), "%s: %.300s", route, reply.raw)
}
