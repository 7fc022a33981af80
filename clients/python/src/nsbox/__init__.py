"""A client for the nsbox sandbox: `Client`, or `AsyncClient` for asyncio."""

from ._async.client import AsyncClient
from ._async.files import AsyncFiles
from ._async.sandbox import AsyncJob, AsyncSandbox
from ._errors import APIError, Error, RunError, TransportError
from ._sync.client import Client
from ._sync.files import Files
from ._sync.sandbox import Job, Sandbox
from ._types import (
    Cell,
    CellError,
    Change,
    Config,
    Denial,
    Entry,
    Findings,
    Limits,
    Listing,
    Match,
    Network,
    Output,
    Result,
    Runtime,
    Status,
    Usage,
    Volume,
)

__all__ = [
    "APIError",
    "AsyncClient",
    "AsyncFiles",
    "AsyncJob",
    "AsyncSandbox",
    "Cell",
    "CellError",
    "Change",
    "Client",
    "Config",
    "Denial",
    "Entry",
    "Error",
    "Files",
    "Findings",
    "Job",
    "Limits",
    "Listing",
    "Match",
    "Network",
    "Output",
    "Result",
    "RunError",
    "Runtime",
    "Sandbox",
    "Status",
    "TransportError",
    "Usage",
    "Volume",
]
