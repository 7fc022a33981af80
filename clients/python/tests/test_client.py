"""The installed client against a real server. test/integration/clients_test.go runs these."""

import asyncio
import http.server
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import nsbox

EVERY_BYTE = bytes(range(256))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def unique_sleep():
    return f"600.{time.time_ns()}"


def is_running(marker):
    return subprocess.run(["pgrep", "-fx", f"sleep {marker}"], check=False, capture_output=True).returncode == 0


class Case(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.client = nsbox.Client()
        cls.addClassCleanup(cls.client.close)

    def sandbox(self, config=None):
        box = self.client.start(config)
        self.addCleanup(box.remove)
        return box

    def directory(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        return Path(directory.name)

    def refused(self, code, call, *args, **kwargs):
        with self.assertRaises(nsbox.APIError) as caught:
            call(*args, **kwargs)
        self.assertEqual(caught.exception.code, code)
        return caught.exception


class Runs(Case):
    def test_code_shell_and_argv(self):
        self.assertEqual(self.client.run(code="print(6 * 7)").check().stdout, "42\n")
        self.assertEqual(self.client.run("echo $A; pwd", env={"A": "$b 雪"}, cwd="/tmp").stdout, "$b 雪\n/tmp\n")
        self.assertEqual(self.client.run(["echo", "$HOME;"]).stdout, "$HOME;\n")

    def test_bytes_survive(self):
        result = self.client.run("cat - a/in | tee out", stdin=EVERY_BYTE, files={"a/in": "x"}, collect=["out", "no"])
        self.assertEqual(result.stdout_bytes, EVERY_BYTE + b"x")
        self.assertEqual(result.files, {"out": EVERY_BYTE + b"x"})
        self.assertEqual(list(result.file_errors), ["no"])

    def test_a_failure_is_a_result(self):
        result = self.client.run("echo early; echo why >&2; sleep 60", timeout=0.5)
        self.assertEqual((result.ok, result.reason, result.stdout), (False, "timeout", "early\n"))
        self.assertRaisesRegex(nsbox.RunError, "timeout.*why", result.check)

    def test_refusals(self):
        self.refused("command_not_found", self.client.run, ["no-such-program"])
        self.assertIn("limitz", str(self.refused("invalid", self.client.run, "true", config={"limitz": {}})))
        self.refused("not_found", self.client.fetch, "../../healthz")
        self.assertRaises(TypeError, self.client.run, "true", code="pass")

    def test_output_streams_and_leaving_ends_the_run(self):
        seen, marker = [], unique_sleep()
        self.assertEqual(self.client.run("printf '\\377'; exit 3", on_output=seen.append).exit_code, 3)
        self.assertEqual([(output.stream, output.data) for output in seen], [("stdout", b"\xff")])

        def interrupt(_):
            eventually(lambda: is_running(marker))
            raise FileNotFoundError("the caller's own")

        self.assertRaises(FileNotFoundError, self.client.run, f"echo up; sleep {marker}", on_output=interrupt)
        eventually(lambda: not is_running(marker))

    def test_threads_and_forks_share_a_client(self):
        with ThreadPoolExecutor(4) as pool:
            outputs = list(pool.map(lambda n: self.client.run(["echo", str(n)]).stdout, range(12)))
        self.assertEqual(outputs, [f"{n}\n" for n in range(12)])
        if (pid := os.fork()) == 0:
            status = 1
            try:
                self.client.run("true").check()
                self.client.close()
                status = 0
            finally:
                os._exit(status)
        self.assertEqual(os.waitpid(pid, 0)[1], 0)
        self.assertTrue(self.client.run("true").ok)


class Sandboxes(Case):
    def test_lifecycle(self):
        box = self.sandbox({"name": "a b&c", "startCmd": "sh", "startArgs": ["-c", "echo up; sleep 60"]})
        self.assertEqual([found.id for found in self.client.query("a b&c")], [box.id])
        self.assertEqual(next(box.follow()), b"up\n")
        self.assertTrue(self.client.fetch(box.id).wait(0.05).running)
        box.kill()
        self.assertEqual((box.wait().result.reason, box.logs()), ("killed", b"up\n"))
        self.refused("ended", box.exec, "true")
        box.remove()
        self.refused("not_found", box.status)

    def test_jobs_and_python(self):
        box = self.sandbox()
        job = box.spawn("until [ -e go ]; do sleep 0.01; done; echo went >&2; exit 4")
        self.assertTrue(job.status().running)
        self.assertIsNone(box.python("x = 6; _ = open('go', 'w')").error)
        self.assertEqual((job.wait().result.exit_code, job.logs("stderr")), (4, b"went\n"))
        self.assertEqual([found.id for found in box.jobs()], [job.id])
        self.assertEqual(box.python("while True: pass", timeout=0.1).error.reason, "timeout")
        self.assertEqual(box.python("x * 7").value, "42")
        box.reset_python()
        self.assertEqual(box.python("x").error.name, "NameError")

    def test_files(self):
        files, name = self.sandbox().files, "d/雪 &?#%+.txt"
        files.write(name, "one\n", mode=0o600)
        files.write(name, b"two\n", append=True)
        self.assertEqual(files.edit(name, "two", "three"), 1)
        self.assertEqual(files.read_text(name), "one\nthree\n")
        self.assertEqual((files.stat(name).mode, files.list("d").entries[0].name), (0o600, name[2:]))
        (match,) = files.search("THR", ignore_case=True, before=1).matches
        self.assertEqual((match.line, match.text, match.before), (2, "three", ["one"]))
        files.mkdir("d/e/f")
        files.remove("d", recursive=True)
        self.refused("not_found", files.read, name)

    def test_large_transfers(self):
        files, local, data = self.sandbox().files, self.directory(), os.urandom(3 << 20)
        (local / "in").write_bytes(data)
        files.upload(local / "in", "big")
        files.download("big", local / "out")
        self.assertRaisesRegex(nsbox.Error, "max_bytes", files.download, "big", local / "out", max_bytes=1 << 20)
        self.assertRaisesRegex(nsbox.Error, "max_bytes", files.read, "big", max_bytes=1 << 20)
        self.refused("denied", files.upload, local / "in", "/usr/big")
        self.assertEqual({path.name: path.read_bytes() for path in local.iterdir()}, {"in": data, "out": data})

    def test_relative_paths_follow_the_caller(self):
        self.client.run("true")
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.directory())
        Path("marker").touch()
        self.assertEqual(self.client.run("ls", config={"projectDir": "."}).stdout, "marker\n")
        self.assertRaisesRegex(TypeError, "read_bytes", self.client.run, "true", files={"a": Path("marker")})

    def test_a_signal_can_be_a_number(self):
        box = self.sandbox({"startCmd": "sleep", "startArgs": ["600"]})
        box.kill(signal.SIGUSR1)
        self.assertEqual(box.wait().result.signal, "SIGUSR1")

    def test_a_private_server_takes_any_config(self):
        project = self.directory()
        box = self.sandbox({"projectDir": project, "overlay": True, "limits": {"mem": "3G"}})
        box.exec("echo new >file", timeout=3600).check()
        self.assertEqual([(change.path, change.kind) for change in box.diff()], [("file", "added")])
        self.assertIn(b"+new", box.patch())
        box.snapshot("python-client")
        self.addCleanup(self.client.request, "DELETE", "/v1/snapshots/python-client")
        self.assertFalse((project / "file").exists())
        box.commit()
        self.assertEqual((project / "file").read_text(), "new\n")


class Servers(Case):
    def test_a_server_on_tcp_keeps_its_token_and_ceiling(self):
        command, env = ["nsbox", "serve", "--listen", "127.0.0.1:0"], os.environ | {"NSBOX_TOKEN": "t" * 32}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=env) as server:
            try:
                self.check_server(json.loads(server.stdout.readline())["url"], "t" * 32)
            finally:
                server.terminate()

    def check_server(self, url, token):
        with nsbox.Client(url) as stranger:
            self.refused("unauthorized", stranger.run, "true")
        with nsbox.Client(url, token + "\n") as client, client.start() as box, nsbox.Client(url, box.token) as tenant:
            self.assertEqual(tenant.fetch(box.id).exec("echo hi").stdout, "hi\n")
            self.refused("denied", tenant.run, "true")
            self.refused("denied", client.start, {"projectDir": "/etc"})

    def test_a_private_server_dies_with_its_parent(self):
        marker = unique_sleep()
        code = f"import nsbox; c = nsbox.Client(); c.start({{'startCmd': 'sleep', 'startArgs': ['{marker}']}}); input()"
        with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as parent:
            eventually(lambda: is_running(marker))
            parent.send_signal(signal.SIGKILL)
        eventually(lambda: not is_running(marker))

    def test_a_failure_to_start_names_the_cause(self):
        self.assertRaisesRegex(nsbox.TransportError, "no-such-flag", nsbox.Client(flags=["--no-such-flag"]).query)
        self.assertRaisesRegex(nsbox.TransportError, "unix:/no/such", nsbox.Client("unix:/no/such").query)
        with mock.patch.dict(os.environ, NSBOX_PROGRAM="/no/such"):
            self.assertRaisesRegex(nsbox.TransportError, "install nsbox", nsbox.Client().query)

    def test_only_what_did_not_run_is_sent_again(self):
        busy = b'{"error": {"code": "busy", "message": "full"}}'
        replies = [b"HTTP/1.1 429 X\r\nRetry-After: 0\r\nContent-Length: %d\r\n\r\n%s" % (len(busy), busy)] * 2
        replies += [b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\nConnection: close\r\n\r\n{", b"never sent"]

        class Script(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                self.close_connection = b" 200 " in replies[0]
                self.wfile.write(replies.pop(0))

        with http.server.HTTPServer(("127.0.0.1", 0), Script) as server:
            threading.Thread(target=server.handle_request).start()
            with nsbox.Client(f"http://127.0.0.1:{server.server_port}") as client:
                self.assertRaisesRegex(nsbox.TransportError, "cut", client.start)
        self.assertEqual(replies, [b"never sent"])


class Asyncio(unittest.IsolatedAsyncioTestCase):
    async def test_calls_overlap_and_cancel(self):
        async with nsbox.AsyncClient() as client, await client.start() as box:
            waiter, _ = await asyncio.gather(
                box.exec("until [ -e go ]; do sleep 0.01; done; cat go"), box.exec("echo 1 >g; mv g go")
            )
            self.assertEqual(waiter.stdout, "1\n")
            await box.files.write("bytes", EVERY_BYTE * 4096)
            self.assertEqual(await box.files.read("bytes"), EVERY_BYTE * 4096)

            marker = unique_sleep()
            task = asyncio.create_task(client.run(["sleep", marker]))
            await asyncio.to_thread(eventually, lambda: is_running(marker))
            task.cancel()
            await asyncio.to_thread(eventually, lambda: not is_running(marker))
            self.assertEqual((await box.python("6 * 7")).value, "42")
