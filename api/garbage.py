"""Keeps garbage collections from stalling streams.

A collection walks every object of its generations, and an open request has about 200. With
thousands of them, a full collection takes longer than several token gaps. Yet it finds next to
nothing, since reference counts free a request's objects. So Python collects only young objects, a
few thousand at a time, and the full collections are made here.

Python counts objects, and not their bytes. A closed TLS connection leaves a cycle of a few objects
with a buffer of 256 KB, so a quiet service is also *swept* by the clock.
"""

import asyncio
import ctypes
import gc
import sys
import time

_YOUNG_OBJECTS = 2000
_NEVER = 2**31 - 1
_FEW_TASKS = 200
"""A request has about three."""
_BLOCKS_PER_TASK = 1000
"""Of Python's allocator. This is ample, unless prompts are long."""
_DUE_AFTER = 10
"""Collections that have made objects old."""
_SWEEP_SECONDS = 60.0
_SWEEP_SHARE = 1e-4
"""Slow sweeps are spaced further apart, so that they take at most this share of the time."""


class Collector:
    """Make it once the service is set up. What exists by then is never walked again."""

    def __init__(self) -> None:
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS, 1, _NEVER)
        self._blocks_kept = sys.getallocatedblocks()
        self._sweep_at = time.monotonic() + _SWEEP_SECONDS

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.collect_if_due()
            self.sweep_if_due()

    def collect_if_due(self) -> None:
        """When it is cheap, or else when cycles may hold as much memory as all the rest."""
        if gc.get_count()[2] < _DUE_AFTER:
            return
        tasks = len(asyncio.all_tasks())
        unexplained = sys.getallocatedblocks() - _BLOCKS_PER_TASK * tasks
        if tasks <= _FEW_TASKS or unexplained > 2 * self._blocks_kept:
            self._collect()

    def sweep_if_due(self) -> None:
        if (began := time.monotonic()) >= self._sweep_at and len(asyncio.all_tasks()) <= _FEW_TASKS:
            self._collect()
            return_freed_memory()
            self._sweep_at = began + max(_SWEEP_SECONDS, (time.monotonic() - began) / _SWEEP_SHARE)

    def _collect(self) -> None:
        gc.collect()
        self._blocks_kept = sys.getallocatedblocks()


def return_freed_memory() -> None:
    """glibc keeps what has been freed between blocks in use, unless it is asked to trim."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
