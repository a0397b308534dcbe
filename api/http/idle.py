"""Bounds the connections that wait for a request, since anyone can open those without a key."""

import asyncio
import resource
from collections.abc import Callable

# The side that reuses a connection must be the one to close it, or a request can cross the close.
# Cloud load balancers keep idle connections for up to 600 s.
IDLE_SECONDS = 620
MAX_IDLE = 2**14

End = Callable[[], object]


class IdleConnections:
    """Each is known by the function that ends it.

    That is called after IDLE_SECONDS, whatever bytes have trickled in, or sooner to make room.
    """

    def __init__(self) -> None:
        self._timers: dict[End, asyncio.TimerHandle] = {}
        """The oldest first."""

    def add(self, end: End) -> None:
        self.discard(end)
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(self._timers) >= min(MAX_IDLE, files // 2):
            self._end(next(iter(self._timers)))
        self._timers[end] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._end, end)

    def discard(self, end: End) -> None:
        if timer := self._timers.pop(end, None):
            timer.cancel()

    def _end(self, end: End) -> None:
        self.discard(end)
        end()
