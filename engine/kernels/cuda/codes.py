"""Decodes quantized weights in registers, from the layout of kernels/row_major.py."""

import triton
import triton.language as tl


@triton.jit
def decode(codes, scales, zeros, ENCODING: tl.constexpr):
    """float32 weights. fp8 and fp4 pass through float16's bits, since sm_80 has no fp8 type."""
    bits = codes.to(tl.int32)
    if ENCODING == "fp8":
        values = _float16((bits & 0x7F) << 7 | (bits & 0x80) << 8) * 256.0
    elif ENCODING == "fp4":
        values = _float16((bits & 7) << 9 | (bits & 8) << 12) * 16384.0
    elif zeros is None:
        values = _offset(bits) - (8388608.0 + (8 if ENCODING == "int4" else 128))
    else:
        values = _offset(bits) - _offset(zeros.to(tl.int32))
    if scales.dtype == tl.uint8:
        return values * (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return values * scales.to(tl.float32)


@triton.jit
def load_tile(
    codes, scales, zeros, index, row, live, done,
    ENCODING: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    GROUP: tl.constexpr, RUN: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """bf16 `[DEPTH, rows]` from column `done` on, of matrix `index`. RUN columns share a scale."""
    PER_BYTE: tl.constexpr = 2 if ENCODING == "fp4" or ENCODING == "int4" else 1
    BYTES: tl.constexpr = (WIDTH + PER_BYTE - 1) // PER_BYTE
    GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    byte = done // DEPTH * (DEPTH // PER_BYTE) + tl.arange(0, DEPTH // PER_BYTE)
    wanted = live[:, None]
    if WIDTH % DEPTH != 0:
        wanted = wanted & (byte < BYTES)[None, :]
    tile = tl.load(codes + ((index * HEIGHT + row) * BYTES)[:, None] + byte[None, :], wanted, 0)
    if PER_BYTE == 2:
        tile = tl.interleave(tile & 15, tile >> 4)
    tile = tl.reshape(tile, (row.shape[0], DEPTH // RUN, RUN))

    group = (done + tl.arange(0, DEPTH // RUN) * RUN) // GROUP
    at = ((index * GROUPS + group) * HEIGHT)[None, :, None] + row[:, None, None]
    held = live[:, None, None] & (group < GROUPS)[None, :, None]
    points = None if zeros is None else tl.load(zeros + at, held, 0)
    weights = decode(tile, tl.load(scales + at, held, 0.0), points, ENCODING)
    return tl.trans(tl.reshape(weights.to(tl.bfloat16), (row.shape[0], DEPTH)))


@triton.jit
def _float16(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _offset(bits):
    """2 ** 23 plus a small integer, which is cheaper to make than the integer's own float."""
    return (bits | 0x4B000000).to(tl.float32, bitcast=True)
