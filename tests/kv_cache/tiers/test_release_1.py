"""A disk tier that release 1 wrote stays a cache of hits. Never write the fixture again.

`kvrelay serve` of that release served the fixture's `model`, with `cache` as its --disk-cache, and
answered PROMPTS. `configs.jsonl` has that release's digest of a config.json of each family.
"""

import json
import shutil
from contextlib import closing
from pathlib import Path
from random import Random

import msgspec
import pytest

from engine.checkpoint import Checkpoint
from engine.models.families import read_config
from engine.ranks.commands import Fetch
from engine.topology import Topology
from kv_cache.keys import fingerprint
from kv_cache.manager import CacheManager
from kv_cache.tiers.entry import entries_of
from kv_cache.tiers.settings import HEADER_BYTES, TierSettings
from tests.support.shared_nodes import Node

FIXTURE = Path(__file__).parents[2] / "fixtures" / "release-1" / "tier"
BLOCK_SIZE = 16
PROMPTS = {None: list(range(3, 36)), "tenant-é": list(range(3, 20))}  # by cache_salt


@pytest.fixture(scope="module")
def checkpoint():
    return Checkpoint.open(str(FIXTURE / "model"))


def full_blocks(layout):
    cache, refs = CacheManager(layout, 16, 256), []
    for salt, tokens in PROMPTS.items():
        sequence = cache.open(tokens, salt)
        assert cache.grow(sequence, len(tokens))
        refs += cache.computed(sequence, len(tokens))
    return sorted(refs, key=lambda ref: ref.depth)


def test_the_same_keys_are_derived_and_every_entry_loads_whole(rig, checkpoint, tmp_path):
    layout = checkpoint.layout(BLOCK_SIZE)
    refs = full_blocks(layout)
    entries = entries_of(refs, range(layout.kv_heads))
    files = {path.stem: path.read_bytes() for path in FIXTURE.glob("cache/kvrelay-v1/*.kv")}
    assert len(files) == 12
    assert {entry.name for entry in entries} == files.keys()

    node = rig(layout=layout, disk_cache=shutil.copytree(FIXTURE / "cache", tmp_path / "cache"))
    node.flush()
    assert all(node.look_up(refs))
    loaded = node.tiers.load("disk", refs).result()
    assert (loaded.count, loaded.cause) == (len(refs), None)
    for name, ref, head in entries:
        assert node.memory.data[ref.block, head].tobytes() == files[name][HEADER_BYTES:]
    assert node.stats().bytes_used == sum(map(len, files.values()))


@pytest.mark.parametrize("tensor_size", [1, 2, 4])
@pytest.mark.parametrize("cuts", [(0, 2), (0, 1, 2)], ids=["one stage", "two stages"])
async def test_every_entry_loads_whole_at_every_topology(checkpoint, tmp_path, cuts, tensor_size):
    layout, folder = (
        checkpoint.layout(BLOCK_SIZE),
        shutil.copytree(FIXTURE / "cache", tmp_path / "c"),
    )
    tiers = TierSettings(disk_cache=folder, cache_timeout=20)
    with closing(Node(layout, Topology(cuts, tensor_size), 16, tiers)) as node:
        assert all(each.flush(20) for each in node.tiers.values())
        for salt, tokens in PROMPTS.items():
            cache = CacheManager(layout, 16, 256)
            refs = cache.candidates(cache.open(tokens, salt), len(tokens) - 1)
            refs, _ = node.place(refs, Random(0))
            replies = await node.io.ask(Fetch("disk", refs), refs)
            assert {(reply.count, reply.cause) for reply in replies} == {(len(refs), None)}
            units = node.get(refs).reshape(-1, layout.unit_bytes)
            for entry, unit in zip(entries_of(refs, range(layout.kv_heads)), units, strict=True):
                stored = (FIXTURE / "cache" / "kvrelay-v1" / f"{entry.name}.kv").read_bytes()
                assert unit.tobytes() == stored[HEADER_BYTES:]


def test_a_quantized_model_keeps_its_keys(checkpoint):
    layout = msgspec.to_builtins(checkpoint.layout(BLOCK_SIZE, "int8"))
    assert fingerprint(layout).hex() == "2024e835f4bd80fcc71980418b850dbe"


def test_every_family_keeps_the_digest_that_roots_its_keys():
    rows = [json.loads(line) for line in (FIXTURE / "configs.jsonl").read_text().splitlines()]
    digests = [read_config(row["config"])[0].normalise().digest() for row in rows]
    assert len(digests) == 10
    assert digests == [row["digest"] for row in rows]
