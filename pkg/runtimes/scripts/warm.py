"""Holds an interpreter ready for its one program.

This is loaded as sitecustomize, before the interpreter opens its script, which
is a descriptor. The program is compiled into that descriptor, and the
interpreter then runs it as it would any other: no frame of this file is on the
stack, and tracebacks, exit codes and shutdown are the interpreter's own.

See warm.go for the protocol.
"""

# ruff: noqa: BLE001
import sys

cold_modules = set(sys.modules) - {"sitecustomize"}

import atexit
import gc
import marshal
import os

TYPE_CHECKING = False
if TYPE_CHECKING:  # importing these would show
    from types import CodeType, FrameType
    from typing import Any

CHANNEL = 3
READY = b"\0ready\0"
SCRIPT = 99
CLONE_VM_AND_FILES = 0x500
# Native code can finish a file in a destructor that Python knows nothing of.
# The standard library's does so only in DATABASES, and MEMORY_ONLY never does.
DATABASES = {"_sqlite3", "_dbm", "_gdbm"}
MEMORY_ONLY = {"numpy", "pandas", "bottleneck", "numexpr", "markupsafe"}
MEMORY_ONLY |= {"matplotlib", "PIL", "kiwisolver", "contourpy"}
SCRIPT_PATH = f"/proc/self/fd/{SCRIPT}"
bootstrap = sys.modules["_frozen_importlib_external"]
io = sys.modules["_io"]
main = sys.modules["__main__"]
standard_streams = {
    id(layer)
    for text in (sys.stdin, sys.stdout, sys.stderr)
    for layer in (text, text.buffer, getattr(text.buffer, "raw", None))
}


class Decline(Exception):
    """Only a cold interpreter can run the program faithfully."""


def receive() -> "list[str]":
    data = b""
    while len(data) < 4 or len(data) < 4 + int.from_bytes(data[:4], "big"):
        chunk = os.read(CHANNEL, 1 << 16)
        if not chunk:
            os._exit(1)
        data += chunk
    return [os.fsdecode(field) for field in data[4:].split(b"\0")[:-1]]


def cover_tracks() -> bool:
    """Leave things as site would have, and say if a sitecustomize exists."""
    here = os.path.dirname(__file__)
    for directory, _, files in os.walk(here, topdown=False):
        for file in files:
            os.unlink(os.path.join(directory, file))
        os.rmdir(directory)
    sys.path.remove(here)
    sys.path_importer_cache.pop(here, None)
    _, inherited, rest = os.environ.pop("PYTHONPATH").partition(":")
    if inherited:
        os.environ["PYTHONPATH"] = rest
    for name in set(sys.modules) - cold_modules:
        del sys.modules[name]
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    return "sitecustomize" in sys.modules


def preload(names: "list[str]") -> "set[str]":
    """Import modules, and return the variables that they looked at."""
    seen = set()
    environ: Any = os.environ
    plain = type(environ)

    def watch(self: object, key: str) -> object:
        seen.add(key)
        return plain.__getitem__(self, key)

    environ.__class__ = type(plain.__name__, (plain,), {"__getitem__": watch})
    for name in names:
        __import__(name)
    environ.__class__ = plain
    return seen


def needs_teardown(modules: "set[str]", preloaded: "set[str]") -> bool:
    """Say if these modules, or any unfrozen object, may act when destroyed."""
    for name in modules:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if name in DATABASES:
            return True
        if isinstance(file, str) and file.endswith(".so"):
            package = file.rpartition("-packages/")[2].partition("/")[0]
            if package not in MEMORY_ONLY and "/lib-dynload/" not in file:
                return True
    objects = gc.get_objects()
    weak = sys.modules["_weakref"].ref
    kinds = {k for k in set(map(type, objects)) if k is weak or hasattr(k, "__del__")}
    for item in [item for item in objects if type(item) in kinds] if kinds else ():
        if type(item) is weak:
            owner = getattr(item.__callback__, "__module__", None)
            library = owner in preloaded or owner in (None, "weakref", "_weakrefset")
            if owner == "__main__" or not library:
                return True
        elif not is_settled(item):
            return True
    return False


def is_settled(item: "Any") -> bool:
    """Say if an object that has a finalizer has nothing left to do in it."""
    if type(item).__module__ != "_io":
        return type(item).__name__ == "generator" and item.gi_frame is None
    try:
        in_memory = type(item) in (io.StringIO, io.BytesIO)
        return in_memory or item.closed or id(item) in standard_streams
    except ValueError:  # it was detached
        return True


