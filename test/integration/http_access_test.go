//go:build linux

package integration

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestHTTPTokens(t *testing.T) {
	s := startServer(t, "--listen", "127.0.0.1:0")
	mine, token := s.sandbox(nil)
	theirs, theirToken := s.sandbox(nil)
	nobody := s.with("Authorization", "")

	// Every route of the document, so that a new one is covered too.
	open := []string{"/healthz", "/readyz", "/openapi.json"}
	for pattern, operations := range openAPI.Paths {
		for method := range operations {
			route := strings.ToUpper(method) + " " + pathParameter.ReplaceAllString(strings.Replace(pattern, "/v1/sandboxes/{id}", theirs, 1), "x")
			if slices.Contains(open, pattern) {
				nobody.call(route, nil).ok()
				continue
			}
			nobody.call(route, nil).fails(401, "unauthorized", "Bearer")
			s.as(operatorToken+"x").call(route, nil).fails(401, "unauthorized", "wrong")
			s.as(token).call(route, nil).fails(403, "denied", "token")
		}
	}
	_, mac, _ := strings.Cut(token, ".")
	s.as(filepath.Base(theirs)+"."+mac).call("GET "+theirs, nil).fails(401, "unauthorized", "wrong")
	s.as(theirToken).call("GET "+theirs, nil).ok()

	visible := s.as(token).sh(mine, `env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>&1; true`)
	assert.Contains(t, visible, "HOME=")
	s.call("POST /v1/run", fields{"language": "sh", "code": "echo needle-output", "env": fields{"A": "needle-variable"}}).ok()
	s.call("POST /v1/run", fields{"command": []string{"needle-program"}}).fails(422, "command_not_found", "needle")
	s.call("GET "+mine+"/files?path=needle-path", nil).fails(404, "not_found", "needle")
	s.as(token).call("DELETE "+mine, nil).ok()
	s.as(token).call("GET "+mine, nil).fails(401, "unauthorized", "gone")

	public := visible + s.call("GET /metrics", nil).raw + s.call("GET /v1/sandboxes", nil).raw + readText(t, s.log)
	assert.Contains(t, public, `"route":"run","status":422`)
	for _, secret := range []string{operatorToken, mac, theirToken, "needle"} {
		assert.NotContains(t, public, secret)
	}
}

func TestHTTPRefusesForeignOriginsAndHosts(t *testing.T) {
	s := startServer(t, "--listen", "127.0.0.1:0", "--allow-host", "sandbox.example.org", "--allow-origin", "https://app.example.org")
	for _, route := range []string{"POST /v1/run", "POST /mcp"} {
		s.with("Origin", "https://other.example.org").call(route, script("true")).fails(403, "denied", "--allow-origin")
		s.with("Origin", "null").call(route, script("true")).fails(403, "denied", "--allow-origin")
		s.with("Host", "other.example.org").call(route, script("true")).fails(403, "denied", "--allow-host")
	}
	s.with("Origin", "https://app.example.org").call("POST /v1/run", script("true")).ok()
	for _, host := range []string{"Sandbox.example.org:8080", "localhost", "[::1]:80"} {
		s.with("Host", host).call("POST /v1/run", script("true")).ok()
	}
}

