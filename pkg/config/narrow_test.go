package config_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/nsbox/nsbox/pkg/config"
	"github.com/nsbox/nsbox/pkg/nsbox"
)

func operator() nsbox.Config {
	return nsbox.Config{
		ProjectDir: "/srv/project",
		Volumes:    []nsbox.Volume{{Source: "/srv/data", Target: "/data", ReadOnly: true}, {Source: "/srv/out"}},
		Env:        []string{"A=1"},
		Limits:     nsbox.Limits{CPU: 1, Memory: 256 << 20, Timeout: 30 * time.Second, CPUTime: time.Second, Output: 1 << 20},
		Network:    nsbox.Network{AllowList: []string{"*.example.org:443", "b.example"}, BlockList: []string{"bad.example.org"}},
		Runtime:    nsbox.Runtime{Language: "python", Version: "3.11", Packages: []string{"pandas"}},
		Secrets:    []nsbox.Secret{{Name: "KEY", Host: "b.example", Value: "hunter2"}},
		GPU:        "0,1", IdleTimeout: time.Hour, NoLog: true, Image: "debian", Seccomp: "/srv/strict.json",
	}
}

func TestNarrowDefaultsToTheCeiling(t *testing.T) {
	same, err := config.Encode(operator())
	require.NoError(t, err)
	for _, request := range []string{"", "null", "{}", `{"limits": {"mem": null}, "network": {"blockList": []}}`} {
		cfg, err := config.Narrow(operator(), []byte(request))
		require.NoError(t, err, request)
		assert.Equal(t, operator(), cfg, request)
	}
	_, err = config.Narrow(operator(), same)
	require.NoError(t, err)
}

func TestNarrowTakesLess(t *testing.T) {
	ceiling := operator()
	cfg, err := config.Narrow(ceiling, []byte(`{
		"name": "n", "projectDir": "", "envs": {"B": "$A"}, "gpu": "1", "secrets": ["KEY@B.example"], "runtime": "node",
		"volumes": [{"source": "/srv/out/", "target": "/in", "readOnly": true}],
		"limits": {"mem": "64M", "timeout": 1, "pids": 1024},
		"network": {"allowList": ["B.example"], "blockList": [":25"]},
		"extraOptions": ["--cpu", "0.5", "--ro", "/srv/data:/in2"]}`))
	require.NoError(t, err)
	want := operator()
	want.Name, want.ProjectDir, want.Env, want.GPU = "n", "", []string{"A=1", "B=$A"}, "1"
	want.Runtime = nsbox.Runtime{Language: "node"}
	want.Volumes = []nsbox.Volume{{Source: "/srv/out", Target: "/in", ReadOnly: true}, {Source: "/srv/data", Target: "/in2", ReadOnly: true}}
	want.Limits.Memory, want.Limits.Timeout, want.Limits.Pids, want.Limits.CPU = 64<<20, time.Second, 1024, 0.5
	want.Network = nsbox.Network{AllowList: []string{"B.example"}, BlockList: []string{"bad.example.org", ":25"}}
	assert.Equal(t, want, cfg)
	assert.Equal(t, operator(), ceiling, "the ceiling is shared between requests")
}

