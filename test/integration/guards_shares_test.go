//go:build linux

package integration

import (
	"context"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

func TestGuardFollowsNoPlantedLinkToASource(t *testing.T) {
	workspace, private, aside := t.TempDir(), t.TempDir(), t.TempDir()
	writeText(t, filepath.Join(private, "sub/key"), "private")
	writeText(t, filepath.Join(workspace, "data/sub/key"), "public")
	require.NoError(t, os.Symlink(workspace, filepath.Join(aside, "project")))
	source := aside + "/project/data/sub"

	assert.Equal(t, "public", runShell(t, "cat /data/key && mv data old && ln -s "+private+" data", "-w", workspace, "--ro", source+":/data").ok(t))
	for _, flags := range [][]string{
		{"-w", workspace, "--ro", source + ":/data"},
		{"-w", workspace, "--overlay", "--rw", source + ":/data"},
		{"--rw", workspace + ":/w", "-w", source},
	} {
		runShell(t, "true", flags...).refused(t, "goes through a link", private)
	}
	installing := cli(t, "start", "-w", workspace, "--ro", source+":/data", "--runtime", "node", "--package", "/data/package.tgz")
	installing.refused(t, "goes through a link")
	assert.Equal(t, "private", runShell(t, "cat /data/key", "--ro", workspace+":/w", "--ro", source+":/data").ok(t), "no workload writes there")
}

func TestGuardFollowsNoLinkThatIsSwappedInDuringAStart(t *testing.T) {
	workspace, private := t.TempDir(), t.TempDir()
	writeText(t, private+"/key", "private")
	writeText(t, workspace+"/data/key", "public")
	require.NoError(t, os.Symlink(private, workspace+"/link"))

	var swapping sync.WaitGroup
	defer swapping.Wait()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	swapping.Go(func() {
		for ctx.Err() == nil {
			assert.NoError(t, unix.Renameat2(unix.AT_FDCWD, workspace+"/data", unix.AT_FDCWD, workspace+"/link", unix.RENAME_EXCHANGE))
		}
	})
	config := nsbox.Config{ProjectDir: workspace, Volumes: []nsbox.Volume{{Source: workspace + "/data", Target: "/data", ReadOnly: true}}}
	started := 0
	eventually(t, "ten starts", func() bool {
		if output, err := nsbox.Command(ctx, config, "cat", "/data/key").Output(); err == nil {
			require.Equal(t, "public", string(output))
			started++
		}
		return started == 10
	})
}

func TestGuardShowsNoLaterMountOfTheHost(t *testing.T) {
	// The command after "$0" waits while the host mounts beneath a shared directory.
	const script = `set -e; mount --bind "$0" "$0"; mount --make-shared "$0"; cd "$0"; mkdir sub; mkfifo -m 666 ready go
		"$@" sh -c 'echo >"$0/ready"; read _ <"$0/go"; ls "$0/sub"' "$0" &
		read _ <ready; mount -t tmpfs later sub; touch sub/later; echo >go; wait $!`
	seenBy := func(dir string, prefix ...string) string {
		unshare := []string{"--mount"}
		if !isRoot() {
			unshare = append(unshare, "--map-root-user")
		}
		return finish(t, hostCommand(t, "unshare", append(append(unshare, "sh", "-c", script, dir), prefix...)...)).ok(t)
	}
	assert.Equal(t, "later", seenBy(t.TempDir(), "unshare", "--mount", "--propagation", "unchanged"))
	dir := t.TempDir()
	assert.Empty(t, seenBy(dir, binary("nsbox"), "run", "--ro", dir))
}

func TestGuardPinsTheWayToAReadOnlyVolume(t *testing.T) {
	workspace := t.TempDir()
	hooks := filepath.Dir(writeText(t, filepath.Join(workspace, "repo/.git/hooks/pre-commit"), "original"))
	flags := []string{"-w", workspace, "--ro", hooks + ":/workspace/repo/.git/hooks"}
	for _, dir := range []string{"repo", "repo/.git"} {
		assert.Contains(t, runShell(t, "mv "+dir+" "+dir+".old", flags...).stderr, "busy")
		runShell(t, "mv "+dir+" "+dir+".old && mv "+dir+".old "+dir, "-w", workspace).ok(t)
	}
	assert.Contains(t, runShell(t, "touch repo/.git/hooks/new", flags...).stderr, "Read-only")

	box := newBox(t, nsbox.Config{ProjectDir: workspace, Volumes: []nsbox.Volume{{Source: hooks, Target: "/workspace/repo/.git/hooks", ReadOnly: true}}})
	shell(t, box, "echo written >repo/.git/index")
	takeSnapshot(t, box, "pinned")
	assert.Equal(t, "written", runShell(t, "cat repo/.git/index", "--from", "pinned").ok(t))

	require.NoError(t, os.Symlink("/etc", filepath.Join(workspace, "etc")))
	assert.Contains(t, runShell(t, "touch /etc/new", "-w", workspace, "--ro", hooks+":/workspace/etc/hooks").stderr, "Read-only")
}

func TestGuardPinsTheWayToTheStateDirectory(t *testing.T) {
	home := t.TempDir()
	writeText(t, filepath.Join(home, ".local/state/nsbox/token"), "secret")
	runShell(t, "mv .local moved && mv moved .local", "-w", home).ok(t)
	t.Setenv("NSBOX_STATE_DIR", filepath.Join(home, ".local/state/nsbox"))
	assert.Contains(t, runShell(t, "mv .local moved", "-w", home).stderr, "busy")
	assert.Empty(t, runShell(t, "touch .local/state/other && ls .local/state/nsbox", "-w", home).ok(t))
}

// The kernel hides a process from init if it runs a program that init may not read.
func TestGuardEndsATreeThatInitCannotInspect(t *testing.T) {
	dir := t.TempDir()
	program := filepath.Join(dir, "sleep")
	require.NoError(t, os.WriteFile(program, []byte(readText(t, "/bin/sleep")), 0o111))
	if isRoot() { // a user can make no such program, and checks only a hidden process of its own
		require.NoError(t, os.Chown(program, 1234, 1234))
	}
	box := newBox(t, nsbox.Config{Volumes: []nsbox.Volume{{Source: dir, Target: "/v", ReadOnly: true}}})
	for _, programs := range [][2]string{{"/v/sleep", "sleep"}, {"sleep", "/v/sleep"}} {
		marker := uniqueSleep()
		ctx, cancel := context.WithCancel(t.Context())
		cmd := box.Command(ctx, "sh", "-c", "setsid "+programs[0]+" "+marker+" & exec "+programs[1]+" "+marker)
		require.NoError(t, cmd.Start())
		eventually(t, "both sleeps", func() bool { return processesWith(marker) == 2 })
		cancel()
		require.ErrorIs(t, cmd.Wait(), context.Canceled)
		eventually(t, "their end", func() bool { return processesWith(marker) == 0 })
	}
	assert.Equal(t, "alive", shell(t, box, "echo alive"))
}
