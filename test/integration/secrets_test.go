//go:build linux

package integration

import (
	"bufio"
	"compress/gzip"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/test/testnet"
)

const (
	secretValue       = "sk-live-4f9a/Zq7+real"
	secretPlaceholder = "nsbox-secret-TOKEN-placeholder"
)

func TestSecretFileIsPrivateAndReadOnly(t *testing.T) {
	t.Setenv("KEY", "line one\nline two\n")
	script := `stat -c '%a %U' /run/secrets /run/secrets/KEY; cat /run/secrets/KEY; echo "[$KEY]"; ! touch /run/secrets/x 2>/dev/null`
	assert.Equal(t, "700 sandbox\n400 sandbox\nline one\nline two\n[]", runShell(t, script, "--secret", "KEY").ok(t))

	config := nsbox.Config{Secrets: []nsbox.Secret{{Name: "KEY", Value: secretValue}}}
	assert.Equal(t, secretValue, shell(t, newBox(t, config), "cat /run/secrets/KEY"))
	assert.NotContains(t, fmt.Sprintf("%v %+v %#v", config, config, config), secretValue)
}

func TestSecretRefusals(t *testing.T) {
	t.Setenv("TOKEN", secretValue)
	t.Setenv("LINES", secretValue+"\r\nX-Injected: 1")
	for want, flags := range map[string][]string{
		"empty or not set":            {"--secret", "UNSET"},
		"secret number 1":             {"--secret", secretValue},
		"one exact name":              {"--secret", "TOKEN@*.example.org"},
		"no scheme, port":             {"--secret", "TOKEN@api.example.org:443"},
		"one line":                    {"--secret", "LINES@api.example.org"},
		"--allow api.example.org:443": {"--secret", "TOKEN@api.example.org"},
		"give it one way":             {"--secret", "TOKEN", "--secret", "TOKEN@api.example.org"},
		"remove the variable":         {"--secret", "TOKEN@api.example.org", "-e", "TOKEN"},
	} {
		for _, o := range []outcome{runShell(t, "true", flags...), cli(t, append([]string{"start"}, flags...)...)} {
			o.refused(t, want)
			assert.NotContains(t, o.stderr, secretValue)
		}
	}
}

// A secretSite records the requests that reach it.
type secretSite struct {
	*http.ServeMux
	mu   sync.Mutex
	seen []*http.Request
}

func (s *secretSite) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	s.seen = append(s.seen, r)
	s.mu.Unlock()
	s.ServeMux.ServeHTTP(w, r)
}

// take returns the requests since the last call.
func (s *secretSite) take() []*http.Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	seen := s.seen
	s.seen = nil
	return seen
}

func (s *secretSite) authorization(t *testing.T) string {
	t.Helper()
	seen := s.take()
	require.NotEmpty(t, seen)
	return seen[len(seen)-1].Header.Get("Authorization")
}

func newSecretSite() *secretSite {
	site := &secretSite{ServeMux: http.NewServeMux()}
	site.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok") })
	site.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) {
		got := r.Header.Get("Authorization")
		w.Header().Set("X-Echo", got)
		w.WriteHeader(http.StatusEarlyHints)
		w.Header().Set("Trailer", "X-Last")
		if encoding := r.URL.Query().Get("encoding"); encoding != "" {
			w.Header().Set("Content-Encoding", encoding)
			packer := gzip.NewWriter(w)
			_, _ = io.WriteString(packer, "got "+got)
			_ = packer.Close()
		} else {
			_, _ = io.WriteString(w, "got "+got)
		}
		w.Header().Set("X-Last", got)
	})
	return site
}

