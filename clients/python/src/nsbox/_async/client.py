"""One server: its one-shot runs, and its long-lived sandboxes."""

from __future__ import annotations

import os
import ssl
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from .. import _wire
from .._types import JSON, Config, Content, Output, Path, Result
from .sandbox import AsyncSandbox
from .transport import AsyncTransport

if TYPE_CHECKING:
    from typing_extensions import Self


class AsyncClient:
    """A connection to the server at `url`, or at $NSBOX_URL. Calls may overlap.

    With neither, the first call starts a private server with `flags`, those of `nsbox serve`. It ends, with its
    sandboxes, on `close` or with this process. A request that a busy server did not run is sent `retries` more times.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        flags: Sequence[str] = (),
        tls: ssl.SSLContext | None = None,
        retries: int = 3,
    ) -> None:
        url = url or os.environ.get("NSBOX_URL")
        if url and flags:
            raise ValueError("flags are for a private server, but a URL was given, or NSBOX_URL is set")
        self._token = _wire.clean_token(token or os.environ.get("NSBOX_TOKEN")) if url else ""
        self._transport = AsyncTransport(url, flags, tls, max(retries, 0))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._transport.close()

    async def run(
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
        config: Config | None = None,
        on_output: Callable[[Output], object] | None = None,
    ) -> Result:
        """Run a command, or `code`, in a fresh sandbox. A command that is one string goes to `sh -c`.

        `files` are written first, and those in `collect` are read afterwards. With `on_output`, output goes to that
        function as it comes, and not into the result. A program that fails is a result, not an exception.
        """
        body = _wire.program(command, code, language, env, cwd, timeout, files)
        body |= {"args": args, "stdin": stdin, "collect": collect, "config": config}
        return await self._transport.run(self._token, "/v1/run", body, on_output)

    async def start(self, config: Config | None = None) -> AsyncSandbox:
        """Start a long-lived sandbox. Without a `startCmd` it idles until it is removed or expires."""
        return self._sandbox(await self.request("POST", "/v1/sandboxes", config))

    async def fetch(self, id: str) -> AsyncSandbox:
        """Return the sandbox that has this id."""
        return self._sandbox(await self.request("GET", f"/v1/sandboxes/{_wire.segment(id)}"))

    async def query(self, name: str | None = None) -> list[AsyncSandbox]:
        """Return the sandboxes that have this name, or all."""
        reply = await self.request("GET", _wire.query("/v1/sandboxes", name=name))
        return [self._sandbox(status) for status in reply["sandboxes"]]

    async def request(self, method: str, route: str, body: Mapping[str, object] | None = None) -> JSON:
        """Call any route that takes and returns JSON."""
        if not (method.isalpha() and route.startswith("/") and route.isascii() and route.isprintable()) or " " in route:
            raise ValueError(f"bad request {method!r} {route!r}; quote the route as in a URL")
        return await self._transport.call(self._token, method, route, body)

    def _sandbox(self, status: JSON) -> AsyncSandbox:
        return AsyncSandbox(self._transport, self._token, status)
