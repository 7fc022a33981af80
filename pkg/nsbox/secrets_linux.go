package nsbox

import (
	"context"
	"net"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/launch"
	"github.com/nsbox/nsbox/pkg/rootfs"
	"github.com/nsbox/nsbox/pkg/secret"
)

// Both are mounts of their own, so that no overlay layer or snapshot holds them.
const (
	secretsDir = "/run/secrets"
	trustDir   = "/run/nsbox-ca"
)

var (
	// Where distributions keep the roots that they trust.
	systemBundles = []string{"etc/ssl/certs/ca-certificates.crt", "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "etc/ssl/cert.pem"}

	// These replace a program's roots. NODE_EXTRA_CA_CERTS adds to them.
	bundleVariables = []string{
		"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "AWS_CA_BUNDLE",
		"CARGO_HTTP_CAINFO", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
	}
)

// planSecrets adds the files and placeholders, and names the hosts to intercept.
func (s *Sandbox) planSecrets(b *blueprint) error {
	secrets, err := s.config.resolveSecrets()
	var files []rootfs.Op
	for _, given := range secrets {
		if given.Host == "" {
			files = append(files, rootfs.Op{Kind: rootfs.File, Target: secretsDir + "/" + given.Name, Data: given.Value, Mode: 0o400})
			continue
		}
		binding := secret.Binding{Host: given.Host, Placeholder: secret.Placeholder(given.Name), Value: []byte(given.Value)}
		b.bindings = append(b.bindings, binding)
		s.baseEnv = s.baseEnv.with(given.Name + "=" + binding.Placeholder)
		if !slices.Contains(b.intercept.Hosts, given.Host) {
			b.intercept.Hosts = append(b.intercept.Hosts, given.Host)
		}
	}
	if files != nil {
		b.root.Extra = slices.Concat(b.root.Extra, []rootfs.Op{{Kind: rootfs.Tmpfs, Target: secretsDir, Mode: 0o700}}, files)
	}
	if b.bindings != nil {
		b.intercept.Handle = func(conn *net.TCPConn, host string) { s.proxy.Serve(conn, host) }
	}
	return err
}

// startProxy does not wait, so that the proxy and init start side by side.
func (s *Sandbox) startProxy(b *blueprint) (err error) {
	if b.bindings == nil {
		return nil
	}
	s.proxy, err = secret.Start(b.bindings, func(ctx context.Context, host string) (*net.TCPConn, error) {
		const https = 443
		if err := s.network.await(ctx); err != nil {
			return nil, err
		}
		return s.network.Dial(ctx, host, https)
	})
	if err != nil {
		return &SetupError{Step: "start the secret proxy", Err: err}
	}
	s.onClose(s.proxy.Close)
	return nil
}

// trustProxy makes the workload's programs accept the proxy's certificate.
func (s *Sandbox) trustProxy(ctx context.Context, b *blueprint) error {
	if s.proxy == nil {
		return nil
	}
	roots := b.trustedRoots()
	ca, err := s.proxy.CA(ctx)
	if err != nil {
		return &SetupError{Step: "start the secret proxy", Err: err}
	}
	const caFile, bundleFile = trustDir + "/ca.pem", trustDir + "/bundle.pem"
	b.root.Extra = append(b.root.Extra,
		rootfs.Op{Kind: rootfs.Tmpfs, Target: trustDir, Mode: 0o755},
		rootfs.Op{Kind: rootfs.File, Target: caFile, Data: string(ca), Mode: 0o444},
		rootfs.Op{Kind: rootfs.File, Target: bundleFile, Data: string(ca) + roots, Mode: 0o444})
	variables := []string{"NODE_EXTRA_CA_CERTS=" + caFile}
	for _, key := range bundleVariables {
		variables = append(variables, key+"="+bundleFile)
	}
	s.baseEnv = s.baseEnv.with(variables...)
	return nil
}

// trustedRoots returns the bundle of the sandbox's root, or else the host's.
func (b *blueprint) trustedRoots() string {
	if base := b.base(); base != nil {
		if roots := readBundle(base.fd, "", unix.RESOLVE_IN_ROOT); roots != "" {
			return roots
		}
	}
	return readBundle(unix.AT_FDCWD, "/", 0)
}

func readBundle(dir int, prefix string, resolve uint64) string {
	const maxBundle = 4 << 20
	for _, name := range systemBundles {
		fd, err := unix.Openat2(dir, prefix+name, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: resolve | unix.RESOLVE_NO_MAGICLINKS})
		if err != nil {
			continue
		}
		var data []byte
		// An image may have a device or a pipe there.
		if stat := (unix.Stat_t{}); unix.Fstat(fd, &stat) == nil && stat.Mode&unix.S_IFMT == unix.S_IFREG && stat.Size <= maxBundle {
			data, _ = os.ReadFile(launch.FDPath(fd))
		}
		_ = unix.Close(fd)
		if len(data) > 0 {
			return string(data)
		}
	}
	return ""
}
