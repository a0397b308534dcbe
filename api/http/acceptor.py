"""Takes a service's connections. One port serves plain HTTP, clients' HTTPS and the cluster's TLS.

The first bytes are only peeked at, to choose among the three. They prove nothing: a handshake does.
"""

import asyncio
import logging
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial

from api.http.idle import IdleConnections
from protocol.tls import NAME_SUFFIX, ClusterTls

logger = logging.getLogger(__name__)

_BACKLOG = 8192
_ACCEPTS_PER_TURN = 64
_RETRY_SECONDS = 1.0
_TLS_HANDSHAKE = b"\x16"
_RECORD_HEADER_BYTES = 5
_MAX_RECORD_BYTES = _RECORD_HEADER_BYTES + 2**14


class Acceptor:
    """`serve(is_member)` makes a connection's protocol, which gets no data before the handshake."""

    def __init__(
        self,
        listener: socket.socket,
        serve: Callable[[bool], asyncio.Protocol],
        cluster: ClusterTls,
        https: ssl.SSLContext | None,
        idle: IdleConnections,
        on_wrong_secret: Callable[[], object],
    ) -> None:
        self._listener = listener
        self._serve = serve
        self._cluster = cluster
        self._https = https
        self._idle = idle
        self._on_wrong_secret = on_wrong_secret
        self._opening: set[asyncio.Task[None]] = set()
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        listener.setblocking(False)
        listener.listen(_BACKLOG)

    def start(self) -> None:
        if self._is_open:
            asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    def close(self) -> None:
        """Close the port, and the connections that have not been handed to `serve` yet."""
        if self._is_open:
            asyncio.get_running_loop().remove_reader(self._listener.fileno())
            self._listener.close()
        for task in self._opening:
            task.cancel()

    @property
    def _is_open(self) -> bool:
        return self._listener.fileno() >= 0

    def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                connection, address = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # such as too many open files, which a retry at once meets too
                warn_rarely(f"Cannot take new connections: {error.strerror}.")
                loop.remove_reader(self._listener.fileno())
                loop.call_later(_RETRY_SECONDS, self.start)
                return
            connection.setblocking(False)
            task = loop.create_task(self._open(connection, address[0]))
            self._opening.add(task)
            self._idle.add(task.cancel)
            task.add_done_callback(self._opened)

    def _opened(self, task: asyncio.Task[None]) -> None:
        self._opening.discard(task)
        self._idle.discard(task.cancel)

    async def _open(self, connection: socket.socket, host: str) -> None:
        with suppress(OSError):  # The peer has left, or failed the handshake.
            try:
                hello = await _client_hello(connection)
            except BaseException:
                connection.close()
                raise
            is_member = NAME_SUFFIX.encode() in hello
            if is_member and not any(name.encode() in hello for name in self._cluster.accepted):
                self._on_wrong_secret()
                warn_rarely(
                    f"Refused {host}: its cluster secret is not one that this service holds "
                    "(KVRELAY_CLUSTER_SECRET or --cluster-secret-file)."
                )
            context = self._cluster.server if is_member else self._https if hello else None
            await asyncio.get_running_loop().connect_accepted_socket(
                partial(self._serve, is_member), connection, ssl=context
            )


def warn_rarely(message: str) -> None:
    """Log a message at most once a minute, since whoever was refused will try again."""
    _warn(message, time.monotonic() // 60)


@lru_cache(maxsize=1024)
def _warn(message: str, minute: float) -> None:
    logger.warning("%s", message)


async def _client_hello(connection: socket.socket) -> bytes:
    """The first TLS record, which names the server. It is empty if the client speaks no TLS."""
    if not (await _peek(connection, 1)).startswith(_TLS_HANDSHAKE):
        return b""
    header = await _peek(connection, _RECORD_HEADER_BYTES)
    size = _RECORD_HEADER_BYTES + int.from_bytes(header[3:])
    return await _peek(connection, min(size, _MAX_RECORD_BYTES))


async def _peek(connection: socket.socket, size: int) -> bytes:
    """The first `size` bytes, left unread. There are fewer if the peer has closed."""
    with suppress(BlockingIOError):
        if len(data := connection.recv(size, socket.MSG_PEEK)) == size:
            return data
    loop, arrived = asyncio.get_running_loop(), asyncio.Event()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
    loop.add_reader(connection.fileno(), arrived.set)
    try:
        await arrived.wait()
    finally:
        loop.remove_reader(connection.fileno())
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    return connection.recv(size, socket.MSG_PEEK)
