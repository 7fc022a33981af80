//go:build linux

package main

import (
	"crypto/tls"
	"encoding/pem"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"

	"github.com/nsbox/nsbox/test/testnet"
)

func init() { register(Suite{Name: "secrets", Run: benchSecrets, OwnNetwork: true}) }

// The name in httptest's certificate.
const secretHost = "example.com"

// secretClient times one request on its kept connection for each line of input.
const secretClient = `
import http.client, os, ssl, sys, time
context = ssl.create_default_context()
context.load_verify_locations(sys.argv[1])
connection = http.client.HTTPSConnection("` + secretHost + `", context=context)
for _ in sys.stdin:
    start = time.perf_counter()
    connection.request("GET", "/", headers={"Authorization": "Bearer " + os.environ["TOKEN"]})
    assert connection.getresponse().read() == b"authorized"
    print((time.perf_counter() - start) * 1000)
`

func benchSecrets(b *Bench) error {
	const value = "sk-0123456789abcdef"
	ca, err := serveSecretHost(b, value)
	if err != nil {
		return err
	}
	run := func(flags ...string) []string {
		base := []string{"env", "TOKEN=" + value, "SSL_CERT_FILE=" + ca, b.Binary("nsbox"), "run", "--ro", ca, "--allow", secretHost + ":443"}
		return slices.Concat(base, flags)
	}
	direct, swapped := run("-e", "TOKEN"), run("--secret", "TOKEN@"+secretHost)
	client := []string{"--", "python3", "-c", secretClient, ca}
	timeDirect, err := b.lineProbe(slices.Concat(direct, client)...)
	if err != nil {
		return err
	}
	timeSwapped, err := b.lineProbe(slices.Concat(swapped, client)...)
	if err != nil {
		return err
	}
	return errors.Join(
		b.Compare(Comparison{Title: "An HTTPS request on a kept connection", Rounds: 1000, Cases: []Case{
			{Name: "the value in a variable", Measure: timeDirect},
			{Name: "the value swapped in", Measure: timeSwapped},
			{Name: "added by the swap", Measure: difference(timeSwapped, timeDirect), Target: Target{AtMost: 1}},
		}}),
		b.Compare(Comparison{Title: "/bin/true with a network", Rounds: 100, Cases: []Case{
			{Name: "no secret", Run: Command(run("true")...)},
			{Name: "a secret file", Run: Command(run("--secret", "TOKEN", "true")...)},
			{Name: "a secret with a host", Run: Command(append(swapped, "true")...)},
		}}))
}

// serveSecretHost returns the file of the certificate to trust.
func serveSecretHost(b *Bench, value string) (string, error) {
	const address = "203.0.113.44"
	world, err := testnet.Inside()
	if err != nil {
		return "", err
	}
	listener, err := world.Listen(address + ":443")
	if err != nil {
		return "", err
	}
	world.DNS.Set(secretHost, address)
	server := &httptest.Server{Listener: listener, TLS: &tls.Config{}, Config: &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Authorization") == "Bearer "+value {
				_, _ = io.WriteString(w, "authorized")
			}
		}),
	}}
	server.StartTLS()
	b.Cleanup(server.Close)
	dir, err := b.TempDir()
	if err != nil {
		return "", err
	}
	ca := filepath.Join(dir, "ca.pem")
	return ca, os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o644)
}
