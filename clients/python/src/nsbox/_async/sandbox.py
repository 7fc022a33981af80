"""A long-lived sandbox, and its background commands."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from .. import _wire
from .._errors import APIError
from .._types import JSON, Cell, Change, Content, Output, Path, Result, Status, Stream
from .files import AsyncFiles
from .transport import AsyncTransport

if TYPE_CHECKING:
    from typing_extensions import Self

# Each wait is shorter than a proxy's patience with a silent connection.
_LONGEST_WAIT = 25.0


class AsyncJob:
    """Something that runs until it ends or is killed."""

    def __init__(self, transport: AsyncTransport, token: str, parent: str, id: str) -> None:
        self.id = id
        self._transport, self._token, self._route = transport, token, f"{parent}/{_wire.segment(id)}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    async def status(self) -> Status:
        return Status.parse(await self._call("GET", ""))

    async def wait(self, timeout: float | None = None) -> Status:
        """Wait for the end. If `timeout` seconds pass first, the status is still `running`."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while (left := deadline - time.monotonic()) > 0.001:
            status = Status.parse(await self._call("POST", "/wait", {"timeout": round(min(left, _LONGEST_WAIT), 3)}))
            if not status.running:
                return status
        return await self.status()

    async def kill(self, signal: str | int | None = None) -> Status:
        """End it, or only send a signal such as "SIGTERM"."""
        return Status.parse(await self._call("POST", "/kill", {"signal": f"{signal:d}" if isinstance(signal, int) else signal}))

    async def logs(self, stream: Stream = "stdout") -> bytes:
        """Return the output so far."""
        return await self._transport.fetch(self._token, "GET", _wire.query(f"{self._route}/logs", stream=stream))

    def follow(self, stream: Stream = "stdout") -> AsyncGenerator[bytes, None]:
        """Yield the output, from its start to its end."""
        target = _wire.query(f"{self._route}/logs", stream=stream, follow=True)
        return self._transport.chunks(self._token, "GET", target)

    async def _call(self, method: str, suffix: str, body: JSON | None = None) -> JSON:
        return await self._transport.call(self._token, method, self._route + suffix, body)


class AsyncSandbox(AsyncJob):
    """A sandbox whose files and processes last between calls. Leaving its `with` block removes it."""

    def __init__(self, transport: AsyncTransport, token: str, status: JSON) -> None:
        super().__init__(transport, token, "/v1/sandboxes", status["id"])
        self.name: str = status.get("name", "")
        self.token: str | None = status.get("token")
        """Works for this sandbox alone. Only `start` learns it."""
        self.files = AsyncFiles(transport, token, f"{self._route}/files")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.remove()

    async def remove(self) -> None:
        """End the sandbox and delete its record, unless it is gone already."""
        try:
            await self._call("DELETE", "")
        except APIError as error:
            if error.code != "not_found":
                raise

    async def exec(
        self,
        command: _wire.Command | None = None,
        *,
        code: str | None = None,
        language: str = "python",
        args: Sequence[str] | None = None,
        stdin: Content | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        timeout: float | None = None,
        files: Mapping[str, Content] | None = None,
        collect: Sequence[Path] | None = None,
        on_output: Callable[[Output], object] | None = None,
    ) -> Result:
        """Run a program here, as the client's `run` does. A timeout ends the program and spares the sandbox."""
        body = _wire.program(command, code, language, env, cwd, timeout, files)
        body |= {"args": args, "stdin": stdin, "collect": collect}
        return await self._transport.run(self._token, f"{self._route}/exec", body, on_output)

    async def spawn(
        self,
        command: _wire.Command,
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        timeout: float | None = None,
    ) -> AsyncJob:
        """Start a command in the background."""
        body = _wire.program(command, None, "", env, cwd, timeout, None) | {"background": True}
        return self._job(await self._call("POST", "/exec", body))

    async def jobs(self) -> list[AsyncJob]:
        return [self._job(status) for status in (await self._call("GET", "/commands"))["commands"]]

    async def python(self, code: str, *, timeout: float | None = None) -> Cell:
        """Run a cell of Python. Its variables last until the next."""
        return Cell.parse(await self._call("POST", "/python", {"code": code, "timeout": timeout}))

    async def reset_python(self) -> None:
        await self._call("DELETE", "/python")

    async def diff(self) -> list[Change]:
        """List what a sandbox with an overlay has changed."""
        return [Change.parse(change) for change in (await self._call("GET", "/diff"))["changes"] or []]

    async def patch(self) -> bytes:
        return await self._transport.fetch(self._token, "GET", f"{self._route}/patch")

    async def commit(self, *, git: bool = False, force: bool = False) -> list[Change]:
        """Apply the changes to the host, and return them. Those that were left out have `held` set."""
        reply = await self._call("POST", "/commit", {"git": git, "force": force})
        return [Change.parse(change) for part in ("applied", "held") for change in reply.get(part) or []]

    async def snapshot(self, name: str) -> None:
        """Keep the sandbox's files under a name, for the config key "from"."""
        await self._call("POST", "/snapshot", {"name": name})

    def _job(self, status: JSON) -> AsyncJob:
        return AsyncJob(self._transport, self._token, f"{self._route}/commands", status["id"])
