"""Causal attention over the paged cache, with an online softmax and both products on tensor cores.

The rows of a tile are (token, head) pairs of the heads that share one KV head, so a key is loaded
once for all of them, and decode fills a tile as well as it can. Key tiles begin at multiples of
their size, and a tile that a query cannot see leaves its sums exactly as they were. Hence, with the
spans of `softmax.py`, a token's result does not depend on the chunk that it came in.

In sparse attention each token has its own list of keys, so a tile holds the heads of one token.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.batch import DeviceBatch
from engine.kernels.cuda.kv_rows import (
    BOOST,
    boosted,
    cache_arguments,
    cache_constants,
    load_scales,
    load_vectors,
)
from engine.kernels.cuda.launch import ceil_div, launch, padded
from engine.kernels.cuda.softmax import (
    NO_PEAK,
    average,
    count_spans,
    fold,
    open_sums,
    span_of,
    span_start,
    weigh,
)
from engine.kernels.cuda.tiles import MOST_SPLITS, SCRATCH_BYTES, Tile, Tuning
from engine.kernels.interface import Attention

_NO_WINDOW = 1 << 30


def attend_rows(
    out: Tensor,
    queries: Tensor,
    chosen: Tensor | None,
    layer: Attention,
    batch: DeviceBatch,
    rows: range,
    longest: int,
    decode: bool,
    tile: Tile,
    tuning: Tuning,
) -> None:
    """Fill `out`, `[tokens, heads, value]`, for some records, or with `chosen` for some tokens.

    In `decode`, the rows are the first records, and several programs may share a context.
    """
    (_, heads, width), value, kv_heads = queries.shape, out.shape[2], batch.cache.shape[1]
    tiles = ceil_div(longest * heads // kv_heads, tile.rows)
    top_k = 0 if chosen is None else chosen.shape[1]
    span = tuning.span if tuning.batch_invariant else 0
    window = min(layer.window or _NO_WINDOW, _NO_WINDOW)

    splits = slots = 1  # a context's programs, and the partial results that they leave
    if decode and span:
        most = padded(len(rows))  # so that all calls of one `Shape` run the kernel that was checked
        slots = count_spans(top_k or len(layer.rope.cos), span)
        if 4 * most * heads * slots * value <= SCRATCH_BYTES:
            splits = min(slots, tuning.splits(most * tiles * kv_heads))
    elif decode:
        splits = slots = max(2, tuning.splits(len(rows) * tiles * kv_heads))
    parts, sums = out, None
    if splits > 1:
        parts = out.new_empty(len(rows), heads, slots, value, dtype=torch.float32)
        sums = parts.new_empty(len(rows), heads, slots, 2 if span else 1)

    shape = {"VALUE": value, "VALUE_TILE": padded(value, 16), "RECORD": batch.records.shape[1]}
    launch(
        _attend,
        (len(rows) * tiles * kv_heads, splits),
        *(parts, sums, queries, *cache_arguments(batch), layer.sinks, chosen),
        *(batch.positions, batch.owners, batch.records, batch.blocks),
        *(rows.start, tiles, slots, layer.group, layer.slot),
        *(window, layer.scale * math.log2(math.e)),
        KV_HEADS=kv_heads,
        SHARING=heads // kv_heads,
        WIDTH=width,
        REST_TILE=padded(width - value, 16) if width > value else 0,
        LATENT=layer.latent is not None,
        TOP_K=top_k,
        SPAN=span,
        ROWS=tile.rows,
        KEYS=tile.columns,
        ONE_LOOP=int(decode or top_k > 0 or span > 0),
        **cache_constants(batch),
        **shape,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
    )
    if splits == 1:
        return
    merged = min(padded(heads), max(1, 128 // shape["VALUE_TILE"]))
    grid = len(rows), ceil_div(heads, merged)
    shape |= {"HEADS": heads, "HEAD_TILE": merged}
    arguments = out, parts, sums, batch.records, slots
    if span:
        shape |= {"TOP_K": top_k, "SPAN": span, "FP8": batch.fp8}
        launch(_fold_spans, grid, *arguments, layer.sinks, window, **shape, enable_fp_fusion=False)
    else:
        launch(_merge, grid, *arguments, SPLIT_TILE=MOST_SPLITS, **shape)


@triton.jit(do_not_specialize=["first_record", "tiles", "slots", "group", "slot", "window"])
def _attend(
    out, sums, queries, cache, scales, sinks, chosen, positions, owners, records, blocks,
    first_record, tiles, slots, group, slot, window, scale,
    KV_HEADS: tl.constexpr, SHARING: tl.constexpr, WIDTH: tl.constexpr,
    VALUE: tl.constexpr, VALUE_TILE: tl.constexpr, REST_TILE: tl.constexpr, LATENT: tl.constexpr,
    BLOCK: tl.constexpr, UNIT: tl.constexpr, LAYER: tl.constexpr, ROW: tl.constexpr,
    RECORD: tl.constexpr, TOP_K: tl.constexpr, SPAN: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, ONE_LOOP: tl.constexpr,
):  # fmt: skip
    """With `sums`, several programs share a context, and a later kernel joins their results.

    With a SPAN they take its spans in turn, for `_fold_spans`. Without one, each takes an equal
    share, for `_merge`.

    MLA's keys are taken in two parts, the latent and the rest, as 576 is no power of two.
    """
    kv_head, item = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    if chosen is None:
        record = records + (first_record + item // tiles) * RECORD
        first, start, count = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    else:  # one token, whose keys are numbered by their places in its list
        first, count = item // tiles, 1
        record = records + tl.load(owners + first) * RECORD
        start = tl.minimum(tl.load(positions + first), TOP_K - 1)
    first_pair = (tiles - 1 - item % tiles) * ROWS  # the longest programs start first
    if first_pair >= count * SHARING:
        return
    table = blocks + tl.load(record + 3 + group)
    pair = first_pair + tl.arange(0, ROWS)
    live = pair < count * SHARING
    position = start + pair // SHARING
    head = kv_head * SHARING + pair % SHARING
    row = (first + pair // SHARING).to(tl.int64) * (KV_HEADS * SHARING) + head

    column = tl.arange(0, VALUE_TILE)[None, :]
    written = live[:, None] & (column < VALUE)
    q = tl.load(queries + row[:, None] * WIDTH + column, written, 0.0)
    if REST_TILE > 0:
        rest = VALUE + tl.arange(0, REST_TILE)[None, :]
        q_rest = tl.load(queries + row[:, None] * WIDTH + rest, live[:, None] & (rest < WIDTH), 0.0)
    if scales is not None:
        q = boosted(q)
        if REST_TILE > 0:
            q_rest = boosted(q_rest)

    # Only keys from `oldest` to `end` may be loaded: others may have no block, or hold NaN.
    earliest = start + first_pair // SHARING
    oldest = tl.maximum(earliest + 1 - window, 0)
    end = start + tl.minimum((first_pair + ROWS - 1) // SHARING + 1, count)
    begin = oldest // KEYS * KEYS
    if SPAN == 0 and sums is not None:
        share = tl.cdiv(end - begin, slots * KEYS) * KEYS
        begin += tl.program_id(1) * share
        end = tl.minimum(end, begin + share)
    # Every query sees all keys from `begin` to the edge. Unless ONE_LOOP, they get a lighter loop.
    edge = tl.where(end <= window, earliest // KEYS * KEYS, begin)

    own = kv_head.to(tl.int64) * UNIT + slot * LAYER
    first_slot = ((item // tiles).to(tl.int64) * (KV_HEADS * SHARING) + head) * slots
    peak, mass = open_sums(sinks, head, live & (tl.program_id(1) == 0))
    total = tl.zeros((ROWS, VALUE_TILE), tl.float32)
    first_span, end_span, step = 0, 1, 1
    if SPAN > 0:
        first_span, end_span = span_of(oldest, SPAN) + tl.program_id(1), span_of(end - 1, SPAN) + 1
        step = tl.num_programs(1)
    for span in range(first_span, end_span, step):
        low, high = begin, end
        if SPAN > 0:
            low = tl.maximum(begin, span_start(span, SPAN))
            high = tl.minimum(end, span_start(span + 1, SPAN))
            past_peak, past_mass, past_total = peak, mass, total
            peak, mass = open_sums(None, head, live)
            total = tl.zeros((ROWS, VALUE_TILE), tl.float32)
        middle = low if ONE_LOOP else edge
        for masked in tl.static_range(ONE_LOOP, 2):
            for at in range(middle if masked else low, high if masked else middle, KEYS):
                key = at + tl.arange(0, KEYS)
                held = (key >= oldest) & (key < end) if masked else tl.full((KEYS,), 1, tl.int1)
                place = key
                if chosen is not None:
                    place = tl.load(chosen + first.to(tl.int64) * TOP_K + key, held, 0)
                block = tl.load(table + place // BLOCK, held, 0).to(tl.int64)
                offset = own + block * (KV_HEADS * UNIT) + place % BLOCK * ROW
                key_at, wanted = (cache + offset)[:, None], held[:, None] & (column < VALUE)
                k = load_vectors(key_at + column, wanted)
                scores = tl.dot(q, tl.trans(k))
                if scales is not None:
                    key_scale = load_scales(scales, offset, held, WIDTH, 0)
                    scores *= key_scale[None, :]
                if REST_TILE > 0:
                    k_rest = tl.trans(load_vectors(key_at + rest, held[:, None] & (rest < WIDTH)))
                    if scales is None:
                        scores = tl.dot(q_rest, k_rest, scores)
                    else:
                        rest_scale = load_scales(scales, offset, held, WIDTH, 1)[None, :]
                        scores = tl.fma(tl.dot(q_rest, k_rest), rest_scale, scores)
                if masked and (SPAN == 0 or at >= edge):
                    age = position[:, None] - key[None, :]
                    scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
                shares, fade, peak, mass = weigh(scores, scale, peak, mass)
                v = k if LATENT else load_vectors(key_at + BLOCK * ROW + column, wanted)
                if scales is not None:
                    value_scale = key_scale
                    if not LATENT:
                        value_scale = load_scales(scales, offset + BLOCK * ROW, held, WIDTH, 0)
                    shares *= value_scale[None, :]
                total = tl.dot(shares.to(tl.bfloat16), v, total * fade[:, None])
        if SPAN > 0 and sums is None:
            peak, mass, total = fold(past_peak, past_mass, past_total, peak, mass, total)
        elif SPAN > 0:
            tl.store(sums + (first_slot + span) * 2, peak, live)
            tl.store(sums + (first_slot + span) * 2 + 1, mass, live)
            tl.store(out + (first_slot + span)[:, None] * VALUE + column, total, written)

    if SPAN == 0 and sums is not None:
        row = first_slot + tl.program_id(1)
        tl.store(sums + row, peak + tl.log2(tl.maximum(mass, 1e-30)), live)
    if SPAN == 0 or sums is None:
        if scales is not None:
            total *= BOOST
        result = average(total, mass).to(out.dtype.element_ty)
        tl.store(out + row[:, None] * VALUE + column, result, written)


@triton.jit(do_not_specialize=["slots", "window"])
def _fold_spans(
    out, parts, sums, records, slots, sinks, window,
    HEADS: tl.constexpr, VALUE: tl.constexpr, RECORD: tl.constexpr,
    TOP_K: tl.constexpr, SPAN: tl.constexpr, FP8: tl.constexpr,
    HEAD_TILE: tl.constexpr, VALUE_TILE: tl.constexpr,
):  # fmt: skip
    """Ends as `_attend` does when one program has all the spans."""
    index = tl.program_id(0).to(tl.int64)
    token, position = tl.load(records + index * RECORD), tl.load(records + index * RECORD + 1)
    if TOP_K > 0:
        position = tl.minimum(position, TOP_K - 1)
    head = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)
    column = tl.arange(0, VALUE_TILE)[None, :]
    peak, mass = open_sums(sinks, head, head < HEADS)
    total = tl.zeros((HEAD_TILE, VALUE_TILE), tl.float32)
    end_span = span_of(position, SPAN) + 1
    for first in range(span_of(tl.maximum(position + 1 - window, 0), SPAN), end_span, 8):
        for step in tl.static_range(8):  # unrolled, so that the loads do not wait for each other
            slot = (index * HEADS + head) * slots + first + step
            live = (head < HEADS) & (first + step < end_span)
            wanted = live[:, None] & (column < VALUE)
            part = tl.load(parts + slot[:, None] * VALUE + column, wanted, 0.0)
            part_peak = tl.load(sums + slot * 2, live, NO_PEAK)
            part_mass = tl.load(sums + slot * 2 + 1, live, 0.0)
            peak, mass, total = fold(peak, mass, total, part_peak, part_mass, part)
    if FP8:
        total *= BOOST
    at = out + (token.to(tl.int64) * HEADS + head)[:, None] * VALUE + column
    tl.store(at, average(total, mass).to(tl.bfloat16), (head < HEADS)[:, None] & (column < VALUE))


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out, parts, log_sums, records, splits,
    HEADS: tl.constexpr, VALUE: tl.constexpr, RECORD: tl.constexpr,
    HEAD_TILE: tl.constexpr, SPLIT_TILE: tl.constexpr, VALUE_TILE: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE))[:, None]
    split, column = tl.arange(0, SPLIT_TILE)[None, :], tl.arange(0, VALUE_TILE)
    part = (index * HEADS + head) * splits + split
    live = (head < HEADS) & (split < splits)
    logs = tl.load(log_sums + part, live, -2e30)
    shares = tl.exp2(logs - tl.max(logs, 1)[:, None])
    at = parts + part[:, :, None] * VALUE + column[None, None, :]
    values = tl.load(at, live[:, :, None] & (column < VALUE)[None, None, :], 0.0)
    result = tl.sum(values * shares[:, :, None], 1) / tl.sum(shares, 1)[:, None]
    token = tl.load(records + index * RECORD).to(tl.int64)
    wanted = (head < HEADS) & (column < VALUE)[None, :]
    tl.store(out + (token * HEADS + head) * VALUE + column[None, :], result.to(tl.bfloat16), wanted)
