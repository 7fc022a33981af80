package main

import (
	"cmp"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/nsbox/nsbox/internal/statedir"
	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/rootfs"
)

const (
	tokenVariable = "NSBOX_TOKEN"
	minToken      = 16
	maxSocketPath = 107
)

// An endpoint is where the server listens, and the token that goes with that.
type endpoint struct {
	address, certFile, keyFile string

	listener         net.Listener
	url, socket      string // socket is empty on TCP
	token, tokenFile string

	// names are those that the address and the certificate give the server.
	names []string

	temporary string
}

func (e *endpoint) open(dir string, private bool) (err error) {
	e.token = strings.TrimSpace(os.Getenv(tokenVariable))
	// Nothing that the server starts has a use for it.
	if err := os.Unsetenv(tokenVariable); err != nil {
		return err
	}
	socket, isUnix := strings.CutPrefix(e.address, "unix:")
	switch {
	case (e.certFile == "") != (e.keyFile == ""):
		return errors.New("--tls-cert and --tls-key go together")
	case e.address != "" && !isUnix:
		return e.openTCP(dir)
	case e.certFile != "":
		return errors.New("TLS needs --listen ADDR:PORT")
	case isUnix && (socket == "" || socket[0] == '@'):
		return errors.New("--listen unix: needs the path of a file, whose permissions then guard the server")
	case isUnix:
		return e.openUnix(socket)
	}
	const name = "api.sock"
	if private && len(filepath.Join(dir, name)) > maxSocketPath {
		if e.temporary, err = os.MkdirTemp("", "nsbox-"); err != nil {
			return err
		}
	}
	return e.openUnix(filepath.Join(cmp.Or(e.temporary, dir), name))
}

func (e *endpoint) openUnix(path string) (err error) {
	if e.socket, err = filepath.Abs(path); err != nil {
		return err
	}
	if len(e.socket) > maxSocketPath {
		return fmt.Errorf("the socket's path %s is above the limit of %d bytes; choose another with --listen unix:PATH", e.socket, maxSocketPath)
	}
	if info, err := os.Lstat(e.socket); err == nil && info.Mode().Type() == fs.ModeSocket {
		conn, err := net.Dial("unix", e.socket)
		if err == nil {
			return errors.Join(fmt.Errorf("a server is already listening on %s", e.socket), conn.Close())
		}
		if errors.Is(err, syscall.ECONNREFUSED) { // a killed one left it
			_ = os.Remove(e.socket)
		}
	}
	// The socket is never open to others, not even until a chmod.
	defer syscall.Umask(syscall.Umask(0o177))
	e.url = "unix:" + e.socket
	e.listener, err = net.Listen("unix", e.socket)
	return err
}

func (e *endpoint) openTCP(dir string) error {
	host, _, err := net.SplitHostPort(e.address)
	if err != nil {
		return fmt.Errorf("--listen %s: write unix:PATH, or ADDR:PORT as in 127.0.0.1:8080", e.address)
	}
	source := "$" + tokenVariable
	if e.token == "" {
		e.tokenFile = filepath.Join(dir, "token")
		source = e.tokenFile
		if e.token, err = keepToken(e.tokenFile); err != nil {
			return err
		}
	}
	if len(e.token) < minToken || strings.ContainsFunc(e.token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return fmt.Errorf("the token in %s needs at least %d printable ASCII characters and no space; make one with: openssl rand -hex 32", source, minToken)
	}
	if e.listener, err = net.Listen("tcp", e.address); err != nil {
		return err
	}
	e.url = "http://" + e.listener.Addr().String()
	if host != "" {
		e.names = []string{host}
	}
	if e.certFile == "" {
		return nil
	}
	certificate, err := tls.LoadX509KeyPair(e.certFile, e.keyFile)
	if err != nil {
		return fmt.Errorf("--tls-cert and --tls-key: %w", err)
	}
	e.listener = tls.NewListener(e.listener, &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12})
	e.url, e.names = "https://"+e.listener.Addr().String(), append(e.names, certificate.Leaf.DNSNames...)
	return nil
}

// keepToken returns the token in a file, which appears whole if there is none.
func keepToken(path string) (string, error) {
	draft := path + "." + rand.Text()
	if err := os.WriteFile(draft, []byte(rand.Text()+rand.Text()+"\n"), 0o600); err != nil {
		return "", err
	}
	defer os.Remove(draft)
	if err := os.Link(draft, path); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err
	}
	token, err := os.ReadFile(path)
	return strings.TrimSpace(strings.TrimPrefix(string(token), "\ufeff")), err
}

// checkHiddenFrom refuses a ceiling that would give a workload the operator's powers.
func (e *endpoint) checkHiddenFrom(ceiling nsbox.Config) error {
	leaks := func(text string) bool { return len(e.token) >= minToken && strings.Contains(text, e.token) }
	leaked := leaks(strings.Join(ceiling.Env, "\x00")) || leaks(strings.Join(ceiling.StartArgs, "\x00"))
	for _, secret := range ceiling.Secrets {
		leaked = leaked || secret.Name == tokenVariable || leaks(os.Getenv(secret.Name))
	}
	if leaked {
		return errors.New("the config would pass the server's token into sandboxes; take it out of the variables and secrets")
	}
	shown := []string{ceiling.ProjectDir, ceiling.Rootfs}
	for _, volume := range ceiling.Volumes {
		shown = append(shown, volume.Source)
	}
	state, _ := statedir.Path()
	for _, private := range []string{e.socket, e.keyFile, e.tokenFile} {
		for _, source := range shown {
			// A sandbox's mounts hide the state directory, unless they lie in it.
			if hidden := within(private, state) && !within(source, state); within(private, source) && !hidden {
				return fmt.Errorf("sandboxes would see %s through %s; move it elsewhere", private, source)
			}
		}
	}
	return nil
}

func within(path, dir string) bool {
	resolve := func(path string) string {
		path, _ = filepath.Abs(path)
		resolved, _ := filepath.EvalSymlinks(path)
		return cmp.Or(resolved, path)
	}
	return path != "" && dir != "" && rootfs.Within(resolve(path), resolve(dir))
}

func (e *endpoint) close() {
	if e.listener != nil {
		_ = e.listener.Close()
	}
	if e.temporary != "" {
		_ = os.RemoveAll(e.temporary)
	}
}
