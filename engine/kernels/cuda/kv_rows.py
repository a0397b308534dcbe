"""How kernels read and write the cache's vectors, in bf16 or fp8. See kv_cache/layout.py.

fp8 is converted with integer arithmetic, since GPUs before Ada have no instruction for it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cuda.launch import ceil_div

# A code's bits, moved to a bf16's lowest exponent bits, give its value times 2^-120. Rather than
# undo that for every code, attention multiplies a query or a weight by BOOST, and the result too.
BOOST = tl.constexpr(2.0**60)


def cache_arguments(batch: Batch) -> tuple[Tensor, Tensor | None]:
    """A kernel's `cache` and `scales`. The second is the same memory as float32, only for fp8."""
    if batch.fp8:
        return batch.cache.view(torch.int8), batch.cache.view(torch.float32)
    return batch.cache, None


def cache_constants(batch: Batch) -> dict[str, int]:
    _, unit, layer, _, row, _ = batch.cache.stride()
    return {"BLOCK": batch.cache.shape[4], "UNIT": unit, "LAYER": layer, "ROW": row}


def read_context(batch: Batch, table: Tensor, slot: int, positions: range) -> Tensor:
    """A sequence's rows from a block's start on, copied as `[positions, kv_heads, planes, row]`."""
    size = batch.cache.shape[4]
    pages = batch.cache[:, :, slot].permute(0, 3, 1, 2, 4)
    blocks = table[positions.start // size : ceil_div(positions.stop, size)]
    return pages.index_select(0, blocks).flatten(0, 1)[: len(positions)]


def widen(rows: Tensor, widths: list[int]) -> list[Tensor]:
    """The parts of a vector that these rows begin with, as bf16. In fp8, each has a scale."""
    width = sum(widths)
    parts = torch.split(rows[:, :width], widths, 1)
    if rows.dtype == torch.bfloat16:
        return list(parts)
    scales = rows.view(torch.float32)[:, ceil_div(width, 4) :]
    return [
        (part.view(torch.float8_e4m3fn).float() * scales[:, index, None]).bfloat16()
        for index, part in enumerate(parts)
    ]


@triton.jit
def load_vectors(at, wanted):
    """As bf16. Codes come without their scale, and times 2^-120."""
    stored = tl.load(at, wanted, 0)
    if at.dtype.element_ty == tl.int8:
        stored = ((stored.to(tl.int16) << 4) & -0x7810).to(tl.bfloat16, bitcast=True)
    return stored


@triton.jit
def load_scales(scales, at, held, WIDTH: tl.constexpr, PART: tl.constexpr):
    """The scales, times BOOST, of the vectors that begin at these offsets."""
    return tl.load(scales + at // 4 + ((WIDTH + 3) // 4 + PART), held, 0.0) * BOOST


@triton.jit
def boosted(queries):
    return (queries.to(tl.float32) * BOOST).to(tl.bfloat16)


@triton.jit
def store_vectors(
    cache, scales, at, x, live,
    WIDTH: tl.constexpr, SPLIT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """x is zero past WIDTH. In fp8, its values from SPLIT on have a scale of their own."""
    column = tl.arange(0, COLUMNS)[None, :]
    if scales is None:
        tl.store(cache + at + column, x.to(tl.bfloat16), live & (column < WIDTH))
    else:
        scale_at = scales + at // 4 + (WIDTH + 3) // 4
        top = _largest(x, column < SPLIT)
        tl.store(scale_at, top / 448, live)
        if SPLIT < WIDTH:
            rest_top = _largest(x, column >= SPLIT)
            tl.store(scale_at + 1, rest_top / 448, live)
            top = tl.where(column < SPLIT, top, rest_top)
        bits = (x * (448 / top)).to(tl.int32, bitcast=True)
        size = bits & 0x7FFFFFFF
        code = ((size + 0x7FFFF + ((size >> 20) & 1)) >> 20) - (120 << 3)  # ties go to even
        code = tl.where(size >= (121 << 23), code | ((bits >> 24) & 0x80), 0)
        tl.store(cache + at + column, code.to(tl.int8), live & (column < (WIDTH + 3) // 4 * 4))


@triton.jit
def _largest(x, counted):
    return tl.maximum(tl.max(tl.where(counted, tl.abs(x), 0.0), 1), 2.0**-40)[:, None]
