package config_test

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

func fromFlags(args ...string) (nsbox.Config, error) {
	set := pflag.NewFlagSet("run", pflag.ContinueOnError)
	set.SetOutput(io.Discard)
	set.SetInterspersed(false)
	flags := config.NewFlags(set)
	if err := set.Parse(args); err != nil {
		return nsbox.Config{}, err
	}
	return flags.Config(set.Args())
}

func writeFile(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// everything has each field set.
func everything() nsbox.Config {
	return nsbox.Config{
		Name: "job", ProjectDir: "/srv/p", WorkDir: "/w",
		Volumes: []nsbox.Volume{{Source: "/a", Target: "/b", ReadOnly: true}, {Source: "/c"}},
		Env:     []string{"A=1", "B=$$x"},
		Limits: nsbox.Limits{
			CPU: 0.5, Memory: 256 << 20, Swap: 1 << 30, Tmp: 8 << 20, Shm: 4 << 20, Disk: nsbox.Unlimited,
			Pids: 9, Timeout: 10 * time.Second, CPUTime: 1500 * time.Millisecond, Output: 1000,
		},
		Network: nsbox.Network{
			AllowInternet: true, AllowLocalNetwork: true, AllowList: []string{"*.example.org:443"},
			BlockList: []string{"10.0.0.0/8"}, AllowListen: []string{"8000"}, DNS: "192.0.2.53", Uplink: "relay",
		},
		Runtime:   nsbox.Runtime{Language: "python", Version: "3.10", Venv: "v", Packages: []string{"a>=1,<2"}},
		StartArgs: []string{"-c", ""}, AutoStart: true, NoLog: true, IdleTimeout: time.Hour,
		Seccomp: "/s.json", Rootfs: "/r", Image: "debian:12", Overlay: true, From: "snap",
		Secrets: []nsbox.Secret{{Name: "K", Host: "api.example.org"}, {Name: "L"}},
		GPU:     "0,1", Devices: []string{"/dev/fuse"}, CgroupParent: "/jobs",
	}
}

func TestEveryFlag(t *testing.T) {
	args := strings.Fields(`--name job -w /srv/p --workdir /w --ro /a:/b --rw /c -e A=1 --env B=$x
		--cpu 0.5 --memory 256M --swap 1G --tmp 8m --shm 4MiB --disk unlimited --pids 9 --timeout 10s --cpu-time 1.5
		--max-output 1000B --allow-internet --allow-local --allow *.example.org:443 --block 10.0.0.0/8 --listen 8000
		--dns 192.0.2.53 --uplink relay --package a>=1,<2 --venv v --runtime python@3.10 --auto-start --no-log
		--idle-timeout 1h --seccomp /s.json --rootfs /r --image debian:12 --overlay --from snap
		--secret K@api.example.org --secret L --gpu 0,1 --device /dev/fuse --cgroup-parent /jobs -- -c`)
	cfg, err := fromFlags(append(args, "")...)
	require.NoError(t, err)
	assert.Equal(t, everything(), cfg)
}

func TestFlagsOverrideExtraOptionsWhichOverrideKeys(t *testing.T) {
	file := writeFile(t, "c.yaml", `
extraOptions: ["--pids 20", --cpu=2, --ro, "my data:/data"]
limits: {pids: 10, cpu: 1, mem: 1}
network: {allowInternet: true, allowList: [a.example]}
volumes: [{source: /old, target: /v}]
startCmd: old
startArgs: [x]
`)
	cfg, err := fromFlags("--cpu", "3", "-f", file, "--allow-internet=false", "--allow", "b.example", "--ro", "/new:/v", "new")
	require.NoError(t, err)
	assert.Equal(t, nsbox.Limits{Pids: 20, CPU: 3, Memory: 1 << 30}, cfg.Limits)
	assert.Equal(t, nsbox.Network{AllowList: []string{"a.example", "b.example"}}, cfg.Network)
	assert.Equal(t, []nsbox.Volume{
		{Source: filepath.Join(filepath.Dir(file), "my data"), Target: "/data", ReadOnly: true},
		{Source: "/new", Target: "/v", ReadOnly: true},
	}, cfg.Volumes)
	assert.Equal(t, "new", cfg.StartCmd)
	assert.Empty(t, cfg.StartArgs)
}

func TestAnotherLanguageDropsTheFilesRuntime(t *testing.T) {
	file := writeFile(t, "c.yaml", "runtime: {language: python, version: 3.10, packages: [a]}")
	cfg, err := fromFlags("-f", file, "--package", "b", "--runtime", "node")
	require.NoError(t, err)
	assert.Equal(t, nsbox.Runtime{Language: "node", Packages: []string{"b"}}, cfg.Runtime)

	cfg, err = fromFlags("-f", file, "--package", "b", "--runtime", "Python")
	require.NoError(t, err)
	assert.Equal(t, nsbox.Runtime{Language: "python", Version: "3.10", Packages: []string{"a", "b"}}, cfg.Runtime)
}

func TestFlagPathsAndHostVariables(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	t.Setenv("HOME", "/home/me")
	t.Setenv("PASSED", "a$b")
	cfg, err := fromFlags("-w", "数据, 1", "--ro", "a:b:/c", "--rw=~/x", "-e", "PASSED", "-e", "EMPTY=")
	require.NoError(t, err)
	assert.Equal(t, dir+"/数据, 1", cfg.ProjectDir)
	assert.Equal(t, []nsbox.Volume{{Source: dir + "/a:b", Target: "/c", ReadOnly: true}, {Source: "/home/me/x"}}, cfg.Volumes)
	assert.Equal(t, []string{"PASSED=a$$b", "EMPTY="}, cfg.Env)
}

func TestBadFlags(t *testing.T) {
	for line, want := range map[string]string{
		"--memory 256":          "--memory: the bare size 256 is ambiguous",
		"--memory lots":         `--memory: "lots" is not a size`,
		"--cpu NaN":             "not a number of cores",
		"--cpu -2":              "not a number of cores",
		"--pids 1.5":            "not a whole number",
		"--timeout -3s":         "not a time",
		"--rw /a:/b:ro":         "write --ro /a:/b",
		"--ro a:b":              "must start with /",
		"--ro :/b":              "source is empty",
		"--workdir w":           "must start with /",
		"--uplink wifi":         "not one of auto, veth, relay",
		"--allow=":              "--allow: is empty",
		"--runtime python@":     "LANGUAGE[@VERSION]",
		"--secret K@":           "NAME[@HOST]",
		"--secret K=hunter2":    "comes from the variable",
		"-e NSBOX_NEVER_SET":    "NSBOX_NEVER_SET is not set",
		"-e =1":                 "not the name of a variable",
		"-f a -f b":             "given twice",
		"-f /nonexistent.json":  "/nonexistent.json: no such file",
		"--allow-internet=both": "neither true nor false",
	} {
		_, err := fromFlags(strings.Fields(line)...)
		require.ErrorContains(t, err, want, line)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}

func TestParseSize(t *testing.T) {
	for text, want := range map[string]int64{
		"0": 0, "0M": 0, "256M": 256 << 20, "256m": 256 << 20, "256MB": 256 << 20, "256MiB": 256 << 20, "256Mi": 256 << 20,
		"256 mb": 256 << 20, "1.5G": 3 << 29, "1k": 1024, "7B": 7, "2T": 2 << 40, "Unlimited": nsbox.Unlimited,
	} {
		got, err := config.ParseSize(text)
		require.NoError(t, err, text)
		assert.Equal(t, want, got, text)
	}
	for _, text := range []string{"", "M", "1", "-5M", "1,5G", "1MM", "1ib", "infG", "0x10M", "9999P", "0.1B", "1X"} {
		_, err := config.ParseSize(text)
		assert.Error(t, err, text)
	}
}
