"""The keeper: a daemon in the sandbox that owns the interpreter, its output and its clocks.

A session runs main() as an ordinary command, with its request and reply pipes at
descriptors 3 and 4. That hands the pipes to the keeper, starting one if need be, and
exits. So the interpreter belongs to the sandbox, and outlasts any session.
"""

from __future__ import annotations

import array
import binascii
import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

ADDRESS = "\0nsbox-python-1"  # the number is the protocol's version
SESSION_PIPES = (3, 4)
GRACE = 3.0  # seconds from the first interrupt to the kill
NUDGE = 0.5  # seconds between interrupts
CPU_POLL = 0.05
CHUNK = 1 << 20
F_SETSIG = 10


def read_available(fd: int) -> bytes:
    try:
        return os.read(fd, CHUNK)
    except BlockingIOError:
        return b""


def write_all(fd: int, data: bytes) -> None:
    """Writes to a reader that may have gone, which the caller learns in other ways."""
    view = memoryview(data)
    with contextlib.suppress(BrokenPipeError):
        while view:
            view = view[os.write(fd, view) :]


def oom_kills() -> int:
    for name in ("memory.events", "memory/memory.oom_control"):
        with contextlib.suppress(OSError), open("/sys/fs/cgroup/" + name) as counters:
            return sum(int(line.split()[1]) for line in counters if line.startswith("oom_kill "))
    return 0


