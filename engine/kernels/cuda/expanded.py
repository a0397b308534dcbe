"""MLA for a long row, over keys and values that are expanded from the cached latents.

A pair of tokens then costs a head 2 * (192 + 128) operations at DeepSeek's sizes, instead of
2 * (576 + 512). The context is expanded a piece at a time, and the softmax goes on from piece to
piece, so the memory does not grow with the context.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.batch import DeviceBatch, LongRow
from engine.kernels.cuda.kv_rows import read_context, widen
from engine.kernels.cuda.launch import ceil_div, launch, padded
from engine.kernels.cuda.matmul import multiply
from engine.kernels.cuda.softmax import NO_PEAK, average, weigh
from engine.kernels.cuda.tiles import SCRATCH_BYTES, Shape, Tile, Tuning
from engine.kernels.interface import Attention, Matrix


class Piece(NamedTuple):
    """Some positions of a context, in bf16."""

    keys: Tensor  # [heads, positions, plain]
    rotated: Tensor  # [positions, rope]: the rest of every head's key
    values: Tensor  # [positions, heads * value]
    start: int


def break_even(into_latent: Matrix, out_of_latent: Matrix) -> float:
    """How many tokens a row needs before they save the work of expanding a long prefix."""
    rank, expanded = into_latent.outputs, into_latent.inputs + out_of_latent.outputs
    saved = 2 * rank - expanded
    return rank * expanded / saved if saved > 0 else math.inf


def attend_expanded(
    out: Tensor,
    queries: Tensor,
    row: LongRow,
    into_latent: Matrix,
    out_of_latent: Matrix,
    layer: Attention,
    batch: DeviceBatch,
    tuning: Tuning,
) -> None:
    """Fill the row's `out`, `[tokens, heads * value]`. Its latents must be in the cache."""
    assert into_latent.scheme is None  # the loader widens a matrix that it transposes
    out, queries = (each.view(len(each), into_latent.count, -1) for each in (out, queries))
    (_, heads, width), value = queries.shape, out.shape[2]
    rank, plain, block = into_latent.outputs, into_latent.inputs, batch.cache.shape[4]
    # For each position: all heads' keys and values, and the latent in each form on its way to bf16.
    position_bytes = 2 * heads * (plain + value) + 12 * (rank + width - plain)
    size = max(1, SCRATCH_BYTES // (position_bytes * block)) * block
    carried = carried_sums(out)

    def expand(positions: range) -> Piece:
        rows = read_context(batch, row.table, layer.slot, positions)[:, 0, 0]
        latents, rotated = widen(rows, [rank, width - plain])
        keys = torch.bmm(latents.expand(heads, -1, -1), into_latent.data)
        values = latents.new_empty(len(positions), heads * value)
        multiply(latents, out_of_latent, values, tuning.matmul(size, out_of_latent))
        return Piece(keys, rotated.contiguous(), values, positions.start)

    for start in range(0, row.end, size):
        positions = range(start, min(start + size, row.end))
        attend_piece(out, carried, queries, row.start, expand(positions), layer.scale, tuning)


def carried_sums(out: Tensor) -> tuple[Tensor, Tensor]:
    """Room for each query's total, and for its peak and mass."""
    totals = torch.empty_like(out, dtype=torch.float32)
    return totals, totals.new_empty(*out.shape[:2], 2)


def attend_piece(
    out: Tensor,
    carried: tuple[Tensor, Tensor],
    queries: Tensor,
    start: int,
    piece: Piece,
    scale: float,
    tuning: Tuning,
) -> None:
    """The first query is at position `start`. Pieces must come in order, from position 0."""
    tokens, (heads, length, plain) = len(queries), piece.keys.shape
    rope, value = piece.rotated.shape[1], out.shape[2]
    shape = Shape("expanded", f"{heads}x({plain}+{rope})x{value}", padded(tokens))
    default = tuning.attention(max(plain, value), 1, decode=False)
    tile = tuning.choose(shape, default, heads, plain, rope, value)
    assert isinstance(tile, Tile)
    launch(
        _attend_piece,
        (ceil_div(tokens, tile.rows), heads),
        *(out, *carried, queries, piece.keys, piece.rotated, piece.values),
        *(tokens, length, start - piece.start, int(piece.start > 0), scale * math.log2(math.e)),
        HEADS=heads,
        PLAIN=plain,
        ROPE=rope,
        VALUE=value,
        PLAIN_TILE=padded(plain, 16),
        ROPE_TILE=padded(rope, 16),
        VALUE_TILE=padded(value, 16),
        ROWS=tile.rows,
        KEYS=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
    )


@triton.jit
def _load_rows(at, row, live, STRIDE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    column = tl.arange(0, TILE)[None, :]
    return tl.load(at + row[:, None] * STRIDE + column, live[:, None] & (column < WIDTH), 0.0)


@triton.jit(do_not_specialize=["tokens", "length", "lead", "resumes"])
def _attend_piece(
    out, totals, sums, queries, keys, rotated, values, tokens, length, lead, resumes, scale,
    HEADS: tl.constexpr, PLAIN: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr,
    PLAIN_TILE: tl.constexpr, ROPE_TILE: tl.constexpr, VALUE_TILE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Token t sees the piece's keys up to `lead + t`, which is its own."""
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS  # the longest programs start first
    reach = lead + tl.minimum(first + ROWS, tokens)
    if reach <= 0:  # an earlier piece had all their keys
        return
    head, token = tl.program_id(1).to(tl.int64), first + tl.arange(0, ROWS)
    row, live = token * HEADS + head, token < tokens
    q = _load_rows(queries, row, live, PLAIN + ROPE, PLAIN, PLAIN_TILE)
    q_rotated = _load_rows(queries + PLAIN, row, live, PLAIN + ROPE, ROPE, ROPE_TILE)
    resumed = live & (resumes != 0)
    peak = tl.load(sums + row * 2, resumed, NO_PEAK)
    mass = tl.load(sums + row * 2 + 1, resumed, 0.0)
    total = _load_rows(totals, row, resumed, VALUE, VALUE, VALUE_TILE)

    keys += head * length * PLAIN
    values += head * VALUE
    end = tl.minimum(reach, length)
    edge = tl.minimum(tl.maximum(lead + first, 0), end) // KEYS * KEYS  # all see the keys before it
    for masked in tl.static_range(2):
        for at in range(edge if masked else 0, end if masked else edge, KEYS):
            key = at + tl.arange(0, KEYS)
            held = key < end if masked else tl.full((KEYS,), 1, tl.int1)
            scores = tl.dot(q, tl.trans(_load_rows(keys, key, held, PLAIN, PLAIN, PLAIN_TILE)))
            k_rotated = _load_rows(rotated, key, held, ROPE, ROPE, ROPE_TILE)
            scores = tl.dot(q_rotated, tl.trans(k_rotated), scores)
            if masked:
                seen = held[None, :] & (key[None, :] <= lead + token[:, None])
                scores = tl.where(seen, scores, float("-inf"))
            shares, fade, peak, mass = weigh(scores, scale, peak, mass)
            v = _load_rows(values, key, held, HEADS * VALUE, VALUE, VALUE_TILE)
            total = tl.dot(shares.to(tl.bfloat16), v, total * fade[:, None])

    column = tl.arange(0, VALUE_TILE)[None, :]
    place, wanted = row[:, None] * VALUE + column, live[:, None] & (column < VALUE)
    if reach <= length:
        tl.store(out + place, average(total, mass).to(tl.bfloat16), wanted)
    else:
        tl.store(totals + place, total, wanted)
        tl.store(sums + row * 2, peak, live)
        tl.store(sums + row * 2 + 1, mass, live)
