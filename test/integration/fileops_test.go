//go:build linux

package integration

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/nsbox"
	"github.com/nsbox/nsbox/pkg/tarball"
)

func TestReadLines(t *testing.T) {
	box := newBox(t, nsbox.Config{})
	long := strings.Repeat("é", 100_000)
	require.NoError(t, box.Put("f", strings.NewReader("one\r\n\n"), nsbox.PutOptions{Append: true}))
	require.NoError(t, box.Put("f", strings.NewReader(long+"\nlast"), nsbox.PutOptions{Append: true}))
	for want, lines := range map[nsbox.LineRange]nsbox.Lines{
		{}:                      {Text: "one\r\n\n" + long + "\nlast", First: 1, Count: 4},
		{Count: 2}:              {Text: "one\r\n\n", First: 1, Count: 2, More: true},
		{First: 2, Count: 1}:    {Text: "\n", First: 2, Count: 1, More: true},
		{First: 4, Count: 1}:    {Text: "last", First: 4, Count: 1},
		{First: 9}:              {First: 9},
		{MaxBytes: 100}:         {Text: "one\r\n\n", First: 1, Count: 2, More: true},
		{First: 3, MaxBytes: 5}: {Text: "éé", First: 3, Count: 1, More: true, Cut: true},
	} {
		got, err := box.ReadLines("f", want)
		require.NoError(t, err)
		assert.Equal(t, lines, got, "%+v", want)
	}
	shell(t, box, "mkfifo pipe; truncate -s 1T hole")
	_, err := box.ReadLines("pipe", nsbox.LineRange{})
	assert.ErrorIs(t, err, nsbox.ErrSpecialFile)
	_, err = box.ReadLines("hole", nsbox.LineRange{First: 2})
	assert.ErrorIs(t, err, syscall.EFBIG)
}

func TestPutMakesNoDirectoryOfATilde(t *testing.T) {
	box := newBox(t, nsbox.Config{})
	require.ErrorContains(t, box.Put("~/a/b", strings.NewReader(""), nsbox.PutOptions{}), "write /home/sandbox/a/b")
	assert.Empty(t, shell(t, box, "ls"))
	require.NoError(t, box.Put("./~/a", strings.NewReader(""), nsbox.PutOptions{}))
	require.NoError(t, box.Put("~/b", strings.NewReader(""), nsbox.PutOptions{}))
}

func TestEditReplacesExactly(t *testing.T) {
	box := newBox(t, nsbox.Config{Limits: nsbox.Limits{Disk: 1 << 20}})
	for _, c := range []struct {
		before, old, replacement string
		all                      bool
		after                    string
		err                      error
	}{
		{before: "a.c abc", old: "a.c", replacement: "$1", after: "$1 abc"},
		{before: "x x x", old: "x", replacement: "yy", all: true, after: "yy yy yy"},
		{before: "\ufeffa\r\nb\r\n", old: "a\nb", replacement: "c\nd\ne", after: "\ufeffc\r\nd\r\ne\r\n"},
		{before: "a\r\nb\r\n", old: "a", replacement: "a\nz", after: "a\r\nz\r\nb\r\n"},
		{before: "a\r\nb\nc\n", old: "b\nc", replacement: "", after: "a\r\n\n"},
		{before: "x x", old: "x", err: nsbox.ErrAmbiguous},
		{before: "aaa", old: "aa", err: nsbox.ErrAmbiguous},
		{before: "x", old: "y", err: nsbox.ErrNoMatch},
		{before: "x", old: "", err: nsbox.ErrInvalid},
		{before: "x rest", old: "x", replacement: strings.Repeat("y", 2<<20), err: syscall.ENOSPC},
		{before: strings.Repeat("x", 1000), old: "x", replacement: strings.Repeat("y", 1<<20), all: true, err: syscall.EFBIG},
	} {
		require.NoError(t, box.WriteFile("f", []byte(c.before), 0o755))
		_, err := box.Edit("f", c.old, c.replacement, c.all)
		if assert.ErrorIs(t, err, c.err, c.before); c.err != nil {
			c.after = c.before
		}
		after, err := box.ReadFile("f")
		require.NoError(t, err)
		assert.Equal(t, c.after, string(after))
	}
	entry, err := box.Describe("f")
	require.NoError(t, err)
	assert.Equal(t, []string{"f", "file", "755"}, []string{entry.Name, entry.Type, entry.Mode})
}

