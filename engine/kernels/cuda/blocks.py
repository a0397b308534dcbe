"""Moving and verifying blocks on the device. `data` is uint8 `[blocks, local heads, unit_bytes]`.

Only `unsigned` waits. All else is enqueued on the current stream.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.launch import ceil_div, launch, upload
from kv_cache.checksum import STEP, Part, Words, masks_of, seeds_of
from kv_cache.keys import BlockRef
from kv_cache.layout import KVLayout

_COPY_TILE = 8192  # values of two bytes


def copy_blocks(
    source: Tensor, source_ids: Sequence[int], target: Tensor, target_ids: Sequence[int]
) -> None:
    """The copies run in parallel, so no block may be both a source and a target."""
    if source.shape[1:] != target.shape[1:] or source.device != target.device:
        raise ValueError("blocks are copied between memories of one block shape on one device")
    if len(source_ids) != len(target_ids):
        raise ValueError(f"{len(source_ids)} blocks cannot fill {len(target_ids)}")
    _check(source, source_ids)
    _check(target, target_ids)
    if not len(source_ids):
        return
    pairs = upload(np.stack([source_ids, target_ids], 1).astype(np.int64), source.device)
    size = source.shape[1] * source.shape[2] // 2
    grid = len(pairs), ceil_div(size, _COPY_TILE)
    views = target.view(torch.int16), source.view(torch.int16)
    launch(_copy, grid, *views, pairs, SIZE=size, TILE=_COPY_TILE, num_warps=8)


def gather(data: Tensor, ids: Sequence[int]) -> Tensor:
    staged = data.new_empty(len(ids), *data.shape[1:])
    copy_blocks(data, ids, staged, range(len(ids)))
    return staged


def scatter(data: Tensor, ids: Sequence[int], staged: Tensor) -> None:
    copy_blocks(staged, range(len(ids)), data, ids)


def clear_unheld(layout: KVLayout, data: Tensor, refs: Sequence[BlockRef]) -> None:
    """Zero the rest of partial blocks, so that another request's KV never leaves with them."""
    for ref in refs:
        if ref.tokens < layout.block_size:
            data[ref.block].view(-1, layout.block_size, layout.row_bytes)[:, ref.tokens :].zero_()


def checksums(layout: KVLayout, data: Tensor, heads: range, refs: Sequence[BlockRef]) -> Tensor:
    """kv_cache.checksum's sums of the blocks' units, block after block, as int64 bit patterns."""
    if data.shape[1:] != (len(heads), layout.unit_bytes):
        raise ValueError(f"a block is {len(heads)} units of {layout.unit_bytes} bytes")
    if not all(0 < ref.tokens <= layout.block_size for ref in refs):
        raise ValueError(f"a block holds 1 to {layout.block_size} tokens")
    _check(data, [ref.block for ref in refs])
    units = np.array([ref.block for ref in refs], np.int64)[:, None] * len(heads)
    jobs = np.empty((len(refs) * len(heads), 5), np.uint64)
    jobs[:, 0] = (units + np.arange(len(heads))).ravel() * layout.unit_bytes
    jobs[:, 1] = layout.unit_bytes
    jobs[:, 2] = np.repeat([ref.tokens * layout.row_bytes for ref in refs], len(heads))
    jobs[:, 3] = jobs[:, 4] = seeds_of([(ref, head) for ref in refs for head in heads])
    return _sum(layout, data, jobs)


def sum_parts(layout: KVLayout, data: Tensor, parts: Sequence[Part]) -> Tensor:
    """Like kv_cache.checksum's. Each part must lie within one unit of `data`."""
    jobs = np.empty((len(parts), 5), np.uint64)
    for job, part in zip(jobs, parts, strict=True):
        job[:3] = part.at, part.size, part.ref.tokens * layout.row_bytes
    jobs[:, 3], jobs[:, 4] = masks_of(layout, parts)
    return _sum(layout, data, jobs)


def _sum(layout: KVLayout, data: Tensor, jobs: Words) -> Tensor:
    """A job is its first byte, its size, the bytes held in each plane, its mask and its seed."""
    if not len(jobs):
        return data.new_empty(0, dtype=torch.int64)
    jobs[:, :3] //= 2
    planes = layout.layers_per_group * layout.planes
    sums = data.new_empty(len(jobs), planes, dtype=torch.int64)
    whole = layout.row_bytes % 8 == 0 and data.storage_offset() % 8 == 0
    launch(
        _sum_plane,
        (len(jobs), planes),
        sums,
        data.view(torch.int64 if whole else torch.int16),
        upload(jobs.view(np.int64), data.device),
        PLANES=planes,
        PLANE=layout.block_size * layout.row_bytes // 2,
        WHOLE_WORDS=whole,
        STEP=STEP - 2**64,
        TILE=512,
    )
    return sums.sum(1)


def unsigned(sums: Tensor) -> list[int]:
    """The sums as the CPU gives them. This waits for the current stream."""
    return [total % 2**64 for total in sums.tolist()]


def _check(data: Tensor, ids: Sequence[int]) -> None:
    """Check ids on the host, since a kernel would follow a wrong one into other memory."""
    if data.dtype != torch.uint8 or not data.is_contiguous():
        raise ValueError("blocks are contiguous bytes")
    if len(ids) and not 0 <= min(ids) <= max(ids) < len(data):
        raise ValueError(f"blocks {min(ids)} to {max(ids)} are not all among {len(data)}")


@triton.jit
def _copy(target, source, pairs, SIZE: tl.constexpr, TILE: tl.constexpr):
    pair = pairs + 2 * tl.program_id(0)
    at = tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = tl.load(source + tl.load(pair) * SIZE + at, at < SIZE)
    tl.store(target + tl.load(pair + 1) * SIZE + at, values, at < SIZE)


@triton.jit
def _sum_plane(
    sums, data, jobs,
    PLANES: tl.constexpr, PLANE: tl.constexpr, WHOLE_WORDS: tl.constexpr,
    STEP: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Signed arithmetic wraps to the same bits as the definition's. Sizes count pairs of bytes."""
    job, plane = jobs + 5 * tl.program_id(0), tl.program_id(1)
    start, size, in_plane = tl.load(job) + plane * PLANE, tl.load(job + 1), tl.load(job + 2)
    mask = tl.load(job + 3) + plane.to(tl.int64) * ((in_plane + 3) // 4) * STEP
    # A part may have fewer planes than a unit, and lines of a state may end within a plane.
    held = tl.maximum(tl.minimum(in_plane, size - plane * PLANE), 0).to(tl.int32)
    words = (held + 3) // 4
    total = tl.zeros((TILE,), tl.int64)
    for first in range(0, words, TILE):
        at = first + tl.arange(0, TILE)
        if WHOLE_WORDS:
            word = tl.load(data + start // 4 + at, at < words, 0)
        else:
            word = tl.zeros((TILE,), tl.int64)
            for part in tl.static_range(4):
                index = 4 * at + part
                value = tl.load(data + start + index, index < held, 0)
                word |= (value.to(tl.int64) & 0xFFFF) << (16 * part)
        mixed = word ^ (mask + at.to(tl.int64) * STEP)
        term = (mixed & 0xFFFFFFFF) * ((mixed >> 32) & 0xFFFFFFFF) + word
        total += tl.where(at < words, term, 0)
    result = tl.sum(total, 0) + tl.where(plane == 0, tl.load(job + 4), 0)
    tl.store(sums + tl.program_id(0).to(tl.int64) * PLANES + plane, result)
