"""A server that lives and dies with this process."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress

from ._errors import TransportError

_PATIENCE = 30


class PrivateServer:
    def __init__(self, flags: Sequence[str]) -> None:
        self._flags = list(flags)
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._owner = 0
        self._url = ""

    def url(self) -> str:
        """Start the server unless it runs, and wait until it is ready."""
        with self._lock:
            if self._process is None or (self._owner == os.getpid() and self._process.poll() is not None):
                self._stop()
                self._start()
            return self._url

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _start(self) -> None:
        program = os.environ.get("NSBOX_PROGRAM") or "nsbox"
        with tempfile.TemporaryFile() as errors:
            try:
                # Its stdin is the lifeline. In a session of its own, it outlasts a Ctrl-C that the caller handles.
                self._process = process = subprocess.Popen(
                    [program, "serve", "--private", "--trust-requests", *self._flags],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    start_new_session=True,
                )
            except OSError as error:
                raise TransportError(
                    f"cannot start {program}: {error.strerror}; install nsbox, or set NSBOX_PROGRAM or NSBOX_URL"
                ) from None
            self._owner = os.getpid()
            assert process.stdout
            try:
                self._url = json.loads(process.stdout.readline())["url"]
            except BaseException as error:
                self._stop()
                if not isinstance(error, ValueError):
                    raise
                errors.seek(0)
                raise TransportError(
                    f"the server did not start: {errors.read().decode(errors='replace').strip()}"
                ) from None

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        for pipe in (process.stdin, process.stdout):
            if pipe:
                pipe.close()
        if self._owner == os.getpid():
            process.terminate()  # a forked child may still hold the lifeline
            with suppress(subprocess.TimeoutExpired):
                process.wait(_PATIENCE)
            process.kill()
            process.wait()
