"""Reads request bodies, with limits on each one's size and time, and on their total memory."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import monotonic

from starlette.requests import Request

from api import limits
from protocol.errors import ApiError, Failure

_READ_SECONDS = 120.0
_BODIES_IN_MEMORY = 4
# An upload counts as stalled while it brings fewer bytes than these in this time.
_STALL_BYTES, _STALL_SECONDS = 2**16, 1.0
_SMALL_BYTES = 2048
"""A body this small is read however many others are held."""


@dataclass(eq=False)
class _Upload:
    tenant: str
    body: bytearray
    timeout: asyncio.Timeout
    stalls_at: float
    dropped: bool = False


class Intake:
    def __init__(self, max_body_size: int) -> None:
        self._max_body_size = max_body_size
        self._uploads: set[_Upload] = set()
        self._held = 0
        self._held_by: Counter[str] = Counter()
        """Only the tenants that hold any bytes."""
        self._max_held = _BODIES_IN_MEMORY * max(max_body_size, 2**24)

    @asynccontextmanager
    async def body(self, request: Request, tenant: str) -> AsyncIterator[bytearray]:
        """Read the body. It counts towards the total memory until the block ends."""
        body = bytearray()
        try:
            await self._read(request, tenant, body)
            yield body
        finally:
            self._count(tenant, -len(body))

    async def _read(self, request: Request, tenant: str, body: bytearray) -> None:
        self._check_size(int(request.headers.get("content-length", 0)))
        upload = _Upload(tenant, body, asyncio.timeout(_READ_SECONDS), monotonic() + _STALL_SECONDS)
        self._uploads.add(upload)
        try:
            async with upload.timeout:
                async for chunk in request.stream():
                    if upload.dropped:  # It was dropped just as this chunk arrived.
                        raise TimeoutError
                    size = len(body) + len(chunk)
                    self._check_size(size)
                    if chunk and size > _SMALL_BYTES and self._is_full_for(tenant):
                        await self._make_room(upload)
                    if size // _STALL_BYTES > len(body) // _STALL_BYTES:
                        upload.stalls_at = monotonic() + _STALL_SECONDS
                    body += chunk
                    self._count(tenant, len(chunk))
        except TimeoutError:
            message = f"The body did not arrive within {_READ_SECONDS:g} seconds."
            if upload.dropped:
                message = "The body stalled while other requests needed its memory."
            raise ApiError(Failure(408, message)) from None
        finally:
            self._uploads.remove(upload)

    def _count(self, tenant: str, size: int) -> None:
        self._held += size
        self._held_by[tenant] += size
        if not self._held_by[tenant]:
            del self._held_by[tenant]

    def _is_full_for(self, tenant: str) -> bool:
        """However much others hold, a tenant may hold an equal part."""
        return min(self._held, self._held_by[tenant] * len(self._held_by)) > self._max_held

    async def _make_room(self, upload: _Upload) -> None:
        """Drop stalled uploads. If that is not enough, wait for others to stall, and try again."""
        self._drop_stalled(but=upload)
        if self._is_full_for(upload.tenant):
            upload.stalls_at = math.inf  # We cause this wait, so it is no stall.
            await asyncio.sleep(1.1 * _STALL_SECONDS)
            upload.stalls_at = monotonic() + _STALL_SECONDS
            self._drop_stalled(but=upload)
        if self._is_full_for(upload.tenant):
            message = "Too many large requests are waiting to be read. Try again."
            raise ApiError(Failure(429, message, "overloaded"))

    def _drop_stalled(self, but: _Upload) -> None:
        now = monotonic()
        stalled = [u for u in self._uploads if u.stalls_at <= now and u.body and u is not but]
        for upload in sorted(stalled, key=lambda upload: -len(upload.body)):
            if self._held <= self._max_held:
                break
            self._count(upload.tenant, -len(upload.body))
            upload.body.clear()
            upload.dropped = True
            if not upload.timeout.expired():
                upload.timeout.reschedule(0)

    def _check_size(self, size: int) -> None:
        if size > self._max_body_size:
            raise limits.too_large(
                f"The body is larger than {self._max_body_size} bytes (--max-body-size)."
            )