func TestListAndSearch(t *testing.T) {
	box := newBox(t, nsbox.Config{})
	shell(t, box, `mkdir -p src/deep .git locked; ln -s /usr loop; mkfifo src/pipe.go
		printf '\357\273\277Needle\r\n1\r\n2\r\nneedle\r\n3\r\n' >src/a.go; echo needle >src/deep/b.ts; echo needle >.git/c.go
		printf 'needle\0' >binary; truncate -s 1T hole; echo needle >locked/d; chmod 0 locked`)
	list := func(dir string, options nsbox.ListOptions) string {
		listing, err := box.List(t.Context(), dir, options)
		require.NoError(t, err)
		var paths []string
		for _, entry := range listing.Entries {
			paths = append(paths, entry.Path+entry.Target)
		}
		return fmt.Sprint(paths, listing.Truncated)
	}
	assert.Equal(t, "[binary hole locked loop/usr src] false", list("", nsbox.ListOptions{}))
	assert.Equal(t, "[.git binary] true", list(".", nsbox.ListOptions{Hidden: true, Max: 2}))
	assert.Equal(t, "[src/a.go src/deep/b.ts src/pipe.go] false", list(".", nsbox.ListOptions{Depth: -1, Glob: "*.{go,ts}"}))
	assert.Equal(t, "[/workspace/src/deep/b.ts] false", list("/workspace/", nsbox.ListOptions{Depth: -1, Glob: "src/**/b.*"}))
	assert.Equal(t, "[.git/c.go] false", list(".", nsbox.ListOptions{Depth: 2, Glob: ".git/*"}))
	assert.Equal(t, "[src/a.go] false", list("src/a.go", nsbox.ListOptions{}))
	_, err := box.List(t.Context(), "locked", nsbox.ListOptions{})
	assert.ErrorIs(t, err, fs.ErrPermission)
	_, err = box.List(t.Context(), ".", nsbox.ListOptions{Glob: strings.Repeat("{a,b}", 40)})
	assert.ErrorIs(t, err, nsbox.ErrInvalid)

	search := func(options nsbox.SearchOptions) string {
		findings, err := box.Search(t.Context(), ".", options)
		require.NoError(t, err)
		return fmt.Sprint(findings)
	}
	assert.Equal(t, "{[{src/a.go 4 needle [] []} {src/deep/b.ts 1 needle [] []}] false}", search(nsbox.SearchOptions{Text: "needle"}))
	assert.Equal(t, "{[{src/a.go 1 Needle [] [1]} {src/a.go 4 needle [1 2] [3]}] false}",
		search(nsbox.SearchOptions{Text: "NEEDLE", IgnoreCase: true, Glob: "*.go", Before: 2, After: 1}))
	assert.Equal(t, "{[{.git/c.go 1 needle [] []} {src/a.go 1 Needle [] []}] true}",
		search(nsbox.SearchOptions{Pattern: regexp.MustCompile("^.eedle$"), Hidden: true, Max: 2}))
}

// sampleTree is a script that makes the tree "t", and treeSummary one that describes it.
const (
	sampleTree = `mkdir -p 't/a b/名' t/empty t/fixed; echo text >'t/a b/名/f'; echo x >t/fixed/f; chmod 555 t/fixed
		printf '#!/bin/sh' >t/run; chmod 755 t/run; touch -d 2001-02-03 t/run; ln -s run t/link; ln -s /etc/passwd t/absolute; : >t/.zero`
	treeSummary = `cd t; find . -mindepth 1 -printf '%p %y %m %l\n' | LC_ALL=C sort; find . -type f | LC_ALL=C sort | xargs -d '\n' cksum; date -r run +%Y`
)

func onHostIn(t *testing.T, dir, script string) string {
	t.Helper()
	cmd := hostCommand(t, "sh", "-ec", "umask 022; "+script)
	cmd.Dir = dir
	return finish(t, cmd).ok(t)
}

// removableDir returns a directory that may come to hold read-only ones.
func removableDir(t *testing.T) string {
	dir := t.TempDir()
	t.Cleanup(func() { _ = exec.Command("chmod", "-R", "u+rwx", dir).Run() })
	return dir
}