class Interpreter:
    """The process that runs cells, as the keeper sees it."""

    def __init__(self, source: str, outputs: list[int]) -> None:
        requests, self.requests = os.pipe()
        self.replies, replies = os.pipe()
        lifeline, self.lifeline = os.pipe()
        self.name = os.urandom(8).hex()
        self.count = 0
        self.oom_kills = oom_kills()
        self.pid = os.fork()
        if self.pid == 0:
            self.become(source, outputs, requests, replies, lifeline)
        with contextlib.suppress(OSError):  # both sides do it, so that neither waits
            os.setpgid(self.pid, self.pid)
        for fd in (requests, replies, lifeline):
            os.close(fd)
        os.set_blocking(self.replies, False)
        os.set_blocking(self.requests, False)

    @staticmethod
    def become(source: str, outputs: list[int], requests: int, replies: int, lifeline: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            # The kernel kills this group when the keeper's end closes, whatever a cell is doing.
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(lifeline, F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
            os.dup2(outputs[0], 1)
            os.dup2(outputs[1], 2)
            for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, requests, replies, lifeline}:
                with contextlib.suppress(OSError):
                    os.close(fd)
            scope: dict[str, Any] = {"__name__": "nsbox_cells"}
            exec(compile(source, "<nsbox>", "exec"), scope)  # noqa: S102
            scope["serve"](requests, replies)
        finally:
            os._exit(1)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def cpu_seconds(self) -> float:
        with open(f"/proc/{self.pid}/stat", "rb") as stat:
            ticks = stat.read().rpartition(b")")[2].split()[11:15]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def death(self) -> dict[str, str] | None:
        """Reaps the process if it has ended, and says why it did."""
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        if pid == 0:
            return None
        self.signal(signal.SIGKILL)
        for fd in (self.requests, self.replies, self.lifeline):
            os.close(fd)
        if not os.WIFSIGNALED(status):
            return {"reason": "crashed", "message": f"the interpreter exited with status {os.WEXITSTATUS(status)}"}
        if os.WTERMSIG(status) == signal.SIGKILL and oom_kills() > self.oom_kills:
            return {"reason": "oom", "message": "the interpreter ran out of memory"}
        return {"reason": "crashed", "message": f"the interpreter died: {signal.strsignal(os.WTERMSIG(status))}"}


class Cell:
    """A request in progress, and its clocks."""

    def __init__(self, line: bytes, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        limits, _, code = line.partition(b" ")
        wall, cpu, self.max_output = json.loads(limits)
        interpreter.count += 1
        self.unsent = memoryview(b"%d %d %s" % (interpreter.count, self.max_output, code))
        self.reply = bytearray()
        self.deadline = time.monotonic() + wall if wall else float("inf")
        self.cpu_deadline = interpreter.cpu_seconds() + cpu if cpu else 0.0
        self.reason = ""
        self.kill_at = 0.0

    def send(self) -> None:
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            self.unsent = self.unsent[os.write(self.interpreter.requests, self.unsent) :]

    def interrupt(self, reason: str) -> None:
        if not self.kill_at:
            self.reason, self.deadline = reason, time.monotonic()
            self.kill_at = self.deadline + GRACE

    def check_clocks(self) -> float:
        """Acts on any limit that is reached, and returns the seconds until the next look."""
        if self.cpu_deadline and self.interpreter.cpu_seconds() >= self.cpu_deadline:
            self.interrupt("cpu_time")
        if time.monotonic() >= self.deadline:
            self.interrupt("timeout")
            self.interpreter.signal(signal.SIGKILL if time.monotonic() >= self.kill_at else signal.SIGINT)
            self.deadline = time.monotonic() + NUDGE
        return max(0.0, min(self.deadline - time.monotonic(), CPU_POLL if self.cpu_deadline else 3600))


class Keeper:
    def __init__(self, listener: socket.socket, source: str) -> None:
        self.listener, self.source = listener, source
        self.interpreter: Interpreter | None = None
        self.cell: Cell | None = None
        self.session: list[int] = []
        self.request = bytearray()
        pipes = [os.pipe(), os.pipe()]
        self.output_ends = [end for _, end in pipes]
        self.outputs = {fd: bytearray() for fd, _ in pipes}
        self.max_output, self.truncated = CHUNK, False
        self.child_ended, wakeup = os.pipe()
        for fd in (*self.outputs, self.child_ended, wakeup):
            os.set_blocking(fd, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup)

    def step(self) -> None:
        cell = self.cell
        # They run in this order, so output comes before the reply that it belongs to.
        handlers: dict[int, Callable[[int], None]] = dict.fromkeys(self.outputs, self.on_output)
        if cell:
            handlers[cell.interpreter.replies] = self.on_reply
        handlers[self.child_ended] = self.on_child_ended
        if self.session:
            handlers[self.session[0]] = self.on_request
        if not (cell and cell.kill_at):
            handlers[self.listener.fileno()] = self.on_session
        writers = [cell.interpreter.requests] if cell and cell.unsent else []
        readable, writable, _ = select.select(handlers, writers, [], cell.check_clocks() if cell else None)
        if cell and writable:
            cell.send()
        for fd, handler in handlers.items():
            if fd in readable:
                handler(fd)

    def on_output(self, fd: int) -> None:
        data = read_available(fd)
        room = max(0, self.max_output - sum(map(len, self.outputs.values())))
        self.outputs[fd] += data[:room]
        self.truncated |= len(data) > room

    def on_reply(self, fd: int) -> None:
        assert self.cell
        self.cell.reply += read_available(fd)
        if self.cell.reply.endswith(b"\n"):
            self.finish(self.cell, {}, self.cell.reply)

    def on_child_ended(self, fd: int) -> None:
        read_available(fd)
        death = self.interpreter and self.interpreter.death()
        if death:
            self.interpreter = None
            if self.cell:
                self.finish(self.cell, {"death": death}, b"{}\n")

    def on_request(self, fd: int) -> None:
        data = read_available(fd)
        self.request += data
        if not data:
            self.drop_session()
        elif data.endswith(b"\n"):
            self.on_child_ended(self.child_ended)
            self.interpreter = self.interpreter or Interpreter(self.source, self.output_ends)
            self.cell = Cell(bytes(self.request), self.interpreter)
            self.max_output = self.cell.max_output
            self.request.clear()
            self.cell.send()

    def on_session(self, _: int) -> None:
        if self.cell:
            self.cell.interrupt("")
            return
        connection = self.listener.accept()[0]
        with connection, contextlib.suppress(OSError):
            connection.settimeout(GRACE)
            for _, _, data in connection.recvmsg(1, socket.CMSG_SPACE(8))[1]:
                self.drop_session()
                self.session = list(array.array("i", data))
                connection.send(b"1")

    def drop_session(self) -> None:
        while self.session:
            os.close(self.session.pop())
        self.request.clear()
        if self.cell:
            self.cell.interrupt("")

    def finish(self, cell: Cell, header: dict[str, Any], outcome: bytes | bytearray) -> None:
        """Sends two lines: what the keeper saw, and what the interpreter said."""
        self.cell = None
        for name, (fd, output) in zip(("stdout", "stderr"), self.outputs.items()):
            self.on_output(fd)
            header[name] = binascii.b2a_base64(output, newline=False).decode()
            output.clear()
        interpreter = cell.interpreter
        header.update(state=interpreter.name, count=interpreter.count, limit=cell.reason, truncated=self.truncated)
        self.truncated = False
        if self.session:
            write_all(self.session[1], json.dumps(header).encode() + b"\n" + outcome)


def start_keeper(source: str) -> None:
    """Returns once a keeper listens, or has failed to."""
    ready, notify = os.pipe()
    if os.fork():
        os.close(notify)
        os.read(ready, 1)
        return
    try:
        os.setsid()
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(ADDRESS)
        listener.listen()
        null = os.open(os.devnull, os.O_RDWR)
        for fd in range(3):
            os.dup2(null, fd)
        for fd in (null, ready, notify, *SESSION_PIPES):
            os.close(fd)
        keeper = Keeper(listener, source)
        while True:
            keeper.step()
    finally:
        os._exit(1)


def connect() -> socket.socket | None:
    keeper = socket.socket(socket.AF_UNIX)
    keeper.settimeout(2 * GRACE)
    return None if keeper.connect_ex(ADDRESS) else keeper


def attach() -> bool:
    keeper = connect()
    if keeper:
        with keeper, contextlib.suppress(OSError):
            keeper.sendmsg([b"1"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", SESSION_PIPES))])
            return bool(keeper.recv(1))
    return False


def stop() -> None:
    """Kills the keeper, and so the interpreter, and waits until its address is free."""
    keeper = connect()
    if keeper:
        with keeper, contextlib.suppress(OSError):
            pid = struct.unpack("3i", keeper.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
            os.kill(pid, signal.SIGKILL)
            keeper.recv(1)


def main(action: str, source: str) -> None:
    if action == "stop":
        stop()
    elif not attach():
        stop()
        start_keeper(source)
        if not attach():
            sys.exit("the keeper did not start")
