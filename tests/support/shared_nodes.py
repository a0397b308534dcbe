"""The caches of a node's ranks, with real movers and tiers, in one process and without a model.

`Node.put` and `Node.get` reach the memory as the kernels do, by each rank's own layout. They know
nothing of pieces or spans, so they are an oracle for those.
"""

import asyncio
import ctypes
import random
import socket
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
from msgspec.structs import replace

from engine.ranks.block_io import BlockIO
from engine.ranks.dispatch import Dispatch
from engine.ranks.tier_commands import handle_tiers
from engine.topology import Topology
from kv_cache.keys import BlockRef
from kv_cache.layout import KVLayout, StateLayout, group_layers
from kv_cache.memory import BlockMemory
from kv_cache.pool import BlockPool
from kv_cache.tiers.assembly import serve_parts
from kv_cache.tiers.tier_set import TierSet
from protocol.peers import RankEndpoint, Region
from transfer.commands import TransferCommand
from transfer.mover import Mover
from transfer.worker import advance

LINE_BYTES = 16


def random_model(rng):
    """(its layout, its number of layers): plain, with windows, with a state, or with MLA."""
    kind, layers = rng.choice(["plain", "windows", "state", "latent"]), rng.randint(2, 11)
    windows = [rng.choice([None, 8, 8, 8]) if kind == "windows" else None for _ in range(layers)]
    recurrent = rng.sample(range(layers), rng.randint(1, layers - 1)) if kind == "state" else []
    layout = KVLayout(
        block_size=4 if recurrent else rng.choice([3, 4]),
        kv_heads=1 if kind == "latent" else rng.choice([1, 2, 4]),
        planes=1 if kind == "latent" else 2,
        width=rng.choice([3, 8]),
        groups=group_layers(windows, tuple(recurrent)),
        kv_dtype=rng.choice(["bfloat16", "fp8"]),
        config="",
        weights="",
    )
    if recurrent:
        size = rng.choice([LINE_BYTES, 40])
        layout = replace(layout, state=StateLayout(len(recurrent) * rng.randint(1, 9), size))
    return layout, layers


def random_topology(rng, layers):
    cuts = sorted(rng.sample(range(1, layers), rng.randint(0, min(3, layers - 1))))
    return Topology((0, *cuts, layers), rng.choice([1, 2, 4]), rng.random() < 0.6)


