//go:build linux

package integration

import (
	"io/fs"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestManualNamesARealTestForEachPromise(t *testing.T) {
	declaration := regexp.MustCompile(`(?m)^func (Test\w+)\(`)
	declared := map[string]bool{}
	for _, top := range []string{"cmd", "internal", "pkg", "test"} {
		require.NoError(t, filepath.WalkDir(checkout+"/"+top, func(path string, _ fs.DirEntry, err error) error {
			if strings.HasSuffix(path, "_test.go") {
				for _, match := range declaration.FindAllStringSubmatch(readText(t, path), -1) {
					declared[match[1]] = true
				}
			}
			return err
		}))
	}

	manual := readText(t, checkout+"/docs/security.md")
	_, promises, found := strings.Cut(manual, "\n## Promises\n")
	require.True(t, found)
	for line := range strings.Lines(promises) {
		if strings.HasPrefix(line, "| ") && !strings.HasPrefix(line, "| Promise |") {
			assert.Contains(t, line, "`Test")
		}
	}
	for _, name := range regexp.MustCompile("`(Test\\w+)`").FindAllStringSubmatch(manual, -1) {
		assert.True(t, declared[name[1]], "there is no %s", name[1])
	}
	for name := range declared {
		if strings.HasPrefix(name, "TestGuard") {
			assert.True(t, strings.Contains(manual, "`"+name+"`"), "no promise names %s", name)
		}
	}
}
