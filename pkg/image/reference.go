// Package image is the store of unpacked OCI images. It is all that starting a
// sandbox needs; package fetch, which is far heavier, fills it.
package image

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// ErrReference means that a reference is malformed.
var ErrReference = errors.New("bad image reference")

const (
	defaultRegistry = "docker.io"
	maxReference    = 255

	lowerAlnum = "abcdefghijklmnopqrstuvwxyz0123456789"
	alnum      = lowerAlnum + "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
)

// Normalize spells a reference in full, by Docker's rules: "alpine" is
// "docker.io/library/alpine:latest". Beside a digest, a tag is dropped.
func Normalize(reference string) (string, error) {
	bad := func(why string) (string, error) {
		return "", fmt.Errorf("%w %.300q: %s", ErrReference, reference, why)
	}
	name, digest, pinned := strings.Cut(reference, "@")
	tag := "latest"
	if colon := strings.LastIndexByte(name, ':'); colon > strings.LastIndexByte(name, '/') {
		name, tag = name[:colon], name[colon+1:]
	}
	registry, repository, ok := strings.Cut(name, "/")
	if registry = strings.ToLower(registry); !ok || registry != "localhost" && !strings.ContainsAny(registry, ".:") {
		registry, repository = defaultRegistry, name
	}
	if registry == "index.docker.io" {
		registry = defaultRegistry
	}
	if registry == defaultRegistry && !strings.Contains(repository, "/") {
		repository = "library/" + repository
	}

	full := registry + "/" + repository + ":" + tag
	if pinned {
		full = registry + "/" + repository + "@" + digest
	}
	hex, isSHA256 := strings.CutPrefix(digest, "sha256:")
	switch {
	case strings.Contains(reference, "://"):
		return bad("leave out the scheme")
	case !spelled(registry, lowerAlnum+"[", lowerAlnum+".-:[]"):
		return bad("the registry is not HOST[:PORT]")
	case !spelled(tag, alnum+"_", alnum+"_.-") || len(tag) > 128:
		return bad("a tag is up to 128 letters, digits and _.-")
	case pinned && (!isSHA256 || len(hex) != 64 || strings.Trim(hex, "0123456789abcdef") != ""):
		return bad("a digest is sha256: and 64 hex digits")
	case len(full) > maxReference:
		return bad(fmt.Sprintf("longer than %d bytes", maxReference))
	}
	for part := range strings.SplitSeq(repository, "/") {
		if !isComponent(part) {
			return bad("a repository is words of lower-case letters and digits, joined by /, ., _, __ or hyphens")
		}
	}
	return full, nil
}

func isComponent(part string) bool {
	joints := strings.FieldsFunc(part, func(r rune) bool { return strings.ContainsRune(lowerAlnum, r) })
	return part != "" && strings.Trim(part, "._-") == part && !slices.ContainsFunc(joints, func(joint string) bool {
		return joint != "." && joint != "_" && joint != "__" && strings.Trim(joint, "-") != ""
	})
}

func spelled(word, first, rest string) bool {
	return word != "" && strings.Contains(first, word[:1]) && strings.Trim(word, rest) == ""
}

// Familiar shortens a normalized reference to the form that people type.
func Familiar(reference string) string {
	short, ok := strings.CutPrefix(reference, defaultRegistry+"/")
	if !ok {
		return reference
	}
	for _, candidate := range []string{strings.TrimPrefix(short, "library/"), short} {
		if full, _ := Normalize(candidate); full == reference {
			return candidate
		}
	}
	return reference
}