func TestSecretIsSwappedInForItsHostAlone(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	api, other, forged := newSecretSite(), newSecretSite(), newSecretSite()
	world.ServeHTTPS(t, "api.example.org", api)
	world.ServeHTTPS(t, "other.example.org", other)
	world.DNS.Set("forged.example.org", world.ServeHTTPS(t, "impostor.example.org", forged))
	ca := world.CAFile(t)
	t.Setenv("SSL_CERT_FILE", ca)
	t.Setenv("PATH", os.Getenv("NSBOX_BIN_DIR")+":"+os.Getenv("PATH"))
	t.Setenv("TOKEN", secretValue+"\r\n")
	node, err := exec.LookPath("node")
	require.NoError(t, err)
	box := newBox(t, nsbox.Config{
		Network: nsbox.Network{AllowList: []string{"*.example.org:443"}},
		Secrets: []nsbox.Secret{{Name: "TOKEN", Host: "API.example.org."}, {Name: "TOKEN", Host: "forged.example.org"}},
		Volumes: []nsbox.Volume{{Source: ca, Target: "/run/world.pem", ReadOnly: true}, {Source: node, Target: "/run/node", ReadOnly: true}},
	})
	const curl = `curl -sS -H "Authorization: Bearer $TOKEN" `

	t.Run("common clients need no set-up", func(t *testing.T) {
		assert.Equal(t, secretPlaceholder, shell(t, box, "echo $TOKEN"))
		for _, script := range []string{
			curl + "--http2 https://api.example.org",
			curl + "--http1.1 -d body https://api.example.org",
			`python3 -c "from urllib.request import *; print(urlopen(Request('https://api.example.org', headers={'Authorization': 'Bearer $TOKEN'})).read().decode())"`,
			`/run/node -e "fetch('https://api.example.org', {headers: {Authorization: 'Bearer $TOKEN'}}).then(r => r.text()).then(console.log)"`,
			`git -c http.extraHeader="Authorization: Bearer $TOKEN" ls-remote https://api.example.org/r.git >/dev/null 2>&1; echo ok`,
		} {
			assert.Equal(t, "ok", shell(t, box, script), script)
			assert.Equal(t, "Bearer "+secretValue, api.authorization(t), script)
		}
	})
	t.Run("Basic credentials", func(t *testing.T) {
		encoded := base64.StdEncoding.EncodeToString([]byte("git:" + secretValue))
		assert.Equal(t, "got Basic "+strings.Repeat("*", len(encoded)), shell(t, box, `curl -sS -u "git:$TOKEN" https://api.example.org/echo`))
		assert.Equal(t, "Basic "+encoded, api.authorization(t))
	})
	t.Run("only headers change", func(t *testing.T) {
		shell(t, box, curl+`"https://api.example.org/a%2Fb?key=$TOKEN;x"`)
		assert.Equal(t, "/a%2Fb?key="+secretPlaceholder+";x", api.take()[0].RequestURI)
	})
	t.Run("another host keeps its own TLS and gets the placeholder", func(t *testing.T) {
		assert.Equal(t, "ok", shell(t, box, curl+"--cacert /run/world.pem https://other.example.org"))
		assert.Equal(t, "Bearer "+secretPlaceholder, other.authorization(t))
	})
	t.Run("an echo is masked", func(t *testing.T) {
		stars := "Bearer " + strings.Repeat("*", len(secretValue))
		for _, flags := range []string{"--http1.1 https://api.example.org/echo", "--compressed https://api.example.org/echo?encoding=gzip"} {
			output := shell(t, box, curl+"-D- "+flags)
			assert.Equal(t, "Bearer "+secretValue, api.authorization(t))
			assert.Equal(t, 4, strings.Count(output, stars), "in the hint, header, body and trailer: %s", output)
			assert.NotContains(t, output, secretValue)
		}
		assert.Contains(t, shell(t, box, curl+"https://api.example.org/echo?encoding=br"), "cannot be checked")
		api.take()
	})
	t.Run("name, SNI and Host must agree", func(t *testing.T) {
		const status = curl + "-o /dev/null -w '%{http_code}' "
		assert.Equal(t, "421", shell(t, box, status+"-H 'Host: other.example.org' https://api.example.org"))
		assert.Equal(t, "421", shell(t, box, status+"--http1.1 --request-target https://other.example.org/ https://api.example.org"))
		assert.Equal(t, "405", shell(t, box, status+"-X TRACE https://api.example.org"))
		assert.Equal(t, "431", shell(t, box, status+`-H "X: $(yes $TOKEN | head -20 | tr '\n' ' ')" https://api.example.org`))
		assert.Equal(t, "000", shell(t, box, status+"-k --connect-to ::api.example.org https://other.example.org 2>/dev/null || true"))
		assert.Empty(t, append(api.take(), other.take()...))
	})
	t.Run("the host's certificate is verified", func(t *testing.T) {
		assert.Contains(t, shell(t, box, curl+"-k https://forged.example.org"), "failed to verify certificate")
		assert.Empty(t, forged.take())
	})
	t.Run("a reply streams", func(t *testing.T) {
		next := make(chan struct{})
		api.HandleFunc("/events", func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.WriteString(w, "data: first\n")
			_ = http.NewResponseController(w).Flush()
			<-next
		})
		defer close(next)
		reader, writer := io.Pipe()
		defer reader.Close()
		cmd := box.Command(t.Context(), "curl", "-sSN", "https://api.example.org/events")
		cmd.Stdout = writer
		require.NoError(t, cmd.Start())
		t.Cleanup(func() { _ = cmd.Wait() })
		line, err := bufio.NewReader(reader).ReadString('\n')
		require.NoError(t, err)
		assert.Equal(t, "data: first\n", line)
	})
	t.Run("a WebSocket is carried and masked", func(t *testing.T) {
		api.HandleFunc("/socket", func(w http.ResponseWriter, r *http.Request) {
			conn, stream, err := http.NewResponseController(w).Hijack()
			if assert.NoError(t, err) {
				defer conn.Close()
				_, _ = io.WriteString(conn, "HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
				line, _ := stream.ReadString('\n')
				_, _ = io.WriteString(conn, r.Header.Get("X-Key")+line)
			}
		})
		assert.Equal(t, strings.Repeat("*", len(secretValue))+"ping", shell(t, box, `python3 -c "
import socket, ssl
s = ssl.create_default_context().wrap_socket(socket.create_connection(('api.example.org', 443)), server_hostname='api.example.org')
s.sendall(b'GET /socket HTTP/1.1\r\nHost: api.example.org\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nX-Key: $TOKEN\r\n\r\n')
f = s.makefile()
while f.readline().strip(): pass
s.sendall(b'ping\n')
print(f.readline())"`))
	})
	t.Run("the value is nowhere inside", func(t *testing.T) {
		assert.NotContains(t, shell(t, box, "cat /proc/*/environ /proc/*/cmdline /run/nsbox-ca/* /run/secrets/* 2>/dev/null; true"), secretValue)
	})
	t.Run("the policy still decides", func(t *testing.T) {
		api.take()
		o := runShell(t, curl+"https://api.example.org", "--secret", "TOKEN@api.example.org", "--allow", "other.example.org:443")
		assert.Contains(t, o.stdout+o.stderr, "network policy")
		assert.Empty(t, api.take())
	})
	t.Run("in a detached sandbox", func(t *testing.T) {
		id := cli(t, "start", "--secret", "TOKEN@api.example.org", "--allow", "api.example.org:443").ok(t)
		defer cli(t, "rm", "-f", id)
		assert.Equal(t, "ok", cli(t, "exec", id, "sh", "-c", curl+"https://api.example.org").ok(t))
		assert.Equal(t, "Bearer "+secretValue, api.authorization(t))
		assert.NotContains(t, cli(t, "status", "--json", id).ok(t), secretValue)
		assert.Empty(t, finish(t, hostCommand(t, "grep", "-rlF", "-D", "skip", secretValue, os.Getenv("NSBOX_STATE_DIR"))).stdout)
	})
	t.Run("in a server, which links the proxy", func(t *testing.T) {
		server := startServer(t, "--secret", "TOKEN@api.example.org", "--allow", "api.example.org:443", "--pool", "1")
		assert.Equal(t, "ok", server.call("POST /v1/run", script(curl+"https://api.example.org")).ok()["stdout"])
		assert.Equal(t, "Bearer "+secretValue, api.authorization(t))
		box, _ := server.sandbox(nil)
		assert.Equal(t, "ok", server.sh(box, curl+"https://api.example.org"))
		assert.Equal(t, "Bearer "+secretValue, api.authorization(t))
	})
	t.Run("without nsboxd", func(t *testing.T) {
		alone := filepath.Join(t.TempDir(), "nsbox")
		require.NoError(t, os.WriteFile(alone, []byte(readText(t, binary("nsbox"))), 0o755))
		cmd := hostCommand(t, alone, "run", "--secret", "TOKEN@api.example.org", "--allow-internet", "true")
		cmd.Env = append(os.Environ(), "PATH=")
		finish(t, cmd).refused(t, "needs nsboxd")
	})
}

