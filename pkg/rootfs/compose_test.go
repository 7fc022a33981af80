package rootfs

import (
	"io/fs"
	"slices"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
)

func link(target string) *fstest.MapFile {
	return &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte(target)}
}

func lines(plan Plan, keep func(Op) bool) (text []string) {
	for _, op := range plan {
		if keep(op) {
			text = append(text, op.String())
		}
	}
	return text
}

func everything(Op) bool { return true }

func TestComposeMirrorsMergedAndSplitUsr(t *testing.T) {
	merged := fstest.MapFS{"usr/bin/sh": {}, "bin": link("usr/bin"), "etc/localtime": link("../usr/share/zoneinfo/UTC")}
	assert.Subset(t, lines(compose(t, merged, Spec{}), everything),
		[]string{"bind /usr", "symlink /bin -> usr/bin", "symlink /etc/localtime -> ../usr/share/zoneinfo/UTC"})

	split := fstest.MapFS{"usr/bin/env": {}, "bin/sh": {}, "etc/localtime": link("../var/db/zone"), "var/db/zone": {}}
	assert.Subset(t, lines(compose(t, split, Spec{}), everything), []string{"bind /usr", "bind /bin", "bind /etc/localtime"})
}

func TestComposeTakesOnlyPublicConfiguration(t *testing.T) {
	host := fstest.MapFS{}
	for _, name := range []string{
		"ssl/certs/a.pem", "ssl/private/key", "shadow", "passwd", "pip.conf", "maven/settings.xml", "maven/m2.conf",
		"java-17-openjdk/net.properties", "pki/tls/private/key", "pki/tls/certs/a.pem", "machine-id",
	} {
		host["etc/"+name] = &fstest.MapFile{}
	}
	fromEtc := func(op Op) bool { return Within(op.Source, "/etc") }
	assert.ElementsMatch(t, []string{"bind /etc/ssl/certs", "bind /etc/maven/m2.conf", "bind /etc/java-17-openjdk", "bind /etc/pki/tls/certs"},
		lines(compose(t, host, Spec{}), fromEtc))
}

func TestComposeOrdersExtrasAndDropsWhatTheyHide(t *testing.T) {
	plan := lines(compose(t, fstest.MapFS{}, Spec{Tmp: 5, Extra: []Op{
		{Kind: Bind, Target: "/data/inner", Source: "/b"},
		{Kind: Bind, Target: "/data", Source: "/a"},
		{Kind: Bind, Target: "/home", Source: "/c"},
		{Kind: Bind, Target: "/etc/hosts", Source: "/d"},
	}}), everything)
	assert.Less(t, slices.Index(plan, "bind /data from /a"), slices.Index(plan, "bind /data/inner from /b"))
	assert.Subset(t, plan, []string{"tmpfs /tmp size=5 rw", "file /etc/passwd", "bind /etc/hosts from /d"})
	assert.NotContains(t, plan, "file /etc/hosts")
	assert.NotContains(t, plan, "tmpfs /home/sandbox rw")
}

func TestComposeOnABaseShowsNoSystemDirectoryOfTheHost(t *testing.T) {
	plan := compose(t, fstest.MapFS{"usr/bin/sh": {}}, Spec{Base: &Op{Kind: Overlay, Target: "/", Source: "/base"}})
	assert.Equal(t, "overlay / from /base", plan[0].String())
	assert.NotContains(t, lines(plan, everything), "bind /usr")
}

func TestWithinComparesWholeNames(t *testing.T) {
	assert.True(t, Within("/a/b", "/a") && Within("/a", "/a") && Within("/a", "/"))
	assert.False(t, Within("/ab", "/a") || Within("/", "/a"))
}

func compose(t *testing.T, host fstest.MapFS, spec Spec) Plan {
	system, err := System(host)
	assert.NoError(t, err)
	spec.System = system
	return Compose(spec)
}
