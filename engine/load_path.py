"""The one load path: it runs the scheduler's look-ups and loads against tiers and peers alike."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine

from engine.draft_loads import DraftLoads
from engine.errors import LoadFailure
from engine.live_request import PEER, KVSource, LiveRequest
from engine.metrics import EngineMetrics
from engine.other_homes import OtherHomes
from engine.ranks import commands
from engine.ranks.block_io import BlockIO
from engine.request import LOCAL, Load
from engine.scheduler import Scheduler
from engine.settings import EngineSettings
from engine.tier_source import HostTiersOfHomes, TierSource
from kv_cache.keys import BlockRef
from kv_cache.layout import KVLayout
from kv_cache.manager import CacheManager
from protocol.errors import Failure

logger = logging.getLogger(__name__)


class LoadPath:
    """The scheduler's `Sources`. `changed` is called after every answer that it is given."""

    def __init__(
        self,
        settings: EngineSettings,
        layout: KVLayout,
        cache: CacheManager,
        io: BlockIO,
        metrics: EngineMetrics,
        scheduler: Callable[[], Scheduler[LiveRequest]],
        changed: Callable[[], None],
        drafts: DraftLoads | None,
    ) -> None:
        self._io = io
        self._scheduler = scheduler
        self._layout = layout
        self._drafts = drafts
        self._tiers = settings.tier_names
        self._tier_source = self._host_source = TierSource(cache, io, drafts)
        self._has_homes = cache.pool.homes > 1
        if self._has_homes:
            self._host_source = HostTiersOfHomes(
                cache, io, drafts, lambda home: scheduler().spare_in(home)
            )
        self._other_homes = OtherHomes(cache, io, drafts)
        self._failures_are_final = settings.kv_load_failure_policy == "fail"
        self._metrics = metrics
        self._changed = changed
        self._tasks: dict[Load[LiveRequest], asyncio.Task[None]] = {}
        self._stores = 0

    def order(self, request: LiveRequest) -> list[str]:
        sources = request.handoff.order(self._tiers) if request.handoff else list(self._tiers)
        return [LOCAL, *sources] if self._other_homes.have_more_for(request) else sources

    def look_up(self, load: Load[LiveRequest]) -> None:
        self._spawn(load, self._look_up(load))

    def start(self, load: Load[LiveRequest]) -> None:
        self._spawn(load, self._fetch(load))

    def cancel(self, load: Load[LiveRequest]) -> None:
        if task := self._tasks.pop(load, None):
            task.cancel()

    def store(self, request: LiveRequest, refs: list[BlockRef]) -> None:
        if not self._tiers:
            return
        if failed := request.loads.failed_copies:  # These stores replace the copies that failed.
            failed -= {(tier, ref.key) for tier in self._tiers for ref in refs}
        self._stores += 1
        store = commands.Store(refs, request.timeline.stamp)
        self._io.start(store, refs).add_done_callback(self._stored)

    def storing(self) -> bool:
        if self._stores or (self._drafts and self._drafts.holds_blocks):
            return True
        # A copy between homes holds blocks in the home that it comes from.
        copies = (load for load in self._tasks if load.refs and load.source in (LOCAL, "host"))
        return self._has_homes and any(copies)

    def _stored(self, _: object) -> None:
        self._stores -= 1
        self._changed()

    def _spawn(self, load: Load[LiveRequest], step: Coroutine[None, None, None]) -> None:
        self._tasks[load] = asyncio.create_task(step)

    def _source(self, load: Load[LiveRequest]) -> KVSource:
        if load.source == LOCAL:
            return self._other_homes
        if load.source == "host":
            return self._host_source
        handoff = load.request.handoff
        return handoff if handoff and load.source == PEER else self._tier_source

    async def _look_up(self, load: Load[LiveRequest]) -> None:
        started = time.monotonic()
        try:
            tokens = await self._source(load).look_up(load)
        except Exception as error:
            tokens = load.start
            self._failed(load, error, load.end - load.start)
        if self._still_wanted(load, started):
            self._scheduler().promised(load, tokens)

    async def _fetch(self, load: Load[LiveRequest]) -> None:
        started, cause = time.monotonic(), None
        try:
            await self._source(load).fetch(load)
        except Exception as error:
            cause = _cause(error)
            first_bad = load.refs[min(load.verified, len(load.refs) - 1)]
            has_state, size = load.request.sequence.state, self._layout.block_size
            kept = load.start if has_state else first_bad.depth * size
            self._failed(load, error, load.end - kept, first_bad.key)
            self._keep_whole_families(load)
        stage = load.request.timeline.stage("transfer" if load.source == PEER else "load", started)
        stage.end(cause, source=load.source, tokens=load.end - load.start)
        if self._still_wanted(load, started):
            gained = self._scheduler().loaded(load)
            received = load.request.loads.received(load.source, load.start, load.start + gained)
            self._metrics.loaded_tokens.labels(load.source).inc(received)

    def _keep_whole_families(self, load: Load[LiveRequest]) -> None:
        """On a stage, a block that was verified may also hold bytes of one that was not."""
        refs, begins = load.refs, self._layout.begins_family
        while 0 < load.verified < len(refs) and not begins(refs[load.verified].group):
            load.verified -= 1

    def _still_wanted(self, load: Load[LiveRequest], started: float) -> bool:
        load.request.loads.seconds += time.monotonic() - started
        self._changed()
        return self._tasks.pop(load, None) is not None

    def _failed(
        self, load: Load[LiveRequest], error: Exception, tokens: int, key: bytes | None = None
    ) -> None:
        request, record, cause = load.request, load.request.loads, _cause(error)
        where, final = f"the {load.source} tier", self._failures_are_final
        if load.source == PEER and record.is_split:
            # A split only saves time, and its nodes were to compute anyway.
            where, final = "the nodes of its split prompt", False
        elif load.source == PEER:
            where = "the decode node" if request.export else "the prefill node"
            # An export was asked to compute its prompt, so failing to borrow it is no failure.
            final = final and not request.export
        record.failures += 1
        self._metrics.load_failures.labels(load.source, cause).inc()
        if key is not None:
            self._metrics.repeated_promises.inc((load.source, key) in record.failed_copies)
            record.failed_copies.add((load.source, key))
        logger.warning(
            "KV for %d tokens did not load from %s (%s: %s); %s.",
            tokens,
            where,
            cause,
            error,
            "failing the request" if final else "recomputing what no source has",
            extra={"request_id": request.timeline.request_id},
            exc_info=None if isinstance(error, LoadFailure) else error,
        )
        if final:
            message = f"KV failed to load from {where} ({cause}: {error})."
            request.owner.on_failure(Failure(500, message, "kv_load_failed"))
        else:
            record.unloaded_until = max(record.unloaded_until, load.end)


def _cause(error: Exception) -> str:
    return error.cause if isinstance(error, LoadFailure) else "internal"