func TestCopyKeepsATreeBothWays(t *testing.T) {
	ownRecords(t)
	source, target, id := removableDir(t), removableDir(t), detach(t)
	want := onHostIn(t, source, sampleTree+"; "+treeSummary)
	cli(t, "cp", source+"/t", id+":").ok(t)
	assert.Equal(t, want, execScript(t, id, treeSummary).ok(t))
	cli(t, "cp", id+":/workspace/t/", target).ok(t)
	assert.Equal(t, want, onHostIn(t, target, treeSummary))

	execScript(t, id, "rm -r t/a* t/run; chmod u+w t/fixed; rm -r t/fixed; echo new >t/run; chmod 4755 t/run; mkfifo t/pipe").ok(t)
	o := cli(t, "cp", id+":t/.", target+"/t")
	assert.Contains(t, o.stderr, `left out "t/./pipe"`)
	assert.Equal(t, "new 755 text", onHostIn(t, target, `echo $(cat t/run; stat -c %a t/run; cat t/a*/*/f)`))

	cli(t, "cp", source+"/t/run", id+":/tmp/renamed").ok(t)
	assert.Equal(t, "#!/bin/sh", cli(t, "cp", id+":/tmp/renamed", "-").ok(t))
	piped := cliCommand(t, "cp", "-", id+":piped")
	piped.Stdin = strings.NewReader("from stdin")
	finish(t, piped).ok(t)
	assert.Equal(t, "from stdin", execScript(t, id, "cat piped").ok(t))

	const streams = `"$0" cp <(echo substituted) "$1:piped" && echo first && "$0" cp "$1:piped" /dev/stdout && echo last`
	finish(t, hostCommand(t, "bash", "-c", "{ "+streams+`; } >"$2"`, binary("nsbox"), id, target+"/log")).ok(t)
	assert.Equal(t, "first\nsubstituted\nlast\n", readText(t, target+"/log"))
	cli(t, "cp", id+":t", "-").refused(t, "t is a directory")
	cli(t, "cp", "-", id+":t").refused(t, "t is a directory")

	cli(t, "cp", source+"/t/run", id+":/usr/run").refused(t, "read-only")
	cli(t, "cp", source+"/t/run", id+":missing/").refused(t, "missing/")
	cli(t, "cp", id+":piped", target+"/missing/").refused(t, "no such file")
	cli(t, "cp", id+":t/pipe", target).refused(t, "not a regular file")
	cli(t, "cp", source, target).refused(t, "BOX:PATH")
}

func TestCopyKeepsHolesAndReportsProgress(t *testing.T) {
	box, dir := newBox(t, nsbox.Config{}), t.TempDir()
	shell(t, box, "mkdir d; head -c 20M /dev/urandom >d/big; echo start >d/sparse; truncate -s 50G d/sparse; echo mid >>d/sparse; truncate -s 100G d/sparse")
	assert.ErrorIs(t, box.CopyOut(t.Context(), "d", dir, nsbox.CopyOptions{MaxBytes: 1 << 30}), syscall.EFBIG)
	var steps []nsbox.CopyProgress
	require.NoError(t, box.CopyOut(t.Context(), "d", dir, nsbox.CopyOptions{Progress: func(p nsbox.CopyProgress) { steps = append(steps, p) }}))
	const total = 100<<30 + 20<<20
	assert.Greater(t, len(steps), 4)
	assert.Equal(t, nsbox.CopyProgress{Files: 2, TotalFiles: 2, Bytes: total, TotalBytes: total}, steps[len(steps)-1])
	const summary = "cksum big; stat -c %s sparse; head -c 6 sparse; dd if=sparse bs=1 skip=50G count=4 status=none; test $(du -k sparse | cut -f1) -lt 9000"
	assert.Equal(t, shell(t, box, "cd d; "+summary), onHostIn(t, dir, summary))

	writeText(t, dir+"/big", "earlier")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	err := box.CopyOut(ctx, "d/big", dir+"/big", nsbox.CopyOptions{Progress: func(nsbox.CopyProgress) { cancel() }})
	assert.ErrorIs(t, err, context.Canceled)
	assert.Equal(t, "big\nsparse\nearlier", onHostIn(t, dir, "ls -A; cat big"))
}

