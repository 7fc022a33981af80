package overlay

import (
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/treestore"
)

// build makes entries: "dir/", "dir/!" (opaque), "file=text", "link>target",
// "-deleted" and "|fifo".
func build(t *testing.T, root string, entries ...string) {
	t.Helper()
	for _, entry := range entries {
		name, text, isFile := strings.Cut(entry, "=")
		if !isFile {
			name, text, _ = strings.Cut(entry, ">")
		}
		file := filepath.Join(root, strings.TrimSuffix(strings.TrimLeft(name, "-|"), "!"))
		require.NoError(t, os.MkdirAll(filepath.Dir(file), 0o755))
		switch {
		case isFile:
			require.NoError(t, os.WriteFile(file, []byte(text), 0o644))
		case text != "":
			require.NoError(t, os.Symlink(text, file))
		case entry[0] == '-':
			require.NoError(t, unix.Mknod(file, unix.S_IFCHR, 0))
		case entry[0] == '|':
			require.NoError(t, unix.Mkfifo(file, 0o644))
		default:
			require.NoError(t, os.MkdirAll(file, 0o755))
			if strings.HasSuffix(entry, "!") {
				require.NoError(t, unix.Setxattr(file, opaqueAttr, []byte("y"), 0))
			}
		}
	}
}

// list is the reverse of build, without the directories that have contents.
func list(t *testing.T, root string) []string {
	t.Helper()
	entries := []string{}
	require.NoError(t, filepath.WalkDir(root, func(file string, d fs.DirEntry, err error) error {
		name := strings.TrimPrefix(file, root+"/")
		switch {
		case err != nil || file == root:
		case d.IsDir():
			if inside, _ := os.ReadDir(file); len(inside) == 0 {
				entries = append(entries, name+"/")
			}
		case d.Type() == fs.ModeSymlink:
			target, _ := os.Readlink(file)
			entries = append(entries, name+">"+target)
		case d.Type().IsRegular():
			text, _ := os.ReadFile(file)
			entries = append(entries, name+"="+string(text))
		default:
			entries = append(entries, "|"+name)
		}
		return err
	}))
	return entries
}

func tempDir(t *testing.T) string {
	dir := t.TempDir()
	t.Cleanup(func() { assert.NoError(t, treestore.RemoveAll(dir)) })
	return dir
}

func layerAt(t *testing.T, dir string, host bool) Layer {
	file, err := os.Open(dir)
	require.NoError(t, err)
	t.Cleanup(func() { file.Close() })
	return Layer{Dir: file, Host: host}
}

type fixture struct {
	*Workspace
	t            *testing.T
	upper, lower string
}

func newFixture(t *testing.T, lower, upper []string) fixture {
	f := fixture{t: t, upper: tempDir(t), lower: tempDir(t)}
	build(t, f.lower, lower...)
	f.Workspace = &Workspace{
		Upper: layerAt(t, f.upper, false), Lower: layerAt(t, f.lower, true),
		Since: time.Now(), Ledger: filepath.Join(t.TempDir(), "ledger"),
	}
	build(t, f.upper, upper...)
	return f
}

// onHost changes the lower directory, late enough for a coarse clock to show it.
func (f fixture) onHost(entries ...string) {
	time.Sleep(clockTick + time.Millisecond)
	build(f.t, f.lower, entries...)
}

func (f fixture) lines() []string {
	changes, err := f.Diff(f.t.Context())
	require.NoError(f.t, err)
	lines := []string{}
	for _, c := range changes {
		line := fmt.Sprintf("%s %s %s", c.Kind, c.Path, c.Held)
		if c.Conflict {
			line += "conflict"
		}
		lines = append(lines, strings.TrimSpace(line))
	}
	return lines
}

func (f fixture) commit(options CommitOptions) *Report {
	report, err := f.Commit(f.t.Context(), options)
	require.NoError(f.t, err)
	return report
}

var (
	mixedLower = []string{"edit=old\n", "same=x\n", "gone/a=1\n", "gone/b/c=2\n", "redo/old=1\n", "redo/kept=1\n", "todir=f\n", "tofile/x=1\n", "tolink=f\n", "other/y=1\n"}
	mixedUpper = []string{"edit=new\n", "same=x\n", "-gone", "redo/!", "redo/kept=1\n", "redo/new=2\n", "todir/x=1\n", "tofile=f\n", "tolink>edit", "new/deep/é \"f=no newline"}
	mixedAfter = []string{"edit=new\n", "new/deep/é \"f=no newline", "other/y=1\n", "redo/kept=1\n", "redo/new=2\n", "same=x\n", "todir/x=1\n", "tofile=f\n", "tolink>edit"}
)

