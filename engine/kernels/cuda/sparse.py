"""The indexer of sparse attention: it scores each token's context, and finds the top-k of that.

A score is one tile's column, and the top-k is exact, so neither depends on the batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.batch import DeviceBatch
from engine.kernels.cuda.kv_rows import (
    boosted,
    cache_arguments,
    cache_constants,
    load_scales,
    load_vectors,
)
from engine.kernels.cuda.launch import ceil_div, launch, padded
from engine.kernels.cuda.tiles import Tuning
from engine.kernels.interface import Attention

SCORES = 1 << 25
"""How many scores are held at a time. A batch with more is taken a few tokens at a time."""


def choose(
    queries: Tensor, weights: Tensor, layer: Attention, batch: DeviceBatch, tuning: Tuning
) -> Tensor:
    """int32 `[tokens, top_k]`. The batch's own index keys must be in the cache."""
    indexer = layer.indexer
    assert indexer is not None
    (tokens, heads), width, top_k = weights.shape, indexer.width, indexer.top_k
    # A graph is recorded without rows, and must then serve every context.
    longest = len(indexer.rope.cos)
    length = padded(int(batch.rows[:, 1:].sum(1).max()) if len(batch.rows) else longest, 16)
    # The size ignores the contexts, so that the step that measures the GPU's memory sees it all.
    size = max(padded(longest, 16), min(SCORES, tokens * padded(longest, 16)))
    scores = queries.new_empty(size, dtype=torch.float32)
    chosen = queries.new_empty(tokens, top_k, dtype=torch.int32)
    for first in range(0, tokens, size // length):
        count = min(size // length, tokens - first)
        launch(
            _score,
            (count, ceil_div(4 * tuning.processors, count)),
            *(scores, queries, weights, *cache_arguments(batch)),
            *(batch.positions, batch.owners, batch.records, batch.blocks),
            *(first, length, weights.stride(0), layer.group, layer.slot),
            TOP_K=top_k,
            HEADS=heads,
            HEAD_TILE=padded(heads, 16),
            WIDTH=width,
            WIDTH_TILE=padded(width, 16),
            START=batch.index_start(width),
            RECORD=batch.records.shape[1],
            KEYS=64,
            **cache_constants(batch),
            num_stages=2,
        )
        arguments = chosen, scores, batch.positions, first, length
        launch(_keep_best, (count,), *arguments, TOP_K=top_k, TILE=2048, num_warps=8)
    return chosen


@triton.jit(do_not_specialize=["first", "group", "slot"])
def _score(
    scores, queries, weights, cache, scales, positions, owners, records, blocks,
    first, length, weights_stride, group, slot,
    TOP_K: tl.constexpr, HEADS: tl.constexpr, HEAD_TILE: tl.constexpr,
    WIDTH: tl.constexpr, WIDTH_TILE: tl.constexpr, START: tl.constexpr,
    BLOCK: tl.constexpr, UNIT: tl.constexpr, LAYER: tl.constexpr, ROW: tl.constexpr,
    RECORD: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The programs of one token take the tiles of its context in turn."""
    token = (first + tl.program_id(0)).to(tl.int64)
    end = tl.load(positions + token) + 1
    if (end <= TOP_K) | (tl.program_id(1) * KEYS >= end):
        return
    table = blocks + tl.load(records + tl.load(owners + token) * RECORD + 3 + group)
    head, column = tl.arange(0, HEAD_TILE)[:, None], tl.arange(0, WIDTH_TILE)[None, :]
    live = head < HEADS
    q = tl.load(queries + (token * HEADS + head) * WIDTH + column, live & (column < WIDTH), 0.0)
    if scales is not None:
        q = boosted(q)
    weight = tl.load(weights + token * weights_stride + head, live, 0.0).to(tl.float32)
    for base in range(tl.program_id(1) * KEYS, end, tl.num_programs(1) * KEYS):
        key = base + tl.arange(0, KEYS)
        held = key < end
        block = tl.load(table + key // BLOCK, held, 0).to(tl.int64)
        at = block * UNIT + slot * LAYER + key % BLOCK * ROW + START
        k = load_vectors(cache + at[:, None] + column, held[:, None] & (column < WIDTH))
        score = tl.sum(tl.maximum(tl.dot(q, tl.trans(k)), 0.0) * weight, 0)
        if scales is not None:
            score *= load_scales(scales, at, held, WIDTH, 0)
        tl.store(scores + tl.program_id(0) * length + key, score, held)


@triton.jit
def _load_ranks(scores, key, end):
    """Scores as integers from 0 to 2^32 in the same order, in which -0 equals 0."""
    bits = tl.load(scores + key, key < end, 0.0).to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where(bits < 0, -size, size).to(tl.int64) + (1 << 31)


@triton.jit(do_not_specialize=["first"])
def _keep_best(chosen, scores, positions, first, length, TOP_K: tl.constexpr, TILE: tl.constexpr):
    """Finds the rank of the last token to be kept, a byte at a time, and then lists the tokens."""
    token = (first + tl.program_id(0)).to(tl.int64)
    end = tl.load(positions + token) + 1
    own, lane = chosen + token * TOP_K, tl.arange(0, TILE)
    if end <= TOP_K:
        for base in range(0, TOP_K, TILE):
            place = base + lane
            tl.store(own + place, tl.where(place < end, place, -1), place < TOP_K)
        return

    scores += tl.program_id(0) * length
    digits = tl.arange(0, 256)
    cut = tl.zeros((), tl.int64)
    ties = tl.full((), TOP_K, tl.int32)  # how many to keep of those whose rank begins with `cut`
    for byte in range(4):
        counts = tl.zeros((256,), tl.int32)
        for base in range(0, end, TILE):
            leading = _load_ranks(scores, base + lane, end) >> (24 - 8 * byte)
            counted = (base + lane < end) & ((leading >> 8) == cut)
            counts += tl.histogram((leading & 255).to(tl.int32), 256, counted)
        digit = tl.sum((tl.cumsum(counts, 0, reverse=True) >= ties).to(tl.int32), 0) - 1
        ties -= tl.sum(tl.where(digits > digit, counts, 0), 0)
        cut = cut * 256 + digit

    for base in range(0, end, TILE):
        key = base + lane
        rank = _load_ranks(scores, key, end)
        tied = ((key < end) & (rank == cut)).to(tl.int32)
        kept = (key < end) & ((rank > cut) | ((rank == cut) & (tl.cumsum(tied, 0) <= ties)))
        tl.store(own + tl.cumsum(kept.to(tl.int32), 0) - 1, key, kept)
        own += tl.sum(kept.to(tl.int32), 0)
        ties -= tl.sum(tied, 0)