func TestCopyFollowsNoPlantedLinkOnTheHost(t *testing.T) {
	project, outside := t.TempDir(), t.TempDir()
	victim := writeText(t, outside+"/victim", "private")
	box := newBox(t, nsbox.Config{ProjectDir: project})
	shell(t, box, fmt.Sprintf(`mkdir -p /tmp/s/dir out; echo evil | tee /tmp/s/file /tmp/s/dir/victim
		ln -s %s out/file; ln -s %s out/dir; mkfifo pipe; echo precious >same`, victim, outside))
	require.Equal(t, "private", readText(t, project+"/out/dir/victim"), "the links work on the host")
	out := func(name, hostPath string) error {
		return box.CopyOut(t.Context(), name, hostPath, nsbox.CopyOptions{})
	}
	in := func(hostPath, name string) error { return box.CopyIn(t.Context(), hostPath, name, nsbox.CopyOptions{}) }

	require.NoError(t, in(project+"/out", "/tmp/in"))
	require.NoError(t, in(project+"/out/file", "/tmp/single"))
	assert.Empty(t, shell(t, box, "grep -Rs private /tmp; test -L /tmp/single -a -L /tmp/in/dir"))
	assert.ErrorIs(t, out("out/file", outside+"/copy"), fs.ErrNotExist)
	assert.ErrorIs(t, out("../../.."+victim, outside+"/copy"), fs.ErrNotExist)
	assert.ErrorContains(t, out("/tmp/s/file", project+"/out/file"), "is a link")
	assert.ErrorContains(t, out("/tmp/s/dir", project+"/out/dir"), "is a link")
	assert.ErrorContains(t, out("/tmp/s", project+"/out"), "is a link")
	shell(t, box, "rm -r /tmp/s/dir")
	require.NoError(t, out("/tmp/s", project+"/out"))
	assert.Equal(t, "evil\n", readText(t, project+"/out/file"), "the link itself is replaced")
	assert.ErrorIs(t, out("/tmp/s/file", project+"/pipe"), nsbox.ErrSpecialFile)
	assert.ErrorIs(t, in(project+"/pipe", "/tmp/pipe"), nsbox.ErrSpecialFile)
	assert.Equal(t, "private", allTextIn(t, outside))

	assert.ErrorContains(t, in(project+"/same", "same"), "same file")
	require.NoError(t, in(project, "nested"))
	assert.Equal(t, "precious\nprecious", shell(t, box, "cat same nested/same; test ! -e nested/nested"))
}

func TestCopyHoldsAgainstRacingRenames(t *testing.T) {
	project, outside := t.TempDir(), t.TempDir()
	writeText(t, outside+"/f", "private")
	box := newBox(t, nsbox.Config{ProjectDir: project})
	shell(t, box, "mkdir -p race/d /tmp/s/d; echo public | tee race/d/f /tmp/s/d/f; mkfifo pipe; ln -s "+outside+" link")
	swapper := box.Command(t.Context(), "python3", "-c", `
import ctypes
libc, cwd, exchange = ctypes.CDLL(None), -100, 2
while True:
    for other in b"link", b"link", b"pipe", b"pipe":
        libc.renameat2(cwd, b"race/d", cwd, other, exchange)`)
	require.NoError(t, swapper.Start())
	copied, failed := 0, 0
	for deadline := time.Now().Add(patience); copied+failed < scaled(200, 2000) || copied == 0 || failed == 0; {
		require.True(t, time.Now().Before(deadline), "%d copied, %d failed", copied, failed)
		if box.CopyOut(t.Context(), "/tmp/s", project+"/race", nsbox.CopyOptions{}) == nil {
			copied++
		} else {
			failed++
		}
		require.NoError(t, box.RemoveAll("/tmp/in"))
		_ = box.CopyIn(t.Context(), project+"/race", "/tmp/in", nsbox.CopyOptions{})
		content, _ := box.ReadFile("/tmp/in/d/f")
		require.NotEqual(t, "private", string(content))
	}
	require.NoError(t, swapper.Kill())
	require.Error(t, swapper.Wait())
	assert.Equal(t, "private", allTextIn(t, outside))
}

func TestTarballsAgreeWithTar(t *testing.T) {
	box, dir := newBox(t, nsbox.Config{}), removableDir(t)
	want := onHostIn(t, dir, sampleTree+"; chmod 755 t/fixed; ln t/run t/hard; tar czf t.tgz t; "+treeSummary)
	for range 2 {
		require.NoError(t, tarball.Unpack(t.Context(), box, "", strings.NewReader(readText(t, dir+"/t.tgz"))))
		assert.Equal(t, want, shell(t, box, treeSummary))
	}
	var packed bytes.Buffer
	require.NoError(t, tarball.Pack(t.Context(), box, ".", &packed))
	require.NoError(t, os.WriteFile(dir+"/out.tar", packed.Bytes(), 0o644))
	assert.Equal(t, want, onHostIn(t, dir, "rm -r t; tar xf out.tar; "+treeSummary))

	var escaping bytes.Buffer
	archive := tar.NewWriter(&escaping)
	require.NoError(t, archive.WriteHeader(&tar.Header{Name: "a/../../escaped"}))
	require.NoError(t, archive.Close())
	for _, bad := range []string{escaping.String(), strings.Repeat("not tar", 100), "\x1f\x8bnot gzip"} {
		assert.ErrorIs(t, tarball.Unpack(t.Context(), box, "/tmp/d", strings.NewReader(bad)), nsbox.ErrInvalid)
	}
	assert.Equal(t, "/tmp\n/tmp/d", shell(t, box, "find /tmp"))
}
