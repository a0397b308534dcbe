"""The matmuls that torch cannot do for us: quantized, per expert, per head, or invariant.

A sum takes a matrix's `parts` in order, and a part's inputs in order, whatever the tile is.
"""

from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.codes import load_tile
from engine.kernels.cuda.launch import ceil_div, launch, padded
from engine.kernels.cuda.rowwise import gated, tile_of, tiling
from engine.kernels.cuda.tiles import MOST_DEPTH, Tile, parts
from engine.kernels.interface import Matrix
from engine.kernels.weights import by_column


class Groups(NamedTuple):
    """Which rows of the product each expert computes."""

    members: Tensor  # int32 [experts, tokens]
    counts: Tensor  # int32 [experts]
    fan_out: int
    """How many consecutive rows of the product come from one row of the input."""


def multiply(
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    tile: Tile,
    *,
    residual: Tensor | None = None,
    groups: Groups | None = None,
) -> Tensor:
    """Fill `out` from bf16 `x`. Without `groups`, both are cut into `matrix.count` heads.

    An `x` of only one head's width goes to all heads.
    """
    assert x.dtype == torch.bfloat16
    rows = len(out)
    heads, tiles = matrix.count, ceil_div(rows, tile.rows)
    if groups is not None:  # the counts stay on the device, so the grid covers the worst case
        heads, tiles = 1, min(rows, rows // tile.rows + matrix.count)
    members, counts, fan_out = groups or (None, None, 1)
    order, scheme = matrix.order, matrix.scheme
    if order is not None and matrix.count == 1:  # once, rather than in every program
        x, order = by_column(x, order[0]), None
    group = (scheme and scheme.group) or padded(matrix.columns, tile.depth)
    part = ceil_div(matrix.columns, parts(matrix) * MOST_DEPTH) * MOST_DEPTH
    splits = ceil_div(matrix.columns, part) if tile.split else 1
    stride = 0 if residual is None else residual.stride(0)
    sums, terms = out, (matrix.bias, residual)
    if tile.split:
        sums = out.new_empty(splits * rows, matrix.outputs, dtype=torch.float32)
        terms = None, None
    launch(
        _multiply,
        (tiles * ceil_div(matrix.outputs, tile.columns), heads, splits),
        *(sums, x, matrix.data, matrix.scales, matrix.zeros, order, *terms, members, counts),
        *(rows if members is None else members.shape[1], tiles, sums.stride(0), x.stride(0)),
        stride,
        OUTPUTS=matrix.outputs,
        INPUTS=matrix.columns,
        ENCODING=scheme and scheme.encoding,
        GROUP=group,
        RUN=gcd(group, tile.depth),
        OUT_HEAD=out.shape[1] // heads,
        X_HEAD=0 if x.shape[1] == matrix.inputs else x.shape[1] // heads,
        ACTIVATION=matrix.activation,
        FAN_OUT=fan_out,
        EXPERTS=matrix.count,
        EXPERT_TILE=padded(matrix.count),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        PART=part,
        SPLIT=tile.split,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if tile.split:
        grid, constants = tiling(rows, matrix.outputs)
        arguments = out, sums, matrix.bias, residual, rows, out.stride(0), stride
        launch(_add_parts, grid, *arguments, PARTS=splits, **constants)
    return out


@triton.jit(do_not_specialize=["tokens", "tiles"])
def _multiply(
    out, x, weights, scales, zeros, order, bias, residual, members, counts,
    tokens, tiles, out_stride, x_stride, residual_stride,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, OUT_HEAD: tl.constexpr, X_HEAD: tl.constexpr,
    ENCODING: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    ACTIVATION: tl.constexpr, FAN_OUT: tl.constexpr,
    EXPERTS: tl.constexpr, EXPERT_TILE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    PART: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    # Programs go through bands of eight row tiles, so that neighbours share loads in the L2 cache.
    per_band = 8 * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    band, within = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tiles - band * 8, 8)
    tile = band * 8 + within % height
    column = within // height * COLUMNS + tl.arange(0, COLUMNS)
    head = tl.program_id(1)

    if members is None:
        index = head.to(tl.int64)
        row = (tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        live = row < tokens
    else:
        expert = tl.arange(0, EXPERT_TILE)
        sizes = (tl.load(counts + expert, expert < EXPERTS, 0) + (ROWS - 1)) // ROWS
        passed = tl.cumsum(sizes, 0) <= tile
        index = tl.sum(passed.to(tl.int32), 0).to(tl.int64)
        if index >= EXPERTS:
            return
        member = (tile - tl.sum(tl.where(passed, sizes, 0), 0)) * ROWS + tl.arange(0, ROWS)
        live = member < tl.load(counts + index)
        row = tl.load(members + index * tokens + member, live, 0).to(tl.int64)

    inner = tl.arange(0, DEPTH)
    x_rows = x + (row // FAN_OUT * x_stride + head * X_HEAD)[:, None]
    x_at = x_rows + inner[None, :]
    HEIGHT: tl.constexpr = OUTPUTS if ACTIVATION is None else 2 * OUTPUTS
    stored = index * HEIGHT + column
    w_at = weights + (stored * INPUTS)[None, :] + inner[:, None]
    up_at = weights + ((stored + OUTPUTS) * INPUTS)[None, :] + inner[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    up = tl.zeros((ROWS, COLUMNS), tl.float32)
    first_part, end_part = 0, (INPUTS + PART - 1) // PART
    if SPLIT:
        first_part, end_part = tl.program_id(2), tl.program_id(2) + 1
        out += tl.program_id(2).to(tl.int64) * tokens * OUTPUTS
    for part in range(first_part, end_part):
        earlier, total = total, tl.zeros((ROWS, COLUMNS), tl.float32)
        for done in range(part * PART, tl.minimum(part * PART + PART, INPUTS), DEPTH):
            x_live, w_live = live[:, None], (column < OUTPUTS)[None, :]
            if INPUTS % DEPTH != 0:
                x_live = x_live & (done + inner < INPUTS)[None, :]
                w_live = w_live & (done + inner < INPUTS)[:, None]
            if order is None:
                values = tl.load(x_at + done, x_live, 0.0)
            else:
                source = tl.load(order + index * INPUTS + done + inner, done + inner < INPUTS, -1)
                values = tl.load(x_rows + source[None, :], x_live & (source >= 0)[None, :], 0.0)
            for side in tl.static_range(HEIGHT // OUTPUTS):
                if ENCODING is None:
                    w = tl.load((w_at if side == 0 else up_at) + done, w_live, 0.0)
                else:
                    w = load_tile(
                        weights, scales, zeros, index, side * OUTPUTS + column, column < OUTPUTS,
                        done, ENCODING, HEIGHT, INPUTS, GROUP, RUN, DEPTH,
                    )  # fmt: skip
                if side == 0:
                    total = tl.dot(values, w, total)
                else:
                    up = tl.dot(values, w, up)
        if PART < INPUTS and not SPLIT:
            total = earlier + total

    wanted = live[:, None] & (column < OUTPUTS)[None, :]
    if bias is not None:
        total += tl.load(bias + stored, column < OUTPUTS, 0.0)[None, :]
        if ACTIVATION is not None:
            up += tl.load(bias + stored + OUTPUTS, column < OUTPUTS, 0.0)[None, :]
    if ACTIVATION is not None:
        total = gated(total, up, ACTIVATION)
    if residual is not None:
        at = residual + row[:, None] * residual_stride + column[None, :]
        total += tl.load(at, wanted, 0.0).to(tl.float32)
    out_at = out + (row * out_stride + head * OUT_HEAD)[:, None] + column[None, :]
    tl.store(out_at, total.to(out.dtype.element_ty), wanted)


@triton.jit(do_not_specialize=["tokens"])
def _add_parts(
    out, sums, bias, residual, tokens, out_stride, residual_stride,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Ends as `_multiply` does when one program has all the parts."""
    token, column, live = tile_of(tokens, WIDTH, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(sums + (part * tokens + token) * WIDTH + column, live, 0.0)
    if bias is not None:
        total += tl.load(bias + column, column < WIDTH, 0.0)
    if residual is not None:
        total += tl.load(residual + token * residual_stride + column, live, 0.0).to(tl.float32)
    tl.store(out + token * out_stride + column, total.to(out.dtype.element_ty), live)