func TestSecretStaysOutOfSnapshotsAndState(t *testing.T) {
	world := testnet.Enter(t)
	if world == nil {
		return
	}
	importImage(t, v1.Config{})
	t.Setenv("PATH", os.Getenv("NSBOX_BIN_DIR")+":"+os.Getenv("PATH"))
	box := newBox(t, nsbox.Config{
		Image:   "small",
		Network: nsbox.Network{AllowList: []string{"api.example.org:443"}},
		Secrets: []nsbox.Secret{{Name: "KEY", Value: secretValue}, {Name: "TOKEN", Host: "api.example.org", Value: secretValue}},
	})
	assert.Equal(t, secretValue, shell(t, box, "cat /run/secrets/KEY; echo kept-marker >/run/kept"))
	takeSnapshot(t, box, "with-secrets")
	holds := func(text string) bool {
		return finish(t, hostCommand(t, "grep", "-rqF", "-D", "skip", text, os.Getenv("NSBOX_STATE_DIR"))).code == 0
	}
	assert.True(t, holds("kept-marker"))
	assert.False(t, holds(secretValue))
	assert.Equal(t, "/run/kept", runShell(t, "ls -d /run/kept /run/secrets/* /run/nsbox-ca/* 2>/dev/null; :", "--from", "with-secrets").ok(t))
}
