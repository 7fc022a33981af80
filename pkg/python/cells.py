"""The interpreter: runs each cell in one lasting __main__, and describes its outcome."""

from __future__ import annotations

import ast
import binascii
import contextlib
import io
import json
import linecache
import os
import signal
import sys
import traceback
import types
from collections.abc import Sequence
from typing import Any

OWN_FILE = "<nsbox>"
MAX_TEXT = 1 << 20  # characters in a value, a message or a traceback
CO_COROUTINE = 0x80


class Outcome:
    """What a cell produced, apart from its output."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.fields: dict[str, Any] = {"images": []}

    def clip(self, text: str) -> str:
        half = min(self.budget, MAX_TEXT) // 2
        if len(text) <= 2 * half:
            return text
        self.fields["truncated"] = True
        return text[:half] + "\n...\n" + text[len(text) - half :]

    def add_image(self, png: bytes) -> None:
        if len(png) > self.budget:
            self.fields["truncated"] = True
            return
        self.budget -= len(png)
        self.fields["images"].append(binascii.b2a_base64(png, newline=False).decode())

    def set_error(self, error: BaseException) -> None:
        report = traceback.TracebackException.from_exception(error)
        own = (OWN_FILE, ast.__file__)
        report.stack[:] = [frame for frame in report.stack if frame.filename not in own]
        try:
            message = str(error)
        except Exception:  # noqa: BLE001
            message = "<exception str() failed>"
        text = "".join(report.format())
        self.fields["error"] = {"name": type(error).__name__, "message": self.clip(message), "traceback": self.clip(text)}


class Cells:
    def __init__(self) -> None:
        self.main = types.ModuleType("__main__")
        self.outcome = Outcome(0)
        self.loop: Any = None

    def show_figures(self, *_: object, **__: object) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        if pyplot is None:
            return
        try:
            for number in pyplot.get_fignums():
                png = io.BytesIO()
                pyplot.figure(number).savefig(png, format="png", bbox_inches="tight")
                self.outcome.add_image(png.getvalue())
        finally:
            pyplot.close("all")

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> Any:
        """An import hook, by which pyplot.show() captures the figures under any backend."""
        if name != "matplotlib.pyplot":
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_patch(pyplot: Any) -> None:
                load(pyplot)
                pyplot.show = lambda *_, **__: self.show_figures()

            spec.loader.exec_module = load_and_patch
        return spec

    def evaluate(self, code: types.CodeType) -> Any:
        value = eval(code, self.main.__dict__)
        if not code.co_flags & CO_COROUTINE:
            return value
        import asyncio

        self.loop = self.loop or asyncio.new_event_loop()
        task = self.loop.create_task(value)
        try:
            return self.loop.run_until_complete(task)
        except BaseException as error:
            task.cancel()  # or an interrupted one would resume in a later cell
            frames = error.__traceback__
            while frames and not frames.tb_frame.f_code.co_filename.startswith("<cell "):
                frames = frames.tb_next
            error.__traceback__ = frames
            raise

    def execute(self, source: str, name: str) -> None:
        linecache.cache[name] = (len(source), None, io.StringIO(source, newline=None).readlines(), name)
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        tree = compile(source, name, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        parts = [compile(tree, name, "exec", flags, dont_inherit=True)]
        if last:
            parts.append(compile(ast.Expression(last.value), name, "eval", flags, dont_inherit=True))
        value = [self.evaluate(part) for part in parts][-1]
        if value is None or source.rstrip().endswith(";"):
            return
        self.main.__dict__["_"] = value
        self.outcome.fields["value"] = self.outcome.clip(repr(value))
        png = value._repr_png_() if hasattr(type(value), "_repr_png_") else None
        if isinstance(png, bytes):
            self.outcome.add_image(png)

    def run(self, source: str, count: int, budget: int) -> dict[str, Any]:
        self.outcome = Outcome(budget)
        reopen_streams()
        try:
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                self.execute(source, f"<cell {count}>")
            finally:
                try:
                    self.show_figures()
                finally:
                    signal.signal(signal.SIGINT, ignore)
        except BaseException as error:  # noqa: BLE001
            signal.signal(signal.SIGINT, ignore)  # again, in case the interrupt hit the first
            self.outcome.set_error(error)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        return self.outcome.fields


def reopen_streams() -> None:
    """exit() closes stdin, and a wrapper around stdout's buffer closes that when it is dropped."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        with contextlib.suppress(Exception):
            if getattr(sys, name).closed:
                raw = io.FileIO(fd, "w" if fd else "r", closefd=False)
                stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace" if fd == 2 else "surrogateescape", write_through=True)
                setattr(sys, name, stream)
                setattr(sys, f"__{name}__", stream)


def ignore(*_: object) -> None:
    """Unlike SIG_IGN, a handler is not inherited by the programs that threads start."""


def serve(requests: int, replies: int) -> None:
    signal.signal(signal.SIGINT, ignore)
    cells, pid = Cells(), os.getpid()
    launcher = sys.modules["__main__"]  # its objects must not close descriptors that cells now own
    sys.modules["__main__"] = cells.main
    sys.meta_path.insert(0, cells)
    sys.path.insert(0, "")
    sys.argv = [""]
    with open(requests, "rb") as reader, open(replies, "wb") as writer:
        for line in reader:
            count, budget, source = line.split(b" ", 2)
            fields = cells.run(json.loads(source).lstrip("\ufeff"), int(count), int(budget))
            if os.getpid() != pid:  # the cell forked
                os._exit(0)
            writer.write(json.dumps(fields).encode() + b"\n")
            writer.flush()
    del launcher
