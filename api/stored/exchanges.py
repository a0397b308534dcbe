"""Sends stored responses to clients: a new one, or the events of a background response."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from api.endpoints.response_events import ResponseReply, error_event, split_events
from api.http.exchange import EVENT_STREAM, Exchange, until_hang_up
from api.http.failures import failure_of
from api.stored.store import StoreError
from protocol.jobs import Backend
from telemetry.tracing import Stage


class StoringExchange(Exchange):
    """Stores the response before its end is sent, since the next turn may follow at once."""

    def __init__(
        self,
        reply: ResponseReply,
        backend: Backend,
        keep_alive: float,
        stage: Stage,
        store: Callable[[], Awaitable[None]],
    ) -> None:
        super().__init__(reply, backend, keep_alive, stage)
        self._not_stored = reply.not_stored
        self._store = store

    def _take_over(self, other: Exchange) -> None:
        assert isinstance(other, StoringExchange)
        super()._take_over(other)
        self._not_stored, self._store = other._not_stored, other._store

    async def _send_last(self, last: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        if self._reply.streamed:
            *text, last = split_events(last)
            await self._write(send, b"".join(text))
        try:
            await self._store()
        except StoreError as error:
            last = self._not_stored(error.reason)
        await super()._send_last(last, scope, receive, send)


class EventStream(Response):
    """Sends events from sequence number `start` on. The response goes on if the client leaves."""

    def __init__(self, events: AsyncGenerator[list[bytes]], start: int, keep_alive: float) -> None:
        super().__init__()
        self._events = events
        self._next = start
        self._keep_alive = keep_alive

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(body: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def keep_alive() -> None:
            while True:
                before = self._next
                await asyncio.sleep(self._keep_alive)
                if self._next == before:
                    await write(b": waiting\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
        keeping_alive, last = asyncio.create_task(keep_alive()), b""
        try:
            async with until_hang_up(receive), aclosing(self._events) as batches:
                async for events in batches:
                    self._next += len(events)
                    await write(b"".join(events))
        except ClientDisconnect:
            return
        except Exception as error:
            # The stream has failed, not the response. The event repeats the last number, so a
            # client that resumes after it misses nothing.
            last = error_event(failure_of(error, scope["request_id"]), self._next - 1)
        finally:
            keeping_alive.cancel()
        await write(last, more=False)
