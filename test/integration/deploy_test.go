//go:build linux

package integration

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/goccy/go-yaml"
	docker "github.com/moby/profiles/seccomp"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const podToken = "0123456789abcdef0123456789abcdef"

// A podContainer is the part of deploy/kubernetes/pod.yaml that a runtime acts on.
type podContainer struct {
	Args         []string
	VolumeMounts []struct{ Name, MountPath string }

	SecurityContext struct {
		RunAsUser, RunAsGroup                            uint32
		AllowPrivilegeEscalation, ReadOnlyRootFilesystem bool
		SeccompProfile                                   struct{ Type string }
		ProcMount                                        string
	}
}

func readPodContainer(t *testing.T) podContainer {
	if _, err := os.Stat("/sys/fs/cgroup/cgroup.controllers"); err != nil {
		t.Skip("crun refuses a host with hybrid cgroups, so this runs in the guest")
	}
	var manifest struct {
		Spec struct {
			Template struct {
				Spec struct{ Containers []podContainer }
			}
		}
	}
	data, err := yaml.YAMLToJSON([]byte(readText(t, "../../deploy/kubernetes/pod.yaml")))
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(data, &manifest))
	return manifest.Spec.Template.Spec.Containers[0]
}

// spec does a kubelet's job, with the host's /usr for an image, no capability,
// no cgroup, and the test's own network.
func (c podContainer) spec(t *testing.T, configDir string) *specs.Spec {
	security := c.SecurityContext
	expand := strings.NewReplacer("$(SERVICE)", "runs", "$(NAMESPACE)", "nsbox", "0.0.0.0:8080", "127.0.0.1:0", "--drain-delay=5s", "--drain-delay=0s")
	args := []string{"nsbox"}
	for _, arg := range c.Args {
		args = append(args, expand.Replace(arg))
	}
	bind := func(source, target string) specs.Mount {
		return specs.Mount{Destination: target, Type: "bind", Source: source, Options: []string{"rbind", "ro"}}
	}
	ids := func(inside uint32, own int) []specs.LinuxIDMapping {
		if isRoot() {
			return []specs.LinuxIDMapping{{HostID: 1 << 20, Size: 1 << 16}}
		}
		return []specs.LinuxIDMapping{{ContainerID: inside, HostID: uint32(own), Size: 1}}
	}
	spec := &specs.Spec{
		Version: "1.0.2",
		Root:    &specs.Root{Path: "rootfs", Readonly: security.ReadOnlyRootFilesystem},
		Process: &specs.Process{
			Args: args, Cwd: "/", User: specs.User{UID: security.RunAsUser, GID: security.RunAsGroup},
			Env:             []string{"PATH=/opt:/usr/bin", "NSBOX_STATE_DIR=/var/lib/nsbox/state", "NSBOX_TOKEN=" + podToken},
			NoNewPrivileges: !security.AllowPrivilegeEscalation, Capabilities: &specs.LinuxCapabilities{},
		},
		Mounts: []specs.Mount{
			bind("/usr", "/usr"), bind(os.Getenv("NSBOX_BIN_DIR"), "/opt"),
			{Destination: "/proc", Type: "proc", Source: "proc"},
			{Destination: "/dev", Type: "tmpfs", Source: "tmpfs", Options: []string{"mode=755"}},
		},
		Linux: &specs.Linux{
			Namespaces:  []specs.LinuxNamespace{{Type: "user"}, {Type: "pid"}, {Type: "mount"}, {Type: "ipc"}, {Type: "uts"}},
			UIDMappings: ids(security.RunAsUser, os.Getuid()), GIDMappings: ids(security.RunAsGroup, os.Getgid()),
		},
	}
	for _, volume := range c.VolumeMounts {
		mount := specs.Mount{Destination: volume.MountPath, Type: "tmpfs", Source: "tmpfs", Options: []string{"mode=777"}}
		if volume.Name == "config" {
			mount = bind(configDir, volume.MountPath)
		}
		spec.Mounts = append(spec.Mounts, mount)
	}
	if security.ProcMount != "Unmasked" {
		spec.Linux.MaskedPaths, spec.Linux.ReadonlyPaths = []string{"/proc/keys", "/proc/timer_list"}, []string{"/proc/sys"}
	}
	if security.SeccompProfile.Type != "Unconfined" {
		var err error
		spec.Linux.Seccomp, err = docker.GetDefaultProfile(spec)
		require.NoError(t, err)
	}
	return spec
}

