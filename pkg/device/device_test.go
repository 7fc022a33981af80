package device

import (
	"io/fs"
	"maps"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/rootfs"
)

const lib = "usr/lib/x86_64-linux-gnu/"

// tree takes "-> TARGET" for a link.
func tree(parts ...map[string]string) fstest.MapFS {
	files := fstest.MapFS{}
	for _, part := range parts {
		for name, text := range part {
			files[name] = &fstest.MapFile{Data: []byte(text)}
			if to, ok := strings.CutPrefix(text, "-> "); ok {
				files[name] = &fstest.MapFile{Data: []byte(to), Mode: fs.ModeSymlink}
			}
		}
	}
	return files
}

// The first card on the bus has the second node, and the third is another container's.
var nvidia = map[string]string{
	"dev/nvidia0": "", "dev/nvidia1": "", "dev/nvidiactl": "", "dev/nvidia-uvm": "", "dev/nvidia-modeset": "",
	"proc/driver/nvidia/version":                       "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5\nGCC version:  gcc version 12.2.0",
	"proc/driver/nvidia/gpus/0000:17:00.0/information": "Model: \t A\nDevice Minor: \t 1\nGPU Excluded:\t No\n",
	"proc/driver/nvidia/gpus/0000:65:00.0/information": "Model: \t B\nDevice Minor: \t 0\n",
	"proc/driver/nvidia/gpus/0000:ca:00.0/information": "Model: \t C\nDevice Minor: \t 2\n",
	"sys/module/nvidia/initstate":                      "live",
	lib + "libcuda.so.550.54.15":                       "",
	lib + "libcuda.so.1":                               "-> libcuda.so.550.54.15",
	lib + "libcuda.so":                                 "-> libcuda.so.1",
	lib + "libcuda.so.535.1":                           "",
	lib + "libc.so.6":                                  "",
	"usr/bin/nvidia-smi":                               "",
}

const pci = "sys/devices/pci0000:00/0000:03:00.0"

var amd = map[string]string{
	"dev/dri/card0": "", "dev/dri/renderD128": "", "dev/kfd": "",
	"sys/class/drm/renderD128":  "-> ../../devices/pci0000:00/0000:03:00.0/drm/renderD128",
	pci + "/drm/renderD128/dev": "226:128\n",
	pci + "/driver":             "-> ../../../bus/pci/drivers/amdgpu",
}

const spec = `---
cdiVersion: 0.5.0
containerEdits:
  deviceNodes:
  - path: /dev/nvidiactl
  - path: /dev/nvidia-modeset
  env:
  - NVIDIA_VISIBLE_DEVICES=void
  hooks:
  - args:
    - nvidia-cdi-hook
    - create-symlinks
    - --link
    - libcuda.so.1::/usr/lib/x86_64-linux-gnu/libextra.so
    hookName: createContainer
    path: /usr/bin/nvidia-cdi-hook
  mounts:
  - containerPath: /run/nvidia-persistenced/socket
    hostPath: /run/nvidia-persistenced/socket
  - containerPath: /usr/lib/x86_64-linux-gnu/libcuda.so.550.54.15
    hostPath: /usr/lib/x86_64-linux-gnu/libcuda.so.550.54.15
    options: [ro, bind]
devices:
- containerEdits:
    deviceNodes:
    - path: /dev/nvidia0
      major: 195
  name: "0"
- name: all
  containerEdits:
    deviceNodes:
    - path: /dev/nvidia0
kind: nvidia.com/gpu
`

func nodesOf(t *testing.T, files fs.FS, selection string) (names []string) {
	t.Helper()
	set, err := Host{FS: files}.Find(selection)
	require.NoError(t, err)
	for _, node := range set.Nodes {
		names = append(names, strings.TrimPrefix(node.Target, "/dev/"))
	}
	return names
}

