"""Carries what a node's caches hold from its ranks to its `Holdings`, and on to each proxy."""

import asyncio
from collections.abc import Callable

from engine.ranks.block_io import BlockIO
from engine.ranks.commands import GetTierReports
from kv_cache.holdings import Holdings, place_of
from kv_cache.keys import BlockRef
from protocol.wire import Frame

PAUSE_SECONDS = 0.02
"""The least time between two reports to a proxy, so that a snapshot crowds out no tokens."""


async def report_holdings(holdings: Holdings, most: int, next_frame: Callable[[], Frame]) -> None:
    """Keep one proxy up to date, until cancelled."""
    due = asyncio.Event()
    with holdings.feed(most, due.set) as feed:
        while True:
            await due.wait()
            due.clear()
            next_frame().holdings = feed.take()
            await asyncio.sleep(PAUSE_SECONDS)


class TierWatcher:
    def __init__(self, io: BlockIO, holdings: Holdings) -> None:
        self._io = io
        self._holdings = holdings
        self._doubts: dict[str, list[BlockRef]] = {}

    async def collect(self) -> None:
        """Ask the ranks once for what their tiers have seen."""
        holdings, doubts, self._doubts = self._holdings, self._doubts, {}
        ranks = [result.reports for result in await self._io.ask(GetTierReports(doubts))]
        stores = {}
        for tier in ranks[0]:
            reports = [rank[tier] for rank in ranks if tier in rank]
            for report in reports:
                for seen in report.sightings:
                    note = holdings.gain if seen.held else holdings.miss
                    note(place_of(tier, report.home), seen.key, seen.group, seen.depth)
            if all(report.store for report in reports):
                # Ranks on several machines may each have a disk, and a hit needs them all.
                stores[tier] = "+".join(dict.fromkeys(str(report.store) for report in reports))
                self._doubts[tier] = holdings.doubts(tier, min(report.room for report in reports))
        holdings.share(stores)
