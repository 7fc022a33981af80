"""Runs one program for the host. The protocol is in ../internal/hostcall."""

import _ast
import atexit
import gc
import io
import itertools
import json
import os
import struct
import sys
import threading
import types

SOCKET = 3
HEADER = struct.Struct(">IcI")
FILENAME = "<program>"
MAX_FAILURE_CHARACTERS = 16000


class HostError(Exception):
    """A host function returned an error."""


class Host:
    """The program's way to call the host's functions, from any thread."""

    def __init__(self) -> None:
        os.set_inheritable(SOCKET, False)
        self._pid = os.getpid()
        self._reader = io.BufferedReader(io.FileIO(SOCKET, closefd=False))
        self._encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode
        self._ids = itertools.count()
        self._sending = threading.Lock()
        self._arrival = threading.Condition()
        self._reading = False
        self._replies: dict[int, tuple[bytes, str]] = {}

    def call(self, name: str, argument: object = None) -> object:
        """Returns the named function's result, or raises HostError."""
        if os.getpid() != self._pid:
            raise HostError("a forked process cannot call the host")
        call_id = next(self._ids)
        self._send(b"C", f"{name}\0{self._encode(argument)}", call_id)
        kind, text = self._await_reply(call_id)
        if kind == b"E":
            raise HostError(text)
        return json.loads(text)

    def _send(self, kind: bytes, text: str, call_id: int = 0) -> None:
        # For a lone surrogate, this writes the escape that JSON has for it.
        payload = text.encode(errors="backslashreplace")
        unsent = memoryview(HEADER.pack(len(payload), kind, call_id) + payload)
        with self._sending:
            while unsent:
                unsent = unsent[os.write(SOCKET, unsent) :]

    def _receive(self) -> "tuple[int, bytes, str]":
        size, kind, call_id = HEADER.unpack(self._reader.read(HEADER.size))
        return call_id, kind, self._reader.read(size).decode(errors="replace")

    def _await_reply(self, call_id: int) -> "tuple[bytes, str]":
        """One waiting thread at a time reads, for itself and the others."""
        with self._arrival:
            while call_id not in self._replies:
                if self._reading:
                    self._arrival.wait()
                    continue
                self._reading = True
                self._arrival.release()
                try:
                    reply_id, kind, text = self._receive()
                finally:
                    self._arrival.acquire()
                    self._reading = False
                    self._arrival.notify_all()
                self._replies[reply_id] = kind, text
            return self._replies.pop(call_id)


def compile_program(source: str) -> "tuple[types.CodeType, types.CodeType]":
    """Returns code for the statements, and for the last expression."""
    tree = compile(source, FILENAME, "exec", _ast.PyCF_ONLY_AST)
    assert isinstance(tree, _ast.Module)
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, _ast.Expr):
        return compile(tree, FILENAME, "exec"), compile("None", FILENAME, "eval")
    tree.body.pop()
    return compile(tree, FILENAME, "exec"), compile(_ast.Expression(last.value), FILENAME, "eval")


def describe(error: BaseException, source: str) -> str:
    """Returns a traceback that starts in the program and quotes its lines."""
    import linecache
    import traceback

    linecache.cache[FILENAME] = (len(source), None, source.splitlines(True), FILENAME)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != FILENAME:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))[-MAX_FAILURE_CHARACTERS:]


def exit_at_once() -> None:
    """Skips the teardown of objects, which takes longer than most programs."""
    for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
        if stream and not stream.closed:
            stream.flush()
    os._exit(0)


def main() -> None:
    host = Host()
    _, effects, *preloads = sys.argv
    del sys.argv[1:]
    ended: list[bool] = []
    if effects == "sealed":
        # Handlers run after the threads have ended, and from last to first.
        atexit.register(lambda: exit_at_once() if ended else None)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            # What is printed before a deadline must not die in a buffer.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    # The program gets a __main__ of its own, where pickle can find its classes.
    module = types.ModuleType("__main__")
    sys.modules["_nsbox_runner"] = sys.modules["__main__"]
    sys.modules["__main__"] = module
    compile_program("0")  # the first use builds the syntax tree's types
    for name in preloads:
        __import__(name)
    gc.freeze()  # no collection needs to walk the modules so far
    os.write(SOCKET, b"\n")

    args, _, source = host._receive()[2].partition("\n")
    source = source.lstrip("\ufeff")
    failure = b"S"
    try:
        statements, expression = compile_program(source)
        failure = b"X"
        vars(module).update(args=json.loads(args), host=host, HostError=HostError)
        exec(statements, vars(module))  # noqa: S102
        ending = b"V", host._encode(eval(expression, vars(module)))
    except SystemExit:
        raise
    except BaseException as error:  # noqa: BLE001
        ending = b"M" if isinstance(error, MemoryError) else failure, describe(error, source)
    if os.getpid() == host._pid:
        host._send(*ending)
        ended.append(True)


main()
