"""The gated delta rule and its convolution. interface/recurrence.py says where a state lies.

Tokens are taken one after another in prefill too, so chunks cannot change a result. The kernels
fuse no multiply with an add on their own, which might round a tile's tokens in different ways.
A padding row computes from a state of zeros, and stores none.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.batch import DeviceBatch
from engine.kernels.cuda.launch import ceil_div, launch, padded
from engine.kernels.interface import Delta, recurrence

STRIP = tl.constexpr(recurrence.STRIP)
L2_EPS = tl.constexpr(recurrence.L2_EPS)
_SPLITS = 32  # at most this many programs share a row's blocks, or a head's tokens


def clear_new_states(batch: DeviceBatch) -> None:
    """Zero the state's blocks of each row that starts at position 0."""
    units = batch.units.view(torch.float32)
    launch(
        _clear,
        (len(batch.runs), min(_SPLITS, batch.states.shape[1])),
        *(units, batch.runs),
        RECORD=batch.runs.shape[1],
        STATE=_state_column(batch),
        BLOCK=units.stride(0),
        TILE=2048,
    )


def convolve(qkv: Tensor, layer: Delta, batch: DeviceBatch) -> Tensor:
    """q, k and v as the delta rule takes them, in contiguous fp32. The tails move on."""
    out, head = qkv.new_empty(qkv.shape, dtype=torch.float32), layer.head
    tokens = padded(head.taps - 1, 8)  # so that only a row's first tile reads the tail
    splits = min(_SPLITS, ceil_div(batch.longest, tokens))
    launch(
        _convolve,
        (len(batch.runs), 2 * layer.key_heads + layer.value_heads, splits),
        *(out, qkv, layer.convolution, batch.units.view(torch.float32), batch.runs),
        *(layer.slot, qkv.stride(0), head.key_dim**-0.5),
        **_shapes(layer, batch),
        TAPS=head.taps,
        TOKENS=tokens,
        VALUE_TILE=padded(head.value_dim),
        num_warps=8,
        enable_fp_fusion=False,
    )
    return out


def advance(qkv: Tensor, b: Tensor, a: Tensor, layer: Delta, batch: DeviceBatch) -> Tensor:
    """Take S through each row's tokens, and return q S. `qkv` comes from `convolve`."""
    out = qkv.new_empty(len(qkv), layer.widths[2])
    launch(
        _advance,
        (len(batch.runs), layer.value_heads, recurrence.strips(layer.head.value_dim)),
        *(out, qkv, b, a, layer.rate, layer.step_bias),
        *(batch.units.view(torch.float32), batch.runs, layer.slot, b.stride(0), a.stride(0)),
        **_shapes(layer, batch),
        VALUE_TAIL=layer.head.value_tail,
        enable_fp_fusion=False,
    )
    return out


def _state_column(batch: DeviceBatch) -> int:
    return batch.runs.shape[1] - int(batch.states.shape[1])


def _shapes(layer: Delta, batch: DeviceBatch) -> dict[str, int]:
    head, (_, kv_heads, unit_bytes) = layer.head, batch.units.shape
    return {
        "RECORD": batch.runs.shape[1],
        "STATE": _state_column(batch),
        "KV_HEADS": kv_heads,
        "UNIT": unit_bytes // 4,
        "KEY_HEADS": layer.key_heads,
        "VALUES": head.values,
        "KEY_DIM": head.key_dim,
        "VALUE_DIM": head.value_dim,
        "KEY_TILE": padded(head.key_dim),
        "KEY_TAIL": head.key_tail,
        "VALUE_LINES": head.value_lines,
    }


