"""Any two topologies exchange the same bytes and checksums, directly and through tiers."""

import random
from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from engine.ranks.commands import EmptyHostTier, Fetch, LookUp, Store
from engine.topology import Topology
from kv_cache.checksum import Unit, reference_checksum
from kv_cache.holdings import Holdings
from kv_cache.layout import StateLayout, group_layers
from kv_cache.tiers.entry import entries_of
from kv_cache.tiers.settings import HEADER_BYTES, TierSettings
from node.reporting import TierWatcher
from protocol.peers import check_endpoints
from protocol.wire import OWN_STORE
from tests.support.scheduling import layout_of
from tests.support.shared_nodes import (
    Node,
    random_model,
    random_topology,
    random_units,
    sequence_refs,
)
from transfer.commands import Pull, Seal, Unpack, Write
from transfer.geometry import at_home, has_stages


class Pair:
    """A sender with a random sequence's KV, and a receiver with blocks for it."""

    def __init__(self, seed, tiers=None):
        self.rng = rng = random.Random(seed)
        self.layout, layers = layout, _ = random_model(rng)
        self.refs = sequence_refs(layout, rng.randint(1, 10))
        self.units = random_units(layout, self.refs, seed)
        self.sender, self.receiver = (
            Node(layout, random_topology(rng, layers), len(self.refs), tiers) for _ in range(2)
        )
        self.sent, self.senders_home = self.sender.place(self.refs, rng)
        self.wanted, self.home = self.receiver.place(self.refs, rng)
        self.sender.put(self.sent, self.units)
        self.blocks = [ref.block for ref in self.sent]
        self.slots = rng.sample(range(len(self.refs)), len(self.refs))
        self.has_stages = has_stages(self.sender.endpoints, self.receiver.endpoints)
        self.sums = [
            [
                reference_checksum(layout, Unit(ref, head, unit[head]))
                for ref, unit in zip(self.refs, self.units, strict=True)
            ]
            for head in range(layout.kv_heads)
        ]

    async def push(self):
        peers, groups = at_home(self.receiver.endpoints, self.home), [r.group for r in self.refs]
        write = Write(self.sent, self.blocks, peers, self.slots, groups)
        assert checksums(await self.sender.io.ask(write, self.sent)) == self.sums
        return await self.count(Unpack(self.wanted, self.slots, self.sums))

    async def pull(self):
        await self.sender.io.ask(Seal(self.sent), self.sent)
        slots = self.slots[: self.rng.randint(1, len(self.slots)) if self.has_stages else None]
        pull = Pull(self.wanted, slots, self.sender.endpoints, self.blocks, self.sums)
        return await self.count(pull)

    async def count(self, command, node=None):
        refs = command.refs
        return min(reply.count for reply in await (node or self.receiver).io.ask(command, refs))

    def arrived(self):
        return np.array_equal(self.receiver.get(self.wanted), self.units)

    def close(self):
        self.sender.close()
        self.receiver.close()


def checksums(replies):
    return [head for reply in replies for head in reply.checksums]


@pytest.mark.parametrize("way", [Pair.push, Pair.pull])
async def test_a_hand_off_gives_the_bytes_and_checksums_of_one_rank_between_any_topologies(way):
    for seed in range(120):
        pair = Pair(seed)
        check_endpoints(pair.sender.endpoints, pair.layout.kv_heads)
        assert await way(pair) == len(pair.refs), seed
        assert pair.arrived(), seed
        if not pair.has_stages:
            movers = [*pair.sender.movers.values(), *pair.receiver.movers.values()]
            counts = {len(spans) for each in movers for batch in each.batches for _, spans in batch}
            assert counts == {len(pair.refs)}, seed


async def test_one_changed_byte_on_any_stage_ends_the_load_at_its_block():
    for seed in range(60):
        pair = Pair(seed)
        places = np.argwhere(pair.units)
        bad, head, byte = places[pair.rng.randrange(len(places))]
        pair.units[bad, head, byte] ^= 1
        pair.sender.put(pair.sent, pair.units)
        assert await pair.pull() == bad, seed


async def test_what_one_topology_stores_is_format_1_and_a_hit_for_any_other(tmp_path):
    for seed in range(24):
        tiers = TierSettings(
            disk_cache=tmp_path / str(seed),
            cpu_cache=2**20,
            cache_staging_size=2**20,
            cache_timeout=20,
        )
        with closing(Pair(seed, tiers)) as pair:
            layout, refs, sender = pair.layout, pair.refs, pair.sender
            await sender.io.ask(Store(pair.sent, 1.0, confirmed=seed % 2 == 1), pair.sent)
            assert all(each.flush(20) for each in sender.tiers.values())

            files = {path.name.split(".")[0]: path for path in tiers.disk_cache.rglob("*-*-*-*")}
            for at, (name, _, head) in enumerate(entries_of(refs, range(layout.kv_heads))):
                stored, block = files[name].read_bytes(), at // layout.kv_heads
                assert stored[HEADER_BYTES:] == pair.units[block, head].tobytes(), seed
                assert (
                    int.from_bytes(stored[:HEADER_BYTES][-8:], "little") == pair.sums[head][block]
                )

            replies = await pair.receiver.io.ask(LookUp("disk", refs, home=pair.home))
            assert all(all(reply.present) for reply in replies), seed
            assert await pair.count(Fetch("disk", pair.wanted)) == len(refs), seed
            assert pair.arrived(), seed

            if seed % 2 == 0:  # Only a store that nobody waits for reaches the host tier.
                sender.put(pair.sent, ~pair.units)
                assert await pair.count(Fetch("host", pair.sent), sender) == len(refs), seed
                assert np.array_equal(sender.get(pair.sent), pair.units), seed

            bad = pair.rng.randrange(len(refs))
            path = files[entries_of([refs[bad]], range(1))[0].name]
            damaged = bytearray(path.read_bytes())
            damaged[HEADER_BYTES] ^= 1
            path.write_bytes(damaged)
            assert await pair.count(Fetch("disk", pair.wanted)) == bad, seed


