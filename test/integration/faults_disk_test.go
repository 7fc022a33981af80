//go:build linux

package integration

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/internal/treestore"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

// A smallDisk is a tmpfs that holds the state directory.
type smallDisk struct {
	t   *testing.T
	dir string
}

// onSmallDisk runs the test again in a mount namespace, and returns nil, unless it is
// there already.
func onSmallDisk(t *testing.T) *smallDisk {
	const variable = "NSBOX_TEST_SMALL_DISK"
	if dir := os.Getenv(variable); dir != "" {
		t.Setenv("NSBOX_STATE_DIR", dir+"/state")
		return &smallDisk{t, dir}
	}
	self, err := os.Executable()
	require.NoError(t, err)
	flags := "--mount"
	if !isRoot() {
		flags = "-mr"
	}
	cmd := exec.CommandContext(t.Context(), "unshare", flags, "sh", "-ec", `mount -t tmpfs -o size=24M,nr_inodes=600 small "$`+variable+`"; exec "$@"`,
		"sh", self, "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), variable+"="+t.TempDir())
	finish(t, cmd).ok(t)
	return nil
}

// leave fills the disk but for so many pages, or else files.
func (d smallDisk) leave(count int, files bool) (free func()) {
	filler := filepath.Join(d.dir, "filler")
	require.NoError(d.t, os.Mkdir(filler, 0o700))
	var stat syscall.Statfs_t
	require.NoError(d.t, syscall.Statfs(d.dir, &stat))
	if files {
		for i := range int(stat.Ffree) - count {
			require.NoError(d.t, os.WriteFile(filler+"/"+strconv.Itoa(i), nil, 0o600))
		}
	} else {
		require.NoError(d.t, os.WriteFile(filler+"/pages", make([]byte, (int64(stat.Bavail)-int64(count))*stat.Bsize), 0o600))
	}
	return func() { require.NoError(d.t, os.RemoveAll(filler)) }
}

// squeeze repeats something on a disk with ever more room, until it succeeds.
func (d smallDisk) squeeze(try func(free func()) (succeeded bool)) {
	for _, files := range []bool{false, true} {
		room := 0
		for ; !try(d.leave(room, files)); room += max(1, (room-4)*scaled(4, 1)/2) {
			require.Less(d.t, room, 4000, "it never succeeds")
		}
		assert.Positive(d.t, room, "it needs no room")
	}
}

// succeedsOrLacksSpace reports which of the two it was.
func succeedsOrLacksSpace(t *testing.T, o outcome) bool {
	t.Helper()
	if o.code != 0 {
		o.refused(t, syscall.ENOSPC.Error())
	}
	return o.code == 0
}

func TestFaultFullDiskRefusesAStart(t *testing.T) {
	disk := onSmallDisk(t)
	if disk == nil {
		return
	}
	watchCgroups(t)
	marker := uniqueSleep()
	disk.squeeze(func(free func()) bool {
		defer free()
		assert.Equal(t, "no state", runShell(t, "echo no state").ok(t))
		started := succeedsOrLacksSpace(t, cli(t, "start", "--name", "box", "sleep", marker))
		if started { // a full disk must not keep it from being ended
			assert.Equal(t, "alive", execScript(t, "box", "echo alive").ok(t))
			cli(t, "rm", "-f", "box").ok(t)
		}
		assert.Zero(t, processesWith(marker))
		records, _ := filepath.Glob(disk.dir + "/state/sandboxes/*")
		assert.Empty(t, records)
		return started
	})
}

func TestFaultFullDiskAtTheEndOfASandbox(t *testing.T) {
	disk := onSmallDisk(t)
	if disk == nil {
		return
	}
	project := t.TempDir()
	for _, files := range []bool{false, true} {
		id := detach(t, "-w", project, "--overlay", "sh", "-c", "until [ -e go ]; do sleep 0.01; done; seq 100000; exit 7")
		free := disk.leave(0, files)
		execScript(t, id, "seq 100000 >data; touch go")
		assert.Equal(t, 7, cli(t, "wait", id).code, "the result was lost")
		status := statusByCLI(t, id)
		assert.Equal(t, nsbox.StateEnded, status.State)
		assert.Contains(t, status.Error, syscall.ENOSPC.Error())
		cli(t, "diff", id).refused(t, "not saved")
		cli(t, "logs", id).ok(t)
		cli(t, "rm", id).ok(t)
		free()
	}
	disk.squeeze(func(free func()) bool {
		o := runShell(t, "seq 1000 >data", "-w", project, "--overlay", "--result", project+"/../result")
		free()
		kept, err := nsbox.Query("")
		require.NoError(t, err)
		if o.code != 0 {
			assert.Contains(t, o.stderr, syscall.ENOSPC.Error())
		} else {
			require.Len(t, kept, 1)
		}
		for _, d := range kept {
			assert.Contains(t, cli(t, "diff", d.ID()).ok(t), "data")
			cli(t, "rm", d.ID()).ok(t)
		}
		records, _ := filepath.Glob(disk.dir + "/state/sandboxes/*")
		assert.Empty(t, records)
		return o.code == 0
	})
}

func TestFaultFullDiskKeepsTheStoresWhole(t *testing.T) {
	disk := onSmallDisk(t)
	if disk == nil {
		return
	}
	id := detach(t)
	defer func() { cli(t, "rm", "-f", id).ok(t) }()
	execScript(t, id, "mkdir d; seq 5000 >d/data").ok(t)
	cli(t, "snapshot", id, "old").ok(t)
	disk.squeeze(func(free func()) bool {
		defer free()
		stored := succeedsOrLacksSpace(t, cli(t, "snapshot", id, "new"))
		assert.Equal(t, stored, strings.Contains(cli(t, "snapshot", "--list").ok(t), "new"))
		if stored {
			assert.Equal(t, "5000", runShell(t, "tail -1 d/data", "--from", "new").ok(t))
			cli(t, "snapshot", "--rm", "new").ok(t)
		}
		assert.Equal(t, "5000", runShell(t, "tail -1 d/data", "--from", "old").ok(t))
		assert.Equal(t, 1, storedTrees(t, "snapshots"))
		return stored
	})

	archive := t.TempDir() + "/image.tar"
	require.NoError(t, tarball.WriteToFile(archive, name.MustParseReference("small:latest"), smallImage(t, v1.Config{})))
	disk.squeeze(func(free func()) bool {
		defer free()
		stored := succeedsOrLacksSpace(t, cli(t, "image", "import", "-q", archive))
		assert.Equal(t, stored, strings.Contains(cli(t, "image", "ls").ok(t), "small"))
		if stored {
			assert.Equal(t, "whole", runShell(t, "echo whole", "--image", "small").ok(t))
			cli(t, "image", "rm", "small").ok(t)
		}
		assert.Zero(t, storedTrees(t, "images"))
		return stored
	})
}

func TestStoresLeaveAReserveOnTheDisk(t *testing.T) {
	disk := onSmallDisk(t)
	if disk == nil {
		return
	}
	id := detach(t)
	defer func() { cli(t, "rm", "-f", id).ok(t) }()
	execScript(t, id, "seq 50000 >data").ok(t)
	archive := t.TempDir() + "/image.tar"
	require.NoError(t, tarball.WriteToFile(archive, name.MustParseReference("small:latest"), smallImage(t, v1.Config{})))

	const reserve = 24 << 20 / 20
	free := disk.leave((reserve+64<<10)/os.Getpagesize(), false)
	cli(t, "snapshot", id, "new").refused(t, "nsbox keeps 1.2M free")
	cli(t, "image", "import", "-q", archive).refused(t, "nsbox keeps")
	require.NoError(t, os.WriteFile(disk.dir+"/other", make([]byte, reserve/2), 0o600), "others can use the reserve")
	cli(t, "run", "--runtime", "python", "--package", "any", "--", "-c", "").refused(t, "nsbox keeps")
	free()
	cli(t, "snapshot", id, "new").ok(t)

	// What grows without end is stopped while it runs.
	err := treestore.Fill(t.Context(), disk.dir, func(ctx context.Context) error {
		defer disk.leave(8, false)()
		<-ctx.Done()
		return ctx.Err()
	})
	assert.ErrorIs(t, err, syscall.ENOSPC)
}

func TestFaultFullDiskAtTheEndOfAJob(t *testing.T) {
	disk := onSmallDisk(t)
	if disk == nil {
		return
	}
	d, err := nsbox.Start(t.Context(), nsbox.Config{})
	require.NoError(t, err)
	defer func() { assert.NoError(t, d.Destroy(t.Context())) }()
	job, err := d.StartJob(t.Context(), nsbox.JobSpec{Args: []string{"sh", "-c", "until [ -e go ]; do sleep 0.01; done; exit 7"}})
	require.NoError(t, err)
	defer disk.leave(0, false)()
	execScript(t, d.ID(), "touch go").ok(t)
	result, err := d.WaitJob(t.Context(), job.ID)
	require.NoError(t, err)
	assert.Equal(t, 7, result.ExitCode)
}

func TestFaultFullWorkspaceKeepsTheFileToReplace(t *testing.T) {
	box := newBox(t, nsbox.Config{Limits: nsbox.Limits{Disk: 64 << 10}})
	shell(t, box, "echo old >file; seq 2000 | xargs touch 2>/dev/null; true")
	require.ErrorIs(t, box.Put("file", strings.NewReader(strings.Repeat("new", 1<<20)), nsbox.PutOptions{}), syscall.ENOSPC)
	assert.Equal(t, "old", shell(t, box, "cat file"))
}

func TestPutInEachKindOfWorkspace(t *testing.T) {
	for _, config := range []nsbox.Config{{}, {ProjectDir: t.TempDir()}, {ProjectDir: t.TempDir(), Overlay: true}} {
		box := newBox(t, config)
		shell(t, box, "echo old >kept; chmod 750 kept")
		require.NoError(t, box.Put("kept", strings.NewReader("new"), nsbox.PutOptions{}))
		require.NoError(t, box.Put("made", strings.NewReader("new"), nsbox.PutOptions{Mode: new(os.FileMode(0o640))}))
		require.NoError(t, box.Put("a/b/gone", strings.NewReader("new"), nsbox.PutOptions{}))
		require.ErrorIs(t, box.Delete("a", false), syscall.ENOTEMPTY)
		require.NoError(t, box.Delete("a", true))
		require.ErrorIs(t, box.Delete("a", true), os.ErrNotExist)
		assert.Equal(t, "kept 750 sandbox 3\nmade 640 sandbox 3", shell(t, box, "stat -c '%n %a %U %s' $(ls -A)"))
	}
}