func TestHTTPCeiling(t *testing.T) {
	t.Setenv("LISTED", "listed-secret")
	t.Setenv("UNLISTED", "unlisted-secret")
	shared := filepath.Dir(writeText(t, filepath.Join(t.TempDir(), "file"), "shared"))
	config := writeText(t, filepath.Join(t.TempDir(), "ceiling.yaml"), "limits: {mem: 128M}\nsecrets: [LISTED]\ndevices: [/dev/full]\n"+
		"volumes: [{source: "+shared+", target: /data, readOnly: true}]")
	s := startServer(t, "-f", config)
	for _, wider := range []fields{
		{"limits": fields{"mem": "256M"}}, {"limits": fields{"timeout": "1h"}}, {"idleTimeout": "unlimited"},
		{"network": fields{"allowInternet": true}}, {"projectDir": shared}, {"volumes": []fields{{"source": shared, "target": "/data"}}},
		{"volumes": []fields{{"source": "/etc", "readOnly": true}}}, {"secrets": []string{"UNLISTED"}}, {"devices": []string{"/dev/kmsg"}},
		{"gpu": "all"}, {"extraOptions": []string{"-e", "UNLISTED"}}, {"rootfs": shared}, {"image": "alpine"}, {"from": "base"},
	} {
		s.call("POST /v1/run", fields{"command": []string{"true"}, "config": wider}).fails(403, "denied", "")
		s.call("POST /v1/sandboxes", wider).fails(403, "denied", "")
	}
	const look = "cat /data/file /run/secrets/LISTED 2>/dev/null; true"
	whole, _ := s.sandbox(nil)
	assert.Equal(t, "sharedlisted-secret", s.sh(whole, look))
	assert.Equal(t, "sharedlisted-secret", s.call("POST /v1/run", script(look)).ok()["stdout"])
	narrow, _ := s.sandbox(fields{"volumes": []any{}, "secrets": []any{}, "limits": fields{"mem": "64M", "timeout": 5}})
	assert.Empty(t, s.sh(narrow, look))
	s.call("POST "+narrow+"/exec", fields{"command": []string{"true"}, "timeout": 6}).fails(403, "denied", "at most 5s")
	assert.NotContains(t, s.call("GET "+whole, nil).raw+readText(t, s.log), "listed-secret")
}

func TestHTTPListeners(t *testing.T) {
	s := startServer(t)
	socket := strings.TrimPrefix(s.ready.URL, "unix:")
	private := func(path string) {
		info, err := os.Stat(path)
		require.NoError(t, err)
		assert.Equal(t, os.FileMode(0o600), info.Mode().Perm())
	}
	private(socket)
	cli(t, "serve", "--listen", "unix:"+socket).refused(t, "already listening")
	s.crash()
	startServerIn(t, s.state, nil).call("GET /v1/sandboxes", nil).ok()

	site := httptest.NewTLSServer(nil)
	site.Close()
	key, err := x509.MarshalPKCS8PrivateKey(site.TLS.Certificates[0].PrivateKey)
	require.NoError(t, err)
	dir := serverState(t)
	certFile := writeText(t, dir+"/tls/cert", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: site.Certificate().Raw})))
	keyFile := writeText(t, dir+"/tls/key", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
	flags := []string{"--listen", "127.0.0.1:0", "--tls-cert", certFile, "--tls-key", keyFile}
	secure := startServerIn(t, s.state, []string{"NSBOX_TOKEN="}, flags...)
	private(secure.ready.TokenFile)
	token := strings.TrimSpace(readText(t, secure.ready.TokenFile))
	roots := x509.NewCertPool()
	roots.AddCert(site.Certificate())
	secure.client.Transport.(*http.Transport).TLSClientConfig = &tls.Config{RootCAs: roots}
	assert.Contains(t, secure.base, "https://")
	secure.as(token).with("Host", "example.com").call("GET /v1/sandboxes", nil).ok()
	secure.with("Authorization", "").call("GET /v1/sandboxes", nil).fails(401, "unauthorized", "")
	startServerIn(t, s.state, []string{"NSBOX_TOKEN="}, "--listen", "127.0.0.1:0").as(token).call("GET /v1/sandboxes", nil).ok()

	cli(t, append([]string{"serve", "--ro", dir + "/tls"}, flags...)...).refused(t, "would see", keyFile)
	cli(t, "serve", "--listen", "unix:"+dir+"/api.sock", "--ro", dir).refused(t, "would see", "api.sock")
	t.Setenv("NSBOX_STATE_DIR", s.state)
	t.Setenv("NSBOX_TOKEN", "")
	cli(t, "serve", "--listen", "127.0.0.1:0", "--ro", secure.ready.TokenFile+":/token").refused(t, "would see", secure.ready.TokenFile)
	cli(t, "serve", "--listen", "8080").refused(t, "ADDR:PORT")
	t.Setenv("NSBOX_TOKEN", operatorToken)
	cli(t, "serve", "--listen", "127.0.0.1:0", "-e", "NSBOX_TOKEN").refused(t, "token")
	t.Setenv("NSBOX_TOKEN", "short")
	cli(t, "serve", "--listen", "127.0.0.1:0").refused(t, "at least 16")
}
