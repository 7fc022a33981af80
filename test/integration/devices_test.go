//go:build linux

package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const readTwoBytes = "head -c2 %s | od -An -tx1"

func TestDeviceAppearsOnlyWhenAskedFor(t *testing.T) {
	link := filepath.Join(t.TempDir(), "by-id")
	require.NoError(t, os.Symlink("/dev/zero", link))
	script := "test -c " + link + " && echo x >" + link + " && " + fmt.Sprintf(readTwoBytes, link)
	assert.Equal(t, "00 00", runShell(t, script, "--device", link, "--device", link).ok(t))
	assert.NotZero(t, runShell(t, script).code)
}

func TestDeviceThatOnlyRootCanOpen(t *testing.T) {
	if !isRoot() {
		runShell(t, "true", "--device", "/dev/console").refused(t, "/dev/console", "permission denied", "setfacl")
		return
	}
	dir := t.TempDir()
	node := filepath.Join(dir, "private")
	require.NoError(t, unix.Mknod(node, unix.S_IFCHR|0o600, int(unix.Mkdev(1, 5)))) // another /dev/zero
	script := "echo x >" + node + " && ! chmod 666 " + node + " 2>/dev/null && " + fmt.Sprintf(readTwoBytes, node)
	assert.Equal(t, "00 00", runShell(t, script, "--device", node).ok(t))
	assert.Equal(t, "00 00", runShell(t, script, "--device", dir).ok(t))
	assert.NotZero(t, runShell(t, script, "--ro", dir).code, "a volume must not open its nodes")

	var stat unix.Stat_t
	require.NoError(t, unix.Stat(node, &stat))
	assert.Equal(t, [2]uint32{0, 0o600}, [2]uint32{stat.Uid, stat.Mode & 0o777}, "the host's node is left alone")
}

func TestDeviceRefusals(t *testing.T) {
	for path, want := range map[string]string{
		"/dev/no-such-node": "no such file",
		"/bin/sh":           "not a device node",
		"/dev":              "every disk",
		"/dev/ptmx":         "-t",
		t.TempDir():         "holds no device node",
	} {
		runShell(t, "true", "--device", path).refused(t, path, want)
	}
	runShell(t, "true", "--gpu", "99").refused(t, "no such GPU")
}

func TestDeviceGPUFromACDISpec(t *testing.T) {
	dir, err := os.MkdirTemp("", "driver")
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	require.NoError(t, os.Chmod(dir, 0o755))
	writeText(t, dir+"/libcuda.so.550.1", "the driver")
	require.NoError(t, os.Symlink("libcuda.so.550.1", dir+"/libcuda.so.1"))
	require.NoError(t, os.Chmod(writeText(t, dir+"/nvidia-smi", "#!/bin/sh\ncat $LD_LIBRARY_PATH/libcuda.so.1\n"), 0o755))
	writeText(t, dir+"/nvidia.yaml", fmt.Sprintf(`kind: nvidia.com/gpu
containerEdits:
  mounts:
  - {hostPath: %[1]s/libcuda.so.550.1, containerPath: /usr/lib64/libcuda.so.550.1}
  - {hostPath: %[1]s/nvidia-smi, containerPath: /usr/bin/nvidia-smi}
devices:
- {name: "0", containerEdits: {deviceNodes: [{path: /dev/nvidia0, hostPath: /dev/null}]}}
- {name: "1", containerEdits: {deviceNodes: [{path: /dev/nvidia1, hostPath: /dev/zero}]}}
`, dir))
	t.Setenv("NSBOX_CDI_DIRS", dir)
	script := "echo /dev/nvidia*; nvidia-smi; " + fmt.Sprintf(readTwoBytes, "/dev/nvidia1")
	assert.Equal(t, "/dev/nvidia1\nthe driver 00 00", runShell(t, script, "--gpu", "1").ok(t))
	assert.Equal(t, "/dev/nvidia0 /dev/nvidia1", runShell(t, "echo /dev/nvidia*", "--gpu", "0,1").ok(t))
	importImage(t, v1.Config{Env: []string{"PATH=/bin"}})
	assert.Equal(t, "/dev/nvidia0\nthe driver", runShell(t, "echo /dev/nvidia*; nvidia-smi", "--gpu", "0", "--image", "small").ok(t))
}