var widenings = map[string][]string{
	"projectDir": {`{"projectDir": "/etc"}`, `{"projectDir": "project"}`, `{"projectDir": "~"}`, `{"projectDir": "/srv/project/link"}`,
		`{"projectDir": "/srv/project/.."}`, `{"projectDir": "/srv/data", "overlay": true}`},
	"volumes": {`{"volumes": [{"source": "/srv/data"}]}`, `{"volumes": [{"source": "/srv/out/link"}]}`,
		`{"extraOptions": ["--ro", "/root"]}`},
	"extraOptions":              {`{"extraOptions": ["-e", "HOME"]}`, `{"extraOptions": ["--ro", "."]}`},
	"limits.cpu":                {`{"limits": {"cpu": 2}}`, `{"limits": {"cpu": 0}}`},
	"limits.mem":                {`{"limits": {"mem": "257M"}}`, `{"limits": {"mem": 0}}`, `{"LIMITS": {"MEM": -1}}`, `{"extraOptions": ["--memory 1G"]}`},
	"limits.swap":               {`{"limits": {"swap": "1M"}}`},
	"limits.tmp":                {`{"limits": {"tmp": 513}}`},
	"limits.shm":                {`{"limits": {"shm": 65}}`},
	"limits.disk":               {`{"limits": {"disk": "unlimited"}}`},
	"limits.pids":               {`{"limits": {"pids": 1025}}`},
	"limits.timeout":            {`{"limits": {"timeout": "31s"}}`, `{"limits": {"timeout": 0}}`},
	"limits.cpuTime":            {`{"limits": {"cpuTime": 0}}`},
	"limits.output":             {`{"limits": {"output": "2M"}}`, `{"limits": {"output": 0}}`},
	"idleTimeout":               {`{"idleTimeout": 0}`},
	"network.allowInternet":     {`{"network": {"allowInternet": true}}`},
	"network.allowLocalNetwork": {`{"network": {"allowLocalNetwork": true}}`},
	"network.allowList":         {`{"network": {"allowList": ["*.example.org"]}}`, `{"network": {"allowList": ["host.nsbox.internal:22"]}}`},
	"network.allowListen":       {`{"network": {"allowListen": [80]}}`},
	"network.dns":               {`{"network": {"dns": "192.0.2.1"}}`},
	"network.uplink":            {`{"network": {"uplink": "veth"}}`},
	"runtime.language":          {`{"runtime": {"language": "node", "packages": ["pandas"]}}`},
	"runtime.version":           {`{"runtime": "python@3.12"}`, `{"runtime": {"version": ""}}`},
	"envs":                      {`{"envs": {"PIP_INDEX_URL": "https://b.example"}}`},
	"runtime.venv":              {`{"runtime": {"venv": "mine"}}`},
	"runtime.packages":          {`{"runtime": {"packages": ["other"]}}`},
	"secrets":                   {`{"secrets": ["KEY"]}`, `{"secrets": ["KEY@c.example"]}`, `{"secrets": ["HOME"]}`},
	"gpu":                       {`{"gpu": "all"}`, `{"gpu": [2]}`},
	"devices":                   {`{"devices": ["/dev/kvm"]}`},
	"autoStart":                 {`{"autoStart": true}`},
	"noLog":                     {`{"noLog": false}`},
	"seccomp":                   {`{"seccomp": ""}`, `{"seccomp": "/srv/out/lax.json"}`},
	"rootfs":                    {`{"rootfs": "/srv/out"}`},
	"image":                     {`{"image": ""}`},
	"from":                      {`{"from": "theirs"}`},
	"cgroupParent":              {`{"cgroupParent": "/"}`},
}

func TestNarrowRefusesMore(t *testing.T) {
	for key, requests := range widenings {
		for _, request := range requests {
			_, err := config.Decode([]byte(request), "")
			require.NoError(t, err, "a trusted file may say %s", request)

			_, err = config.Narrow(operator(), []byte(request))
			var denied *config.DeniedError
			require.ErrorAs(t, err, &denied, request)
			assert.Equal(t, key, denied.Key, request)
		}
	}
}

func TestNarrowKeepsMalformedApartFromDenied(t *testing.T) {
	for _, request := range []string{`{"limit": {}}`, `{"limits": {"mem": "x"}}`, `name: yaml`, `{"network": {"allowList": ["https://b.example"]}}`, `{"extraOptions": ["-f", "/etc/passwd"]}`} {
		_, err := config.Narrow(operator(), []byte(request))
		var malformed *config.Error
		var denied *config.DeniedError
		require.ErrorAs(t, err, &malformed, request)
		assert.NotErrorAs(t, err, &denied, request)
	}
}

func TestNarrowTakesRulesThatTheCeilingOpens(t *testing.T) {
	for _, test := range []struct {
		ceiling         nsbox.Network
		inside, outside []string
	}{{
		nsbox.Network{AllowInternet: true},
		[]string{"a.example", "*.example:80/tcp", ":443", "203.0.113.7", "[2001:db8:2::]/64"},
		[]string{"10.0.0.1", "0.0.0.0/0", "169.254.77.10", "host.nsbox.internal:80", "[::ffff:10.0.0.1]", "[64:ff9b::a00:1]", "[::]/0"},
	}, {
		nsbox.Network{AllowLocalNetwork: true},
		[]string{"10.1.0.0/16:5432", "192.168.1.1"},
		[]string{"a.example", "10.0.0.0/7", "100.64.0.0/10", "169.254.77.10", ":80"},
	}, {
		nsbox.Network{AllowList: []string{"*.example.org:400-500", "*.internal", "10.0.0.0/8/tcp", ":53/udp"}},
		[]string{"A.example.org.:443/tcp", "*.a.example.org:400", "10.2.3.4:1/tcp", "b.example:53/udp"},
		[]string{"example.org:443", "badexample.org:443", "a.example.org", "a.example.org:450-501", "10.2.3.4", ":53", "host.nsbox.internal:80"},
	}} {
		for _, rule := range slices.Concat(test.inside, test.outside) {
			_, err := config.Narrow(nsbox.Config{Network: test.ceiling}, []byte(`{"network": {"allowList": ["`+rule+`"]}}`))
			_, denied := errors.AsType[*config.DeniedError](err)
			assert.Equal(t, slices.Contains(test.outside, rule), denied, rule)
			assert.Equal(t, denied, err != nil, err)
		}
	}
}

