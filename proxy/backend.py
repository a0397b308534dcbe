"""One version's nodes as the API layer's `Backend`. It gives their dispatcher an event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial
from time import monotonic, time

from protocol.errors import VERSION_GONE, ApiError, Failure
from protocol.jobs import Job, OffersBatches, Served, Token
from proxy.dashboard.history import History
from proxy.dispatch.dispatcher import Dispatcher
from proxy.dispatch.tracked_job import TrackedJob
from proxy.fleet.orders import Orders
from proxy.metrics import VersionMetrics
from proxy.routing.prefixes import Mark, marks_of

INLINE_HASH_TOKENS = 16384
"""Up to this length, hashing a prompt is quicker than handing it to a thread."""

SHUTTING_DOWN = Failure(503, "The proxy is shutting down.", "shutting_down", retry_after=1)


def _nobody() -> None:
    pass


class _News:
    """Tells streams of their new tokens once the dispatcher is done, in one call for them all."""

    def __init__(self) -> None:
        self._streams: list[ClusterStream] = []

    def add(self, stream: "ClusterStream") -> None:
        if not self._streams:
            asyncio.get_running_loop().call_soon(self._tell)
        self._streams.append(stream)

    def _tell(self) -> None:
        streams, self._streams = self._streams, []
        for stream in streams:
            stream.hear_news()


class ClusterStream(OffersBatches):
    """One job's tokens, as the API layer's `TokenStream`."""

    def __init__(self, backend: "ClusterBackend", news: _News, job: Job, marks: list[Mark]) -> None:
        self._backend = backend
        self._dispatcher = backend.dispatcher
        self._closed = False
        self.tracked = TrackedJob(job, marks, monotonic(), partial(news.add, self))
        self._entry = backend.history.open(self.tracked, time(), backend.version)
        self._reader: asyncio.Future[None] | None = None
        self._take: Callable[[list[Token]], bool] | None = None

    def news(self) -> asyncio.Future[None]:
        self._reader = asyncio.get_running_loop().create_future()
        return self._reader

    def offer_batches(self, take: Callable[[list[Token]], bool]) -> None:
        self._take = take

    def hear_news(self) -> None:
        tracked, reader = self.tracked, self._reader
        if reader is None or reader.done():
            return
        try:
            if self._take and tracked.unread and not tracked.ended and self._take(tracked.unread):
                self._entry.note_unread()
                tracked.read()
            else:
                reader.set_result(None)
        except Exception as error:
            reader.set_exception(error)

    @property
    def served(self) -> Served:
        assert self.tracked.served is not None, "a node sends `served` before any token"
        self.tracked.served.account.version = self._backend.version
        return self.tracked.served

    async def __aiter__(self) -> AsyncIterator[list[Token]]:
        tracked = self.tracked
        while True:
            if tracked.unread:
                self._entry.note_unread()
                yield tracked.read()
            elif tracked.failure:
                raise ApiError(tracked.failure)
            elif tracked.ended:
                return
            else:
                await self.news()

    def stop(self, choice: int) -> None:
        self._dispatcher.stop(self.tracked, choice, monotonic())

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        now, backend = monotonic(), self._backend
        if self.tracked.failure is VERSION_GONE:  # It counts where it starts over.
            backend.history.discard(self._entry)
        else:
            timeline = backend.history.close(self._entry, now)
            if timeline and backend.metrics:
                backend.metrics.add(timeline.outcome, timeline.first_token)
        self._dispatcher.release(self.tracked, now)
        # Without these references in a circle, a long prompt is freed at once.
        self._take, self.tracked.wake = None, _nobody


class ClusterBackend:
    def __init__(self, dispatcher: Dispatcher, history: History) -> None:
        self.dispatcher = dispatcher
        self.history = history
        self.orders = Orders(dispatcher.fleet)
        self.refusal: Failure | None = None
        """What new jobs get, once it takes no more."""
        self.version: str | None = None
        self.metrics: VersionMetrics | None = None
        self._news = _News()

    @property
    def max_model_len(self) -> int | None:
        return self.dispatcher.fleet.max_model_len

    def name(self, model: str, version: str) -> None:
        self.version = version
        self.metrics = self.dispatcher.metrics.of_version(model, version)

    async def start(self, job: Job) -> ClusterStream:
        naming = self.dispatcher.router.prefixes.naming
        if len(job.prompt) <= INLINE_HASH_TOKENS:
            marks = marks_of(job.prompt, job.cache_salt, naming)
        else:
            marks = await asyncio.to_thread(marks_of, job.prompt, job.cache_salt, naming)
        if self.refusal:
            raise ApiError(self.refusal)
        stream = ClusterStream(self, self._news, job, marks)
        tracked = stream.tracked
        try:
            self.dispatcher.admit(tracked, tracked.arrived)
            # With no node at all the response is held back, so that it can still be a 503.
            while not (self.dispatcher.fleet.ready or tracked.log.attempts or tracked.ended):
                await stream.news()
            if tracked.failure and not tracked.log.attempts:
                raise ApiError(tracked.failure)
        except BaseException:
            stream.close()
            raise
        return stream

    async def drain(self, timeout_seconds: float) -> None:
        """Refuse new jobs, and wait for the others. Those that outlast the time-out fail."""
        self.refusal = SHUTTING_DOWN
        deadline = monotonic() + timeout_seconds
        while not all(tracked.ended for tracked in self.dispatcher.jobs):
            if monotonic() >= deadline:
                self.dispatcher.fail_all(SHUTTING_DOWN)
            else:
                await asyncio.sleep(0.05)
