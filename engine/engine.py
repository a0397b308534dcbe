"""The engine as a node and its roles see it: requests go in, and tokens or KV come out."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from msgspec.structs import replace

from engine.draft_loads import DraftLoads
from engine.draft_planner import DraftPlanner
from engine.errors import LoadFailure
from engine.live_request import PEER, LiveRequest, Owner
from engine.load_path import LoadPath
from engine.loop import EngineLoop, refuse
from engine.metrics import EngineMetrics
from engine.parcels import Parcel
from engine.ranges import Ranges
from engine.ranks.block_io import BlockIO
from engine.ranks.group import Ranks
from engine.ranks.range_commands import Pack
from engine.request import State
from engine.sampling.grammar import Mask
from engine.sampling.sampler import Sampler
from engine.schedule import queued_tokens, schedule_of
from engine.scheduler import Limits, Scheduler
from engine.settings import EngineSettings
from engine.speculation.methods import Methods
from engine.speculation.speculator import Speculator
from engine.step_timer import StepTimer
from engine.watchdog import Watchdog
from kv_cache.keys import BlockRef
from kv_cache.layout import KVLayout
from kv_cache.manager import CacheManager
from kv_cache.shadows import ShadowLayout, Shadows
from protocol.step_cost import StepCost
from protocol.wire import Schedule

logger = logging.getLogger(__name__)


class Occupancy(NamedTuple):
    running: int
    waiting: int
    queued_tokens: int
    """Prompt tokens that this engine has yet to compute itself."""
    blocks_in_use: int
    blocks_free: int
    evicted_blocks: int


class Engine:
    def __init__(
        self,
        settings: EngineSettings,
        layout: KVLayout,
        cache: CacheManager,
        ranks: Ranks,
        sampler: Sampler,
        metrics: EngineMetrics,
        step_cost: StepCost,
        shadow_layout: ShadowLayout | None = None,
    ) -> None:
        self._cache = cache
        self._metrics = metrics
        self._wake = asyncio.Event()
        self.layout = layout
        self.sampler = sampler
        step_cost = replace(step_cost, drafts_read_kv=sampler.on_device)
        self.step_timer = step_timer = StepTimer(step_cost, ranks.draft_share)
        self.drafters: Methods | None = None
        speculator = None
        if settings.speculation:
            self.drafters = Methods(settings.speculative_config)
            most = settings.most_stream_tokens
            speculator = Speculator(
                cache,
                lambda: step_timer.cost,
                most,
                layout.state_tokens,
                ranks.draft_share,
                stops_early=not sampler.on_device,
            )
        self.io = BlockIO(ranks, cache.pool, self._wake.set)
        self.open_sequence = cache.open
        self.draft_loads: DraftLoads | None = None
        draft_planner: DraftPlanner[LiveRequest] | None = None
        if shadow_layout:
            shadows, has_tiers = Shadows(shadow_layout, layout, cache), bool(settings.tier_names)
            self.draft_loads = DraftLoads(shadows, self.io, self._carriers, metrics, has_tiers)
            computed = metrics.draft_kv_tokens.labels("computed").inc
            draft_planner = DraftPlanner(
                shadows,
                settings.most_stream_tokens,
                lambda: step_timer.cost,
                ranks.draft_share,
                computed,
                self.draft_loads.store,
            )
        loads = LoadPath(
            settings,
            layout,
            cache,
            self.io,
            metrics,
            lambda: self._scheduler,
            self._wake.set,
            self.draft_loads,
        )
        replicated = settings.tensor_parallel_size > layout.kv_heads and cache.pool.homes == 1
        seqs, tokens = settings.max_num_seqs, settings.max_num_batched_tokens
        self._scheduler: Scheduler[LiveRequest] = Scheduler(
            cache,
            Limits(seqs, tokens, replicated, settings.pipeline_parallel_size),
            loads,
            cost=lambda: step_timer.cost,
            admitted=self._admitted,
            advanced=lambda export: export.owner.on_progress(),
            preempted=self._preempted,
            storing=lambda: loads.storing() or self.ranges.holds_blocks,
            speculator=speculator,
        )
        self.ranges = Ranges(
            settings,
            layout,
            ranks.hidden_bytes,
            cache.pool,
            step_timer,
            self.borrow,
            self._wake.set,
        )
        self.watchdog = Watchdog(self._scheduler, settings.stall_timeout, self.ranges)
        self.run = EngineLoop(
            self._scheduler,
            self.ranges,
            ranks,
            sampler,
            step_timer,
            metrics,
            self._wake,
            speculator,
            draft_planner,
        ).run

    def add(self, request: LiveRequest) -> None:
        self._scheduler.add(request)
        self._wake.set()

    def hold_cached(self, export: LiveRequest) -> bool:
        """Complete an export from the paged cache alone, if that has all of it."""
        return self._scheduler.hold_cached(export)

    def end(self, request: LiveRequest) -> None:
        """Release all that it holds, whatever it was doing. It may be called again."""
        self._scheduler.end(request)
        if request.sampling:
            request.sampling.close()
        if request.handoff:
            request.handoff.close()
        # Its owner refers to it, and that cycle would keep its tokens until a rare collection.
        owner, request.owner = request.owner, Owner()
        owner.on_progress()
        self._wake.set()

    def forget_cached(self) -> None:
        """Empty the paged cache. Running requests go on, but no other finds what they hold."""
        self._cache.pool.forget_all()

    @property
    def waiting(self) -> int:
        return len(self._scheduler.waiting)

    def occupancy(self) -> Occupancy:
        active, waiting, pool = self._scheduler.active, self._scheduler.waiting, self._cache.pool
        own = (request for request in (*active, *waiting) if not _awaits_peer(request))
        queued = queued_tokens(own) + self.ranges.tokens_left
        return Occupancy(len(active), len(waiting), queued, pool.in_use, pool.free, pool.evictions)

    def schedule(self) -> Schedule:
        requests = [*self._scheduler.active, *self._scheduler.waiting]
        own = [request for request in requests if not _awaits_peer(request)]
        now = time.monotonic()
        return schedule_of(self._scheduler, self.step_timer, own, now, self.ranges.claim(now))

    # Blocks that leave the node.

    def blocks_between(self, request: LiveRequest, have: int, end: int) -> list[BlockRef]:
        """What a receiver with `have` tokens lacks. `locate` finds each once it is computed."""
        return self._cache.lacking(request.sequence, have, end)

    def locate(self, export: LiveRequest, refs: list[BlockRef]) -> list[BlockRef]:
        return self._cache.locate(export.sequence, refs)

    def checksums(self, ref: BlockRef) -> Sequence[int] | None:
        """By head, if the block has been sent before."""
        return self._cache.pool.checksums(ref.block)

    def keep_checksums(self, ref: BlockRef, sums: list[int]) -> None:
        self._cache.pool.keep_checksums(ref.block, ref.key, ref.group, sums)

    def spare_blocks(self, most: int, home: int = 0) -> AbstractContextManager[list[int]]:
        """Up to `most` blocks, and at most a quarter of those that no running request will need."""
        return self.io.scratch(max(0, min(most, self._scheduler.spare_in(home) // 4)), home)

    def borrow(self, count: int, home: int = 0) -> AbstractContextManager[list[int]]:
        """Blocks for a split prompt. Raises LoadFailure if a running request may need them."""
        if count > (spare := max(0, self._scheduler.spare_in(home))):
            raise LoadFailure("full", f"a split prompt needs {count} spare blocks, not {spare}")
        return self.io.scratch(count, home)

    def _carriers(self, most: int, home: int) -> AbstractContextManager[list[int]]:
        """Bundles hold their blocks only for a moment, so they may have half of the spare ones."""
        return self.io.scratch(max(0, min(most, -(-self._scheduler.spare_in(home) // 2))), home)

    async def pack(self, parcels: list[Parcel]) -> None:
        blocks = [block for parcel in parcels for block in (parcel.ref.block, *parcel.contents)]
        await asyncio.shield(self.io.start_on(Pack(parcels), blocks))

    # The scheduler's events.

    def _admitted(self, request: LiveRequest) -> None:
        timeline = request.timeline
        if timeline.admitted_at is None:
            timeline.admitted_at = time.monotonic()
            timeline.stage("queue", timeline.arrived_at).end()

        def check(mask: asyncio.Future[Mask]) -> None:
            if not mask.cancelled() and (error := mask.exception()):
                refuse(request, error)

        # A grammar compiles while its prompt is computed, and a fault in it ends that at once.
        if request.sampling and (first_mask := request.sampling.request_mask()):
            asyncio.wrap_future(first_mask).add_done_callback(check)

    def _preempted(self, request: LiveRequest) -> None:
        loads, tokens = request.loads, request.sequence.computed_tokens
        loads.preempted_until = max(loads.preempted_until, tokens)
        self._metrics.preemptions.inc()
        logger.warning(
            "The paged cache is full: preempted a request with %d tokens of KV.",
            tokens,
            extra={"request_id": request.timeline.request_id},
        )


def _awaits_peer(request: LiveRequest) -> bool:
    if request.state is State.RUNNING or request.handoff is None:
        return False
    return PEER in request.handoff.order([])
