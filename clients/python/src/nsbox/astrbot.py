"""A booter that gives each AstrBot session a sandbox. It fits AstrBot's `ComputerBooter` without importing it."""

from __future__ import annotations

import codecs
import io
import os
import posixpath
import shlex
from base64 import b64encode
from collections.abc import Callable, Coroutine, Sequence
from functools import wraps
from itertools import islice
from typing import Any, ParamSpec, TypeVar

from ._async.client import AsyncClient
from ._async.sandbox import AsyncSandbox
from ._errors import APIError, Error
from ._types import JSON, Cell, Config, Match, Volume

__all__ = ["NsboxBooter"]

_P = ParamSpec("_P")
_T = TypeVar("_T")
_WORKSPACE = "/workspace"
_MAX_LINE = 1000

# The command stays an argument, so nothing in it can break out of this script.
_SHELL = 'if command -v bash >/dev/null; then exec bash -c "$1"; fi; exec sh -c "$1"'

_private_client: AsyncClient | None = None


class NsboxBooter:
    """With no `url`, and no $NSBOX_URL, all booters share one private server that ends with AstrBot.

    `ro_binds` and `rw_binds` hold host paths, each as SOURCE or SOURCE:TARGET. With a `workspace_root`, each
    session's /workspace is a directory in it, and so outlasts the sandbox. `config` holds anything else.
    """

    capabilities = ("python", "shell", "filesystem")
    browser = None
    gui = None

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        ro_binds: Sequence[str] = (),
        rw_binds: Sequence[str] = (),
        workspace_root: str | None = None,
        config: Config | None = None,
    ) -> None:
        if isinstance(ro_binds, str) or isinstance(rw_binds, str):
            raise TypeError("binds are a list of paths")
        self._url, self._token, self._workspace_root = url or os.environ.get("NSBOX_URL"), token, workspace_root
        self._config = (config or Config()).copy()
        if binds := [_volume(bind, True) for bind in ro_binds] + [_volume(bind, False) for bind in rw_binds]:
            self._config["volumes"] = [*self._config.get("volumes", ()), *binds]
        self._client: AsyncClient | None = None
        self._sandbox: AsyncSandbox | None = None
        self.shell, self.python, self.fs = _Shell(self), _Python(self), _FileSystem(self)

    @property
    def sandbox(self) -> AsyncSandbox:
        if self._sandbox is None:
            raise Error("the sandbox has not been booted")
        return self._sandbox

    async def boot(self, session_id: str) -> None:
        global _private_client
        await self.shutdown()
        config = self._config.copy()
        config.setdefault("name", f"astrbot-{session_id}")
        if self._workspace_root:
            if not session_id.replace("-", "").replace("_", "").isalnum():
                raise ValueError(f"the session id {session_id!r} cannot name a directory")
            config["projectDir"] = os.path.join(os.path.abspath(os.path.expanduser(self._workspace_root)), session_id)
            os.makedirs(config["projectDir"], mode=0o700, exist_ok=True)
        if self._url:
            client = self._client = AsyncClient(self._url, self._token)
        else:
            client = _private_client = _private_client or AsyncClient()
        self._sandbox = await client.start(config)

    async def available(self) -> bool:
        try:
            return (await self.sandbox.status()).running
        except Error:
            return False

    async def shutdown(self, **_: Any) -> None:
        sandbox, client, self._sandbox, self._client = self._sandbox, self._client, None, None
        try:
            if sandbox:
                await sandbox.remove()
        finally:
            if client:
                await client.close()

    async def upload_file(self, path: str, file_name: str) -> JSON:
        try:
            await self.sandbox.files.upload(path, file_name)
        except (APIError, OSError) as error:
            return {"success": False, "message": str(error), "file_path": ""}
        return {"success": True, "message": "File uploaded", "file_path": self.absolute(file_name)}

    async def download_file(self, remote_path: str, local_path: str) -> None:
        os.makedirs(os.path.dirname(local_path) or ".", exist_ok=True)
        await self.sandbox.files.download(remote_path, local_path)

    def absolute(self, path: str) -> str:
        return posixpath.join(self._config.get("workDir", _WORKSPACE), path)


