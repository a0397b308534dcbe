"""The HTTP server of the proxy and of every node: uvicorn, on the caller's event loop."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable, Iterator
from functools import partial

import uvicorn
from pydantic import SecretStr
from starlette.types import ASGIApp

from api.http.acceptor import Acceptor
from api.http.connection import Connection
from api.http.idle import IDLE_SECONDS, IdleConnections
from protocol.tls import cluster_tls
from protocol.wire import MAX_MESSAGE_BYTES

_UNWIND_SECONDS = 1.0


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
        self.keeps_alive = True
        """If not, each answer tells its client that it is the last on its connection."""
        self._cut_at: float | None = None
        self._uvicorn = _Uvicorn(
            uvicorn.Config(
                app,
                http="httptools",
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
                timeout_keep_alive=IDLE_SECONDS,
            )
        )
        idle = IdleConnections()
        connect = partial(Connection, self._uvicorn, idle, stall_seconds, lambda: self.keeps_alive)
        tls = cluster_tls(secret)
        self._acceptor = Acceptor(listener, connect, tls, https, idle, on_wrong_secret)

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
            if isinstance(connection, Connection) and connection.cycle:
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
