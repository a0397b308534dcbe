"""Blocks on the device move, clear and sum exactly as on the CPU."""

import numpy as np
import pytest
import torch

from engine.kernels.cuda import blocks
from kv_cache.keys import BlockRef
from kv_cache.layout import KVLayout, LayerGroup
from kv_cache.memory import BlockMemory
from kv_cache.shares import Share

HEADS = range(2, 4)


def filled(width, device, **more):
    groups = (LayerGroup((0, 1)),)
    shape = {"block_size": 17, "kv_heads": 4, "planes": 2, "width": width}
    layout = KVLayout(**shape, **more, groups=groups, config="", weights="")
    memory = BlockMemory(Share(layout, HEADS), 5)
    memory.data[:] = np.random.default_rng(0).integers(0, 256, memory.data.shape)
    return memory, torch.from_numpy(memory.data).to(device, copy=True)


@pytest.mark.parametrize(
    ("width", "more"),
    [(128, {}), (6, {}), (23, {}), (32, {"kv_dtype": "fp8"}), (24, {"index_width": 8})],
)
def test_sealing_gives_the_cpu_s_bytes_and_checksums(device, width, more):
    memory, data = filled(width, device, **more)
    refs = [BlockRef(bytes([n]) * 32, n % 2, 0, n, block) for n, block in [(17, 4), (1, 0), (7, 2)]]
    before = blocks.unsigned(blocks.checksums(memory.layout, data, HEADS, refs))
    blocks.clear_unheld(memory.layout, data, refs)
    assert before == memory.seal(refs)
    assert np.array_equal(data.cpu(), memory.data)


@pytest.mark.parametrize("width", [128, 23])
def test_gather_and_scatter_move_the_named_blocks_and_no_others(device, width):
    memory, data = filled(width, device)
    staged = blocks.gather(data, [3, 0])
    assert np.array_equal(staged.cpu(), memory.data[[3, 0]])
    blocks.scatter(data, [1, 4], staged)
    assert np.array_equal(data.cpu(), memory.data[[0, 3, 2, 3, 0]])
    assert len(blocks.gather(data, [])) == 0


@pytest.mark.parametrize("block", [-1, 5])
def test_a_block_outside_the_memory_is_an_error(device, block):
    memory, data = filled(8, device)
    with pytest.raises(ValueError, match="not all among 5"):
        blocks.gather(data, [0, block])
    with pytest.raises(ValueError, match="not all among 5"):
        blocks.checksums(memory.layout, data, HEADS, [BlockRef(bytes(32), 0, 0, 1, block)])
