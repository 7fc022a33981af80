//go:build linux && libseccomp

package seccomp

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"
)

// CanCompile reports whether this build can compile custom profiles.
const CanCompile = true

// ChildCommand is the nsboxd command that compiles the profile on its standard
// input, for a program that is built without cgo.
const ChildCommand = "compile-seccomp"

const (
	maxProfileSize = 4 << 20

	// cacheVersion changes whenever a profile would compile differently.
	cacheVersion = 2
)

// Compile compiles the Docker or OCI profile at profilePath for this machine,
// and for a process that has no capabilities. The filter is kept in cacheDir,
// which only the caller may write to; if cacheDir is empty, it is not kept.
func Compile(profilePath, cacheDir string) (Filter, error) {
	filter, err := compile(profilePath, cacheDir)
	if err != nil {
		return nil, fmt.Errorf("seccomp profile %s: %w", profilePath, err)
	}
	return filter, nil
}

func compile(profilePath, cacheDir string) (Filter, error) {
	source, err := readProfile(profilePath)
	if err != nil {
		return nil, err
	}
	var uname unix.Utsname
	if err := unix.Uname(&uname); err != nil {
		return nil, err
	}
	kernel := unix.ByteSliceToString(uname.Release[:])
	compiler, err := compilerVersion()
	if err != nil {
		return nil, err
	}

	key := sha256.Sum256(fmt.Appendf(nil, "%s %s %s %s", runtime.GOARCH, kernel, compiler, source))
	cachePath := filepath.Join(cacheDir, fmt.Sprintf("%x.v%d.bpf", key, cacheVersion))
	if cacheDir != "" {
		if filter, ok := readCached(cachePath); ok {
			return filter, nil
		}
	}

	filter, err := compileSource(source, kernel)
	if err != nil || cacheDir == "" {
		return filter, err
	}
	return filter, writeCached(cachePath, filter)
}

func readProfile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	defer file.Close()
	source, err := io.ReadAll(io.LimitReader(file, maxProfileSize+1))
	if len(source) > maxProfileSize {
		return nil, fmt.Errorf("larger than %d MiB", maxProfileSize>>20)
	}
	return source, err
}

// A cache file is a filter's SHA-256 and then the filter, so that one which a
// crash or a concurrent writer left incomplete is compiled again, not loaded.
func readCached(path string) (Filter, bool) {
	data, err := os.ReadFile(path)
	if err != nil || len(data) <= sha256.Size {
		return nil, false
	}
	filter := data[sha256.Size:]
	return filter, sha256.Sum256(filter) == [sha256.Size]byte(data)
}

func writeCached(path string, filter Filter) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	sum := sha256.Sum256(filter)
	return os.WriteFile(path, append(sum[:], filter...), 0o600)
}