func planOf(t *testing.T, files fs.FS, hostRoot bool) []string {
	t.Helper()
	set, err := Host{FS: files}.Find("0")
	require.NoError(t, err)
	return strings.Split(strings.TrimSpace(rootfs.Plan(set.Ops(hostRoot)).String()), "\n")
}

func TestOnlyTheChosenCardsNodesAreGiven(t *testing.T) {
	files := tree(nvidia, amd)
	assert.Equal(t, []string{"nvidia1", "nvidiactl", "nvidia-uvm"}, nodesOf(t, files, "0"))
	assert.Equal(t, []string{"nvidia0", "nvidiactl", "nvidia-uvm"}, nodesOf(t, files, " 1, 1"))
	assert.Equal(t, []string{"dri/renderD128", "kfd"}, nodesOf(t, files, "2"))
	assert.ElementsMatch(t, []string{"nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm", "dri/renderD128", "kfd"}, nodesOf(t, files, "ALL"))
}

func TestNVIDIAsRenderNodeIsNoSecondCard(t *testing.T) {
	files := tree(nvidia, amd, map[string]string{pci + "/driver": "-> ../../../bus/pci/drivers/nvidia"})
	assert.NotContains(t, nodesOf(t, files, "all"), "dri/renderD128")
}

func TestAnImageGetsTheLoadedDriversFiles(t *testing.T) {
	assert.ElementsMatch(t, []string{
		"tmpfs /run/gpu",
		"bind /run/gpu/lib/libcuda.so.550.54.15 from /" + lib + "libcuda.so.550.54.15",
		"symlink /run/gpu/lib/libcuda.so.1 -> libcuda.so.550.54.15",
		"symlink /run/gpu/lib/libcuda.so -> libcuda.so.550.54.15",
		"bind /run/gpu/bin/nvidia-smi from /usr/bin/nvidia-smi",
		"bind /sys/module/nvidia",
	}, planOf(t, tree(nvidia), false))
	assert.Equal(t, []string{"bind /sys/module/nvidia"}, planOf(t, tree(nvidia), true))
}

func TestARenderNodeComesWithItsPartOfSys(t *testing.T) {
	assert.ElementsMatch(t, []string{
		"bind /" + pci,
		"symlink /sys/class/drm/renderD128 -> /" + pci + "/drm/renderD128",
		"symlink /sys/dev/char/226:128 -> /" + pci + "/drm/renderD128",
	}, planOf(t, tree(amd), true))
}

func TestACDISpecIsPreferred(t *testing.T) {
	for name, text := range map[string]string{"nvidia.yaml": spec, "saved on Windows.YML": "\ufeff" + strings.ReplaceAll(spec, "\n", "\r\n")} {
		files := tree(nvidia, map[string]string{"etc/cdi/" + name: text, "etc/cdi/zz-other.json": "{broken"})
		assert.Equal(t, []string{"nvidia0", "nvidiactl"}, nodesOf(t, files, "all"), name)
		plan := planOf(t, files, false)
		assert.Contains(t, plan, "symlink /run/gpu/lib/libcuda.so.1 -> libcuda.so.550.54.15")
		assert.Contains(t, plan, "symlink /run/gpu/lib/libextra.so -> libcuda.so.1")
		assert.NotContains(t, strings.Join(plan, "\n"), "socket")
	}
}

func TestAGeneratedSpecOverridesAStaticOne(t *testing.T) {
	files := tree(nvidia, map[string]string{
		"etc/cdi/nvidia.yaml":     spec,
		"var/run/cdi/nvidia.json": `{"kind": "nvidia.com/gpu", "devices": [{"name": "all", "containerEdits": {"deviceNodes": [{"path": "/dev/nvidia1"}]}}]}`,
	})
	assert.Equal(t, []string{"nvidia1"}, nodesOf(t, files, "all"))
}

// specOf has a device for each NAME=NODE.
func specOf(devices ...string) string {
	text := "kind: nvidia.com/gpu\ndevices:\n"
	for _, device := range devices {
		name, node, _ := strings.Cut(device, "=")
		text += "- {name: " + name + ", containerEdits: {deviceNodes: [{path: /dev/" + node + "}]}}\n"
	}
	return text
}

