import asyncio
import gc
import sys
import time
import weakref

import pytest

from api.garbage import Collector


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def collector():
    thresholds = gc.get_threshold()
    yield Collector()
    gc.set_threshold(*thresholds)
    gc.unfreeze()


def old_garbage():
    """A cycle that has outlived many young collections."""
    cycle = Cycle()
    survivors = [[] for _ in range(200_000)]
    del survivors
    return weakref.ref(cycle)


async def test_a_busy_proxy_puts_off_a_full_collection_until_it_is_quiet(collector):
    done = asyncio.Event()
    async with asyncio.TaskGroup() as requests:
        for _ in range(300):
            requests.create_task(done.wait())
        garbage = old_garbage()
        collector.collect_if_due()
        was_kept = garbage() is not None
        done.set()
    collector.collect_if_due()
    assert was_kept and garbage() is None


async def test_a_busy_proxy_collects_once_its_memory_has_doubled(collector, monkeypatch):
    blocks, done = sys.getallocatedblocks(), asyncio.Event()
    async with asyncio.TaskGroup() as requests:
        for _ in range(300):
            requests.create_task(done.wait())
        garbage = old_garbage()
        monkeypatch.setattr(sys, "getallocatedblocks", lambda: 3 * blocks + 10**6)
        collector.collect_if_due()
        done.set()
    assert garbage() is None


async def test_a_few_old_cycles_are_swept_within_a_minute(collector, monkeypatch):
    cycle, later = Cycle(), time.monotonic() + 60
    gc.collect()
    garbage = weakref.ref(cycle)
    del cycle
    collector.collect_if_due(), collector.sweep_if_due()
    was_kept = garbage() is not None
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: later)
        collector.sweep_if_due()
    assert was_kept and garbage() is None
