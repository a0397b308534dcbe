"""A drafter's KV on the load path. Its bundles follow the model's KV, from the same source.

They pass through spare blocks. Whatever goes wrong with them costs no load and no request: a draft
model computes what it lacks, and a head drafts without it.
"""

import asyncio
import logging
from bisect import bisect_right
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from itertools import accumulate
from typing import Any

from msgspec.structs import replace

from engine.draft_plan import Bundle, DraftPlan
from engine.errors import LoadFailure
from engine.live_request import PEER, LiveRequest
from engine.metrics import EngineMetrics
from engine.plan import StepPlan
from engine.ranks import commands
from engine.ranks.block_io import BlockIO, require_all
from engine.ranks.range_commands import Pack
from engine.request import Load
from kv_cache.keys import BlockRef
from kv_cache.manager import Sequence
from kv_cache.shadows import Run, Shadows

logger = logging.getLogger(__name__)

Fill = Callable[[list[BlockRef]], Awaitable[None]]
"""Brings bundles into these blocks, and verifies them. Raises LoadFailure if some do not come."""
Bring = Callable[[list[BlockRef]], Awaitable[commands.Result]]
"""The same from a tier, with a result that says how many have come."""

_NOT_FAULTS = ("missing", "full")
"""A source need not have a drafter's KV, and a full node need not carry it."""


