"""Blocks on a device against blocks in the host: the same bytes, sums and stored entries."""

import numpy as np
import pytest
import torch

from engine.kernels.cuda import use_device
from kv_cache.keys import BlockRef
from kv_cache.memory import BlockMemory, zeroed_rows
from kv_cache.shares import Share
from kv_cache.tiers.entry import Flaw, entries_of, entry_bytes, pack, unpack
from tests.support.each_device import on_each_device
from tests.support.scheduling import layout_of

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