class Launch:
    """The program, from its request to its exit."""

    def __init__(self, names: "list[str]") -> None:
        # Handlers run last to first, so this one sees the very end.
        atexit.register(self.shorten_exit)
        self.frame: FrameType | None = None
        before = set(sys.modules)
        self.variables = preload(names)
        self.libc: Any = None
        if "ctypes" in sys.modules:
            ctypes = sys.modules["ctypes"]
            self.libc = ctypes.PyDLL(None)
            self.stack = ctypes.create_string_buffer(1 << 16)
            self.stack_top = ctypes.byref(self.stack, len(self.stack))
        self.modules = set(sys.modules)
        self.packages = {name.partition(".")[0] for name in self.modules - before}
        self.returns = compile("print(1)", "", "exec").co_code[-2]
        sys.stdout.flush()
        gc.collect()
        self.needs_teardown = needs_teardown(self.modules, self.modules)
        gc.freeze()  # no collection walks the preloaded modules again

    def prepare(self, request: "list[str]") -> None:
        self.path, self.source, streams, count, *rest = request
        self.args = rest[int(count) :]
        for entry in rest[: int(count)]:
            name, _, value = entry.partition("=")
            if name in self.variables:
                raise Decline
            os.environ[name] = value

        if self.path:
            absolute = os.path.join(os.getcwd(), self.path)
            self.file = absolute if sys.version_info >= (3, 9) else self.path
            self.directory = os.path.dirname(os.path.realpath(self.path))
            if not os.path.isfile(self.path):
                raise Decline
            with open(self.path, "rb") as script:
                code = self.compile(script.read(), self.file)
        else:
            self.directory = ""
            code = self.compile(self.source, "<string>")

        # The program's own random.py would have been imported in a cold run.
        if self.packages:
            for entry in os.listdir(self.directory or "."):
                if entry.partition(".")[0] in self.packages and (
                    entry.endswith((".py", ".pyc", ".so"))
                    or os.path.exists(os.path.join(self.directory, entry, "__init__.py"))
                ):
                    raise Decline
        with open(SCRIPT, "wb", closefd=False) as compiled:
            compiled.write(bootstrap.MAGIC_NUMBER + bytes(12) + marshal.dumps(code))
        for fd, stream in enumerate(streams):
            if stream == "o":
                os.dup2(1, fd)
            elif stream == "n":
                null = os.open(os.devnull, os.O_RDWR)
                os.dup2(null, fd)
                os.close(null)

    def compile(self, source: "str | bytes", name: str) -> "CodeType":
        """A warning, like an error, is left for a cold run to print."""
        stderr, sys.stderr = sys.stderr, io.StringIO()
        try:
            code = compile(source, name, "exec", dont_inherit=True)
            if sys.stderr.getvalue():
                raise Decline
        finally:
            sys.stderr = stderr
        return code

    def on_entry(self, frame: "FrameType", event: str, arg: object) -> None:
        """Correct, just before the first line, what names the descriptor."""
        if frame.f_globals is not main.__dict__:
            return
        sys.setprofile(None)
        os.close(SCRIPT)
        self.frame = frame
        sys.path_importer_cache.pop(SCRIPT_PATH, None)
        sys.argv[:] = [self.path or "-c", *self.args]
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = self.directory
        if hasattr(sys, "orig_argv"):
            program = [self.path] if self.path else ["-c", self.source]
            sys.orig_argv[1:] = program + self.args
        if self.path:
            main.__file__ = self.file
            main.__loader__ = bootstrap.SourceFileLoader("__main__", self.file)
            return
        del main.__dict__["__file__"]
        main.__dict__.pop("__cached__", None)
        main.__loader__ = sys.modules["_frozen_importlib"].BuiltinImporter
        if sys.version_info >= (3, 13):  # tracebacks quote the code
            register = __import__("linecache")._register_code
            by_name = "co_consts" not in register.__code__.co_names
            register("<string>" if by_name else frame.f_code, self.source, "<string>")

    def shorten_exit(self) -> None:
        """Skip the teardown of objects, if nothing could notice it."""
        frame, self.frame = self.frame, None
        added = sys.modules.keys() - self.modules
        calls_c = "_ctypes" in added or (frame and "ctypes" in frame.f_code.co_names)
        if self.needs_teardown or calls_c or needs_teardown(added, self.modules):
            gc.unfreeze()
            return
        # The exit code is known only if the last line was reached.
        if frame is None or frame.f_code.co_code[frame.f_lasti] != self.returns:
            return
        try:
            for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
                if stream is not None:
                    stream.flush()
        except Exception:  # the interpreter will meet it again, and report it
            return
        if self.libc is not None:
            self.libc.fflush(None)
            # Unmapping large modules takes longer than most programs. A process
            # that shares the memory for a moment longer does it instead.
            self.libc.clone(self.libc.usleep, self.stack_top, CLONE_VM_AND_FILES, 5000)
            os.closerange(0, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        os._exit(0)


def wait_for_program() -> None:
    script = os.open(__file__, os.O_RDWR | os.O_TRUNC)
    os.dup2(script, SCRIPT, inheritable=False)
    os.close(script)
    customized = cover_tracks()
    try:
        launch = Launch(receive())
    except BaseException as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    os.write(1, READY)
    os.write(2, READY)
    os.write(CHANNEL, b"r")
    try:
        launch.prepare(receive())
    except Exception:
        os._exit(0)
    os.write(CHANNEL, b"y")
    os.close(CHANNEL)
    sys.setprofile(launch.on_entry)
    if not customized:
        raise ImportError(name="sitecustomize")


wait_for_program()
