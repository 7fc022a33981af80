//go:build linux

package integration

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOrdinaryPython(t *testing.T) {
	for code, want := range map[string]string{
		`from concurrent.futures import ProcessPoolExecutor as P; print(list(P(2).map(abs, [-1, -2])))`:                  "[1, 2]",
		`import getpass; print(getpass.getuser())`:                                                                       "sandbox",
		`from pathlib import Path; Path.home().joinpath("x").touch(); print(Path.home())`:                                "/home/sandbox",
		`from socket import *; print(gethostbyname(gethostname())[:4])`:                                                  "127.",
		`import asyncio; print(asyncio.run(asyncio.to_thread(int)))`:                                                     "0",
		`import socket; s = socket.create_server(("", 80)); socket.create_connection(("localhost", 80)); print("bound")`: "bound",
		`import os; print(os.ttyname(os.openpty()[1]))`:                                                                  "/dev/pts/0",
		`import ssl; print(ssl.create_default_context().cert_store_stats()["x509_ca"] > 50)`:                             "True",
		`import tempfile; tempfile.TemporaryFile(dir="/var/tmp"); print("ok")`:                                           "ok",
	} {
		assert.Equal(t, want, runPython(t, code).ok(t), code)
	}
}

func TestOrdinaryToolchains(t *testing.T) {
	for script, want := range map[string]string{
		`echo 'int main() { return puts("c") < 0; }' >a.c && cc -w a.c && ./a.out`:                                  "c",
		`git init -q . && git -c user.name=a -c user.email=a@b commit -q --allow-empty -m m && git log --format=%s`: "m",
		`echo a | awk '{ print $1 }'`: "a",
		`node -e 'require("child_process").execSync("true"); console.log(require("os").userInfo().username)'`: "sandbox",
		`mkdir d && touch d/f && tar cf t.tar d && rm -r d && tar xf t.tar && ls d`:                           "f",
		`bash -c 'cat <(echo substituted)'`:                                                                   "substituted",
	} {
		assert.Equal(t, want, runShell(t, script, "-w", t.TempDir()).ok(t), script)
	}
}

// Each builds a small project from an empty cache and runs its tests, or debugs one.
func TestOrdinaryProjects(t *testing.T) {
	const overflow = `echo 'int main() { int *p = malloc(4); p[1] = 1; return 0; }' >a.c; `
	projects := map[string]struct{ script, want string }{
		"make": {`echo 'int main() { return 0; }' | tee a.c >b.c; printf 'check: a b\n\t./a && ./b && echo passed\n' >Makefile; make -s -j2`, "passed"},
		"node": {`echo 'require("node:test")("t", () => {})' >a.test.js; node --test`, "pass 1"},
		"perl": {`echo 'use Test::More; if (!fork) { exec "true" } wait; is $?, 0; done_testing' >a.t; perl a.t`, "ok 1"},
		"asan": {overflow + `cc -w -fsanitize=address a.c; ! ./a.out 2>&1`, "heap-buffer-overflow"},
	}
	var flags []string
	if longTest() {
		root, err := exec.Command("go", "env", "GOROOT").Output()
		require.NoError(t, err)
		flags = []string{"--ro", strings.TrimSpace(string(root)) + ":/opt/go"}
		for name, project := range map[string]struct{ script, want string }{
			"go":       {`PATH=/opt/go/bin:$PATH; go mod init m; echo 'package m; import "testing"; func TestM(*testing.T) {}' >m_test.go; go test -vet=off`, "PASS"},
			"java":     {`echo 'class A { public static void main(String[] a) { System.out.print(6 * 7); } }' >A.java; javac A.java; jar cfe a.jar A A.class; java -jar a.jar`, "42"},
			"gdb":      {overflow + `cc -w -g a.c; gdb -q -batch -ex 'break main' -ex run -ex backtrace a.out`, "#0  main ()"},
			"valgrind": {overflow + `cc -w -g a.c; valgrind -q ./a.out 2>&1`, "Invalid write"},
		} {
			projects[name] = project
		}
	}
	for name, project := range projects {
		t.Run(name, func(t *testing.T) {
			assert.Contains(t, runShell(t, "set -e; "+project.script, append([]string{"-w", t.TempDir()}, flags...)...).ok(t), project.want)
		})
	}
}

// As with systemd-resolved, the host's resolv.conf is a link to a file that names a stub.
func TestOrdinaryDatabaseClientBehindALinkedResolvConf(t *testing.T) {
	world := enterAsRoot(t)
	if world == nil {
		return
	}
	world.DNS.Set("db.example.org", "203.0.113.10")
	serveEcho(t, world, "203.0.113.10:5432")
	stub := writeText(t, filepath.Join(t.TempDir(), "stub-resolv.conf"), "nameserver 127.0.0.53\n")
	const client = `exec 3<>/dev/tcp/db.example.org/5432; echo query >&3; head -1 <&3`
	eachUplink(t, func(t *testing.T, uplink string) {
		o := finish(t, inOwnMounts(t, `mount -t tmpfs none /etc; ln -s "$1" /etc/resolv.conf
			exec nsbox run --cgroup-parent "$4" --uplink "$2" --allow db.example.org:5432 bash -c "$3"`, stub, uplink, client, os.Getenv("NSBOX_CGROUP_PARENT")))
		assert.Equal(t, "query", o.ok(t))
	})
}
