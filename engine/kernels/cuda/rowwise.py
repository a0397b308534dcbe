"""The kernels that pass once over each token's values: embedding, norm and gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.codes import decode
from engine.kernels.cuda.launch import ceil_div, launch, padded
from engine.kernels.interface import Activation, Matrix, Norm

_VALUES = 1024  # per program: eight for each thread, which is one 16-byte load of bf16


def embed(ids: Tensor, table: Matrix, scale: float, first: int) -> Tensor:
    """`table` holds the rows of the tokens from `first` on. Other tokens get zeros."""
    out = table.data.new_empty(len(ids), table.inputs, dtype=torch.float32)
    (grid, tile), scheme = tiling(len(ids), table.columns), table.scheme
    launch(
        _embed,
        grid,
        *(out, ids, table.data, table.scales, table.zeros, table.order),
        *(len(ids), first, table.outputs, float(scale)),
        INPUTS=table.inputs,
        ENCODING=scheme and scheme.encoding,
        GROUP=(scheme and scheme.group) or table.columns,
        **tile,
    )
    return out


def normalize(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    """The result is fp32 with a residual. Without one it is bf16, as only a matmul reads it."""
    tokens, width = x.shape
    out = x.new_empty(x.shape, dtype=torch.bfloat16 if residual is None else torch.float32)
    columns = padded(width)
    rows = max(1, _VALUES // columns)
    launch(
        _normalize,
        (ceil_div(tokens, rows),),
        *(out, x, norm.weight, residual, tokens, x.stride(0)),
        *(0 if residual is None else residual.stride(0), float(norm.eps)),
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=min(16, max(4, columns // 512)),
    )
    return out


def gate(both: Tensor, activation: Activation, bias: Tensor | None) -> Tensor:
    """activation(gate) * up, of contiguous `[tokens, gate and up]`."""
    out = both.new_empty(len(both), both.shape[1] // 2)
    grid, tile = tiling(*out.shape)
    launch(_gate, grid, out, both, bias, len(both), ACTIVATION=activation, **tile)
    return out


def tiling(tokens: int, width: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the constants of a kernel that uses `tile_of`."""
    columns = min(_VALUES, padded(width))
    rows = _VALUES // columns
    grid = ceil_div(tokens, rows), ceil_div(width, columns)
    return grid, {"WIDTH": width, "ROWS": rows, "COLUMNS": columns}


@triton.jit
def tile_of(tokens, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's tokens and columns, and which of them exist."""
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return token, column, (token < tokens) & (column < WIDTH)


@triton.jit
def gated(gate, up, ACTIVATION: tl.constexpr):
    inner = gate
    if ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        inner = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    if ACTIVATION == "clamped_swiglu":
        gate = tl.minimum(gate, 7.0)
        inner, up = 1.702 * gate, tl.minimum(tl.maximum(up, -7.0), 7.0) + 1.0
    return gate * tl.sigmoid(inner) * up


@triton.jit(do_not_specialize=["tokens", "first", "held"])
def _embed(
    out, ids, table, scales, zeros, order, tokens, first, held, scale,
    INPUTS: tl.constexpr, ENCODING: tl.constexpr, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, column, live = tile_of(tokens, WIDTH, ROWS, COLUMNS)
    row = tl.load(ids + token, token < tokens, 0).to(tl.int64) - first
    own = live & (row >= 0) & (row < held)
    if ENCODING is None:
        values = tl.load(table + row * WIDTH + column, own, 0.0).to(tl.float32)
    else:
        if ENCODING == "fp4" or ENCODING == "int4":
            pairs = tl.load(table + row * ((WIDTH + 1) // 2) + column // 2, own, 0)
            codes = pairs.to(tl.int32) >> (column % 2 * 4) & 15
        else:
            codes = tl.load(table + row * WIDTH + column, own, 0)
        at = column // GROUP * held + row
        points = None if zeros is None else tl.load(zeros + at, own, 0)
        values = decode(codes, tl.load(scales + at, own, 0.0), points, ENCODING)
    if order is not None:
        column = tl.load(order + column, column < WIDTH, -1)
        live = live & (column >= 0)
    tl.store(out + token * INPUTS + column, values * scale, live)


@triton.jit(do_not_specialize=["tokens"])
def _normalize(
    out, x, weight, residual, tokens, x_stride, residual_stride, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, column, live = tile_of(tokens, WIDTH, ROWS, COLUMNS)
    values = tl.load(x + token * x_stride + column, live, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    values *= tl.load(weight + column, column < WIDTH, 0.0)
    if residual is not None:
        values += tl.load(residual + token * residual_stride + column, live, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, values.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["tokens"])
def _gate(
    out, both, bias, tokens,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, column, live = tile_of(tokens, WIDTH, ROWS, COLUMNS)
    at = both + token * (2 * WIDTH) + column
    gates = tl.load(at, live, 0.0).to(tl.float32)
    ups = tl.load(at + WIDTH, live, 0.0).to(tl.float32)
    if bias is not None:
        gates += tl.load(bias + column, column < WIDTH, 0.0)
        ups += tl.load(bias + WIDTH + column, column < WIDTH, 0.0)
    tl.store(out + token * WIDTH + column, gated(gates, ups, ACTIVATION).to(tl.bfloat16), live)
