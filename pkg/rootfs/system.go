package rootfs

import (
	"io/fs"
	"path"
	"strings"

	"github.com/nsbox/nsbox/internal/shortage"
)

// A selection picks entries of one host directory: those named, those that
// start with a prefix, and parts of others.
type selection struct {
	names    []string
	prefixes []string
	parts    []part
}

type part struct {
	name string
	selection
}

// system is all that a sandbox sees of the host. From /etc it takes only what
// installed programs need and what holds no credential, so not all of ssl or
// maven, and no pip.conf, npmrc or gitconfig.
var system = selection{
	names: []string{"usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32"},
	parts: []part{
		{"nix", selection{names: []string{"store"}}},
		{"etc", selection{
			names: []string{
				"alternatives", "ld.so.cache", "localtime", "timezone", "os-release", "debian_version",
				"protocols", "services", "mime.types", "fonts", "ca-certificates", "crypto-policies",
				"matplotlibrc", "R", "mono", "texmf", "ghostscript", "libreoffice",
			},
			prefixes: []string{"python3.", "java", "ImageMagick", "ld-musl-"},
			parts: []part{
				{"ssl", selection{names: []string{"certs", "cert.pem", "ca-bundle.pem", "openssl.cnf"}}},
				{"pki", selection{
					names: []string{"ca-trust", "java"},
					parts: []part{{"tls", selection{names: []string{"certs", "cert.pem", "openssl.cnf"}}}},
				}},
				{"maven", selection{names: []string{"m2.conf", "logging"}}},
			},
		}},
	},
}

// System returns what shows the system directories and public configuration
// that exist in host, the host's own root.
func System(host fs.FS) ([]Op, error) { return system.appendTo(nil, host, ".") }

func (s selection) appendTo(plan Plan, host fs.FS, dir string) (Plan, error) {
	// What cannot be listed is not public, and stays out.
	entries, err := fs.ReadDir(host, dir)
	if shortage.Is(err) {
		return nil, err
	}
	for _, entry := range entries {
		if s.picks(entry.Name()) {
			if plan, err = mirror(plan, host, path.Join(dir, entry.Name()), entry.Type()); err != nil {
				return nil, err
			}
		}
		for _, part := range s.parts {
			if part.name != entry.Name() {
				continue
			}
			if plan, err = part.appendTo(plan, host, path.Join(dir, part.name)); err != nil {
				return nil, err
			}
		}
	}
	return plan, nil
}

func (s selection) picks(name string) bool {
	for _, wanted := range s.names {
		if name == wanted {
			return true
		}
	}
	for _, prefix := range s.prefixes {
		if strings.HasPrefix(name, prefix) {
			return true
		}
	}
	return false
}

// mirror shows a host entry at its own path. A link into /usr stays a link,
// which is cheaper than a mount and tells programs the time zone's name.
func mirror(plan Plan, host fs.FS, name string, mode fs.FileMode) (Plan, error) {
	target := "/" + name
	if mode&fs.ModeSymlink != 0 {
		link, err := fs.ReadLink(host, name)
		if shortage.Is(err) {
			return nil, err
		}
		resolved := link
		if !path.IsAbs(link) {
			resolved = path.Join(path.Dir(target), link)
		}
		if err == nil && Within(resolved, "/usr") {
			return append(plan, Op{Kind: Symlink, Target: target, Data: link}), nil
		}
		info, err := fs.Stat(host, name)
		if err != nil {
			return plan, shortage.Only(err)
		}
		mode = info.Mode()
	}
	return append(plan, Op{Kind: Bind, Target: target, Source: target, Optional: true, IsFile: !mode.IsDir()}), nil
}