class DraftLoads:
    def __init__(
        self,
        shadows: Shadows,
        io: BlockIO,
        spare_blocks: Callable[[int, int], AbstractContextManager[list[int]]],
        metrics: EngineMetrics,
        has_tiers: bool,
    ) -> None:
        self.runs = shadows.runs
        self._shadows = shadows
        self._io = io
        self._spare_blocks = spare_blocks
        self._metrics = metrics
        self._has_tiers = has_tiers
        self._unpacking: set[asyncio.Future[Any]] = set()
        self._storing: set[asyncio.Future[Any]] = set()

    @property
    def holds_blocks(self) -> bool:
        """Whether work that ends by itself does."""
        return bool(self._unpacking or self._storing)

    def lacking(self, load: Load[LiveRequest]) -> list[Run]:
        """The load's own runs, and any before them that are not in place."""
        sequence = load.request.sequence
        return self.runs(sequence, self._shadows.reach(sequence, 0, load.start), load.end)

    async def receive(
        self, load: Load[LiveRequest], runs: list[Run], fill: Fill, verified: Callable[[], int]
    ) -> None:
        """Take the bundles of these runs, once all of the load's own blocks have come.

        `verified` says how many of the leading blocks were good, if `fill` fails.
        """
        with self._carriers(load.request.sequence, runs) as carried:
            arrived = carried
            try:
                if carried:
                    await fill([ref for run in carried for ref in run.refs])
                if len(carried) < len(runs):
                    raise LoadFailure("full", "this node has too few spare blocks")
            except LoadFailure as failure:
                ends = list(accumulate(len(run.refs) for run in carried))
                arrived = carried[: bisect_right(ends, verified())]
                self._failed(load, failure, runs[len(arrived) :])
            if arrived:
                self._unpack(load, arrived)

    def copy(self, copies: list[tuple[int, int]]) -> DraftPlan:
        """The drafter's part of a plan that copies these (from, to) blocks."""
        return DraftPlan(copies=[pair for pair in copies if self._shadows.copy(*pair)])

    async def from_tier(self, load: Load[LiveRequest], home: int, bring: Bring) -> None:
        """Take the bundles that the ranks of this home find in the load's tier."""
        fetched: list[commands.Result] = []

        async def fetch(refs: list[BlockRef]) -> None:
            fetched.append(await bring(refs))
            require_all(fetched)

        runs = self.lacking(load)
        refs = [ref for run in runs for ref in run.refs]
        replies = await self._io.ask(commands.LookUp(load.source, refs, home=home))
        answers = zip(refs, *(reply.present for reply in replies), strict=True)
        missing = {ref.key for ref, *present in answers if not all(present)}
        there = [run for run in runs if run.refs[0].key not in missing]
        await self.receive(load, there, fetch, lambda: fetched[0].count if fetched else 0)

    @asynccontextmanager
    async def packed(self, sequence: Sequence, runs: list[Run]) -> AsyncIterator[list[Run]]:
        """The leading runs that this node has and can carry, each with the blocks that hold it."""
        if self._unpacking:
            await asyncio.wait(self._unpacking)
        if not self._shadows.is_head:  # A draft model cannot do with blanks.
            whole = [self._shadows.is_whole(sequence, run) for run in runs]
            runs = runs[: [*whole, False].index(False)]
        with self._carriers(sequence, runs) as carried:
            await asyncio.shield(self._pack(sequence, carried))
            yield carried

    async def store_confirmed(self, export: LiveRequest) -> None:
        """Leave an export's bundles in the shared tiers, for a hand-off through them."""
        sequence = export.sequence
        async with self.packed(sequence, self.runs(sequence, 0, export.prompt_len)) as runs:
            refs = [ref for run in runs for ref in run.refs]
            store = commands.Store(refs, export.timeline.stamp, confirmed=True)
            if causes := [reply.cause for reply in await self._io.ask(store, refs) if reply.cause]:
                extra = {"request_id": export.timeline.request_id}
                logger.warning("The drafter's KV was not stored (%s).", causes[0], extra=extra)

    def store(self, request: LiveRequest, run: Run) -> None:
        """Offer the tiers a run that has become whole. Its blocks are held from now on."""
        if not self._has_tiers:
            return
        stack = ExitStack()
        carried = stack.enter_context(self._carriers(request.sequence, [run]))
        if not carried:
            stack.close()
            return
        packing = self._pack(request.sequence, carried)

        async def then_store() -> None:
            with stack:
                await packing
                await self._store(request, carried)

        _track(asyncio.create_task(then_store()), self._storing)

    @contextmanager
    def _carriers(self, sequence: Sequence, runs: list[Run]) -> Iterator[list[Run]]:
        """The leading runs for which there are spare blocks, each placed in its own."""
        with self._spare_blocks(sum(len(run.refs) for run in runs), sequence.home) as blocks:
            free, carried = list(blocks), []
            for run in runs:
                if len(run.refs) > len(free):
                    break
                refs = [replace(ref, block=free.pop()) for ref in run.refs]
                carried.append(run._replace(refs=refs))
            yield carried

    def _pack(self, sequence: Sequence, runs: list[Run]) -> asyncio.Future[list[commands.Result]]:
        bundles = [_bundle(run, self._shadows.contents(sequence, run)) for run in runs]
        return self._io.start_on(Pack(bundles=bundles), _blocks_of(bundles))

    def _store(self, request: LiveRequest, runs: list[Run]) -> asyncio.Future[Any]:
        refs = [ref for run in runs for ref in run.refs]
        return self._io.start(commands.Store(refs, request.timeline.stamp), refs)

    def _unpack(self, load: Load[LiveRequest], runs: list[Run]) -> None:
        """Nothing waits for it: the ranks do it before any step that is planned from now on."""
        shadows, sequence = self._shadows, load.request.sequence
        loaded = (*sequence.awaiting_state, *load.refs)
        blocks = dict(enumerate(sequence.tables[0].blocks))
        blocks |= {ref.depth: ref.block for ref in loaded if ref.group == 0}
        bundles = []
        for run in runs:
            contents = []
            for depth, shadow in shadows.describe(sequence, run.start, run.end):
                block = blocks[depth]
                gained = max(0, shadow.entries - shadows.entries(block))
                contents.append((block, gained and shadow.entries))
                if gained:
                    shadows.note(block, shadow)
                    self._metrics.draft_kv_tokens.labels(load.source).inc(gained)
            bundles.append(_bundle(run, contents))
        plan = StepPlan([], drafter=DraftPlan(bundles))
        _track(self._io.run_between_steps(plan, _blocks_of(bundles)), self._unpacking)
        whole = [run for run in runs if run.end - run.start == shadows.run_tokens]
        if self._has_tiers and whole:
            _track(self._store(load.request, whole), self._storing)

    def _failed(self, load: Load[LiveRequest], failure: LoadFailure, runs: list[Run]) -> None:
        is_fault = failure.cause not in _NOT_FAULTS
        self._metrics.draft_load_failures.labels(load.source).inc(is_fault)
        logger.log(
            logging.WARNING if is_fault else logging.INFO,
            "The drafter's KV for %d tokens did not load from the %s (%s: %s); %s.",
            sum(run.end - run.start for run in runs),
            load.source if load.source == PEER else f"{load.source} tier",
            failure.cause,
            failure,
            "the head drafts without it" if self._shadows.is_head else "recomputing it",
            extra={"request_id": load.request.timeline.request_id},
        )


def _bundle(run: Run, contents: list[tuple[int, int]]) -> Bundle:
    blocks, entries = map(list, zip(*contents, strict=True))
    return Bundle([ref.block for ref in run.refs], blocks, entries)


def _blocks_of(bundles: list[Bundle]) -> list[int]:
    return [block for each in reversed(bundles) for block in (*each.carriers, *each.blocks[::-1])]


def _track(work: asyncio.Future[Any], pending: set[asyncio.Future[Any]]) -> None:
    pending.add(work)
    work.add_done_callback(pending.discard)
