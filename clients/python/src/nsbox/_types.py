"""Configs, which keep the keys of a config file, and replies."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Literal, TypedDict

from ._errors import RunError

JSON = dict[str, Any]
Path = str | PathLike[str]
Content = str | bytes
Stream = Literal["stdout", "stderr"]


class Volume(TypedDict, total=False):
    source: Path
    target: str
    readOnly: bool


class Limits(TypedDict, total=False):
    """Sizes are text such as "256M", and times are seconds or text such as "500ms"."""

    cpu: float
    mem: str
    swap: str
    tmp: str
    shm: str
    disk: str
    pids: int
    timeout: float | str
    cpuTime: float | str
    output: str


class Network(TypedDict, total=False):
    allowInternet: bool
    allowLocalNetwork: bool
    allowList: Sequence[str]
    blockList: Sequence[str]
    allowListen: Sequence[str | int]
    dns: str
    uplink: Literal["auto", "veth", "relay"]


class Runtime(TypedDict, total=False):
    language: str
    version: str
    venv: str
    packages: Sequence[str]


# "from" cannot be a field of a class.
_Snapshot = TypedDict("_Snapshot", {"from": str}, total=False)


class Config(_Snapshot, total=False):
    name: str
    projectDir: Path
    workDir: str
    volumes: Sequence[Volume | str]
    envs: Mapping[str, str]
    limits: Limits
    network: Network
    runtime: Runtime | str
    startCmd: str
    startArgs: Sequence[str]
    autoStart: bool
    noLog: bool
    idleTimeout: float | str
    extraOptions: Sequence[str]
    seccomp: Path
    rootfs: Path
    image: str
    overlay: bool
    secrets: Sequence[str]
    gpu: str
    devices: Sequence[str]
    cgroupParent: str


def _exact(text: str, encoded: str | None) -> bytes:
    return b64decode(encoded) if encoded else text.encode()


@dataclass(frozen=True)
class Denial:
    """Something that the network policy refused."""

    kind: str
    target: str
    count: int
    hint: str


@dataclass(frozen=True)
class Result:
    """How a program ended. In `stdout` and `stderr`, what is not UTF-8 is U+FFFD."""

    reason: Literal["exited", "signaled", "timeout", "cpu_time", "oom", "output_limit", "killed", "lost"]
    exit_code: int
    signal: str | None
    stdout: str
    stderr: str
    wall_ms: float
    cpu_ms: float
    peak_memory_bytes: int
    enforced: list[str]
    denied: list[Denial]
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)
    files: dict[str, bytes] = field(repr=False)
    """The collected files. `file_errors` says why any other could not be read."""
    file_errors: dict[str, str]

    @property
    def ok(self) -> bool:
        return self.reason == "exited" and self.exit_code == 0

    def check(self) -> Result:
        """Return this result, or raise `RunError` if the program failed."""
        if not self.ok:
            raise RunError(self)
        return self

    @classmethod
    def parse(cls, data: JSON) -> Result:
        stdout, stderr, files = data.get("stdout", ""), data.get("stderr", ""), data.get("files") or {}
        return cls(
            reason=data["reason"],
            exit_code=data["exitCode"],
            signal=data.get("signal"),
            stdout=stdout,
            stderr=stderr,
            wall_ms=data["wallMs"],
            cpu_ms=data["cpuMs"],
            peak_memory_bytes=data["peakMemoryBytes"],
            enforced=data.get("enforced") or [],
            denied=[Denial(d["kind"], d["target"], d["count"], d.get("hint", "")) for d in data.get("denied") or []],
            stdout_bytes=_exact(stdout, data.get("stdoutBase64")),
            stderr_bytes=_exact(stderr, data.get("stderrBase64")),
            files={path: b64decode(file.get("base64") or "") for path, file in files.items() if not file.get("error")},
            file_errors={path: file["error"] for path, file in files.items() if file.get("error")},
        )


@dataclass(frozen=True)
class Output:
    """A piece of a running program's output."""

    stream: Stream
    text: str
    data: bytes = field(repr=False)

    @classmethod
    def parse(cls, data: JSON) -> Output:
        return cls(data["type"], data["text"], _exact(data["text"], data.get("base64")))


@dataclass(frozen=True)
class Usage:
    cpu_ms: float
    memory_bytes: int
    peak_memory_bytes: int
    pids: int


@dataclass(frozen=True)
class Status:
    """The state of a sandbox or of a background command. Once that has ended, it has a `result`."""

    id: str
    name: str
    state: str
    usage: Usage | None
    result: Result | None

    @property
    def running(self) -> bool:
        return self.state in ("starting", "running")

    @classmethod
    def parse(cls, data: JSON) -> Status:
        usage, result = data.get("usage"), data.get("result")
        return cls(
            data["id"],
            data.get("name", ""),
            data["state"],
            Usage(usage["cpuMs"], usage["memoryBytes"], usage["peakMemoryBytes"], usage["pids"]) if usage else None,
            Result.parse(result) if result else None,
        )


@dataclass(frozen=True)
class CellError:
    reason: Literal["exception", "timeout", "cpu_time", "oom", "crashed"]
    name: str
    message: str
    traceback: str


@dataclass(frozen=True)
class Cell:
    """What a cell of stateful Python yielded. `value` is the repr of its last expression."""

    stdout: str
    stderr: str
    value: str | None
    error: CellError | None
    state_lost: bool
    truncated: bool
    images: list[bytes] = field(repr=False)
    """A PNG of each figure."""

    @classmethod
    def parse(cls, data: JSON) -> Cell:
        error = data.get("error")
        if error:
            error = CellError(*(error.get(key, "") for key in ("reason", "name", "message", "traceback")))
        images = [b64decode(image["base64"]) for image in data.get("images") or []]
        return cls(
            data["stdout"], data["stderr"], data.get("value"), error, data["stateLost"], data["truncated"], images
        )


@dataclass(frozen=True)
class Entry:
    name: str
    type: Literal["file", "dir", "symlink", "special"]
    size: int
    mode: int
    modified: str

    @classmethod
    def parse(cls, data: JSON) -> Entry:
        return cls(data["name"], data["type"], data["size"], int(data["mode"], 8), data["modified"])


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    truncated: bool


@dataclass(frozen=True)
class Match:
    path: str
    line: int
    text: str
    before: list[str]
    after: list[str]

    @classmethod
    def parse(cls, data: JSON) -> Match:
        return cls(data["path"], data["line"], data["text"], data.get("before") or [], data.get("after") or [])


@dataclass(frozen=True)
class Findings:
    matches: list[Match]
    truncated: bool


@dataclass(frozen=True)
class Change:
    """A path that an overlay changed. `held` says why a commit leaves it out, if it does."""

    path: str
    kind: str
    conflict: bool
    held: str

    @classmethod
    def parse(cls, data: JSON) -> Change:
        return cls(data["path"], data["kind"], bool(data.get("conflict")), data.get("held") or "")