@triton.jit
def _clear(
    units, records,
    RECORD: tl.constexpr, STATE: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    record = records + tl.program_id(0) * RECORD
    if tl.load(record + 1) == 0:
        for entry in range(STATE + tl.program_id(1), RECORD, tl.num_programs(1)):
            block = units + tl.load(record + entry).to(tl.int64) * BLOCK
            for first in range(0, BLOCK, TILE):
                at = first + tl.arange(0, TILE)
                tl.store(block + at, 0.0, at < BLOCK)


@triton.jit
def _place(
    units, key_head, slot, KV_HEADS: tl.constexpr, UNIT: tl.constexpr, KEY_HEADS: tl.constexpr,
    LINES: tl.constexpr,
):  # fmt: skip
    """Block 0's unit of the KV head that carries a key head, and the key head's first line."""
    carried: tl.constexpr = KEY_HEADS // KV_HEADS
    return units + key_head // carried * UNIT, (slot * carried + key_head % carried) * LINES


@triton.jit
def _lines(unit, blocks, line, live, KV_HEADS: tl.constexpr, UNIT: tl.constexpr):
    """Where these lines begin."""
    block = tl.load(blocks + line // (UNIT // STRIP), live, 0).to(tl.int64)
    return unit + block * (KV_HEADS * UNIT) + line % (UNIT // STRIP) * STRIP


@triton.jit
def _convolve_head(
    out, x, weights, unit, record, tail, x_stride, length,
    STATE: tl.constexpr, KV_HEADS: tl.constexpr, UNIT: tl.constexpr, CHANNELS: tl.constexpr,
    TAPS: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`tail` is the head's first line. Unless `length` is None, each token is scaled to it."""
    first, real, count = tl.load(record).to(tl.int64), tl.load(record + 1) >= 0, tl.load(record + 2)
    step, column = tl.arange(0, TOKENS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = column < WIDTH
    strips: tl.constexpr = (WIDTH + STRIP - 1) // STRIP
    tail += column // STRIP
    x += first * x_stride + column
    for at in range(tl.program_id(2) * TOKENS, count, tl.num_programs(2) * TOKENS):
        token = at + step
        live = inside & (token < count)
        total = tl.zeros((TOKENS, COLUMNS), tl.float32)
        for tap in range(TAPS):
            source = token + tap - (TAPS - 1)
            inputs = tl.load(x + source.to(tl.int64) * x_stride, live & (source >= 0), 0.0)
            inputs = inputs.to(tl.float32)
            if at == 0:
                old = live & (source < 0) & real
                kept = _lines(
                    unit, record + STATE, tail + (step + tap) * strips, old, KV_HEADS, UNIT
                )
                inputs = tl.where(old, tl.load(kept + column % STRIP, old, 0.0), inputs)
            weight = tl.load(weights + tap * CHANNELS + column, inside, 0.0)
            total = tl.fma(inputs, tl.broadcast_to(weight, (TOKENS, COLUMNS)), total)
        total *= tl.sigmoid(total)
        if length is not None:
            total *= (length * tl.rsqrt(tl.sum(total * total, 1) + L2_EPS))[:, None]
        tl.store(out + (first + token) * CHANNELS + column, total, live)

    if real & (tl.program_id(2) == 0):
        wanted, last = inside & (step < TAPS - 1), count + step - (TAPS - 1)
        stays = wanted & (last < 0)
        moved = _lines(unit, record + STATE, tail + (count + step) * strips, stays, KV_HEADS, UNIT)
        newer = tl.load(x + last.to(tl.int64) * x_stride, wanted & (last >= 0), 0.0).to(tl.float32)
        newer = tl.where(stays, tl.load(moved + column % STRIP, stays, 0.0), newer)
        tl.debug_barrier()  # every thread has read the old tail
        target = _lines(unit, record + STATE, tail + step * strips, wanted, KV_HEADS, UNIT)
        tl.store(target + column % STRIP, newer, wanted)


@triton.jit(do_not_specialize=["slot"])
def _convolve(
    out, qkv, weights, units, records, slot, qkv_stride, q_length,
    RECORD: tl.constexpr, STATE: tl.constexpr, KV_HEADS: tl.constexpr, UNIT: tl.constexpr,
    KEY_HEADS: tl.constexpr, VALUES: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr, KEY_TAIL: tl.constexpr, VALUE_LINES: tl.constexpr,
    TAPS: tl.constexpr, TOKENS: tl.constexpr, VALUE_TILE: tl.constexpr,
):  # fmt: skip
    """A program takes some of one row's tokens, for one head of q, k or v."""
    record, head = records + tl.program_id(0) * RECORD, tl.program_id(1)
    lines: tl.constexpr = 2 * KEY_TAIL + VALUES * VALUE_LINES
    channels: tl.constexpr = KEY_HEADS * (2 * KEY_DIM + VALUES * VALUE_DIM)
    if head < 2 * KEY_HEADS:
        unit, line = _place(units, head % KEY_HEADS, slot, KV_HEADS, UNIT, KEY_HEADS, lines)
        at = head * KEY_DIM
        _convolve_head(
            out + at, qkv + at, weights + at, unit, record, line + head // KEY_HEADS * KEY_TAIL,
            qkv_stride, tl.where(head < KEY_HEADS, q_length, 1.0),
            STATE, KV_HEADS, UNIT, channels, TAPS, TOKENS, KEY_DIM, KEY_TILE,
        )  # fmt: skip
    else:
        value_head = head - 2 * KEY_HEADS
        unit, line = _place(units, value_head // VALUES, slot, KV_HEADS, UNIT, KEY_HEADS, lines)
        at = 2 * KEY_HEADS * KEY_DIM + value_head * VALUE_DIM
        _convolve_head(
            out + at, qkv + at, weights + at, unit, record,
            line + 2 * KEY_TAIL + value_head % VALUES * VALUE_LINES, qkv_stride, None,
            STATE, KV_HEADS, UNIT, channels, TAPS, TOKENS, VALUE_DIM, VALUE_TILE,
        )  # fmt: skip


@triton.jit(do_not_specialize=["slot"])
def _advance(
    out, qkv, b, a, rates, step_biases, units, records, slot, b_stride, a_stride,
    RECORD: tl.constexpr, STATE: tl.constexpr, KV_HEADS: tl.constexpr, UNIT: tl.constexpr,
    KEY_HEADS: tl.constexpr, VALUES: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr, KEY_TAIL: tl.constexpr, VALUE_LINES: tl.constexpr,
    VALUE_TAIL: tl.constexpr,
):  # fmt: skip
    """A program keeps one strip of one value head's S in registers, over all of a row's tokens."""
    record, head, strip = records + tl.program_id(0) * RECORD, tl.program_id(1), tl.program_id(2)
    first, real, count = tl.load(record).to(tl.int64), tl.load(record + 1) >= 0, tl.load(record + 2)
    key, within = tl.arange(0, KEY_TILE)[:, None], tl.arange(0, STRIP)[None, :]
    column = strip * STRIP + within
    has_key, has_column = key < KEY_DIM, column < VALUE_DIM
    lines: tl.constexpr = 2 * KEY_TAIL + VALUES * VALUE_LINES
    all_keys: tl.constexpr = KEY_HEADS * KEY_DIM
    all_values: tl.constexpr = KEY_HEADS * VALUES * VALUE_DIM

    unit, line = _place(units, head // VALUES, slot, KV_HEADS, UNIT, KEY_HEADS, lines)
    line += 2 * KEY_TAIL + head % VALUES * VALUE_LINES + VALUE_TAIL + strip * KEY_DIM
    place = _lines(unit, record + STATE, line + key, has_key & real, KV_HEADS, UNIT) + within
    state = tl.load(place, has_key & real, 0.0)
    rate, step_bias = tl.load(rates + head), tl.load(step_biases + head)
    key_at, value_at = head // VALUES * KEY_DIM + key, head * VALUE_DIM + column
    for index in tl.range(count, num_stages=3):
        token = first + index
        inputs = qkv + token * (2 * all_keys + all_values)
        q = tl.load(inputs + key_at, has_key, 0.0)
        k = tl.load(inputs + all_keys + key_at, has_key, 0.0)
        v = tl.load(inputs + 2 * all_keys + value_at, has_column, 0.0)
        beta = tl.sigmoid(tl.load(b + token * b_stride + head).to(tl.float32))
        step = tl.load(a + token * a_stride + head).to(tl.float32) + step_bias
        softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
        state *= tl.exp(-rate * softplus)
        state += k * (beta * (v - tl.sum(k * state, 0)[None, :]))
        tl.store(out + token * all_values + value_at, tl.sum(q * state, 0)[None, :], has_column)
    tl.store(place, state, has_key & real)