func TestDiffAndCommit(t *testing.T) {
	f := newFixture(t, mixedLower, mixedUpper)
	assert.Equal(t, []string{
		"changed edit", "deleted gone", "deleted gone/a", "deleted gone/b", "deleted gone/b/c",
		"added new", "added new/deep", "added new/deep/é \"f", "added redo/new", "deleted redo/old",
		"deleted todir", "added todir", "added todir/x", "deleted tofile", "deleted tofile/x", "added tofile", "changed tolink",
	}, f.lines())
	assert.Len(t, f.commit(CommitOptions{}).Applied, 17)
	assert.Equal(t, mixedAfter, list(t, f.lower))
	assert.Empty(t, f.lines())
}

func TestGitAppliesThePatch(t *testing.T) {
	f := newFixture(t, append(mixedLower, "mode=x\n"), append(mixedUpper, "mode=x\n", "zero="))
	require.NoError(t, os.Chmod(f.upper+"/mode", 0o755))
	var patch bytes.Buffer
	require.NoError(t, f.Patch(t.Context(), &patch))
	apply := exec.Command("git", "apply")
	apply.Dir, apply.Stdin = f.lower, bytes.NewReader(patch.Bytes())
	out, err := apply.CombinedOutput()
	require.NoError(t, err, "%s\n%s", out, &patch)
	assert.ElementsMatch(t, append(mixedAfter, "mode=x\n", "zero="), list(t, f.lower))
	assert.Empty(t, f.lines())
}

func TestGitSeesBinaryFilesInThePatch(t *testing.T) {
	f := newFixture(t, []string{"a.bin=\x00", "c.bin=\x00"}, []string{"a.bin=\x001", "b=new\n", "-c.bin", "d.bin=\x00", "e=new\n"})
	var patch bytes.Buffer
	require.NoError(t, f.Patch(t.Context(), &patch))
	apply := func(args ...string) (string, error) {
		cmd := exec.Command("git", append([]string{"apply"}, args...)...)
		cmd.Dir, cmd.Stdin = f.lower, bytes.NewReader(patch.Bytes())
		out, err := cmd.CombinedOutput()
		return string(out), err
	}
	out, err := apply()
	require.Error(t, err, "no change may be dropped in silence")
	for _, name := range []string{"a.bin", "c.bin", "d.bin"} {
		assert.Contains(t, out, name)
	}
	out, err = apply("--exclude=*.bin")
	require.NoError(t, err, out)
	assert.Equal(t, []string{"changed a.bin", "deleted c.bin", "added d.bin"}, f.lines())
}

func TestConflictChangesNothing(t *testing.T) {
	f := newFixture(t, []string{"a=1", "b=1", "d/x=1", "quiet=1"}, []string{"a=2", "b=2", "-d", "n=2"})
	f.onHost("b=host", "d/y=host", "n=host", "quiet=host")
	before := list(t, f.lower)
	_, err := f.Commit(t.Context(), CommitOptions{})
	var conflict *ConflictError
	require.ErrorAs(t, err, &conflict)
	assert.Equal(t, []string{"b", "d/y", "n"}, conflict.Paths)
	assert.Equal(t, before, list(t, f.lower))

	f.commit(CommitOptions{Force: true})
	assert.Equal(t, []string{"a=2", "b=2", "n=2", "quiet=host"}, list(t, f.lower))
}

func TestConflictWithRemovalAndRename(t *testing.T) {
	f := newFixture(t, []string{"removed=1", "d/f=1", "e/f=other"}, []string{"d/f=2"})
	build(t, f.upper, "removed=2")
	require.NoError(t, unix.Setxattr(f.upper+"/removed", originAttr, nil, 0))
	assert.Equal(t, []string{"changed d/f", "changed removed"}, f.lines())
	f.onHost()
	require.NoError(t, os.Remove(f.lower+"/removed"))
	require.NoError(t, os.RemoveAll(f.lower+"/d"))
	require.NoError(t, os.Rename(f.lower+"/e", f.lower+"/d"))
	assert.Equal(t, []string{"changed d/f conflict", "added removed conflict"}, f.lines())
}

func TestLaterCommitsKnowEarlierOnes(t *testing.T) {
	f := newFixture(t, []string{"a=1", "b=1", "c=1"}, []string{"a=2", "b=2", "-c", "d/tmp=2"})
	f.onHost()
	f.commit(CommitOptions{})
	f.onHost("b=host", "c=host")
	build(t, f.upper, "a=3")
	require.NoError(t, os.RemoveAll(f.upper+"/d"))
	assert.Equal(t, []string{"changed a", "deleted d", "deleted d/tmp"}, f.lines())
	build(t, f.upper, "b=3")
	assert.Contains(t, f.lines(), "changed b conflict")
}

