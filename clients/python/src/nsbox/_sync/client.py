# Generated from _async by tools/make_sync.py. Do not edit.
"""One server: its one-shot runs, and its long-lived sandboxes."""

from __future__ import annotations

import os
import ssl
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from .. import _wire
from .._types import JSON, Config, Content, Output, Path, Result
from .sandbox import Sandbox
from .transport import Transport

if TYPE_CHECKING:
    from typing_extensions import Self


class Client:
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
        self._transport = Transport(url, flags, tls, max(retries, 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def run(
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
        return self._transport.run(self._token, "/v1/run", body, on_output)

    def start(self, config: Config | None = None) -> Sandbox:
        """Start a long-lived sandbox. Without a `startCmd` it idles until it is removed or expires."""
        return self._sandbox(self.request("POST", "/v1/sandboxes", config))

    def fetch(self, id: str) -> Sandbox:
        """Return the sandbox that has this id."""
        return self._sandbox(self.request("GET", f"/v1/sandboxes/{_wire.segment(id)}"))

    def query(self, name: str | None = None) -> list[Sandbox]:
        """Return the sandboxes that have this name, or all."""
        reply = self.request("GET", _wire.query("/v1/sandboxes", name=name))
        return [self._sandbox(status) for status in reply["sandboxes"]]

    def request(self, method: str, route: str, body: Mapping[str, object] | None = None) -> JSON:
        """Call any route that takes and returns JSON."""
        if not (method.isalpha() and route.startswith("/") and route.isascii() and route.isprintable()) or " " in route:
            raise ValueError(f"bad request {method!r} {route!r}; quote the route as in a URL")
        return self._transport.call(self._token, method, route, body)

    def _sandbox(self, status: JSON) -> Sandbox:
        return Sandbox(self._transport, self._token, status)