// start returns the server's URL, or else why it did not start.
func (c podContainer) start(t *testing.T, variant string) (url, failure string) {
	bundle, err := os.MkdirTemp("", "pod")
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(bundle) })
	writeText(t, bundle+"/config/nsbox.yaml", readText(t, filepath.Join("../../deploy", variant, "nsbox.yaml")))
	spec := c.spec(t, bundle+"/config")
	for _, mount := range spec.Mounts {
		require.NoError(t, os.MkdirAll(bundle+"/rootfs"+mount.Destination, 0o755))
	}
	for _, name := range []string{"bin", "lib", "lib64"} {
		require.NoError(t, os.Symlink("usr/"+name, bundle+"/rootfs/"+name))
	}
	require.NoError(t, os.Chmod(bundle, 0o755))
	text, err := json.Marshal(spec)
	require.NoError(t, err)
	writeText(t, bundle+"/config.json", string(text))

	cmd := hostCommand(t, "crun", "--root", bundle+"/state", "--cgroup-manager", "disabled", "run", "--bundle", bundle, "nsbox-pod")
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = patience
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	var ready struct{ URL string }
	if line, _ := bufio.NewReader(stdout).ReadBytes('\n'); json.Unmarshal(line, &ready) != nil {
		require.Error(t, cmd.Wait())
		return "", stderr.String()
	}
	t.Cleanup(func() {
		_ = cmd.Wait() // it reports that the test's context ended
		assert.Zero(t, cmd.ProcessState.ExitCode(), "%s", &stderr)
	})
	return ready.URL, ""
}

func postToPod(t *testing.T, url, body string) (reply struct{ ID, Stdout string }) {
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url, strings.NewReader(body))
	require.NoError(t, err)
	request.Host, request.Close = "runs.nsbox.svc:8080", true
	request.Header.Set("Authorization", "Bearer "+podToken)
	response, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer response.Body.Close()
	data, _ := io.ReadAll(response.Body)
	require.True(t, slices.Contains([]int{http.StatusOK, http.StatusCreated}, response.StatusCode), "%s", data)
	require.NoError(t, json.Unmarshal(data, &reply))
	return reply
}

func TestDeployedPodServesWithNoCapability(t *testing.T) {
	url, failure := readPodContainer(t).start(t, "kubernetes")
	require.Empty(t, failure)
	const command = `{"command": ["sh", "-c", "ulimit -d; echo [$NSBOX_TOKEN]"]}`
	const want = "2097152\n[]\n" // with no cgroup, an rlimit stands in for the default of 2G
	assert.Equal(t, want, postToPod(t, url+"/v1/run", command).Stdout)
	box := url + "/v1/sandboxes/" + postToPod(t, url+"/v1/sandboxes", "").ID
	assert.Equal(t, want, postToPod(t, box+"/exec", command).Stdout)
}

func TestDeployedPodNeedsEachRelaxation(t *testing.T) {
	filtered, masked := readPodContainer(t), readPodContainer(t)
	filtered.SecurityContext.SeccompProfile.Type, masked.SecurityContext.ProcMount = "RuntimeDefault", "Default"
	_, failure := filtered.start(t, "kubernetes")
	assert.Contains(t, failure, "seccomp")
	_, failure = masked.start(t, "kubernetes")
	assert.Contains(t, failure, "/proc")
	_, failure = readPodContainer(t).start(t, "kubernetes-cgroups")
	assert.Contains(t, failure, "cgroup")
}