async def test_an_entry_whose_padding_is_not_zeros_is_a_hit_at_any_topology(tmp_path):
    """Earlier releases stored what an earlier use of the block had left there."""
    layout, rng = layout_of([None, 8, 8, 8, None]), random.Random(0)
    refs, tiers = sequence_refs(layout, 8), TierSettings(disk_cache=tmp_path, cache_timeout=20)
    units = random_units(layout, refs, 0)
    with closing(Node(layout, Topology((0, 5)), len(refs), tiers)) as old:
        stored, _ = old.place(refs, rng)
        old.put(stored, units)
        old.caches[0]._padding = {}
        await old.io.ask(Store(stored, 1.0, confirmed=True), stored)
    padded = entries_of([refs[min(layout.padding)]], range(1))[0].name
    assert any(next(tmp_path.rglob(f"{padded}.kv")).read_bytes()[-layout.layer_bytes :])
    for topology in Topology((0, 5), 2), Topology((0, 2, 5)), Topology((0, 1, 4, 5), 4):
        with closing(Node(layout, topology, len(refs), tiers)) as node:
            wanted, _ = node.place(refs, rng)
            replies = await node.io.ask(Fetch("disk", wanted), wanted)
            assert {reply.count for reply in replies} == {len(refs)}
            assert np.array_equal(node.get(wanted), units)


async def test_a_block_in_any_home_s_host_tier_is_held_whatever_the_others_lack():
    layout = replace(layout_of(kv_heads=1), planes=1)
    topology, tiers = Topology((0, 1), 2, expert_parallel=True), TierSettings(cpu_cache=2**20)
    holdings = Holdings(layout, ["host"], homes=2)
    with closing(Node(layout, topology, 1, tiers)) as node:
        refs, home = node.place(sequence_refs(layout, 4), random.Random(0))
        watcher = TierWatcher(node.io, holdings)
        await node.io.ask(Store(refs, 1.0), refs)
        await watcher.collect()
        await node.io.ask(LookUp("host", refs, home=1 - home))
        await watcher.collect()
        assert holdings.holds(OWN_STORE, refs[0].key)
        await node.io.ask(EmptyHostTier())
        await watcher.collect()
        assert not holdings.holds(OWN_STORE, refs[0].key)


GEMMA_27B = layout_of([None if layer % 6 == 5 else 1024 for layer in range(62)])
QWEN3_NEXT = replace(
    layout_of(block_size=16, width=256),
    groups=group_layers([None] * 48, tuple(layer for layer in range(48) if layer % 4 < 3)),
    state=StateLayout(36 * 8 * 1072, 128),
)


@pytest.mark.parametrize(
    ("layout", "cuts"),
    [
        (layout_of([None] * 32), (0, 8, 16, 24, 32)),
        (GEMMA_27B, (0, 31, 62)),
        (QWEN3_NEXT, (0, 24, 48)),
    ],
)
def test_a_stage_s_blocks_shrink_with_its_layers(layout, cuts):
    topology = Topology(cuts)
    for rank in range(topology.ranks):
        local = topology.share(layout, rank).local
        assert local.unit_bytes * topology.stages == layout.unit_bytes
        assert (len(local.groups), local.state_blocks) == (len(layout.groups), layout.state_blocks)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ranks: ranks[:2], "skip or repeat a layer"),
        (lambda ranks: [replace(ranks[0], stage=None), *ranks[1:]], "skip or repeat a layer"),
        (lambda ranks: ranks[1:], "hold 0 KV heads"),
        (lambda ranks: [*ranks, ranks[0]], "skip or repeat KV head"),
        (lambda ranks: [replace(ranks[0], home=2), *ranks[1:]], "disagree"),
    ],
)
def test_a_peer_must_hold_each_layer_once_in_each_home(change, message):
    layout = replace(layout_of([None] * 4, kv_heads=1), planes=1)
    ranks = Node(layout, Topology((0, 2, 4), 2, expert_parallel=True), 1).endpoints
    check_endpoints(ranks, 1)
    with pytest.raises(ValueError, match=message):
        check_endpoints(change(ranks), 1)