def sequence_refs(layout, tokens):
    """The blocks of a hand-off of so many tokens, not yet placed."""
    size, refs = layout.block_size, []
    for depth in range(-(-tokens // size)):
        key, held = bytes([depth]) * 16, min(size, tokens - depth * size)
        refs += [BlockRef(key, group, depth, held, -1) for group in range(len(layout.groups))]
    return refs + [BlockRef(key, group, depth, size, -1) for group in layout.state_groups]


def random_units(layout, refs, seed):
    """[refs, heads, unit_bytes], with zeros wherever a unit holds nothing."""
    shape = len(refs), layout.kv_heads, layout.unit_bytes
    units = np.random.default_rng(seed).integers(1, 256, shape, np.uint8)
    for unit, ref in zip(units, refs, strict=True):
        unit.reshape(-1, layout.block_size, layout.row_bytes)[:, ref.tokens :] = 0
        unit[:, layout.padding.get(ref.group, layout.unit_bytes) :] = 0
    return units


class CopyingMover(Mover):
    """Its transfers are plain copies. It notes each one's spans."""

    def __init__(self, cache, inbox):
        self._cache, self._inbox, self.batches = cache, inbox, []
        self._worker = SimpleNamespace(submit=self._run)
        self._connections = SimpleNamespace(
            transfer=self._copy, copies_itself=lambda _: False, unless_failed=lambda _, task: task
        )
        share = cache.share
        self.endpoint = RankEndpoint(
            *("", b"", share.heads.start, len(share.heads)),
            *(Region(memory.address, memory.blocks) for memory in (cache, inbox)),
            stage=share.stage,
            home=share.home.number,
            homes=share.home.homes,
        )

    def _run(self, task):
        future = Future()
        while advance(task, future):
            pass
        return future

    def _copy(self, direction, batch):
        self.batches.append(batch)
        for _, spans in batch:
            for local, remote, size in spans:
                ends = (remote, local) if direction == "write" else (local, remote)
                ctypes.memmove(*ends, size)
        yield


class Node:
    """Its memory starts as noise, like a cache that has served other requests."""

    def __init__(self, layout, topology, blocks, tiers=None):
        self.layout, self.topology, self.blocks = layout, topology, blocks
        self.caches, self.movers, self.tiers, self._channels = {}, {}, {}, []
        for rank in topology.owners(layout):
            cache, inbox = (BlockMemory(topology.share(layout, rank), blocks) for _ in range(2))
            for memory in (cache, inbox):
                noise = np.random.default_rng(rank).integers(256, size=memory.data.shape)
                memory.data[:] = noise
            self.caches[rank], self.movers[rank] = cache, CopyingMover(cache, inbox)
        for rank in self.caches if tiers else ():
            self.tiers[rank] = TierSet(tiers, self.caches[rank], len(self.caches), self._link(rank))
        self.endpoints = [mover.endpoint for mover in self.movers.values()]
        self.homes = self.endpoints[0].homes
        self._pool = BlockPool(blocks * self.homes, homes=self.homes)
        self.io = BlockIO(Dispatch(topology, layout, self._call), self._pool, lambda: None)

    def place(self, refs, rng: random.Random):
        """Give the refs blocks of one home, in a random order. Returns them, and the home."""
        home = rng.randrange(self.homes)
        blocks = [self._pool.take(home) for _ in refs]
        rng.shuffle(blocks)
        return [replace(ref, block=block) for ref, block in zip(refs, blocks, strict=True)], home

    def put(self, refs, units):
        for held, whole in self._views(refs, units):
            held[:] = whole

    def get(self, refs):
        units = np.zeros((len(refs), self.layout.kv_heads, self.layout.unit_bytes), np.uint8)
        for held, whole in self._views(refs, units):
            whole[:] = held
        return units

    def close(self):
        for each in (*self.tiers.values(), *self._channels):
            each.close()

    def _views(self, refs, units):
        """Pairs of the same bytes, in a rank's memory and in `units`."""
        index = {(ref.group, ref.depth): at for at, ref in enumerate(refs)}
        for cache in self.caches.values():
            share, data = cache.share, cache.data
            if not share.home.holds(refs[0].block):
                continue
            heads = slice(share.heads.start, share.heads.stop)
            for size, (group, at), (own_group, own_at) in self._items(share):
                for depth in {ref.depth for ref in refs if ref.group == group}:
                    block = share.home.place(refs[index[own_group, depth]].block)
                    whole = units[index[group, depth], heads, at * size :]
                    yield data[block, :, own_at * size :][:, :size], whole[:, :size]

    def _items(self, share):
        """Each layer and line that a rank holds: its bytes, and (group, index) in both layouts."""
        layout, local = self.layout, share.local
        places, own_places = _layer_places(layout), _layer_places(local)
        first, stop, total = share.stage or (0, *[self.topology.cuts[-1]] * 2)
        for layer in range(first, stop):
            if layer in places:
                yield layout.layer_bytes, places[layer], own_places[layer]
        if recurrent := [layer for layer in range(total) if layer not in places]:
            size, each = layout.state.line_bytes, layout.state.lines // len(recurrent)
            own = [at for at, layer in enumerate(recurrent) if first <= layer < stop]
            lines = [at * each + line for at in own for line in range(each)]
            for own_line, line in enumerate(lines):
                yield size, _line_place(layout, line), _line_place(local, own_line)

    def _link(self, rank):
        size, earlier = self.topology.tensor_size, []
        for other in range(rank + size, self.topology.ranks, size) if rank < size else ():
            ours, theirs = socket.socketpair()
            threading.Thread(target=serve_parts, args=(self.caches[other], theirs)).start()
            earlier.append((self.caches[other].share, ours))
            self._channels.append(ours)
        return earlier

    def _call(self, rank, command):
        if isinstance(command, TransferCommand):
            return asyncio.wrap_future(self.movers[rank].handle(command))
        return asyncio.wrap_future(handle_tiers(self.tiers[rank], None, command))


def _layer_places(layout):
    groups = enumerate(layout.groups)
    return {layer: (at, slot) for at, group in groups for slot, layer in enumerate(group.layers)}


def _line_place(layout, line):
    block, at = divmod(line, layout.unit_bytes // layout.state.line_bytes)
    return layout.state_groups[block], at
