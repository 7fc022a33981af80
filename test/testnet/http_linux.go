package testnet

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// ServeHTTP gives name a public address of its own, which it returns, and
// serves handler there on port 80 until the test ends.
func (w *World) ServeHTTP(t testing.TB, name string, handler http.Handler) string {
	t.Helper()
	return w.serveSite(t, name, handler, nil)
}

// ServeHTTPS is like ServeHTTP on port 443, with a certificate that
// [World.CAFile] vouches for.
func (w *World) ServeHTTPS(t testing.TB, name string, handler http.Handler) string {
	t.Helper()
	return w.serveSite(t, name, handler, &tls.Config{Certificates: []tls.Certificate{w.Certificate(t, name)}})
}

func (w *World) serveSite(t testing.TB, name string, handler http.Handler, secure *tls.Config) string {
	t.Helper()
	w.mu.Lock()
	w.sites++
	addr := fmt.Sprintf("203.0.113.%d", 127+w.sites)
	w.mu.Unlock()
	server := &http.Server{Handler: handler, TLSConfig: secure, ErrorLog: log.New(io.Discard, "", 0), ReadHeaderTimeout: time.Minute}
	port := ":80"
	if secure != nil {
		port = ":443"
	}
	listener, err := w.Listen(addr + port)
	require.NoError(t, err)
	t.Cleanup(func() { _ = server.Close() })
	go func() {
		if secure != nil {
			_ = server.ServeTLS(listener, "", "")
		} else {
			_ = server.Serve(listener)
		}
	}()
	w.DNS.Set(name, addr)
	return addr
}

type authority struct {
	once sync.Once
	tls.Certificate
}

func (w *World) authority(t testing.TB) *tls.Certificate {
	w.ca.once.Do(func() {
		w.ca.Certificate = issue(t, nil, &x509.Certificate{
			Subject: pkix.Name{CommonName: "nsbox test CA"}, IsCA: true, KeyUsage: x509.KeyUsageCertSign,
		})
	})
	return &w.ca.Certificate
}

// Certificate returns a server certificate for names.
func (w *World) Certificate(t testing.TB, names ...string) tls.Certificate {
	t.Helper()
	return issue(t, w.authority(t), &x509.Certificate{
		Subject: pkix.Name{CommonName: names[0]}, DNSNames: names,
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	})
}

// CAFile writes the network's root certificate to a PEM file and returns its
// path, which suits SSL_CERT_FILE.
func (w *World) CAFile(t testing.TB) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "ca.pem")
	block := &pem.Block{Type: "CERTIFICATE", Bytes: w.authority(t).Leaf.Raw}
	require.NoError(t, os.WriteFile(path, pem.EncodeToMemory(block), 0o644))
	return path
}

// issue signs template with ca, or with its own key if ca is nil.
func issue(t testing.TB, ca *tls.Certificate, template *x509.Certificate) tls.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	if ca == nil {
		ca = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	template.BasicConstraintsValid = true
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	der, err := x509.CreateCertificate(rand.Reader, template, ca.Leaf, key.Public(), ca.PrivateKey)
	require.NoError(t, err)
	leaf, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}
}
