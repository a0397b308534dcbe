"""A node's tiers, as sources on the load path."""

import asyncio
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from engine.draft_loads import DraftLoads
from engine.live_request import LiveRequest
from engine.plan import StepPlan
from engine.ranks import commands
from engine.ranks.block_io import BlockIO, require_all
from engine.ranks.commands import Result
from engine.request import Load
from kv_cache.keys import BlockRef
from kv_cache.manager import CacheManager

_Places = set[tuple[int, int]]
"""Blocks of one sequence, as (group, depth)."""
_MOST_BORROWED = 512
"""How many blocks of another home a load takes at a time. Each may evict a cached one there."""


class TierSource:
    def __init__(self, cache: CacheManager, io: BlockIO, drafts: DraftLoads | None) -> None:
        self._cache = cache
        self._io = io
        self._drafts = drafts

    async def look_up(self, load: Load[LiveRequest]) -> int:
        return await self._hit(load, load.request.sequence.home)

    async def _hit(self, load: Load[LiveRequest], home: int) -> int:
        """How far the tier reaches, as the ranks of this home see it."""
        sequence, size = load.request.sequence, self._cache.block_size
        handoff = load.request.handoff
        # Only a hand-off through the store leaves a partial block there.
        stored = handoff and handoff.report and handoff.report.transport == "store"
        end = load.end if stored else load.end - load.end % size
        if end <= load.start:
            return load.start
        found = await self._find(load, self._cache.candidates(sequence, end), home)
        if not _has_all(found, self._cache.lacking_kv(sequence, load.start, end)):
            end = self._cache.longest_hit(sequence, end, lambda *place: place in found)
        if sequence.state is None:
            return end
        hit = await self._last_state(load, end, found)
        sequence.state.note_match(hit, end)
        return hit

    async def fetch(self, load: Load[LiveRequest]) -> None:
        result = await self._bring(load, load.refs)
        load.verified = result.count
        require_all([result])
        if self._drafts:
            await self._drafts.from_tier(load, self._home_of(load), partial(self._bring, load))

    def _home_of(self, load: Load[LiveRequest]) -> int:
        """The home whose ranks read the tier."""
        return load.request.sequence.home

    async def _bring(self, load: Load[LiveRequest], refs: list[BlockRef]) -> Result:
        """Fill these blocks. The result is that of the rank that got least far."""
        replies = await self._io.ask(commands.Fetch(load.source, refs), refs)
        return min(replies, key=lambda reply: (reply.count, reply.cause is None))

    async def _last_state(self, load: Load[LiveRequest], reach: int, kv: _Places) -> int:
        """The last position up to `reach` at which the tier has a whole state, and the `kv` for it.

        One is most often near the end, so it asks from there, in batches that grow.
        """
        cache, sequence, size = self._cache, load.request.sequence, self._cache.block_size
        ends: list[int] = [*range(load.start - load.start % size + size, reach, size), reach]
        count = 8
        while ends and ends[-1] > load.start:
            signs = {end: cache.sign_of_state(sequence, end) for end in ends[-count:]}
            there = await self._find(load, list(signs.values()), sequence.home)
            for end in [end for end in reversed(signs) if _has_all(there, [signs[end]])]:
                found = kv | await self._find(load, cache.state_at(sequence, end), sequence.home)
                if _has_all(found, cache.lacking(sequence, load.start, end)):
                    return end
            ends, count = ends[:-count], 8 * count
        return load.start

    async def _find(self, load: Load[LiveRequest], refs: list[BlockRef], home: int) -> _Places:
        replies = await self._io.ask(commands.LookUp(load.source, refs, home=home))
        answers = zip(refs, *(reply.present for reply in replies), strict=True)
        return {(ref.group, ref.depth) for ref, *present in answers if all(present)}


def _has_all(found: _Places, refs: list[BlockRef]) -> bool:
    return all((ref.group, ref.depth) in found for ref in refs)


class HostTiersOfHomes(TierSource):
    """Each home has a host tier of its own, and a sequence may return to another home.

    Its blocks are then loaded into spare ones of the home that has them, and copied between steps.
    """

    def __init__(
        self,
        cache: CacheManager,
        io: BlockIO,
        drafts: DraftLoads | None,
        spare_in: Callable[[int], int],
    ) -> None:
        super().__init__(cache, io, drafts)
        self._spare_in = spare_in
        self._best_homes = WeakKeyDictionary[Load[LiveRequest], int]()

    async def look_up(self, load: Load[LiveRequest]) -> int:
        own, every = load.request.sequence.home, range(self._cache.pool.homes)
        homes = [own, *(home for home in every if home != own and self._spare_in(home) > 0)]
        hits = await asyncio.gather(*(self._hit(load, home) for home in homes))
        self._best_homes[load] = homes[hits.index(max(hits))]
        return max(hits)

    def _home_of(self, load: Load[LiveRequest]) -> int:
        return self._best_homes[load]

    async def _bring(self, load: Load[LiveRequest], refs: list[BlockRef]) -> Result:
        if (home := self._home_of(load)) == load.request.sequence.home:
            return await super()._bring(load, refs)
        done = 0
        while done < len(refs):
            # Half of the spare blocks are left for the streams of that home to grow into.
            if (most := min(_MOST_BORROWED, -(-self._spare_in(home) // 2))) <= 0:
                return Result("full", "the rank that stored them has no spare block", count=done)
            turn = await self._bring_through(home, load, refs[done : done + most])
            done += turn.count
            if turn.cause:
                return replace(turn, count=done)
        return Result(count=done)

    async def _bring_through(
        self, home: int, load: Load[LiveRequest], refs: list[BlockRef]
    ) -> Result:
        with self._io.scratch(len(refs), home) as blocks:
            borrowed = [replace(ref, block=block) for ref, block in zip(refs, blocks, strict=True)]
            result = await super()._bring(load, borrowed)
            copies = [(blocks[at], refs[at].block) for at in range(result.count)]
            held = [block for copy in copies for block in copy]
            await asyncio.shield(self._io.run_between_steps(StepPlan([], copies=copies), held))
        return result
