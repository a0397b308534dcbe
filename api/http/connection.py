"""One HTTP connection: uvicorn's, with bounds on the time and memory that its client can take."""

import asyncio
import logging
from collections.abc import Callable
from typing import cast

import uvicorn
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from api.http.auth import MEMBER
from api.http.chunks import SCOPE_KEY, ChunkWriter
from api.http.idle import IdleConnections

logger = logging.getLogger(__name__)

MAX_HEADER_BYTES = 2**16
MAX_PIPELINED = 64
_MAX_UNSENT_BYTES = 2**16


class Connection(HttpToolsProtocol):
    """A client that reads nothing for `stall_seconds` is dropped. Its request sees a hang-up."""

    def __init__(
        self,
        server: uvicorn.Server,
        idle: IdleConnections,
        stall_seconds: float,
        keeps_alive: Callable[[], bool],
        is_member: bool,
    ) -> None:
        super().__init__(server.config, server.server_state, {MEMBER: is_member})
        self._idle = idle
        self._stall_seconds = stall_seconds
        self._keeps_alive = keeps_alive
        self._stall_timer: asyncio.TimerHandle | None = None
        self._header_bytes = 0
        """Of the unfinished headers or trailers, which the parser would hold without limit."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # TLS would buffer eight times as much, and hide a slow client's progress for that long.
        transport.set_write_buffer_limits(_MAX_UNSENT_BYTES)
        self._chunks = ChunkWriter(transport)
        self._idle.add(self._end_idle)

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle.discard(self._end_idle)
        self._cancel_stall_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The URL and headers have over {MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        cast(Scope, self.scope)[SCOPE_KEY] = self._chunks

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED:
            raise ValueError("too many requests wait")  # uvicorn answers 400, and closes.
        self._header_bytes = 0
        super().on_headers_complete()
        self._idle.discard(self._end_idle)
        if self.cycle and not self._keeps_alive():
            self.cycle.keep_alive = False

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete and self in self.connections:
            self._idle.add(self._end_idle)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._chunks.is_paused = True
        self._expect_progress()

    def resume_writing(self) -> None:
        self._cancel_stall_timer()
        self._chunks.is_paused = False
        super().resume_writing()

    def _end_idle(self) -> None:
        if self._chunks.is_paused:  # The client may finish reading its last answer.
            self.transport.close()
        else:
            self.transport.abort()

    def _expect_progress(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._stall_timer = self.loop.call_later(self._stall_seconds, self._check_progress, unsent)

    def _check_progress(self, unsent: int) -> None:
        if self.transport.get_write_buffer_size() < unsent:
            self._expect_progress()
        else:
            logger.warning(
                "Dropped a client that read nothing for %g s",
                self._stall_seconds,
                extra={"request_id": (self.scope or {}).get("request_id")},
            )
            self.transport.abort()

    def _cancel_stall_timer(self) -> None:
        if self._stall_timer is not None:
            self._stall_timer.cancel()
