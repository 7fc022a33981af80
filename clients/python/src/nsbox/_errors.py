"""What the client raises."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._types import Result


class Error(Exception):
    """The base of this package's errors."""


class TransportError(Error, ConnectionError):
    """The server could not be started or reached, or its reply was cut. A request may have run."""


class APIError(Error):
    """The server refused a request. `code` is its name for why, such as "denied" or "not_found"."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(status, code, message)
        self.status, self.code, self.message = status, code, message

    def __str__(self) -> str:
        return f"{self.message} ({self.code})"


class RunError(Error):
    """A program failed, and `Result.check` was called."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"{self.result.reason}, with exit code {self.result.exit_code}: {self.result.stderr[-2000:].strip()}"