func TestNarrowKeepsAnOverlay(t *testing.T) {
	ceiling := nsbox.Config{ProjectDir: "/srv/project", Overlay: true}
	for _, request := range []string{`{"overlay": false}`, `{"volumes": [{"source": "/srv/project"}]}`} {
		_, err := config.Narrow(ceiling, []byte(request))
		require.ErrorContains(t, err, "no writes", request)
		_, err = config.Narrow(nsbox.Config{ProjectDir: "/srv/project"}, []byte(request))
		require.NoError(t, err, request)
	}
}

func TestNarrowKeepsMountsThatGuardOthers(t *testing.T) {
	guard := nsbox.Volume{Source: "/srv/project/.git", Target: "/workspace/.git", ReadOnly: true}
	mask := nsbox.Volume{Source: "/srv/empty", Target: "/usr/share/private", ReadOnly: true}
	ceiling := nsbox.Config{ProjectDir: "/srv/project", Volumes: []nsbox.Volume{guard, mask, {Source: "/srv/out"}}}

	cfg, err := config.Narrow(ceiling, []byte(`{"volumes": []}`))
	require.NoError(t, err)
	assert.Equal(t, []nsbox.Volume{guard, mask}, cfg.Volumes)

	cfg, err = config.Narrow(ceiling, []byte(`{"volumes": [], "projectDir": ""}`))
	require.NoError(t, err)
	assert.Equal(t, []nsbox.Volume{mask}, cfg.Volumes)

	for _, request := range []string{`{"workDir": "/w"}`, `{"extraOptions": ["--rw", "/srv/project:/again"]}`} {
		_, err = config.Narrow(ceiling, []byte(request))
		require.ErrorContains(t, err, "has to stay at /workspace", request)
		_, err = config.Narrow(nsbox.Config{ProjectDir: "/srv/project"}, []byte(request))
		require.NoError(t, err, request)
	}
}

func TestNarrowKeepsASourceWithTheWritableDirectoryThatHoldsIt(t *testing.T) {
	inner := nsbox.Volume{Source: "/srv/project/data", Target: "/data", ReadOnly: true}
	apart := nsbox.Volume{Source: "/srv/data", Target: "/data", ReadOnly: true}
	request := []byte(`{"projectDir": ""}`)
	_, err := config.Narrow(nsbox.Config{ProjectDir: "/srv/project", Volumes: []nsbox.Volume{inner}}, request)
	require.ErrorContains(t, err, "has to stay")
	_, err = config.Narrow(nsbox.Config{ProjectDir: "/srv/project", Volumes: []nsbox.Volume{apart}}, request)
	require.NoError(t, err)
	_, err = config.Narrow(nsbox.Config{ProjectDir: "/srv/project", Volumes: []nsbox.Volume{inner}}, []byte(`{"overlay": true}`))
	require.NoError(t, err)
}

func FuzzNarrow(f *testing.F) {
	for _, requests := range widenings {
		f.Add([]byte(requests[0]))
	}
	f.Fuzz(func(t *testing.T, request []byte) {
		ceiling := operator()
		cfg, err := config.Narrow(ceiling, request)
		require.Equal(t, operator(), ceiling)
		if err != nil {
			_, denied := errors.AsType[*config.DeniedError](err)
			_, malformed := errors.AsType[*config.Error](err)
			require.NotEqual(t, denied, malformed, err)
			return
		}
		require.Contains(t, []string{"", "/srv/project", "/srv/out"}, cfg.ProjectDir)
		for _, v := range cfg.Volumes {
			require.True(t, v.Source == "/srv/data" && v.ReadOnly || slices.Contains([]string{"/srv/out", "/srv/project"}, v.Source))
		}
		require.True(t, cfg.Limits.Memory > 0 && cfg.Limits.Memory <= ceiling.Limits.Memory)
		require.True(t, cfg.Limits.Timeout > 0 && cfg.Limits.Timeout <= ceiling.Limits.Timeout)
		require.False(t, cfg.Network.AllowInternet || cfg.Network.AllowLocalNetwork)
		require.Contains(t, cfg.Network.BlockList, "bad.example.org")
		require.Subset(t, ceiling.Secrets, cfg.Secrets)
	})
}