// countdown is a context that is cancelled after so many looks.
type countdown struct {
	context.Context
	left int
}

func (c *countdown) Err() error {
	if c.left--; c.left < 0 {
		return context.Canceled
	}
	return nil
}

func TestCommitResumesFromEveryStep(t *testing.T) {
	partial := 0
	for steps := 0; ; steps++ {
		f := newFixture(t, mixedLower, mixedUpper)
		f.onHost()
		report, err := f.Commit(&countdown{t.Context(), steps}, CommitOptions{})
		if err == nil {
			break
		}
		require.ErrorIs(t, err, context.Canceled)
		if len(report.Applied) == 0 {
			continue
		}
		partial++
		if steps%2 == 0 {
			// After SIGKILL the ledger is as it was written ahead.
			for name := range f.ledger {
				f.ledger[name] = receipt{pending, noSum}
			}
			require.NoError(t, f.saveLedger())
		}
		f.commit(CommitOptions{})
		require.Equal(t, mixedAfter, list(t, f.lower), "after %d steps", steps)
	}
	assert.Greater(t, partial, 10)
}

func TestCommitFollowsNoLink(t *testing.T) {
	outside := t.TempDir()
	build(t, outside, "victim=safe")
	f := newFixture(t,
		[]string{"dir>" + outside, "file>" + outside + "/victim", "gone>" + outside, scratchName + ">" + outside + "/victim"},
		[]string{"dir/victim=owned", "file=owned", "-gone", "out>" + outside})
	f.commit(CommitOptions{})
	assert.Equal(t, []string{"victim=safe"}, list(t, outside))
	assert.Equal(t, []string{"dir/victim=owned", "file=owned", "out>" + outside}, list(t, f.lower))
}

func TestCommitDropsSetIDAndSpecialFiles(t *testing.T) {
	f := newFixture(t, []string{"kept=1"}, []string{"suid=x", "sgid/", "|kept", "|pipe"})
	require.NoError(t, unix.Chmod(f.upper+"/suid", 0o6755))
	require.NoError(t, unix.Chmod(f.upper+"/sgid", 0o2755))
	report := f.commit(CommitOptions{Git: true, Force: true})
	assert.Len(t, report.Held, 2)
	assert.Equal(t, []string{"kept=1", "sgid/", "suid=x"}, list(t, f.lower))
	for _, name := range []string{"suid", "sgid"} {
		info, err := os.Stat(filepath.Join(f.lower, name))
		require.NoError(t, err)
		assert.Equal(t, fs.FileMode(0o755), info.Mode()&^fs.ModeDir)
	}
}

func TestGitIsHeld(t *testing.T) {
	repo := []string{".git/HEAD=ref", ".git/config=[core]\r\n\tHooksPath = \"tools/my hooks\" # x\r\n[include]\npath=../shared.cfg\n",
		".git/hooks/pre-push>../../scripts/push", "scripts/push=1", "sub/config=1", "lib/.git/HEAD=r", "lib/.git/config=1", "linked/.git=gitdir: x"}
	for entry, held := range map[string]string{
		".git/hooks/pre-commit=x":      ".git/hooks/pre-commit",
		".git/hooks/d/all.sample=x":    ".git/hooks/d/all.sample",
		".git/config=x":                ".git/config",
		"-.git/config":                 ".git/config",
		".git/commondir=x":             ".git/commondir",
		".git/hooks>../evil":           ".git/hooks",
		".git/COMMIT_EDITMSG>/etc/x":   ".git/COMMIT_EDITMSG",
		".git=gitdir: evil":            ".git",
		"new/.GIT/Config=x":            "new/.GIT/Config",
		"new/.git>../evil":             "new/.git",
		"linked/.git/index=x":          "linked/.git/index",
		"tools/my hooks/pre-commit=x":  "tools/my hooks/pre-commit",
		"tools>evil":                   "tools",
		"shared.cfg=x":                 "shared.cfg",
		"scripts/push=x":               "scripts/push",
		"sub/HEAD=x":                   "sub/HEAD",
		"bare/HEAD=x;bare/config=x":    "bare/config",
		".git/index=x":                 "",
		".git/refs/heads/config=x":     "",
		".git/hooks/update.sample=x":   "",
		"src/hooks/use.js=x;config=x":  "",
		"-lib":                         "",
		"scripts/other=x;tools/tool=x": "",
	} {
		t.Run(entry, func(t *testing.T) {
			f := newFixture(t, repo, strings.Split(entry, ";"))
			var names []string
			for _, c := range f.commit(CommitOptions{}).Held {
				names = append(names, c.Path)
			}
			if held == "" {
				assert.Empty(t, names)
				return
			}
			assert.Contains(t, names, held)
			assert.NotEmpty(t, f.lines(), "it was applied")
			assert.Empty(t, f.commit(CommitOptions{Git: true}).Held)
			assert.Empty(t, f.lines())
		})
	}
}

