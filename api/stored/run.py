"""Generates one background response in this proxy, and keeps its log in the store.

Generation never waits for the store. A client gets an event once it is stored, so that another
proxy goes on from all that the client has seen. If the store is slow, the client gets the event
anyway, and another proxy would draw the missing tokens again from the same seed.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress

from msgspec.structs import replace

from api.http.failures import failure_of
from api.stored.log import Log
from api.stored.store import StoreError
from protocol.errors import VERSION_GONE
from protocol.jobs import Job, Served, Token, TokenStream

logger = logging.getLogger(__name__)

_HOLD_SECONDS = 0.1
"""The longest that an event waits for the store. The last one waits for the store's answer."""
_RETRY_SECONDS = 0.2
_EVENTS_PER_WRITE = 512


class _Tap:
    """A back end whose one job has been admitted already. It copies the tokens to the log."""

    max_model_len = None

    def __init__(self, stream: TokenStream, log: Log) -> None:
        self._stream = stream
        self._log = log

    async def start(self, job: Job) -> TokenStream:
        return self

    @property
    def served(self) -> Served:
        """An adopted response keeps its usage and its times, and counts one more failover."""
        now, first = self._stream.served, self._log.served
        if first is None:
            return now
        account = replace(
            first.account,
            decode_node=now.account.decode_node,
            failovers=first.account.failovers + 1 + now.account.failovers,
        )
        return replace(first, account=account)

    async def __aiter__(self) -> AsyncIterator[list[Token]]:
        is_first = True
        async for batch in self._stream:
            self._log.add_tokens(batch, self.served if is_first else None)
            is_first = False
            yield batch

    def stop(self, choice: int) -> None:
        self._stream.stop(choice)

    def close(self) -> None:
        self._stream.close()


class Run:
    def __init__(self, log: Log, stream: TokenStream, lease: float) -> None:
        self.log = log
        self.over = False
        """It has ended the response, or has left it to another runner."""
        self.needs_version = False
        """Its version lost its last node before the first token, so it must start over."""
        self._tap = _Tap(stream, log)
        self._lease = lease
        self._released = log.stored_events
        self._readers: set[asyncio.Event] = set()
        self._news = asyncio.Event()
        self._add(log.reply.events(log.reply.generation.outputs))  # The opening events.
        self._generating = asyncio.create_task(self._generate())
        self._generating.add_done_callback(lambda _: self._news.set())
        self.task = asyncio.create_task(self._keep_log())
        self.task.add_done_callback(self._end)

    @property
    def complete(self) -> bool:
        """Whether its readers get the response's last event."""
        return self.log.ended and self._released == len(self.log.events)

    def leave(self) -> None:
        """Stop generating, store what there is, and let another proxy adopt it at once."""
        self._generating.cancel()

    async def events_from(self, start: int) -> AsyncGenerator[list[bytes]]:
        self._readers.add(news := asyncio.Event())
        try:
            while start < self._released or not self.over:
                news.clear()
                end = min(self._released, start + _EVENTS_PER_WRITE)
                if start < end:
                    yield self.log.events[start:end]
                    start = end
                else:
                    await news.wait()
        finally:
            self._readers.remove(news)

    async def _generate(self) -> None:
        reply = self.log.reply
        try:
            async with aclosing(reply.generation.run(self._tap)) as batches:
                async for changed in batches:
                    self._add(reply.events(changed))
        except Exception as error:
            failure = failure_of(error, reply.generation.jobs[0].request_id)
            self.needs_version = failure.code == VERSION_GONE.code
            # After a shutdown, another proxy can finish it.
            if failure.code != "shutting_down" and not self.needs_version:
                self._add(reply.error_events(failure))

    def _add(self, events: bytes) -> None:
        self.log.add_events(events)
        self._news.set()
        count = len(self.log.events) - self.log.ended
        asyncio.get_running_loop().call_later(_HOLD_SECONDS, self._release, count)

    async def _keep_log(self) -> None:
        log = self.log
        while True:
            self._news.clear()
            is_last, trouble = self._generating.done(), None
            try:
                standing = await log.flush(0 if is_last else self._lease)
            except StoreError as error:
                trouble = error.reason
            else:
                if standing == "taken":
                    return None
                if standing == "missing":
                    trouble = "the response store has lost or evicted it"
                    if is_last or not self._readers:  # Nobody else could ask for the rest.
                        logger.warning("%s is not stored: %s", log.key.id, trouble)
                        is_last = True
            if is_last or log.stored_end:
                if trouble and log.ended:
                    log.events[-1] = log.reply.not_stored(trouble)
                return self._release(len(log.events))
            if trouble:
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._release(log.stored_events)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._news.wait(), self._lease / 4)

    def _release(self, count: int) -> None:
        if count > self._released and not self.over:
            self._released = count
            self._wake_readers()

    def _end(self, task: asyncio.Task[None]) -> None:
        self.over = True
        self._generating.cancel()
        self._tap.close()
        self._wake_readers()
        if not task.cancelled() and (error := task.exception()):
            logger.error("The run of %s failed.", self.log.key.id, exc_info=error)

    def _wake_readers(self) -> None:
        for reader in self._readers:
            reader.set()