def _volume(bind: str, read_only: bool) -> Volume:
    source, _, target = bind.partition(":")
    source = os.path.abspath(os.path.expanduser(source))
    return {"source": source, "target": target or source, "readOnly": read_only}


class _Component:
    def __init__(self, booter: NsboxBooter) -> None:
        self._booter = booter

    @property
    def _box(self) -> AsyncSandbox:
        return self._booter.sandbox


class _Shell(_Component):
    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout: int | None = 300,
        shell: bool = True,
        background: bool = False,
    ) -> JSON:
        """A background command has no timeout, as in AstrBot's own booters."""
        argv = ["sh", "-c", _SHELL, "sh", command] if shell else shlex.split(command)
        variables = {name: str(value) for name, value in env.items()} if env else None
        if background:
            job = await self._box.spawn(argv, cwd=cwd, env=variables)
            started = f"Command is running in the background, as job {job.id}."
            return {"success": True, "stdout": started, "stderr": "", "exit_code": None, "pid": None}
        result = await _within_ceiling(
            lambda limit: self._box.exec(argv, cwd=cwd, env=variables, timeout=limit), timeout
        )
        notes = [] if result.reason == "exited" else [f"The command was stopped: {result.reason}."]
        notes += [f"The sandbox's network policy refused {denial.target}." for denial in result.denied]
        stderr = "\n".join(filter(None, [result.stderr, *notes]))
        return {"success": result.ok, "stdout": result.stdout, "stderr": stderr, "exit_code": result.exit_code}


async def _within_ceiling(call: Callable[[float | None], Coroutine[Any, Any, _T]], timeout: float | None) -> _T:
    """AstrBot always asks for minutes. Where the operator allows less, that limit applies instead."""
    try:
        return await call(timeout if timeout and timeout > 0 else None)
    except APIError as error:
        if error.code != "denied" or not error.message.startswith("timeout"):
            raise
    return await call(None)


class _Python(_Component):
    async def exec(
        self,
        code: str,
        kernel_id: str | None = None,
        timeout: int = 30,
        silent: bool = False,
        cwd: str | None = None,
    ) -> JSON:
        """There is one interpreter, so `kernel_id` is unused. `cwd` holds for this cell alone."""
        if cwd is None:
            return _cell_reply(await self._run(code, timeout), silent)
        enter = f"_nsbox_cwd = __import__('os').getcwd(); __import__('os').chdir({self._booter.absolute(cwd)!r})"
        cell = await self._box.python(enter)
        if not cell.error:
            cell = await self._run(code, timeout)
            await self._box.python("__import__('os').chdir(globals().pop('_nsbox_cwd', '.'))")
        return _cell_reply(cell, silent)

    async def _run(self, code: str, timeout: float) -> Cell:
        return await _within_ceiling(lambda limit: self._box.python(code, timeout=limit), timeout)


def _cell_reply(cell: Cell, silent: bool) -> JSON:
    # AstrBot takes any `error` for a failure, so mere warnings go with the text.
    parts = [cell.stdout, cell.stderr, cell.value or ""]
    if cell.truncated:
        parts.append("[The output was cut at the sandbox's limit.]")
    text = ""
    for part in filter(None, parts):
        text += part if not text or text.endswith("\n") else "\n" + part
    error = ""
    if cell.error:
        error = cell.error.traceback or cell.error.message
        if cell.error.reason != "exception":
            error = f"The code was stopped: {cell.error.reason}.\n{error}"
    if cell.state_lost:
        error = f"{error}\nThe interpreter was restarted, and earlier variables are gone.".lstrip()
    images = [{"image/png": b64encode(image).decode()} for image in cell.images]
    output = {"text": "", "images": []} if silent else {"text": text, "images": images}
    return {"success": not cell.error, "data": {"output": output, "error": error}}


