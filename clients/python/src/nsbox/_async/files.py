"""A sandbox's files."""

from __future__ import annotations

import os
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import BinaryIO

from .. import _wire
from .._errors import Error
from .._io import async_offload
from .._types import JSON, Content, Entry, Findings, Listing, Match, Path
from .transport import AsyncTransport

_MAX_READ = 256 << 20
_MAX_DOWNLOAD = 16 << 30


class AsyncFiles:
    """A path is absolute, or relative to the sandbox's working directory."""

    def __init__(self, transport: AsyncTransport, token: str, route: str) -> None:
        self._transport, self._token, self._route = transport, token, route

    async def read(self, path: Path, *, max_bytes: int = _MAX_READ) -> bytes:
        """Read a file. The bound keeps a workload from filling this process's memory with a huge one."""
        data = bytearray()
        async with aclosing(self._chunks(path)) as chunks:
            async for chunk in chunks:
                data += chunk
                _check_size(path, len(data), max_bytes)
        return bytes(data)

    async def read_text(self, path: Path, encoding: str = "utf-8") -> str:
        return (await self.read(path)).decode(encoding)

    async def write(self, path: Path, content: Content, *, append: bool = False, mode: int | None = None) -> None:
        """Write a file, and create its parents."""
        await self._put(path, content.encode() if isinstance(content, str) else bytes(content), append, mode)

    async def upload(self, local: Path, path: Path, *, mode: int | None = None) -> None:
        """Copy a file into the sandbox."""
        with await async_offload(_open_to_read, local) as source:
            await self._put(path, source, False, mode)

    async def download(self, path: Path, local: Path, *, max_bytes: int = _MAX_DOWNLOAD) -> None:
        """Copy a file out of the sandbox. `local` changes only once all of it has arrived."""
        partial = os.path.join(os.path.dirname(local), f".nsbox-{secrets.token_hex(8)}")
        try:
            with await async_offload(_create, partial) as file:
                async with aclosing(self._chunks(path)) as chunks:
                    async for chunk in chunks:
                        _check_size(path, file.tell() + len(chunk), max_bytes)
                        await async_offload(file.write, chunk)
            os.replace(partial, local)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(partial)

    async def stat(self, path: Path) -> Entry:
        return Entry.parse(await self._call("GET", _wire.query("/stat", path=path)))

    async def list(self, path: Path | None = None) -> Listing:
        reply = await self._call("GET", _wire.query("/list", path=path))
        return Listing([Entry.parse(entry) for entry in reply["entries"] or []], reply["truncated"])

    async def mkdir(self, path: Path) -> None:
        """Create a directory, with its parents."""
        await self._call("POST", "/mkdir", {"path": path})

    async def remove(self, path: Path, *, recursive: bool = False) -> None:
        await self._call("DELETE", _wire.query("", path=path, recursive=recursive))

    async def edit(self, path: Path, old: str, new: str, *, replace_all: bool = False) -> int:
        """Replace `old`, which must occur, and only once without `replace_all`. Return how often it did."""
        reply = await self._call("POST", "/edit", {"path": path, "old": old, "new": new, "replaceAll": replace_all})
        return int(reply["replacements"])

    async def search(
        self,
        pattern: str,
        path: Path | None = None,
        *,
        glob: str | None = None,
        ignore_case: bool = False,
        before: int = 0,
        after: int = 0,
        limit: int | None = None,
    ) -> Findings:
        """Find the lines that match an RE2 expression."""
        body: JSON = {"pattern": pattern, "path": path, "glob": glob, "ignoreCase": ignore_case}
        reply = await self._call("POST", "/search", body | {"before": before, "after": after, "limit": limit})
        return Findings([Match.parse(match) for match in reply["matches"] or []], reply["truncated"])

    def _chunks(self, path: Path) -> AsyncGenerator[bytes, None]:
        return self._transport.chunks(self._token, "GET", _wire.query(self._route, path=path))

    async def _put(self, path: Path, body: bytes | BinaryIO, append: bool, mode: int | None) -> None:
        target = _wire.query(self._route, path=path, append=append, mode=None if mode is None else f"{mode:o}")
        await self._transport.fetch(self._token, "PUT", target, body)

    async def _call(self, method: str, suffix: str, body: JSON | None = None) -> JSON:
        return await self._transport.call(self._token, method, self._route + suffix, body)


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise Error(f"{path} is larger than max_bytes, which is {limit}")


def _open_to_read(path: Path) -> BinaryIO:
    return open(path, "rb")


def _create(path: Path) -> BinaryIO:
    return open(path, "xb")
