"""All that differs between the sync client and the asyncio one."""

from __future__ import annotations

import asyncio
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar

from ._wire import Address

_P = ParamSpec("_P")
_T = TypeVar("_T")
_CONNECT_TIMEOUT = 30
_MAX_LINE = 64 << 10

sleep = time.sleep
async_sleep = asyncio.sleep


def offload(work: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    return work(*args, **kwargs)


async def async_offload(work: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    return await asyncio.to_thread(work, *args, **kwargs)


def _readable(fd: int) -> bool:
    if not hasattr(select, "poll"):  # Windows
        return bool(select.select([fd], [], [], 0)[0])
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(0))


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        self._socket, self._reader = sock, sock.makefile("rb")

    @classmethod
    def open(cls, address: Address) -> Connection:
        if address.path:
            sock = socket.socket(socket.AF_UNIX)
            try:
                sock.connect(address.path)
            except BaseException:
                sock.close()
                raise
            return cls(sock)
        sock = socket.create_connection((address.host, address.port), _CONNECT_TIMEOUT)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if address.tls:
            sock = address.tls.wrap_socket(sock, server_hostname=address.host)
        sock.settimeout(None)
        return cls(sock)

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def readline(self) -> bytes:
        return self._reader.readline(_MAX_LINE)

    def read(self, size: int) -> bytes:
        return self._reader.read1(size)

    def reusable(self) -> bool:
        return not _readable(self._socket.fileno())

    def close(self) -> None:
        self._reader.close()
        self._socket.close()


class AsyncConnection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer, self._loop = reader, writer, asyncio.get_running_loop()
        self._socket = writer.get_extra_info("socket")

    @classmethod
    async def open(cls, address: Address) -> AsyncConnection:
        if address.path:
            return cls(*await asyncio.open_unix_connection(address.path))
        try:
            opening = asyncio.open_connection(address.host, address.port, ssl=address.tls)
            connection = cls(*await asyncio.wait_for(opening, _CONNECT_TIMEOUT))
        except asyncio.TimeoutError:  # no OSError before Python 3.11
            raise TimeoutError("timed out") from None
        connection._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return connection

    async def write(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    async def readline(self) -> bytes:
        return await self._reader.readline()

    async def read(self, size: int) -> bytes:
        return await self._reader.read(size)

    def reusable(self) -> bool:
        if self._loop is not asyncio.get_running_loop() or self._writer.is_closing():
            return False
        return not _readable(self._socket.fileno())

    def close(self) -> None:
        with suppress(RuntimeError):  # its loop has ended
            self._writer.transport.abort()