def _reported(operation: Callable[_P, Coroutine[Any, Any, JSON]]) -> Callable[_P, Coroutine[Any, Any, JSON]]:
    """AstrBot's file tools read `success` and `error`."""

    @wraps(operation)
    async def report(*args: _P.args, **kwargs: _P.kwargs) -> JSON:
        try:
            return {"success": True, **await operation(*args, **kwargs)}
        except (Error, ValueError, LookupError) as error:
            return {"success": False, "error": str(error)}

    return report


class _FileSystem(_Component):
    @_reported
    async def create_file(self, path: str, content: str = "", mode: int = 0o644) -> JSON:
        await self._box.files.write(path, content, mode=mode)
        return {"path": self._booter.absolute(path)}

    @_reported
    async def read_file(
        self, path: str, encoding: str = "utf-8", offset: int | None = None, limit: int | None = None
    ) -> JSON:
        text, _ = await self._read(path, encoding)
        lines = io.StringIO(text.removeprefix("\ufeff"), newline="")
        return {"content": "".join(islice(lines, offset or 0, None if limit is None else (offset or 0) + limit))}

    @_reported
    async def write_file(self, path: str, content: str, mode: str = "w", encoding: str = "utf-8") -> JSON:
        if mode not in ("w", "a"):
            raise ValueError(f"the mode is 'w' or 'a', not {mode!r}")
        await self._box.files.write(path, content.encode(encoding), append=mode == "a")
        return {"path": self._booter.absolute(path)}

    @_reported
    async def edit_file(
        self, path: str, old_string: str, new_string: str, replace_all: bool = False, encoding: str = "utf-8"
    ) -> JSON:
        """Replace the first match, as AstrBot's tool promises. The server's own edit would refuse a second one."""
        text, encoding = await self._read(path, encoding)
        if "\r\n" in text and "\r" not in old_string + new_string and text.count("\r\n") == text.count("\n"):
            old_string, new_string = old_string.replace("\n", "\r\n"), new_string.replace("\n", "\r\n")
        if not old_string or old_string not in text:
            raise ValueError("old string not found in file")
        count = text.count(old_string) if replace_all else 1
        await self._box.files.write(path, text.replace(old_string, new_string, count).encode(encoding))
        return {"path": self._booter.absolute(path), "replacements": count}

    @_reported
    async def search_files(
        self,
        pattern: str,
        path: str | None = None,
        glob: str | None = None,
        after_context: int | None = None,
        before_context: int | None = None,
    ) -> JSON:
        before, after = before_context or 0, after_context or 0
        found = await self._box.files.search(pattern, path, glob=glob, before=before, after=after)
        content = ("--\n" if before or after else "").join(map(_grep_lines, found.matches))
        return {"content": content + ("[There are more matches.]\n" if found.truncated else "")}

    @_reported
    async def delete_file(self, path: str) -> JSON:
        await self._box.files.remove(path, recursive=True)
        return {"path": self._booter.absolute(path)}

    @_reported
    async def list_dir(self, path: str = ".", show_hidden: bool = False) -> JSON:
        listing = await self._box.files.list(path)
        names = [entry.name for entry in listing.entries if show_hidden or not entry.name.startswith(".")]
        return {"entries": names, "truncated": listing.truncated}

    async def _read(self, path: str, encoding: str) -> tuple[str, str]:
        """Return the text and its encoding. A byte order mark stays in the text, so that an edit keeps it."""
        data = await self._box.files.read(path)
        if encoding == "utf-8":
            encoding = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}.get(data[:2], encoding)
        return data.decode(encoding), encoding


def _grep_lines(match: Match) -> str:
    """Format a match as ripgrep does, which AstrBot's tool parses."""
    lines = enumerate([*match.before, match.text, *match.after], match.line - len(match.before))
    return "".join(
        (":" if number == match.line else "-").join([match.path, str(number), text[:_MAX_LINE]]) + "\n"
        for number, text in lines
    )
