//go:build linux

package integration

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/gojasandbox"
)

// gojaPage has JavaScript for a Go host's own engine. All other JavaScript is for Node.
const gojaPage = checkout + "/docs/javascript.md"

// programs returns the examples in a language, each after what it is given.
func programs(t *testing.T, language string, patterns ...string) (found []string) {
	t.Helper()
	for _, pattern := range patterns {
		paths, err := filepath.Glob(pattern)
		require.NoError(t, err)
		for _, path := range paths {
			for _, e := range readPage(t, path).examples {
				if e.language == language && e.notes["not run"] == "" && (path != gojaPage || pattern == gojaPage) {
					indent := "\n" + e.code[:len(e.code)-len(strings.TrimLeft(e.code, " "))]
					found = append(found, e.notes["given"]+strings.ReplaceAll("\n"+e.code, indent, "\n"))
				}
			}
		}
	}
	require.NotEmpty(t, found)
	return found
}

// runExamples gives each to interpreter as $0. A failed run is no exception, so
// the usual example's answer is checked too.
func (p clientProject) runExamples(language, interpreter string) {
	for i, code := range programs(p.t, language, checkout+"/README.md", checkout+"/docs/*.md", checkout+"/clients/*/README.md") {
		output := p.run(fmt.Sprintf("mkdir %d; cd %[1]d; %s", i, interpreter), code)
		if strings.Contains(code, "6 * 7") {
			assert.Equal(p.t, "42", output, code)
		}
	}
}

func TestManualPythonExamplesRun(t *testing.T) {
	newClientProject(t, "python").runExamples("python", `PYTHONPATH=../src/src /usr/bin/python3 -c "$0"`)
}

func TestManualNodeExamplesRun(t *testing.T) {
	p := newClientProject(t, "node", "package.json")
	p.run("mkdir node_modules; mv src node_modules/nsbox")
	p.runExamples("js", `node --input-type=module -e "$0"`)
}

func TestManualGojaExamplesRun(t *testing.T) {
	for _, code := range programs(t, "js", gojaPage) {
		value := scriptHost(t, gojasandbox.Options{})(strings.Replace(code, "wait(5000)", "wait(60000)", 1))
		if strings.Contains(code, "6 * 7") {
			assert.Equal(t, "42\n", value, code)
		}
	}
}
