"""The socket between a node and the process of one of its ranks, with both of its ends.

A rank on another host has such a socket to that host's process, which relays its bytes.
"""

import asyncio
import itertools
import logging
import os
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Self

import msgspec

from engine.errors import StartupError
from engine.ranks.commands import Command, Result
from protocol.wire import BEAT_SECONDS

logger = logging.getLogger(__name__)

_HEADER = struct.Struct("<qI")
"""Before every message: the number of the call that it makes or answers, and its length."""
BEAT, IMPORTED, STARTED = -1, -2, -3
"""The numbers of messages that answer no call."""


class RankLost(Exception):
    """A rank has died or frozen. A node cannot go on without any one of its ranks."""


class RankProcess:
    """The node's end."""

    def __init__(
        self,
        index: int,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        process: subprocess.Popen[bytes] | None = None,
        host: int = 0,
    ) -> None:
        """A rank has its `process` here, or runs on another `host`."""
        self.index = index
        self.name = f"rank {index} on host {host}" if host else f"rank {index}"
        self.silence = 0.0
        """Seconds since the rank's last message, as the group counts them."""
        self.weight_bytes = 0
        """Known once it has started."""
        self._process, self._reader, self._writer = process, reader, writer
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Result]] = {}

    @classmethod
    async def spawn(cls, module: str, index: int, node_id: str) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(  # noqa: ASYNC220  `kill` must work without the event loop
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(index), node_id],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
            )
        return cls(index, *await asyncio.open_connection(sock=ours), process)

    def send(self, number: int, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(framed(number, message))

    async def expect(self, expected: int) -> None:
        number, result = await self._receive()
        assert number == expected
        if result.cause:
            raise StartupError(result.detail if self._process else f"{self.name}: {result.detail}")
        self.weight_bytes = result.count

    def call(self, command: Command) -> asyncio.Future[Result]:
        number = next(self._numbers)
        future = self._calls[number] = asyncio.get_running_loop().create_future()
        self.send(number, command)
        return future

    async def listen(self) -> None:
        while True:
            number, result = await self._receive()
            self.silence = 0.0
            future = self._calls.pop(number, None)
            if future is not None and not future.done():
                future.set_result(result)

    async def relay(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: str
    ) -> None:
        """Hand the pipe to the host at the other end of these streams. It ends with RankLost."""
        await asyncio.gather(
            _copy(reader, self._writer, f"{peer} has gone"),
            _copy(self._reader, writer, f"{self.name} died"),
        )

    def kill(self) -> None:
        if self._process is None:  # Its host ends when the connection does.
            self._writer.transport.abort()
        else:
            self._process.kill()
            self._process.wait()

    async def _receive(self) -> tuple[int, Result]:
        try:
            number, data = await read_frame(self._reader)
        except (asyncio.IncompleteReadError, OSError):
            raise RankLost(f"{self.name} died") from None
        return number, msgspec.msgpack.decode(data, type=Result)


class NodePipe:
    """The rank's end. Any thread may send."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._reader = self._socket.makefile("rb")
        self._lock = threading.Lock()

    def receive(self) -> tuple[int, bytes]:
        """Ends this process if the node has gone."""
        header = self._reader.read(_HEADER.size)
        if len(header) < _HEADER.size:
            os._exit(0)
        call, size = _HEADER.unpack(header)
        return call, self._reader.read(size)

    def send(self, call: int, result: Result | None = None) -> None:
        with self._lock:
            self._socket.sendall(framed(call, result or Result()))

    def answer(self, call: int, future: Future[Result] | Future[None]) -> None:
        try:
            self.send(call, future.result())
        except Exception:
            logger.exception("This rank failed.")
            os._exit(1)

    def beat(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            self.send(BEAT)


def framed(call: int, message: object) -> bytes:
    data = msgspec.msgpack.encode(message)
    return _HEADER.pack(call, len(data)) + data


async def read_frame(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    number, size = _HEADER.unpack(await reader.readexactly(_HEADER.size))
    return number, await reader.readexactly(size)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, at_end: str) -> None:
    """Heartbeats bound what can pile up for a frozen reader, so it never waits for one."""
    with suppress(OSError):
        while data := await reader.read(2**20):
            if not writer.is_closing():
                writer.write(data)
    raise RankLost(at_end)
