"""Blocks on a device against blocks in the host: the same bytes, sums and stored entries."""

import random

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from engine.kernels.cuda import use_device
from kv_cache.keys import BlockRef
from kv_cache.memory import BlockMemory, zeroed_rows
from kv_cache.parts import parts_of, seal_parts, with_families
from kv_cache.shares import Share, Stage
from kv_cache.tiers.entry import Flaw, entries_of, entry_bytes, pack, unpack
from tests.support.each_device import on_each_device
from tests.support.scheduling import layout_of
from tests.support.shared_nodes import random_model, sequence_refs

LAYOUT, HEADS = layout_of([None] * 2, kv_heads=4), range(2, 4)
REFS = [BlockRef(bytes([n]) * 16, 0, n, held, at) for n, (held, at) in enumerate([(4, 3), (3, 1)])]


@pytest.fixture
def twins(device, monkeypatch):
    """Makes a host memory and a device memory with the same random bytes."""
    place = use_device(device)
    from engine.kernels.cuda import memory as device_memory

    monkeypatch.setattr(device_memory, "BATCH_BYTES", 3 * LAYOUT.unit_bytes)  # splits a block

    def make(seed):
        host, ours = (
            BlockMemory(Share(LAYOUT, HEADS), 5),
            device_memory.DeviceMemory(Share(LAYOUT, HEADS), 5, place),
        )
        host.data[:] = np.random.default_rng(seed).integers(256, size=host.data.shape)
        ours.data.copy_(torch.from_numpy(host.data))
        return host, ours

    yield make
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.default_stream())


def same(host, ours):
    return np.array_equal(host.data, ours.data.cpu().numpy())


@on_each_device
def test_sealing_and_unpacking_give_the_sums_and_bytes_of_the_host(twins):
    (host, ours), (host_inbox, our_inbox) = twins(0), twins(1)
    assert ours.seal(REFS) == host.seal(REFS) and same(host, ours)
    assert ours.unpack(our_inbox, REFS, [0, 4]) == host.unpack(host_inbox, REFS, [0, 4])
    assert same(host, ours)


@on_each_device
def test_entries_are_those_of_the_host_and_damage_is_found(twins):
    entries = entries_of(REFS, HEADS)
    stored = [zeroed_rows(len(entries), entry_bytes(LAYOUT)) for _ in range(2)]
    for memory, slots in zip(twins(0), stored, strict=True):
        pack(memory, entries, list(slots))
    assert np.array_equal(*stored)

    stored[0][1, 70] ^= 1
    host, ours = twins(1)
    for memory in (host, ours):
        flaws = unpack(memory, entries, [None, *stored[0][1:]])
        assert flaws == [Flaw.MISSING, Flaw.CORRUPT, None, None]
    assert same(host, ours)


@on_each_device
@pytest.mark.parametrize("seed", [1, 5, 7])
def test_a_stage_s_parts_are_copied_and_summed_as_in_the_host(device, seed):
    place, rng = use_device(device), random.Random(seed)
    from engine.kernels.cuda.memory import DeviceMemory

    layout, layers = random_model(rng)
    refs = [replace(ref, block=at) for at, ref in enumerate(sequence_refs(layout, 2))]
    for stage in Stage(0, layers // 2, layers), Stage(layers // 2, layers, layers), None:
        share = Share(layout, range(1), stage)
        host, ours = BlockMemory(share, len(refs)), DeviceMemory(share, len(refs), place)
        parts = [part for ref in with_families(layout, refs) for part in parts_of(share, ref, 0)]
        data = [np.frombuffer(rng.randbytes(part.size), np.uint8) for part in parts]
        copies = [np.empty_like(each) for each in data]
        for memory in (host, ours):
            memory.write_parts(parts, data)
        ours.read_parts(parts, copies)
        assert all(map(np.array_equal, data, copies))
        sums = [seal_parts(memory, refs) if stage else memory.seal(refs) for memory in (host, ours)]
        assert sums[0] == sums[1] and same(host, ours)
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.default_stream())
