import struct
from hashlib import sha256

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kv_cache.keys import BlockRef
from kv_cache.layout import KVLayout, LayerGroup
from kv_cache.memory import BlockMemory
from kv_cache.shares import Share
from kv_cache.tiers.entry import Flaw, entries_of, unpack

LAYOUT = KVLayout(
    block_size=2,
    kv_heads=4,
    planes=2,
    width=4,
    groups=(LayerGroup((0,)), LayerGroup((1,), window=4)),
    config="",
    weights="",
)
REF = BlockRef(bytes(range(16)), group=1, depth=7, tokens=2, block=0)
UNIT = bytes(range(100, 132))

# Caches outlive releases. If these have to change, the format needs a new version.
GOLDEN_NAME = "000102030405060708090a0b0c0d0e0f-1-3-7"
GOLDEN = bytes.fromhex(
    "4b565245 0100 feff 000102030405060708090a0b0c0d0e0f 01000000 03000000 02000000"
    "2000000000000000 000000000000000000000000 aebcb1c9ff3b8041"
    "6465666768696a6b6c6d6e6f707172737475767778797a7b7c7d7e7f80818283"
)


def parse(data):
    memory = BlockMemory(Share(LAYOUT, range(3, 4)), 2)
    [flaw] = unpack(memory, entries_of([REF], memory.heads), [np.frombuffer(data, np.uint8)])
    assert not memory.data[1].any()
    return flaw, memory.data[0].tobytes()


@pytest.mark.parametrize("store", ["disk", "valkey", "s3"], indirect=True)
def test_every_tier_writes_and_reads_the_golden_bytes(rig, store):
    node = rig(layout=LAYOUT, rank=3, ranks=4, **store.options())
    store.put(GOLDEN_NAME, GOLDEN)
    assert node.tiers.load(store.tier, [REF]).result().count == 1
    assert node.memory.data[0].tobytes() == UNIT
    store.delete(GOLDEN_NAME)
    assert node.tiers.store_confirmed([REF], 1.0).result() is None
    assert store.get(GOLDEN_NAME) == GOLDEN


def test_the_golden_checksum_is_the_documented_one():
    seed = int.from_bytes(sha256(REF.key + struct.pack("<II", 1, 3)).digest()[:8], "little")
    total = seed
    for index, word in enumerate(struct.unpack("<4Q", UNIT)):
        mixed = word ^ ((seed + index * 0x9E3779B97F4A7C15) % 2**64)
        total += (mixed % 2**32) * (mixed >> 32) + word
    assert GOLDEN[56:64] == struct.pack("<Q", total % 2**64)


def test_every_flipped_bit_is_damage():
    for bit in range(8 * len(GOLDEN)):
        data = (int.from_bytes(GOLDEN) ^ 1 << bit).to_bytes(len(GOLDEN))
        assert parse(data)[0] is Flaw.CORRUPT


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.integers(0, len(GOLDEN)), st.integers(0, len(GOLDEN)), st.binary(max_size=120))
def test_no_edit_of_an_entry_passes_or_raises(start, length, inserted):
    data = GOLDEN[:start] + inserted + GOLDEN[start + length :]
    assert (parse(data)[0] is None) == (data == GOLDEN)