func TestHolesAndLinksCostNothing(t *testing.T) {
	const huge = 1 << 40
	f := newFixture(t, nil, []string{"sparse=x", "big=" + strings.Repeat("x", 1<<20)})
	require.NoError(t, os.Truncate(f.upper+"/sparse", huge))
	require.NoError(t, os.Link(f.upper+"/big", f.upper+"/twin"))
	flat := tempDir(t) + "/flat"
	size, err := Flatten(t.Context(), flat, f.Upper)
	require.NoError(t, err)
	assert.Less(t, size, int64(2<<20))
	f.commit(CommitOptions{})
	f.Ledger, f.ledger = "", nil
	assert.Empty(t, f.lines())
	for _, dir := range []string{flat, f.lower} {
		var sparse, twin unix.Stat_t
		require.NoError(t, unix.Stat(dir+"/sparse", &sparse))
		require.NoError(t, unix.Stat(dir+"/twin", &twin))
		assert.EqualValues(t, huge, sparse.Size)
		assert.Less(t, sparse.Blocks, int64(1000))
		assert.EqualValues(t, 2, twin.Nlink)
	}
}

func TestLockedFilesAndDeepTrees(t *testing.T) {
	f := newFixture(t, []string{"ro/f=1"}, []string{"ro/f=2", "locked/f=secret"})
	for name, mode := range map[string]uint32{f.upper + "/locked/f": 0, f.upper + "/ro": 0o555, f.lower + "/ro": 0o555} {
		require.NoError(t, unix.Chmod(name, mode))
	}
	require.NoError(t, unix.Chmod(f.upper+"/locked", 0))
	root, err := os.OpenRoot(f.upper)
	require.NoError(t, err)
	defer root.Close()
	require.NoError(t, root.MkdirAll(strings.Repeat(strings.Repeat("d", 200)+"/", 30), 0o755))
	f.Since = time.Now()

	saved := tempDir(t) + "/saved"
	_, err = Squash(t.Context(), saved, f.Upper)
	require.NoError(t, err)
	f.Upper = layerAt(t, saved, false)
	report := f.commit(CommitOptions{})
	require.Len(t, report.Held, 1)
	assert.Equal(t, HoldPath, report.Held[0].Held)
	for name, want := range map[string]fs.FileMode{"ro": 0o555, "locked": 0} {
		info, err := os.Stat(filepath.Join(f.lower, name))
		require.NoError(t, err)
		assert.Equal(t, want, info.Mode().Perm())
	}
	assert.Equal(t, []string{"f=2"}, list(t, f.lower+"/ro"))
}

func TestFlattenAndSquash(t *testing.T) {
	f := newFixture(t, mixedLower, append(mixedUpper, "|pipe"))
	out := tempDir(t)
	_, err := Flatten(t.Context(), out+"/flat", f.Upper, f.Lower)
	require.NoError(t, err)
	assert.Equal(t, mixedAfter, list(t, out+"/flat"))

	top := tempDir(t)
	build(t, top, "gone/back=1", "-edit", "redo/more=1")
	_, err = Flatten(t.Context(), out+"/three", layerAt(t, top, false), f.Upper, f.Lower)
	require.NoError(t, err)
	_, err = Squash(t.Context(), out+"/squashed", layerAt(t, top, false), f.Upper)
	require.NoError(t, err)
	_, err = Flatten(t.Context(), out+"/two", layerAt(t, out+"/squashed", false), f.Lower)
	require.NoError(t, err)
	assert.Equal(t, list(t, out+"/three"), list(t, out+"/two"))
	assert.Contains(t, list(t, out+"/two"), "gone/back=1")
	assert.NotContains(t, list(t, out+"/two"), "gone/a=1\n")
}

func TestChangeStringIsOneLine(t *testing.T) {
	assert.Equal(t, `added   "a\nb\x1b[2J"`, Change{Path: "a\nb\x1b[2J", Kind: Added}.String())
	assert.Equal(t, "deleted 文档/", Change{Path: "文档", Kind: Deleted, Type: Dir}.String())
}
