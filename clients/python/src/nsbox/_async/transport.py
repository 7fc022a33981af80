"""HTTP/1.1 on kept connections."""

from __future__ import annotations

import json
import os
import random
import ssl
from collections import deque
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import BinaryIO

from .. import _wire
from .._errors import APIError, TransportError
from .._io import AsyncConnection, async_offload, async_sleep
from .._private import PrivateServer
from .._types import JSON, Output, Result

_CHUNK = 256 << 10
_MAX_IDLE = 64
_MAX_PAUSE = 10.0


class AsyncTransport:
    def __init__(self, url: str | None, flags: Sequence[str], tls: ssl.SSLContext | None, retries: int) -> None:
        self._address = _wire.Address.parse(url, tls) if url else None
        self._private = None if url else PrivateServer(flags)
        self._retries = retries
        self._idle: deque[AsyncConnection] = deque()
        self._pid = os.getpid()
        self._closed = False

    async def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop().close()
        if self._private:
            await async_offload(self._private.close)

    async def call(self, token: str, method: str, target: str, body: Mapping[str, object] | None = None) -> JSON:
        data = await self.fetch(token, method, target, _wire.encode(body) if body else b"")
        reply: JSON = json.loads(data) if data else {}
        return reply

    async def fetch(self, token: str, method: str, target: str, body: bytes | BinaryIO = b"") -> bytes:
        return b"".join([chunk async for chunk in self.chunks(token, method, target, body)])

    async def run(self, token: str, target: str, body: JSON, on_output: Callable[[Output], object] | None) -> Result:
        if on_output is None:
            return Result.parse(await self.call(token, "POST", target, body))
        result, rest = None, bytearray()
        async with aclosing(self.chunks(token, "POST", target, _wire.encode(body | {"stream": True}))) as chunks:
            async for chunk in chunks:
                rest += chunk
                if b"\n" not in chunk:
                    continue
                *lines, rest = rest.split(b"\n")
                for event in map(json.loads, lines):
                    if event["type"] == "result":
                        result = Result.parse(event["result"])
                    elif event["type"] == "error":
                        raise APIError(500, event["error"]["code"], event["error"]["message"])
                    elif event["type"] in ("stdout", "stderr"):
                        on_output(Output.parse(event))
        if result is None:
            raise TransportError("the stream ended without a result")
        return result

    async def chunks(
        self, token: str, method: str, target: str, body: bytes | BinaryIO = b""
    ) -> AsyncGenerator[bytes, None]:
        """Yield a reply's body. Only a request that the server says it did not run is sent again."""
        for retries_left in range(self._retries, -1, -1):
            connection, address = await self._connect()
            kept = False
            try:
                with suppress(ConnectionError):  # a refusal can come before the whole body is sent
                    await _send(connection, address, token, method, target, body)
                status, headers = await _read_head(connection)
                failure = bytearray()
                async with aclosing(_read_body(connection, status, headers)) as chunks:
                    async for chunk in chunks:
                        if status < 300:
                            yield chunk
                        else:
                            failure += chunk
                kept = status < 500 and headers.get("connection") != "close" and len(self._idle) < _MAX_IDLE
            except (OSError, EOFError, ValueError, IndexError) as error:
                raise TransportError(f"lost the server at {address.url}: {error}") from error
            finally:
                if kept and not self._closed:
                    self._idle.append(connection)
                else:
                    connection.close()  # which ends the request's program
            if status < 300:
                return
            refusal = _wire.error(status, bytes(failure))
            if refusal.code not in ("busy", "draining") or not retries_left:
                raise refusal
            pause = headers.get("retry-after", "")
            await async_sleep(min(float(pause) if pause.isdigit() else 1, _MAX_PAUSE) * random.uniform(1, 1.5))

    async def _connect(self) -> tuple[AsyncConnection, _wire.Address]:
        if self._closed:
            raise TransportError("the client is closed")
        if self._pid != os.getpid():  # a forked child must not share its parent's connections
            self._idle, self._pid = deque(), os.getpid()
        with suppress(IndexError):
            while self._address:
                connection = self._idle.pop()
                if connection.reusable():
                    return connection, self._address
                connection.close()
        if self._private:
            self._address = _wire.Address.parse(await async_offload(self._private.url), None)
        address = self._address
        assert address
        try:
            return await AsyncConnection.open(address), address
        except OSError as error:
            raise TransportError(f"cannot reach the server at {address.url}: {error}") from error


async def _send(
    connection: AsyncConnection, address: _wire.Address, token: str, method: str, target: str, body: bytes | BinaryIO
) -> None:
    if isinstance(body, bytes):
        await connection.write(_wire.head(address, token, method, target, len(body)) + body)
        return
    left = body.seek(0, os.SEEK_END)
    body.seek(0)
    await connection.write(_wire.head(address, token, method, target, left))
    while left:
        chunk = await async_offload(body.read, min(left, _CHUNK))
        if not chunk:
            raise EOFError("the file shrank while it was sent")
        await connection.write(chunk)
        left -= len(chunk)


async def _read_line(connection: AsyncConnection) -> str:
    line = await connection.readline()
    if not line.endswith(b"\n"):
        raise EOFError("the reply was cut")
    return line.decode("latin-1").strip()


async def _read_headers(connection: AsyncConnection) -> dict[str, str]:
    headers = {}
    while line := await _read_line(connection):
        name, _, value = line.lower().partition(":")
        headers[name] = value.strip()
    return headers


async def _read_head(connection: AsyncConnection) -> tuple[int, dict[str, str]]:
    while True:
        status = int((await _read_line(connection)).split()[1])
        headers = await _read_headers(connection)
        if status >= 200:
            return status, headers


async def _read_body(connection: AsyncConnection, status: int, headers: dict[str, str]) -> AsyncGenerator[bytes, None]:
    chunked = "chunked" in headers.get("transfer-encoding", "")
    if not chunked and "content-length" not in headers and status != 204:
        while chunk := await connection.read(_CHUNK):
            yield chunk
        return
    while True:
        left = size = (
            int((await _read_line(connection)).partition(";")[0], 16)
            if chunked
            else int(headers.get("content-length", 0))
        )
        while left > 0:
            chunk = await connection.read(min(left, _CHUNK))
            if not chunk:
                raise EOFError("the reply was cut")
            left -= len(chunk)
            yield chunk
        if chunked:
            await _read_headers(connection)  # the empty line after a chunk, or the trailer after the last
        if not chunked or size == 0:
            return
