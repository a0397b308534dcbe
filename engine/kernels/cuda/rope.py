"""One launch before attention: it normalizes and rotates q and k, and caches k and v."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.batch import DeviceBatch
from engine.kernels.cuda.kv_rows import cache_arguments, cache_constants, store_vectors
from engine.kernels.cuda.launch import ceil_div, launch, padded
from engine.kernels.interface import Attention
from kv_cache.layout import vector_bytes


def rotate_and_write(
    q: Tensor, k: Tensor, v: Tensor | None, layer: Attention, batch: DeviceBatch
) -> Tensor:
    """Write the batch's KV, and return its queries as contiguous bf16."""
    width = k.shape[1] // batch.cache.shape[1]
    rest = batch.row_bytes - vector_bytes(width, batch.fp8, latent=v is None)
    blank = 0 if layer.indexer else rest // batch.cache.itemsize
    return _prepare(q, k, v, width, layer, batch, blank=blank)


def rotate(q: Tensor, width: int, layer: Attention, batch: DeviceBatch) -> Tensor:
    """Only the queries, whose heads need not be as wide as the keys'."""
    return _prepare(q, q[:, :0], None, width, layer, batch)


def rotate_and_write_index(q: Tensor, k: Tensor, layer: Attention, batch: DeviceBatch) -> Tensor:
    """The same for the indexer's queries and keys, of which either may have no columns."""
    indexer = layer.indexer
    assert indexer is not None
    own = replace(layer, rope=indexer.rope, q_norm=None, k_norm=indexer.k_norm, latent=None)
    start = batch.index_start(indexer.width)
    return _prepare(q, k, None, indexer.width, own, batch, start=start, k_bias=indexer.k_bias)


