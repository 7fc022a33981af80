//go:build linux

package integration

import (
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/config"
)

// These tests hold the manual to the product. docs/testing.md describes the
// comments by which a page steers them.

const checkout = "../.."

var (
	fencedBlock = regexp.MustCompile("(?m)((?:^ *<!--.*-->\n)*)^ *```(\\w*)\n((?s:.*?))^ *```$")
	steering    = regexp.MustCompile(`<!-- ([a-z ]+): (.*) -->`)
	codeSpan    = regexp.MustCompile("`([^`\n]+)`")
	link        = regexp.MustCompile(`\]\(([^):#]*)(#[^)]*)?\)`)
	heading     = regexp.MustCompile(`(?m)^#+ (.*)`)

	// The arguments of a call of nsbox, up to where its own flags end.
	nsboxCall = regexp.MustCompile(`(?m)(?:^|\$\(|[|&;)] )(?:\$ |sudo |\w+=\S+ )?nsbox (.*?)(?: -- | \| | &| #|;|$)`)
	flagWord  = regexp.MustCompile(`(?:^|[ \[])(--?[a-z][a-z-]*)`)
	makeCall  = regexp.MustCompile(`(?m)^(?:\w+=\S+ )*make ([a-z-]+)`)
)

type page struct {
	path, prose string
	examples    []example
}

type example struct {
	language, code string
	notes          map[string]string
}

func readPage(t *testing.T, path string) page {
	t.Helper()
	text := readText(t, path)
	p := page{path: path, prose: fencedBlock.ReplaceAllString(text, "")}
	for _, block := range fencedBlock.FindAllStringSubmatch(text, -1) {
		e := example{block[2], block[3], map[string]string{}}
		for _, note := range steering.FindAllStringSubmatch(block[1], -1) {
			require.Contains(t, []string{"given", "except", "not run"}, note[1], path)
			e.notes[note[1]] = note[2]
		}
		p.examples = append(p.examples, e)
	}
	return p
}

func eachPage(t *testing.T, check func(*testing.T, page)) {
	t.Helper()
	paths, err := filepath.Glob(checkout + "/docs/*.md")
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	for _, path := range append(paths, checkout+"/README.md") {
		t.Run(filepath.Base(path), func(t *testing.T) { check(t, readPage(t, path)) })
	}
}

// commands returns the lines that a reader would type.
func (e example) commands() []string {
	code := strings.NewReplacer("\\\n", "", "go run ./cmd/nsbox ", "nsbox ").Replace(e.code)
	var commands []string
	for line := range strings.Lines(code) {
		if command, prompted := strings.CutPrefix(line, "$ "); e.language == "sh" || e.language == "console" && prompted {
			commands = append(commands, command)
		}
	}
	return commands
}

// script returns what to run of the example, if anything.
func (e example) script() string {
	commands := e.commands()
	if except := e.notes["except"]; except != "" {
		commands = slices.DeleteFunc(commands, regexp.MustCompile(except).MatchString)
	}
	if e.notes["not run"] != "" || !slices.ContainsFunc(commands, nsboxCall.MatchString) {
		return ""
	}
	// set -e alone would pass over a failure before &&.
	return e.notes["given"] + "\n" + strings.ReplaceAll(strings.Join(commands, ""), " && nsbox ", "; nsbox ")
}

func TestManualExamplesRun(t *testing.T) {
	ran := 0
	eachPage(t, func(t *testing.T, p page) {
		for _, e := range p.examples {
			if script := e.script(); script != "" {
				runExample(t, script)
				ran++
			}
		}
	})
	assert.NotZero(t, ran)
}

func runExample(t *testing.T, script string) {
	t.Helper()
	const cleanUp = `trap 'set +e; jobs -p | xargs -r kill; wait; nsbox ps -aq | xargs -r nsbox rm -f' EXIT`
	cmd := hostCommand(t, "bash", "-e", "-o", "pipefail", "-c", cleanUp+"\n"+script)
	cmd.Dir = t.TempDir()
	cmd.Env = append(os.Environ(), "PATH="+binary("")+":/usr/local/bin:/usr/bin:/bin", "HOME="+t.TempDir(), "NSBOX_STATE_DIR="+t.TempDir()+"/state")
	o := finish(t, cmd)
	assert.Zero(t, o.code, "%s\nstdout: %s\nstderr: %s", script, o.stdout, o.stderr)
}

// helpTexts holds each command's help, once it has been asked for.
var helpTexts = map[string]string{}

