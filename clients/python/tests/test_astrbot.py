"""The booter, read as AstrBot's tools read it."""

import base64
import json
import subprocess
import tempfile
import unittest
from pathlib import Path

from nsbox.astrbot import NsboxBooter


def start_server(*flags):
    server = subprocess.Popen(["nsbox", "serve", *flags], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    server.stdout.readline()
    return server


class Booter(unittest.IsolatedAsyncioTestCase):
    async def boot(self, *args, **options):
        booter = NsboxBooter(*args, **options)
        self.assertFalse(await booter.available())
        await booter.boot("0a1b2c")
        self.addAsyncCleanup(booter.shutdown, delete_sandbox=True)
        self.assertTrue(await booter.available())
        return booter

    def directory(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        return Path(directory.name)

    async def test_shell(self):
        shell = (await self.boot()).shell
        result = await shell.exec('[[ $PWD = /tmp ]] && echo "$A" >kept; exit 3', cwd="/tmp", env={"A": "$(x) 1"})
        self.assertEqual((result["success"], result["exit_code"]), (False, 3))
        self.assertEqual((await shell.exec("pwd; cat /tmp/kept"))["stdout"], "/workspace\n$(x) 1\n")
        self.assertEqual((await shell.exec("echo '$A  b'", shell=False))["stdout"], "$A  b\n")
        self.assertIn("timeout", (await shell.exec("sleep 60", timeout=0.1))["stderr"])

        started = await shell.exec("(until [ -e go ]; do sleep 0.01; done; echo bg) >/tmp/log 2>&1", background=True)
        self.assertTrue(json.loads(json.dumps(started))["success"])
        result = await shell.exec("touch go; until [ -s /tmp/log ]; do sleep 0.01; done; cat /tmp/log")
        self.assertEqual(result["stdout"], "bg\n")

    async def test_python(self):
        python = (await self.boot()).python

        async def run(code, **options):
            data = (await python.exec(code, **options))["data"]
            return data["output"]["text"], data["error"]

        self.assertEqual(await run("import os; x = 6; print('hidden')", silent=True), ("", ""))
        self.assertEqual(await run("print(os.getcwd(), end=''); x * 7", cwd="/tmp"), ("/tmp\n42", ""))
        self.assertEqual(await run("print(os.getcwd())"), ("/workspace\n", ""))
        self.assertIn("ZeroDivisionError", (await run("1 / 0"))[1])
        self.assertIn("variables are gone", (await run("os._exit(1)"))[1])
        result = await python.exec("class Plot:\n    def _repr_png_(self): return b'\\x89PNG\\r\\n\\x1a\\n'\nPlot()")
        (image,) = result["data"]["output"]["images"]
        self.assertEqual(base64.b64decode(image["image/png"]), b"\x89PNG\r\n\x1a\n")

    async def test_files(self):
        fs = (await self.boot()).fs
        self.assertEqual(await fs.create_file("d/a", "x\r\nx\r\n"), {"success": True, "path": "/workspace/d/a"})
        await fs.write_file("d/a", "end\r\n", mode="a")
        await fs.write_file("d/.b", "雪", encoding="gbk")
        self.assertEqual((await fs.edit_file("d/a", "x\n", "y\n"))["replacements"], 1)
        self.assertEqual((await fs.read_file("d/a"))["content"], "y\r\nx\r\nend\r\n")
        self.assertEqual((await fs.read_file("d/a", offset=1, limit=1))["content"], "x\r\n")
        self.assertEqual((await fs.read_file("d/.b", encoding="gbk"))["content"], "雪")
        self.assertIn("not found", (await fs.edit_file("d/a", "z", ""))["error"])
        self.assertEqual((await fs.search_files("^x", "d", before_context=1))["content"], "d/a-1-y\nd/a:2:x\n")
        self.assertEqual((await fs.list_dir("d"))["entries"], ["a"])
        self.assertEqual((await fs.list_dir("d", show_hidden=True))["entries"], [".b", "a"])
        self.assertTrue((await fs.delete_file("d"))["success"])
        self.assertFalse((await fs.read_file("d/a"))["success"])

    async def test_binds_transfers_and_a_lasting_workspace(self):
        shared, output, root = self.directory(), self.directory(), self.directory()
        (shared / "in").write_bytes(b"\xff\x00")
        booter = await self.boot(ro_binds=[f"{shared}:/data"], rw_binds=[str(output)], workspace_root=str(root))
        self.assertFalse((await booter.shell.exec("touch /data/x"))["success"])
        self.assertTrue((await booter.shell.exec(f"cp /data/in {output}/out"))["success"])
        uploaded = await booter.upload_file(str(output / "out"), "skills/a.zip")
        self.assertEqual((uploaded["success"], uploaded["file_path"]), (True, "/workspace/skills/a.zip"))
        self.assertFalse((await booter.upload_file("/no/such", "x"))["success"])

        await booter.sandbox.kill()
        self.assertFalse(await booter.available())
        await booter.boot("0a1b2c")
        await booter.download_file("skills/a.zip", str(output / "new" / "back"))
        self.assertEqual((output / "new" / "back").read_bytes(), b"\xff\x00")

    async def test_an_operators_shorter_timeout_applies(self):
        socket = self.directory() / "s"
        server = start_server("--listen", f"unix:{socket}", "--timeout", "20s")
        self.addCleanup(server.communicate)
        self.addCleanup(server.terminate)
        booter = await self.boot(f"unix:{socket}")
        self.assertEqual((await booter.shell.exec("echo ran"))["stdout"], "ran\n")
        self.assertEqual((await booter.python.exec("1"))["data"]["output"]["text"], "1")
