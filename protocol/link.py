"""Typed messages over a WebSocket inside the cluster's TLS, with heartbeats in both directions."""

import asyncio
import math
import socket
from collections.abc import Callable
from typing import Any, Protocol, cast

import msgspec
from pydantic import SecretStr
from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException
from websockets.frames import CloseCode

from protocol.tls import address_of, cluster_tls, explain, tls_url
from protocol.wire import BEAT_SECONDS, MAX_MESSAGE_BYTES, Beat, Message

GIVE_UP_SECONDS = 30.0
"""After this long, a silent peer is taken for dead rather than frozen."""
LAST_WRITE_SECONDS = 1.0
CLOSED = "the connection closed"


class LinkError(Exception):
    """The link could not be opened, or has ended."""


class PortClosed(LinkError):
    """The peer's host answers, and nothing listens there."""


class PeerFrozen(LinkError):
    """The peer's host took the connection, but its process did not answer in time."""


class Socket(Protocol):
    async def send(self, data: bytes) -> None: ...

    async def receive(self) -> bytes: ...

    def abort(self) -> None: ...


class Dialled:
    """The socket of the end that has dialled."""

    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection

    @classmethod
    async def open(
        cls, url: str, secret: SecretStr | None, seconds: float, address: str | None = None
    ) -> "Dialled":
        """`url` is http or https. `address` picks one of the addresses of its host name."""
        tls, connected = cluster_tls(secret), None
        try:
            host, port = address_of(url)
            async with asyncio.timeout(seconds):
                connected = await _connect(address or host, port)
                connection = await connect(
                    "wss" + tls_url(url).removeprefix("https"),
                    sock=connected,
                    open_timeout=None,
                    max_size=MAX_MESSAGE_BYTES,
                    compression=None,
                    ping_interval=None,
                    proxy=None,
                    **tls.dialling,
                )
        except ConnectionRefusedError as error:
            raise PortClosed(explain(error)) from error
        except TimeoutError as error:
            raise (PeerFrozen if connected else LinkError)(f"no answer in {seconds:g} s") from error
        except (OSError, ValueError, WebSocketException) as error:
            raise LinkError(explain(error)) from error
        return cls(connection)

    async def send(self, data: bytes) -> None:
        try:
            await self._connection.send(data)
        except WebSocketException as error:
            raise LinkError(CLOSED) from error

    async def receive(self) -> bytes:
        try:
            return await self._connection.recv(decode=False)
        except WebSocketException as error:
            raise LinkError(CLOSED) from error

    def abort(self) -> None:
        self._connection.transport.abort()

    @property
    def server_shut_down(self) -> bool:
        """Whether the server closed the connection because it is ending."""
        return self._connection.close_code == CloseCode.SERVICE_RESTART


async def _connect(host: str, port: int) -> socket.socket:
    """Connect apart from the TLS handshake, to tell a frozen process from a host out of reach."""
    transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, host, port)
    try:
        return cast(socket.socket, transport.get_extra_info("socket").dup())
    finally:
        transport.abort()


class Accepted:
    """The socket of the end whose route was called."""

    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket
        self.server_shut_down = False

    async def send(self, data: bytes) -> None:
        try:
            await self._websocket.send_bytes(data)
        except (WebSocketDisconnect, RuntimeError) as error:
            raise LinkError(CLOSED) from error

    async def receive(self) -> bytes:
        event = await self._websocket.receive()
        if event["type"] == "websocket.disconnect":
            self.server_shut_down = event.get("code") == CloseCode.SERVICE_RESTART
            raise LinkError(CLOSED)
        return event.get("bytes") or b""

    def abort(self) -> None:
        """The server closes the connection when the route returns."""


class Link:
    """Either end of a link, between a node and a proxy or between two nodes."""

    def __init__(
        self, socket: Socket, incoming: object, timeout: float, max_unsent: float = math.inf
    ) -> None:
        self._socket = socket
        self._decoder: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(incoming)
        self._timeout = timeout
        self._max_unsent = max_unsent
        self._outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
        self._cut: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # Silence is counted in our own beats, so that a stall of this process blames no peer.
        self._silence = 0.0

    @property
    def silent(self) -> bool:
        return self._silence > self._timeout

    def send(self, message: Message) -> None:
        """Queue a message. Without `max_unsent`, GIVE_UP_SECONDS bounds what can pile up."""
        if self._outgoing.qsize() < self._max_unsent:
            self._outgoing.put_nowait(message)
        else:
            self._end(f"{self._max_unsent} messages are unsent")

    def close(self) -> None:
        """End `run` once the queued messages are written, or soon if the peer does not read."""
        if not self._cut.done():
            self._outgoing.put_nowait(None)
            asyncio.get_running_loop().call_later(LAST_WRITE_SECONDS, self._end, CLOSED)

    async def send_now(self, message: Message) -> None:
        """Send past the queue, as a greeting must be sent before `run`."""
        await self._socket.send(msgspec.msgpack.encode(message))

    async def greeting(self) -> Any:
        try:
            async with asyncio.timeout(self._timeout):
                return await self._receive()
        except TimeoutError:
            raise LinkError(f"no greeting within {self._timeout:g} s") from None

    def abort(self) -> None:
        self._socket.abort()

    async def run(
        self,
        received: Callable[[Any], None],
        fell_silent: Callable[[], None] = lambda: None,
        beat: Callable[[], Message] | None = Beat,
    ) -> str:
        """Serve the link until it ends, and say why it did. `received` may raise LinkError.

        With no `beat`, the caller sends the heartbeats and judges the peer's silence.
        """
        jobs = [self._read(received), self._write()]
        if beat:
            jobs.append(self._beat(fell_silent, beat))
        tasks = [*map(asyncio.create_task, jobs), self._cut]
        try:
            await asyncio.gather(*tasks)
        except LinkError as error:
            return str(error)
        finally:
            for task in tasks:
                task.cancel()
            self.abort()
        raise AssertionError("a link's tasks end only by raising")

    def _end(self, reason: str) -> None:
        if not self._cut.done():
            self._cut.set_exception(LinkError(reason))

    async def _receive(self) -> Any:
        while True:
            data = await self._socket.receive()
            self._silence = 0.0
            try:
                return self._decoder.decode(data)
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                # A message of an unknown kind is skipped, since a newer release may have added it.
                if not str(error).endswith("at `$.type`"):
                    raise LinkError(f"a malformed message: {error}") from error

    async def _read(self, received: Callable[[Any], None]) -> None:
        while True:
            message = await self._receive()
            if not isinstance(message, Beat):
                received(message)

    async def _write(self) -> None:
        while (message := await self._outgoing.get()) is not None:
            await self.send_now(message)
        raise LinkError(CLOSED)

    async def _beat(self, fell_silent: Callable[[], None], beat: Callable[[], Message]) -> None:
        while self._silence < max(GIVE_UP_SECONDS, 2 * self._timeout):
            await asyncio.sleep(BEAT_SECONDS)
            self.send(beat())
            was_silent = self.silent
            self._silence += BEAT_SECONDS
            if self.silent and not was_silent:
                fell_silent()
        raise LinkError(f"silent for {self._silence:g} s")
