//go:build linux

package main

import (
	"bufio"
	"crypto/tls"
	"encoding/pem"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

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

// lineProbe starts a program that answers each line with a figure, and returns
// a [Case.Measure] that asks it.
func (b *Bench) lineProbe(args ...string) (func() (float64, error), error) {
	cmd := exec.CommandContext(b.Context, args[0], args[1:]...)
	cmd.Env, cmd.Stderr = commandEnv(), os.Stderr
	input, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	output, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	b.Cleanup(func() { _, _ = input.Close(), cmd.Wait() })
	lines := bufio.NewReader(output)
	return func() (float64, error) {
		if _, err := io.WriteString(input, "\n"); err != nil {
			return 0, err
		}
		line, err := lines.ReadString('\n')
		if err != nil {
			return 0, err
		}
		return strconv.ParseFloat(strings.TrimSpace(line), 64)
	}, nil
}

// difference returns a [Case.Measure] of how much a exceeds b.
func difference(a, b func() (float64, error)) func() (float64, error) {
	return func() (float64, error) {
		first, errA := a()
		second, errB := b()
		return first - second, errors.Join(errA, errB)
	}
}