// checkCall requires that the command and the flags among arguments exist.
func checkCall(t *testing.T, arguments string) {
	t.Helper()
	words := strings.Fields(strings.TrimRight(arguments, ")"))
	command := words[:1]
	if words[0] == "image" && len(words) > 1 {
		command = words[:2]
	}
	help, known := helpTexts[strings.Join(command, " ")]
	if !known {
		help = cli(t, slices.Concat(command, []string{"--help"})...).ok(t)
		helpTexts[strings.Join(command, " ")] = help
	}
	for _, flag := range flagWord.FindAllStringSubmatch(strings.Join(words[1:], " "), -1) {
		if flag[1] != "--help" {
			listed := regexp.MustCompile(`(?m)^ +(-\w, )?` + flag[1] + `[ ,\[]`).MatchString(help)
			assert.True(t, listed, "no flag %s: nsbox %s", flag[1], arguments)
		}
	}
}

func TestManualNamesRealCommands(t *testing.T) {
	makefile := readText(t, checkout+"/Makefile")
	eachPage(t, func(t *testing.T, p page) {
		var lines []string
		for _, e := range p.examples {
			lines = append(lines, e.commands()...)
		}
		for _, span := range codeSpan.FindAllStringSubmatch(p.prose, -1) {
			lines = append(lines, span[1])
		}
		for _, line := range lines {
			for _, call := range nsboxCall.FindAllStringSubmatch(line, -1) {
				checkCall(t, call[1])
			}
			if call := makeCall.FindStringSubmatch(line); call != nil {
				assert.Regexp(t, `(?m)^([\w-]+ )*`+call[1]+`( [\w-]+)*:`, makefile, line)
			}
		}
	})
}

func TestManualConfigsLoad(t *testing.T) {
	eachPage(t, func(t *testing.T, p page) {
		for _, e := range p.examples {
			switch e.language {
			case "yaml":
				_, err := config.Decode([]byte(e.code), "/")
				assert.NoError(t, err, e.code)
			case "json":
				checkJSON(t, e.code)
			}
		}
	})
}

// checkJSON takes a value that has a config's usual keys for a config.
func checkJSON(t *testing.T, code string) {
	t.Helper()
	for decoder := json.NewDecoder(strings.NewReader(code)); decoder.More(); {
		var raw json.RawMessage
		require.NoError(t, decoder.Decode(&raw), code)
		var value struct {
			ID, Limits, Network, Runtime, ProjectDir any
			MCPServers                               struct{ Nsbox struct{ Args []string } }
		}
		require.NoError(t, json.Unmarshal(raw, &value), code)
		if value.ID == nil && (value.Limits != nil || value.Network != nil || value.Runtime != nil || value.ProjectDir != nil) {
			_, err := config.Decode(raw, "/")
			assert.NoError(t, err, code)
		}
		if args := value.MCPServers.Nsbox.Args; args != nil {
			checkCall(t, strings.Join(args, " "))
		}
	}
}

// anchors returns the fragments that lead to a page's headings.
func (p page) anchors() (anchors []string) {
	punctuation := regexp.MustCompile(`[^\w -]`)
	for _, title := range heading.FindAllStringSubmatch(p.prose, -1) {
		anchors = append(anchors, "#"+strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(title[1]), ""), " ", "-"))
	}
	return anchors
}

func TestManualLinksResolve(t *testing.T) {
	readme := readText(t, checkout+"/README.md")
	eachPage(t, func(t *testing.T, p page) {
		if name := strings.TrimPrefix(p.path, checkout+"/"); name != "README.md" {
			assert.True(t, strings.Contains(readme, "("+name+")"), "the README does not list this page")
		}
		for _, found := range link.FindAllStringSubmatch(p.prose, -1) {
			target := p.path
			if found[1] != "" {
				target = filepath.Join(filepath.Dir(p.path), found[1])
			}
			if _, err := os.Stat(target); assert.NoError(t, err) && found[2] != "" {
				assert.Contains(t, readPage(t, target).anchors(), found[2], target)
			}
		}
	})
}

func TestManualListsEveryPackage(t *testing.T) {
	var listed []string
	for _, name := range regexp.MustCompile("`((?:cmd|pkg|internal)/\\w+)`").FindAllStringSubmatch(readText(t, checkout+"/docs/architecture.md"), -1) {
		listed = append(listed, name[1])
	}
	slices.Sort(listed)
	var present []string
	for _, pattern := range []string{"cmd/*", "internal/*", "pkg/*"} {
		dirs, err := fs.Glob(os.DirFS(checkout), pattern)
		require.NoError(t, err)
		present = append(present, dirs...)
	}
	assert.Equal(t, present, slices.Compact(listed))
}
