// Package manual type-checks the manual's Go examples. It stands apart from the
// integration tests, which run from another path and so miss Go's build cache.
package manual

import (
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// given declares what an example may use without declaring it.
const given = `
var (
	ctx         context.Context
	err         error
	cfg         nsbox.Config
	box         *nsbox.Sandbox
	vm          *goja.Runtime
	myProvider  provider.Provider
	requestBody []byte
	lookUpPrice func(context.Context, string) (float64, error)

	tenantID, code string
)
`

var (
	goBlock  = regexp.MustCompile("(?ms)^ *```go\n(.*?)^ *```$")
	topLevel = regexp.MustCompile(`^(import|func|type) `)
)

// A checker knows the public packages, and a few of others'.
type checker struct {
	files    *token.FileSet
	importer types.Importer
	imports  string
}

func newChecker(t *testing.T) checker {
	list := exec.Command("go", "list", "-export", "-f", "{{.ImportPath}} {{.Export}}")
	build, _ := debug.ReadBuildInfo()
	for _, setting := range build.Settings {
		if setting.Key == "-tags" {
			list.Args = append(list.Args, "-tags", setting.Value)
		}
	}
	list.Args = append(list.Args, "../../pkg/...", "github.com/dop251/goja", "context", "errors", "fmt", "io", "os", "regexp", "strings", "testing", "time")
	list.Stderr = os.Stderr
	output, err := list.Output()
	require.NoError(t, err)

	c, exports := checker{files: token.NewFileSet()}, map[string]string{}
	for line := range strings.Lines(string(output)) {
		if path, file, _ := strings.Cut(strings.TrimSpace(line), " "); !strings.Contains(path, "/internal/") {
			exports[path] = file
			c.imports += fmt.Sprintf("import %q\n", path)
		}
	}
	c.importer = importer.ForCompiler(c.files, "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	return c
}

// check returns the faults of an example, which need not use all that it declares.
func (c checker) check(page string, line int, code string) (faults []string) {
	located := fmt.Sprintf("//line %s:%d\n%s", page, line, code)
	if !topLevel.MatchString(code) {
		located = "func _() error {\n" + located + "\nreturn nil\n}\n"
	}
	file, err := parser.ParseFile(c.files, "", "package example\n"+c.imports+located+given, 0)
	if err != nil {
		return []string{err.Error()}
	}
	config := types.Config{Importer: c.importer, Error: func(err error) {
		if !strings.Contains(err.Error(), "and not used") {
			faults = append(faults, err.Error())
		}
	}}
	_, _ = config.Check("example", c.files, []*ast.File{file}, nil)
	return faults
}

func TestGoExamplesAreWellTyped(t *testing.T) {
	c := newChecker(t)
	require.NotEmpty(t, c.check("wrong", 1, `box.Command("ls")`))

	pages, err := filepath.Glob("../../docs/*.md")
	require.NoError(t, err)
	checked := 0
	for _, page := range append(pages, "../../README.md") {
		data, err := os.ReadFile(page)
		require.NoError(t, err)
		text := string(data)
		for _, at := range goBlock.FindAllStringSubmatchIndex(text, -1) {
			assert.Empty(t, c.check(page, 1+strings.Count(text[:at[2]], "\n"), text[at[2]:at[3]]))
			checked++
		}
	}
	assert.NotZero(t, checked)
}
