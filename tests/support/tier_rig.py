"""One rank's TierSet over a small paged cache, whose blocks hold bytes that follow from the key."""

import asyncio
import random
import time
from hashlib import sha256
from types import SimpleNamespace

import numpy as np
from msgspec.structs import replace

from engine.ranks.tier_commands import handle_tiers
from kv_cache.holdings import Holdings
from kv_cache.keys import BlockRef
from kv_cache.layout import KVLayout, LayerGroup
from kv_cache.memory import BlockMemory
from kv_cache.shares import Share
from kv_cache.tiers.entry import entries_of, entry_bytes
from kv_cache.tiers.settings import TierSettings
from kv_cache.tiers.tier_set import TierSet
from node.reporting import TierWatcher
from protocol.wire import OWN_STORE

LAYOUT = KVLayout(
    block_size=4,
    kv_heads=2,
    planes=2,
    width=64,
    groups=(LayerGroup((0, 1)),),
    config="",
    weights="",
)
ENTRY = entry_bytes(LAYOUT)
BLOCK = LAYOUT.kv_heads * ENTRY
PATIENCE = 60


def prompt(name, blocks, groups=1):
    """Refs of a sequence's full blocks. Prompts of the same name are prefixes of each other."""
    return [
        BlockRef(
            sha256(f"{name}/{depth}".encode()).digest()[:16],
            group,
            depth,
            LAYOUT.block_size,
            depth * groups + group,
        )
        for depth in range(blocks)
        for group in range(groups)
    ]


def with_partial_end(refs, tokens):
    return [*refs[:-1], replace(refs[-1], tokens=tokens)]


def name_of(ref, head=0):
    return entries_of([ref], range(head, head + 1))[0].name


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came about"
        time.sleep(0.02)


class Rig:
    """Its methods use the dearest tier that is on, unless told which."""

    def __init__(self, layout=LAYOUT, rank=0, ranks=1, blocks=256, **options):
        self.settings = TierSettings(**{"cache_timeout": 20} | options)
        self.memory = BlockMemory(Share(layout, layout.heads_of(rank, ranks)), blocks)
        self.tiers = TierSet(self.settings, self.memory, owners=ranks)
        self.tier = self.tiers.names[-1]

    def content(self, ref):
        size = self.memory.layout.unit_bytes
        seeds = [ref.key + bytes([ref.group, head]) for head in self.memory.heads]
        return np.array([bytearray(random.Random(seed).randbytes(size)) for seed in seeds])

    def compute(self, refs):
        for ref in refs:
            self.memory.data[ref.block] = self.content(ref)

    def offer(self, refs, stamp=None):
        """Store, and overwrite the blocks as soon as that is allowed."""
        self.compute(refs)
        self.tiers.store(refs, stamp or time.time()).result(PATIENCE)
        self.memory.data[[ref.block for ref in refs]] = 0xEE

    def store(self, refs, stamp=None):
        self.offer(refs, stamp)
        self.flush()

    def confirm(self, refs):
        self.compute(refs)
        return self.tiers.store_confirmed(refs, time.time()).result(PATIENCE)

    def flush(self):
        assert self.tiers.flush(PATIENCE)

    def look_up(self, refs, tier=None):
        return self.tiers.look_up(tier or self.tier, refs).result(PATIENCE)

    def load(self, refs, tier=None):
        """(count, cause), having checked the bytes of every full block that is said to be good."""
        self.memory.data[:] = 0xDD
        loaded = self.tiers.load(tier or self.tier, refs).result(PATIENCE)
        for ref in refs[: loaded.count]:
            if ref.tokens == self.memory.layout.block_size:
                assert np.array_equal(self.memory.data[ref.block], self.content(ref))
        return loaded.count, loaded.cause

    def stats(self, tier=None):
        return self.tiers.stats()[tier or self.tier]


class Watched:
    """What a node learns of a rig's dearest tier."""

    def __init__(self, rig):
        self.rig, self.holdings = rig, Holdings(LAYOUT, rig.tiers.names)
        self._watcher = TierWatcher(SimpleNamespace(ask=self._ask), self.holdings)
        rig.flush()

    async def _ask(self, command):
        [result] = results = [handle_tiers(self.rig.tiers, None, command).result()]
        self.store = result.reports[self.rig.tier].store or OWN_STORE
        return results

    def depths(self, refs):
        asyncio.run(self._watcher.collect())
        return [ref.depth for ref in refs if self.holdings.holds(self.store, ref.key)]
