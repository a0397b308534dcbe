"""Runs a request's generation and sends it to the client, whole or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Protocol

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from api.http.chunks import ChunkWriter
from api.http.failures import error_response, failure_of
from api.replies.generation import Generation, Shortcut
from api.replies.output import Output
from protocol.errors import VERSION_GONE, ApiError, Failure, error_name
from protocol.jobs import Backend
from telemetry.tracing import Stage

# A stream delays its 200 this long for the first token, so an early error can send its own status.
_STATUS_WAIT_SECONDS = 2.0
EVENT_STREAM = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Protocol):
    """Turns a generation into the JSON, or the events, of one route."""

    generation: Generation
    streamed: bool

    def whole(self) -> object:
        """The body, once the generation has finished."""

    def events(self, changed: list[Output]) -> bytes:
        """All events for one batch of tokens; after the last batch, the closing ones too."""

    def error_events(self, failure: Failure) -> bytes: ...


class Exchange:
    """An ASGI application for one response."""

    def __init__(self, reply: Reply, backend: Backend, keep_alive: float, stage: Stage) -> None:
        self._reply = reply
        self._stage = stage
        self._backend = backend
        self._keep_alive = keep_alive
        self._started = False
        self._wrote = False
        self._connection: ChunkWriter | None = None
        self._chunks: ChunkWriter | None = None
        """The connection's writer, once the response's headers have gone out."""
        self.start_over: Callable[[], Awaitable[Exchange]] | None = None
        """Prepares the request again, for another version of its model."""

    @property
    def prompt_tokens(self) -> int:
        return sum(len(job.prompt) for job in self._reply.generation.jobs)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._connection = ChunkWriter.of(scope)
        try:
            async with until_hang_up(receive):
                last = await self._generate(send)
        except ClientDisconnect:
            self._end_stage(None, hung_up=True)
            return
        except Exception as error:
            failure = failure_of(error, self._reply.generation.jobs[0].request_id)
            self._end_stage(error_name(failure))
            if not self._started:
                await error_response(failure)(scope, receive, send)
                return
            last = self._reply.error_events(failure)
        self._end_stage(None)
        # The back end has been released, so a slow reader of the last bytes holds nothing.
        await self._send_last(last, scope, receive, send)

    async def _generate(self, send: Send) -> bytes:
        while True:
            try:
                return await (self._stream(send) if self._reply.streamed else self._collect())
            except ApiError as error:
                # Before the first token, the client has had nothing but comments.
                is_unseen = not self._reply.generation.has_begun
                if not (error.failure.code == VERSION_GONE.code and is_unseen and self.start_over):
                    raise
            self._take_over(await self.start_over())

    def _take_over(self, other: "Exchange") -> None:
        self._reply, self._backend = other._reply, other._backend

    async def _send_last(self, last: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        if self._reply.streamed:
            await self._write(send, last, more=False)
        else:
            await Response(last, media_type="application/json")(scope, receive, send)

    def _end_stage(self, error: str | None, hung_up: bool | None = None) -> None:
        generation = self._reply.generation
        self._stage.end(
            error,
            prompt_tokens=self.prompt_tokens,
            output_tokens=sum(output.count for output in generation.outputs),
            hung_up=hung_up,
        )

    async def _collect(self) -> bytes:
        reply = self._reply
        sampling = reply.generation.jobs[0].sampling
        async with aclosing(reply.generation.run(self._backend)) as batches:
            async for _ in batches:
                pass
        if sampling.logprobs is None and sampling.prompt_logprobs is None:
            return msgspec.json.encode(reply.whole())
        return await asyncio.to_thread(lambda: msgspec.json.encode(reply.whole()))

    async def _stream(self, send: Send) -> bytes:
        reply, generation = self._reply, self._reply.generation
        scores_prompt = generation.jobs[0].sampling.prompt_logprobs is not None
        events = b""
        keep_alive = asyncio.create_task(self._keep_stream_alive(send))
        shortcut = Shortcut(self._can_write_now, self._write_now) if not scores_prompt else None
        try:
            async with aclosing(generation.run(self._backend, shortcut)) as batches:
                async for changed in batches:
                    if scores_prompt and any(o.is_first for o in changed):
                        # This chunk describes every token of the prompt, so it is slow to encode.
                        events = await asyncio.to_thread(reply.events, changed)
                    else:
                        events = reply.events(changed)
                    if events and generation.unfinished:
                        await self._write(send, events)
        finally:
            keep_alive.cancel()
        return events

    def _can_write_now(self) -> bool:
        return self._chunks is not None and self._chunks.has_room

    def _write_now(self, changed: list[Output]) -> None:
        assert self._chunks is not None
        if events := self._reply.events(changed):
            self._wrote = True
            self._chunks.write(events)

    async def _write(self, send: Send, events: bytes, more: bool = True) -> None:
        self._wrote = True
        if not self._started:
            self._started = True
            await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
            self._chunks = self._connection
        await send({"type": "http.response.body", "body": events, "more_body": more})

    async def _keep_stream_alive(self, send: Send) -> None:
        await asyncio.sleep(min(_STATUS_WAIT_SECONDS, self._keep_alive))
        while True:
            # Write nothing before the back end admits the request, so a 429 or 503 can be sent.
            if not self._wrote and self._reply.generation.admitted:
                await self._write(send, b": waiting\n\n")
            self._wrote = False
            await asyncio.sleep(self._keep_alive)


@asynccontextmanager
async def until_hang_up(receive: Receive) -> AsyncIterator[None]:
    """Cancel the block and raise ClientDisconnect if the client leaves. Read the body first."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        hang_up.reschedule(0)

    try:
        async with asyncio.timeout(None) as hang_up:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except Exception:
        if hang_up.expired():
            raise ClientDisconnect from None
        raise
