package config

import (
	"github.com/nsbox/nsbox/internal/document"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

// Extend returns base with the keys of a JSON config laid over it. As in
// [Decode], the text is trusted, and relative paths start at dir.
func Extend(base nsbox.Config, data []byte, dir string) (nsbox.Config, error) {
	cfg := clone(base)
	if err := overlay(&cfg, data, document.ParseJSON, source{dir: dir}); err != nil {
		return nsbox.Config{}, err
	}
	return cfg, nil
}
