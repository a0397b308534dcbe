"""Writes a stream's chunks straight to its socket.

Through ASGI, each token would wake a task and cross five layers of middleware, none of which looks
at a body.
"""

import asyncio

from starlette.types import Scope

SCOPE_KEY = "kvrelay.chunk_writer"


class ChunkWriter:
    """Use it only between a chunked response's start and its end, which both go through ASGI."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self.is_paused = False

    @staticmethod
    def of(scope: Scope) -> "ChunkWriter | None":
        """None under another server than ours."""
        return scope.get(SCOPE_KEY)

    @property
    def has_room(self) -> bool:
        return not (self.is_paused or self._transport.is_closing())

    def write(self, data: bytes) -> None:
        if data:  # An empty chunk would end the response.
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
