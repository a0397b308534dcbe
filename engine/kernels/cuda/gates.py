"""The gates of hybrid models: a sigmoid, and the norm that silu gates after the delta rule."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.launch import ceil_div, launch, padded
from engine.kernels.cuda.rowwise import tile_of, tiling
from engine.kernels.interface import Norm


def sigmoid_gate(x: Tensor, gates: Tensor, residual: Tensor | None) -> Tensor:
    """The result is fp32 with a residual. Without one it has the type of x."""
    out = x.new_empty(x.shape, dtype=x.dtype if residual is None else torch.float32)
    grid, tile = tiling(*x.shape)
    launch(
        _sigmoid_gate,
        grid,
        *(out, x, gates, residual, len(x), x.stride(0), gates.stride(0)),
        0 if residual is None else residual.stride(0),
        ONE_GATE=gates.shape[1] == 1,
        enable_fp_fusion=False,
        **tile,
    )
    return out


def gated_norm(x: Tensor, z: Tensor, norm: Norm) -> Tensor:
    """norm(each head of contiguous x) * silu(z), as bf16."""
    out, width = torch.empty_like(x, dtype=torch.bfloat16), len(norm.weight)
    heads, columns = x.shape[1] // width, padded(width)
    rows = max(1, 1024 // columns)
    launch(
        _gated_norm,
        (ceil_div(len(x) * heads, rows),),
        *(out, x, z, norm.weight, len(x) * heads, z.stride(0), float(norm.eps)),
        HEADS=heads,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
        enable_fp_fusion=False,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _sigmoid_gate(
    out, x, gates, residual, tokens, x_stride, gates_stride, residual_stride,
    ONE_GATE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, column, live = tile_of(tokens, WIDTH, ROWS, COLUMNS)
    if ONE_GATE:
        gate = tl.load(gates + token * gates_stride, token < tokens, 0.0)
    else:
        gate = tl.load(gates + token * gates_stride + column, live, 0.0)
    values = tl.load(x + token * x_stride + column, live, 0.0).to(tl.float32)
    values *= tl.sigmoid(gate.to(tl.float32))
    if residual is not None:
        values += tl.load(residual + token * residual_stride + column, live, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, values.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["count"])
def _gated_norm(
    out, x, z, weight, count, z_stride, eps,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS (token, head) pairs."""
    pair, column, live = tile_of(count, WIDTH, ROWS, COLUMNS)
    values = tl.load(x + pair * WIDTH + column, live, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    values *= tl.load(weight + column, column < WIDTH, 0.0)
    gate = tl.load(z + pair // HEADS * z_stride + pair % HEADS * WIDTH + column, live, 0.0)
    gate = gate.to(tl.float32)
    tl.store(out + pair * WIDTH + column, (values * gate * tl.sigmoid(gate)).to(tl.bfloat16), live)
