"""Keeps garbage collections from stalling streams.

A collection walks every object of its generations, and an open request has about 200. With
thousands of them, a full collection takes longer than several token gaps. Yet it finds next to
nothing, since reference counts free a request's objects. So Python collects only young objects, a
few thousand at a time, and the full collections are made here.
"""

import asyncio
import gc
import sys

_YOUNG_OBJECTS = 2000
_NEVER = 2**31 - 1
_FEW_TASKS = 200
"""A request has about three."""
_BLOCKS_PER_TASK = 1000
"""Of Python's allocator. This is ample, unless prompts are long."""
_DUE_AFTER = 10
"""Collections that have made objects old."""


class Collector:
    """Make it once the proxy is set up. What exists by then is never walked again."""

    def __init__(self) -> None:
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS, 1, _NEVER)
        self._blocks_kept = sys.getallocatedblocks()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.collect_if_due()

    def collect_if_due(self) -> None:
        """When it is cheap, or else when cycles may hold as much memory as all the rest."""
        if gc.get_count()[2] < _DUE_AFTER:
            return
        tasks = len(asyncio.all_tasks())
        unexplained = sys.getallocatedblocks() - _BLOCKS_PER_TASK * tasks
        if tasks <= _FEW_TASKS or unexplained > 2 * self._blocks_kept:
            gc.collect()
            self._blocks_kept = sys.getallocatedblocks()