func withSpecs(specs ...string) fstest.MapFS {
	files := map[string]string{}
	for i, text := range specs {
		files["etc/cdi/"+strconv.Itoa(i)+".yaml"] = text
	}
	return tree(nvidia, files)
}

func TestANumberIsOneCardHoweverSpecsNameIt(t *testing.T) {
	for _, files := range []fstest.MapFS{
		withSpecs(specOf("gpu0=nvidia0", "gpu1=nvidia1", "all=nvidia0")),
		withSpecs(specOf("0:0=nvidia0", "1=nvidia1", "all=nvidia0")),
		withSpecs(specOf("1=nvidia1"), specOf("0=nvidia0")),
	} {
		assert.Equal(t, []string{"nvidia1"}, nodesOf(t, files, "1"))
		assert.Contains(t, nodesOf(t, files, "all"), "nvidia1")
	}
}

func TestADevicesEditsComeLast(t *testing.T) {
	set, err := Host{FS: withSpecs(`kind: &kind nvidia.com/gpu
containerEdits:
  env: [A=spec]
  deviceNodes: [{path: /dev/nvidiactl, permissions: none}]
  mounts: [{hostPath: tmpfs, containerPath: /scratch, type: tmpfs}]
devices:
- {name: all, containerEdits: &edits {env: [A=device]}}
- {name: 0, containerEdits: *edits}
`)}.Find("0")
	require.NoError(t, err)
	assert.Equal(t, []string{"A=spec", "A=device"}, set.Env)
	assert.Empty(t, set.Nodes)
}

func TestWhatIsMissingIsNamed(t *testing.T) {
	without := func(name string) map[string]string {
		files := maps.Clone(nvidia)
		delete(files, name)
		return files
	}
	cdi := map[string]string{"etc/cdi/nvidia.yaml": spec}
	for _, c := range []struct {
		files           fstest.MapFS
		selection, want string
	}{
		{tree(), "all", "no such GPU: this host has no"},
		{tree(nvidia), "0,2", "no such GPU: 2; the highest number on this host is 1"},
		{withSpecs(specOf("GPU-7a=nvidia0", "GPU-7b=nvidia1", "all=nvidia0")), "0", "numbers no card"},
		{withSpecs(specOf("1=nvidia1", "all=nvidia1")), "0", "GPU 0: no CDI spec lists it"},
		{withSpecs(specOf("0=nvidia0"), specOf("0=nvidia1")), "0", "both describe it"},
		{withSpecs(specOf("0=nvidia0, permissions: r")), "0", "can only give rw"},
		{withSpecs(specOf("0=nvidia0") + "containerEdits: {mounts: [{hostPath: /usr/bin/nvidia-smi}]}"), "0", "lacks its hostPath or containerPath"},
		{withSpecs(specOf("0=nvidia0") + "containerEdits: {deviceNodes: [{hostPath: /dev/nvidia1}]}"), "0", "has no path"},
		{tree(nvidia), "0,", "bad GPU selection"},
		{tree(nvidia), "-1", "bad GPU selection"},
		{tree(without("dev/nvidia-uvm")), "0", "nvidia-modprobe"},
		{tree(without(lib + "libcuda.so.550.54.15")), "0", "no libraries of NVIDIA driver 550.54.15"},
		{tree(without(lib+"libcuda.so.550.54.15"), cdi), "0", "/etc/cdi/nvidia.yaml is out of date"},
		{tree(map[string]string{"etc/cdi/a.yaml": "kind: nvidia.com/gpu\ndevices: ["}), "0", "read the CDI spec /etc/cdi/a.yaml"},
	} {
		_, err := Host{FS: c.files}.Find(c.selection)
		assert.ErrorContains(t, err, c.want)
	}
}
