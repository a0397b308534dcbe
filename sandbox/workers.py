"""A service's side of the sandbox: taking a worker, talking to it, and giving it back."""

import asyncio
import logging
import resource
import select
import socket
import subprocess
import threading
from contextlib import suppress

import msgspec

from sandbox.frames import HEADER, Kind, frame, receive
from sandbox.limits import Overrun
from sandbox.parent import start_helper

logger = logging.getLogger(__name__)


class WorkerEnded(Exception):
    """The worker passed a limit, crashed or was killed."""

    def __init__(self, overrun: Overrun) -> None:
        super().__init__(overrun.message)
        self.overrun = overrun


class HandlerError(Exception):
    """The code in the worker raised what it should not have. Its traceback has been logged."""


class Worker:
    """One process. It answers one message at a time, through the blocking methods or `call`."""

    def __init__(self, connection: socket.socket, lifeline: socket.socket) -> None:
        self._connection = connection
        self._lifeline = lifeline
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self.reusable = True
        """The worker is not busy with a message, has not failed, and has not kept much memory."""

    def send(self, message: bytes) -> None:
        self.reusable = False
        with suppress(OSError):  # `receive` tells why it has ended.
            self._connection.sendall(frame(Kind.DATA, message))

    def has_news(self, seconds: float = 0.0) -> bool:
        """Whether it has begun to answer, or has ended, within this time."""
        return bool(self._poll.poll(seconds * 1000))

    def receive(self) -> bytes:
        try:
            return self._unpack(*receive(self._connection))
        except OSError:
            raise _ended(self._lifeline.recv(4096)) from None

    async def call(self, message: bytes) -> bytes:
        """`send` and `receive`, on an event loop."""
        loop = asyncio.get_running_loop()
        self.reusable = False
        self._connection.setblocking(False)
        try:
            await loop.sock_sendall(self._connection, frame(Kind.DATA, message))
            kind, size = HEADER.unpack(await self._read(HEADER.size))
            return self._unpack(kind, await self._read(size))
        except OSError:
            self._lifeline.setblocking(False)
            raise _ended(await loop.sock_recv(self._lifeline, 4096)) from None

    def kill(self) -> None:
        """Any thread may call it. A `receive` that is under way then raises WorkerEnded."""
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Closing the lifeline makes the fork server kill the worker."""
        self._connection.close()
        self._lifeline.close()

    async def _read(self, size: int) -> bytes:
        loop, data = asyncio.get_running_loop(), bytearray()
        while len(data) < size:
            if not (more := await loop.sock_recv(self._connection, size - len(data))):
                raise ConnectionError
            data += more
        return bytes(data)

    def _unpack(self, kind: int, data: bytes) -> bytes:
        if kind == Kind.TRACEBACK:
            logger.error("A worker failed. Traceback (most recent call last): %s", data.decode())
            raise HandlerError
        self.reusable = kind == Kind.DATA
        return data


def _is_hung_up(connection: socket.socket) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLHUP)
    return bool(poll.poll(0))


def _ended(report: bytes) -> WorkerEnded:
    if not report:
        message = "The process that runs requests' templates and grammars was lost. Try again."
        return WorkerEnded(Overrun(message, status=503))
    return WorkerEnded(msgspec.json.decode(report, type=Overrun))


class Sandbox:
    """Workers that run the handler which `module.load(setup)` returns. Any thread may use it."""

    def __init__(self, module: str, setup: bytes, most_idle: int = 2) -> None:
        self._most_idle = most_idle
        self._module = module
        self._setup = setup
        self._lock = threading.RLock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._idle: list[Worker] = []
        self._unneeded = 0
        """The fewest that were idle since the last `trim`."""

    def start(self) -> None:
        """Begin to load now, rather than for the first request. It does not wait."""
        self.give_back(self.take())

    def take(self) -> Worker:
        """A worker for the caller alone. A new one takes messages before its process exists."""
        with self._lock:
            while self._idle:
                worker = self._idle.pop()
                self._unneeded = min(self._unneeded, len(self._idle))
                if not worker.has_news():
                    return worker
                worker.close()  # Something killed it while it was idle.
            connection, their_connection = socket.socketpair()
            lifeline, their_lifeline = socket.socketpair()
            with their_connection, their_lifeline, suppress(ConnectionError):
                descriptors = [their_connection.fileno(), their_lifeline.fileno()]
                socket.send_fds(self._control(), [b"w"], descriptors)
            return Worker(connection, lifeline)

    def give_back(self, worker: Worker, until_trimmed: bool = False) -> None:
        """Keep it for the next request, or kill it, which stops whatever it is still doing."""
        with self._lock:
            has_room = until_trimmed or len(self._idle) < self._most_idle
            if worker.reusable and self._server and has_room:
                self._idle.append(worker)
            else:
                worker.close()

    def trim(self) -> bool:
        """Kill the spare workers that were not needed since the last call. Returns if any stay."""
        with self._lock:
            for _ in range(min(self._unneeded, len(self._idle) - self._most_idle)):
                self._idle.pop(0).close()
            self._unneeded = len(self._idle)
            return len(self._idle) > self._most_idle

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()
            if self._server:
                self._server[1].close()  # The fork server then kills its workers, and ends.
                self._server = None

    def _control(self) -> socket.socket:
        if self._server and _is_hung_up(self._server[1]):
            status = self._server[0].wait()
            logger.warning("The sandbox's fork server ended with %d; starting another.", status)
            self.close()
        if self._server is None:
            allow_many_files()
            process, [control] = start_helper(["sandbox.forkserver", self._module], self._setup)
            self._server = process, control
        return self._server[1]


def allow_many_files() -> None:
    """Each worker and each client takes sockets, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses its own "unlimited".
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
