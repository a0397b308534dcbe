"""The rest of the node's own paged cache, as a source for a sequence in one of its homes."""

import asyncio

from engine.draft_loads import DraftLoads
from engine.live_request import LiveRequest
from engine.plan import StepPlan
from engine.ranks.block_io import BlockIO
from engine.request import Load
from kv_cache.manager import CacheManager


class OtherHomes:
    def __init__(self, cache: CacheManager, io: BlockIO, drafts: DraftLoads | None) -> None:
        self._cache = cache
        self._io = io
        self._drafts = drafts

    def have_more_for(self, request: LiveRequest) -> bool:
        cache, sequence = self._cache, request.sequence
        if cache.pool.homes == 1:
            return False
        return cache.hit_anywhere(sequence, request.reusable) > sequence.computed_tokens

    async def look_up(self, load: Load[LiveRequest]) -> int:
        return self._cache.hit_anywhere(load.request.sequence, load.end)

    async def fetch(self, load: Load[LiveRequest]) -> None:
        """A block that was evicted since the look-up ends the load. It is a miss, not a failure."""
        copies = []
        for ref in load.refs:
            if (block := self._cache.pool.find_anywhere(ref.key, ref.group)) is None:
                break
            copies.append((block, ref.block))
        drafter = self._drafts.copy(copies) if self._drafts else None
        plan = StepPlan([], copies=copies, drafter=drafter)
        blocks = [block for copy in reversed(copies) for block in copy]
        await asyncio.shield(self._io.run_between_steps(plan, blocks))
        load.verified = len(copies)
