"""The HTTP server of the proxy and of every node: uvicorn, on the caller's event loop."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable, Iterator
from typing import cast

import uvicorn
from pydantic import SecretStr
from starlette.types import ASGIApp, Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from api.http.acceptor import Acceptor
from api.http.auth import MEMBER
from api.http.chunks import SCOPE_KEY, ChunkWriter
from protocol.tls import cluster_tls
from protocol.wire import MAX_MESSAGE_BYTES

logger = logging.getLogger(__name__)

# The side that reuses a connection must be the one to close it, or a request can cross the close.
# Cloud load balancers keep idle connections for up to 600 s.
KEEP_ALIVE_SECONDS = 620
_UNWIND_SECONDS = 1.0
_MAX_UNSENT_BYTES = 2**16


class _Connection(HttpToolsProtocol):
    """Drops a client that has stopped reading, which its request then sees as a hang-up."""

    stall_seconds: float
    keeps_alive: Callable[[], bool]
    _stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # TLS would buffer eight times as much, and hide a slow client's progress for that long.
        transport.set_write_buffer_limits(_MAX_UNSENT_BYTES)
        self._chunks = ChunkWriter(transport)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        cast(Scope, self.scope)[SCOPE_KEY] = self._chunks

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if self.cycle and not self.keeps_alive():
            self.cycle.keep_alive = False

    def pause_writing(self) -> None:
        super().pause_writing()
        self._chunks.is_paused = True
        self._expect_progress()

    def resume_writing(self) -> None:
        self._cancel_stall_timer()
        self._chunks.is_paused = False
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_stall_timer()
        super().connection_lost(exc)

    def _expect_progress(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._stall_timer = self.loop.call_later(self.stall_seconds, self._check_progress, unsent)

    def _check_progress(self, unsent: int) -> None:
        if self.transport.get_write_buffer_size() < unsent:
            self._expect_progress()
        else:
            logger.warning(
                "Dropped a client that read nothing for %g s",
                self.stall_seconds,
                extra={"request_id": (self.scope or {}).get("request_id")},
            )
            self.transport.abort()

    def _cancel_stall_timer(self) -> None:
        if self._stall_timer is not None:
            self._stall_timer.cancel()


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping = asyncio.Event()

    async def main_loop(self) -> None:
        """Wake once a second. uvicorn's ten times would be most of an idle service's CPU."""
        while not await self.on_tick(0):  # renews the Date header
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.stopping.wait(), 1.0)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The service handles signals itself.


class Server:
    """Members of the cluster connect with `secret`, and clients with `https` or without TLS."""

    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        secret: SecretStr | None = None,
        https: ssl.SSLContext | None = None,
        *,
        stall_seconds: float = 60.0,
        on_wrong_secret: Callable[[], object] = lambda: None,
    ) -> None:
        self._acceptor = Acceptor(
            listener, self._connect, cluster_tls(secret), https, KEEP_ALIVE_SECONDS, on_wrong_secret
        )
        self._stall_seconds = stall_seconds
        self.keeps_alive = True
        """If not, each answer tells its client that it is the last on its connection."""
        self._cut_at: float | None = None
        self._uvicorn = _Uvicorn(
            uvicorn.Config(
                app,
                http=_Connection,
                ws="websockets-sansio",
                ws_max_size=MAX_MESSAGE_BYTES,
                ws_per_message_deflate=False,
                ws_ping_interval=None,
                ws_ping_timeout=None,
                lifespan="off",
                log_config=None,
                log_level=logging.WARNING,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
            )
        )

    async def serve(self) -> None:
        """Serve until `stop` has been called and the last request has ended."""
        cutter = asyncio.create_task(self._cut_when_due())
        try:
            self._acceptor.start()
            await self._uvicorn.serve(sockets=[])
        finally:
            self._acceptor.close()
            cutter.cancel()

    def close_kept_connections(self) -> None:
        """Close the idle ones, and the busy ones after their answers. WebSockets stay open."""
        for connection in list(self._uvicorn.server_state.connections):
            if isinstance(connection, _Connection) and connection.cycle:
                connection.shutdown()

    def stop(self, grace_seconds: float) -> None:
        """Take no new connections, close WebSockets, and give running requests this long.

        Call it on the server's loop. A second call can shorten the grace.
        """
        due = asyncio.get_running_loop().time() + grace_seconds
        self._cut_at = due if self._cut_at is None else min(due, self._cut_at)
        self._acceptor.close()
        self._uvicorn.should_exit = True
        self._uvicorn.stopping.set()

    def _connect(self, is_member: bool) -> asyncio.Protocol:
        server = self._uvicorn
        connection = _Connection(server.config, server.server_state, {MEMBER: is_member})
        connection.stall_seconds = self._stall_seconds
        connection.keeps_alive = lambda: self.keeps_alive
        return connection

    async def _cut_when_due(self) -> None:
        loop = asyncio.get_running_loop()
        await self._uvicorn.stopping.wait()
        while self._cut_at is None or loop.time() < self._cut_at:  # noqa: ASYNC110
            await asyncio.sleep(0.1)  # A second `stop` may bring the time forward.
        state = self._uvicorn.server_state
        # Closing a connection ends its request as a hang-up does. Then cancel any that remain.
        for connection in list(state.connections):
            connection.transport.abort()
        await asyncio.sleep(_UNWIND_SECONDS)
        for task in state.tasks:
            task.cancel()