def _prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    width: int,
    layer: Attention,
    batch: DeviceBatch,
    *,
    start: int = 0,
    blank: int = 0,
    k_bias: Tensor | None = None,
) -> Tensor:
    """Keys are written from column `start` of their rows, whose last `blank` columns are zeroed."""
    tokens, heads, kv_heads = len(q), q.shape[1] // width, k.shape[1] // width
    queries = q.new_empty(q.shape, dtype=torch.bfloat16)
    columns = padded(width, 4)
    rows = max(1, 1024 // columns)
    q_programs = ceil_div(tokens * heads, rows)
    q_norm, k_norm, rope = layer.q_norm, layer.k_norm, layer.rope
    launch(
        _rotate_and_write,
        (q_programs + ceil_div(tokens * kv_heads, rows),),
        *(*cache_arguments(batch), queries, q, k, v, rope.cos, rope.sin),
        *(q_norm and q_norm.weight, k_norm and k_norm.weight, k_bias, layer.query_gains),
        *(batch.positions, batch.owners, batch.records, batch.blocks),
        *(tokens, q_programs, layer.group, layer.slot),
        *(q.stride(0), k.stride(0), 0 if v is None else v.stride(0)),
        *(float(q_norm.eps if q_norm else 0), float(k_norm.eps if k_norm else 0)),
        Q_NORMED=len(q_norm.weight) if q_norm else 0,
        K_NORMED=len(k_norm.weight) if k_norm else 0,
        PAIRS=rope.cos.shape[1],
        UNROTATED=0 if rope.leading else width - 2 * rope.cos.shape[1],
        INTERLEAVED=rope.interleaved,
        GAIN_SPAN=layer.gain_span,
        HEADS=heads,
        KV_HEADS=kv_heads,
        WIDTH=width,
        SPLIT=layer.latent or width,
        START=start,
        BLANK=blank,
        BLANK_TILE=padded(blank),
        RECORD=batch.records.shape[1],
        ROWS=rows,
        COLUMNS=columns,
        **cache_constants(batch),
    )
    return queries


@triton.jit
def _rotated(
    head_at, live, position, cos, sin, norm, bias, eps,
    NORMED: tl.constexpr, PAIRS: tl.constexpr, UNROTATED: tl.constexpr, INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The heads that begin at `head_at`, as `[heads, COLUMNS]`. A bias makes the norm LayerNorm."""
    column = tl.arange(0, COLUMNS)[None, :]
    offset = column - UNROTATED
    turns = (offset >= 0) & (offset < 2 * PAIRS)
    if INTERLEAVED:
        leads = (offset & 1) == 0
        pair, partner = offset >> 1, tl.where(leads, column + 1, column - 1)
    else:
        leads = offset < PAIRS
        pair = tl.where(leads, offset, offset - PAIRS)
        partner = tl.where(leads, column + PAIRS, column - PAIRS)
    own = tl.load(head_at + column, live & (column < WIDTH), 0.0).to(tl.float32)
    other = tl.load(head_at + partner, live & turns, 0.0).to(tl.float32)
    if bias is not None:
        mean = tl.sum(own, 1)[:, None] / WIDTH
        own, other = tl.where(column < WIDTH, own - mean, 0.0), other - mean
    if NORMED > 0:
        squares = tl.sum(tl.where(column < NORMED, own * own, 0.0), 1)[:, None]
        factor = tl.rsqrt(squares / NORMED + eps)
        weight = tl.load(norm + column, column < NORMED, 0.0)
        own = tl.where(column < NORMED, own * factor * weight, own)
        weight = tl.load(norm + partner, turns & (partner < NORMED), 0.0)
        other = tl.where(partner < NORMED, other * factor * weight, other)
    if bias is not None:
        own += tl.load(bias + column, column < WIDTH, 0.0)
        other += tl.load(bias + partner, turns, 0.0)
    angle = position.to(tl.int64) * PAIRS + pair
    known = turns & (position >= 0)
    across = other * tl.load(sin + angle, known, 0.0)
    # The fma is explicit, so that the compiler cannot round a tile's rows in different ways.
    return tl.fma(own, tl.load(cos + angle, known, 1.0), tl.where(leads, -across, across))


@triton.jit(do_not_specialize=["tokens", "q_programs", "group", "slot"])
def _rotate_and_write(
    cache, scales, queries, q, k, v, cos, sin, q_norm, k_norm, k_bias, gains,
    positions, owners, records, blocks,
    tokens, q_programs, group, slot, q_stride, k_stride, v_stride, q_eps, k_eps,
    Q_NORMED: tl.constexpr, K_NORMED: tl.constexpr, GAIN_SPAN: tl.constexpr,
    PAIRS: tl.constexpr, UNROTATED: tl.constexpr, INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, SPLIT: tl.constexpr,
    START: tl.constexpr, BLANK: tl.constexpr, BLANK_TILE: tl.constexpr,
    BLOCK: tl.constexpr, UNIT: tl.constexpr, LAYER: tl.constexpr, ROW: tl.constexpr,
    RECORD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS (token, head) pairs: of q in the first `q_programs`, then of k and v."""
    column = tl.arange(0, COLUMNS)[None, :]
    if tl.program_id(0) < q_programs:
        if HEADS > 0:
            row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
            token, head = (row // HEADS).to(tl.int64), row % HEADS
            live = token < tokens
            position = tl.load(positions + token, live, -1)
            values = _rotated(
                q + token * q_stride + head * WIDTH, live, position, cos, sin, q_norm, None, q_eps,
                Q_NORMED, PAIRS, UNROTATED, INTERLEAVED, WIDTH, COLUMNS,
            )  # fmt: skip
            if gains is not None:
                values *= tl.load(gains + position // GAIN_SPAN, position >= 0, 1.0)
            wanted = live & (column < WIDTH)
            tl.store(queries + row.to(tl.int64) * WIDTH + column, values.to(tl.bfloat16), wanted)
    elif KV_HEADS > 0:
        row = ((tl.program_id(0) - q_programs) * ROWS + tl.arange(0, ROWS))[:, None]
        token, head = (row // KV_HEADS).to(tl.int64), row % KV_HEADS
        position = tl.load(positions + token, token < tokens, -1)
        live = position >= 0
        owner = tl.load(owners + token, live, 0)
        table = tl.load(records + owner * RECORD + 3 + group, live, 0)
        block = tl.load(blocks + table + position // BLOCK, live, 0).to(tl.int64)
        at = (block * KV_HEADS + head) * UNIT + slot * LAYER + position % BLOCK * ROW
        values = _rotated(
            k + token * k_stride + head * WIDTH, live, position, cos, sin, k_norm, k_bias, k_eps,
            K_NORMED, PAIRS, UNROTATED, INTERLEAVED, WIDTH, COLUMNS,
        )  # fmt: skip
        store_vectors(cache, scales, at + START, values, live, WIDTH, SPLIT, COLUMNS)
        if v is not None:
            wanted = live & (column < WIDTH)
            values = tl.load(v + token * v_stride + head * WIDTH + column, wanted, 0).to(tl.float32)
            store_vectors(cache, scales, at + BLOCK * ROW, values, live, WIDTH, WIDTH, COLUMNS)
        if BLANK > 0:
            rest = tl.arange(0, BLANK_TILE)[None, :]
            zeros = tl.zeros((ROWS, BLANK_TILE), cache.dtype.element_ty)
            tl.store(cache + at + (ROW - BLANK) + rest, zeros, live & (rest < BLANK))
