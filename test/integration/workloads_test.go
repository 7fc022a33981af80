//go:build linux

package integration

import (
	"testing"

	"github.com/stretchr/testify/assert"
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
