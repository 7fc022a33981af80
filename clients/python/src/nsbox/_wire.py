"""Requests as bytes, with no I/O."""

from __future__ import annotations

import json
import os
import ssl
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import quote, urlencode, urlsplit

from ._errors import APIError
from ._types import JSON, Content, Path

Command = str | Sequence[Path]


@dataclass(frozen=True)
class Address:
    """A Unix socket's `path`, or else a host and a port."""

    url: str
    path: str = ""
    host: str = ""
    port: int = 0
    tls: ssl.SSLContext | None = None
    authority: str = "localhost"
    prefix: str = ""

    @classmethod
    def parse(cls, url: str, tls: ssl.SSLContext | None) -> Address:
        if url.startswith("unix:"):
            return cls(url, path=url.removeprefix("unix:").removeprefix("//"))
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise ValueError("a server's URL is unix:PATH, http://HOST:PORT or https://HOST:PORT, with no credentials")
        secure = parts.scheme == "https"
        return cls(
            url,
            host=parts.hostname,
            port=parts.port or (443 if secure else 80),
            tls=(tls or ssl.create_default_context()) if secure else None,
            authority=parts.netloc,
            prefix=quote(parts.path.rstrip("/"), safe="/%"),
        )


def clean_token(token: str | None) -> str:
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError("a token is one line of ASCII")
    return token


def head(address: Address, token: str, method: str, target: str, length: int) -> bytes:
    authorization = f"Authorization: Bearer {token}\r\n" if token else ""
    return (
        f"{method} {address.prefix}{target} HTTP/1.1\r\n"
        f"Host: {address.authority}\r\n{authorization}Content-Length: {length}\r\n\r\n"
    ).encode()


def segment(text: str) -> str:
    """Quote one part of a route."""
    if not text.strip("."):
        raise ValueError(f"{text!r} is not an id")
    return quote(text, safe="")


def query(route: str, **parameters: Path | int | None) -> str:
    """Add those parameters that are neither None nor False."""
    given = {
        name: "true" if value is True else value if isinstance(value, int) else os.fsencode(value)
        for name, value in parameters.items()
        if value is not None and value is not False
    }
    return f"{route}?{urlencode(given)}" if given else route


def _plain(value: object) -> object:
    if isinstance(value, bytes | bytearray | memoryview):
        return {"base64": b64encode(value).decode()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"cannot send a {type(value).__name__}")


_encoder = json.JSONEncoder(default=_plain, separators=(",", ":"), ensure_ascii=False, allow_nan=False)


def encode(body: Mapping[str, object]) -> bytes:
    """Encode a body without its fields that are None."""
    return _encoder.encode({name: value for name, value in body.items() if value is not None}).encode()


def program(
    command: Command | None,
    code: str | None,
    language: str,
    env: Mapping[str, str] | None,
    cwd: Path | None,
    timeout: float | None,
    files: Mapping[str, Content] | None,
) -> JSON:
    """Return the fields that every way to run a program has."""
    if (command is None) == (code is None):
        raise TypeError("give either a command or code")
    for path, content in (files or {}).items():
        if isinstance(content, os.PathLike):
            raise TypeError(f"files[{path!r}] is a path; give the content, as from read_bytes()")
    body: JSON = {"env": env, "cwd": cwd, "timeout": timeout, "files": files}
    if command is None:
        return body | {"language": language, "code": code}
    return body | {"command": ["sh", "-c", command] if isinstance(command, str) else list(command)}


def error(status: int, body: bytes) -> APIError:
    try:
        fields = json.loads(body)["error"]
        return APIError(status, fields["code"], fields["message"])
    except (ValueError, KeyError, TypeError):  # as from a proxy
        return APIError(status, "http", f"HTTP {status}: {body[:200].decode(errors='replace').strip()}")
