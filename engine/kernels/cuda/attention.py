"""Causal attention over the paged cache, with an online softmax and both products on tensor cores.

The rows of a tile are (token, head) pairs of the heads that share one KV head, so a key is loaded
once for all of them, and decode fills a tile as well as it can. Key tiles begin at multiples of
their size, and a tile that a query cannot see leaves its sums exactly as they were. Hence, with one
tile shape and no splitting, a token's result does not depend on the chunk that it came in.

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
from engine.kernels.cuda.tiles import MOST_SPLITS, Tuning
from engine.kernels.interface import Attention

_NO_WINDOW = 1 << 30
_LOG2_E = tl.constexpr(math.log2(math.e))


def attend(
    queries: Tensor,
    width: int,
    chosen: Tensor | None,
    layer: Attention,
    batch: DeviceBatch,
    tuning: Tuning,
) -> Tensor:
    """bf16 `[tokens, heads * (latent or width)]`. The batch's own KV must be in the cache."""
    kv_heads, sparse = batch.cache.shape[1], chosen is not None
    heads, value = queries.shape[1] // width, layer.latent or width
    sharing = heads // kv_heads
    out = queries.new_empty(len(queries), heads * value)

    def run(rows: range, longest: int, split: bool) -> None:
        tile = tuning.attention(width, sharing, decode=split or sparse)
        tiles = ceil_div(longest * sharing, tile.rows)
        parts, log_sums, splits = out, None, 1
        if split:
            splits = tuning.splits(len(rows) * tiles * kv_heads)
            parts = out.new_empty(len(rows), heads, splits, value, dtype=torch.float32)
            log_sums = parts.new_empty(len(rows), heads, splits)
        shape = {"VALUE": value, "VALUE_TILE": padded(value, 16), "RECORD": batch.records.shape[1]}
        launch(
            _attend,
            (len(rows) * tiles * kv_heads, splits),
            *(parts, log_sums, queries, *cache_arguments(batch), layer.sinks, chosen),
            *(batch.positions, batch.owners, batch.records, batch.blocks),
            *(rows.start, tiles, splits, layer.group, layer.slot),
            *(min(layer.window or _NO_WINDOW, _NO_WINDOW), layer.scale * math.log2(math.e)),
            KV_HEADS=kv_heads,
            SHARING=sharing,
            WIDTH=width,
            REST_TILE=padded(width - value, 16) if width > value else 0,
            LATENT=layer.latent is not None,
            TOP_K=0 if chosen is None else chosen.shape[1],
            ROWS=tile.rows,
            KEYS=tile.columns,
            ALWAYS_MASK=int(split or sparse or tuning.batch_invariant),
            **cache_constants(batch),
            **shape,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if split:
            merged = min(padded(heads), max(1, 128 // shape["VALUE_TILE"]))
            launch(
                _merge,
                (len(rows), ceil_div(heads, merged)),
                *(out, parts, log_sums, batch.records, splits),
                HEADS=heads,
                HEAD_TILE=merged,
                SPLIT_TILE=MOST_SPLITS,
                **shape,
            )

    if sparse:  # its rows are tokens, which `_merge` can take for records only if all are singles
        run(range(len(queries)), 1, split=batch.longest == 1 and not tuning.batch_invariant)
        return out
    if batch.singles:
        run(range(batch.singles), 1, split=not tuning.batch_invariant)
    if batch.longest > 1:
        run(range(batch.singles, len(batch.records)), batch.longest, split=False)
    return out


@triton.jit(do_not_specialize=["first_record", "tiles", "splits", "group", "slot", "window"])
def _attend(
    out, log_sums, queries, cache, scales, sinks, chosen, positions, owners, records, blocks,
    first_record, tiles, splits, group, slot, window, scale,
    KV_HEADS: tl.constexpr, SHARING: tl.constexpr, WIDTH: tl.constexpr,
    VALUE: tl.constexpr, VALUE_TILE: tl.constexpr, REST_TILE: tl.constexpr, LATENT: tl.constexpr,
    BLOCK: tl.constexpr, UNIT: tl.constexpr, LAYER: tl.constexpr, ROW: tl.constexpr,
    RECORD: tl.constexpr, TOP_K: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, ALWAYS_MASK: tl.constexpr,
):  # fmt: skip
    """With `log_sums`, a program covers one split of the context, and leaves the rest to `_merge`.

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
    q = tl.load(queries + row[:, None] * WIDTH + column, live[:, None] & (column < VALUE), 0.0)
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
    if log_sums is not None:
        span = tl.cdiv(end - begin, splits * KEYS) * KEYS
        begin += tl.program_id(1) * span
        end = tl.minimum(end, begin + span)
    edge = begin  # every query sees all keys from `begin` to here
    if not ALWAYS_MASK:
        edge = tl.where(end <= window, earliest // KEYS * KEYS, begin)

    own = kv_head.to(tl.int64) * UNIT + slot * LAYER
    peak = tl.full((ROWS,), -1e30, tl.float32)  # finite, so that no difference is NaN
    mass = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        counted = live & (tl.program_id(1) == 0)  # only by the first split
        peak = tl.maximum(peak, tl.load(sinks + head, counted, -1e30) * _LOG2_E)
        mass = tl.where(counted, 1.0, mass)
    total = tl.zeros((ROWS, VALUE_TILE), tl.float32)
    for masked in tl.static_range(ALWAYS_MASK, 2):
        for at in range(edge if masked else begin, end if masked else edge, KEYS):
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
                key_scale = load_scales(scales, offset, held, WIDTH, 0)[None, :]
                scores *= key_scale
            if REST_TILE > 0:
                k_rest = tl.trans(load_vectors(key_at + rest, held[:, None] & (rest < WIDTH)))
                if scales is None:
                    scores = tl.dot(q_rest, k_rest, scores)
                else:
                    rest_scale = load_scales(scales, offset, held, WIDTH, 1)[None, :]
                    scores = tl.fma(tl.dot(q_rest, k_rest), rest_scale, scores)
            scores *= scale
            if masked:
                age = position[:, None] - key[None, :]
                scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
            raised = tl.maximum(peak, tl.max(scores, 1))
            shares = tl.exp2(scores - raised[:, None])
            fade = tl.exp2(peak - raised)
            peak = raised
            mass = tl.fma(mass, fade, tl.sum(shares, 1))
            v = k if LATENT else load_vectors(key_at + BLOCK * ROW + column, wanted)
            if scales is not None:
                if LATENT:
                    shares *= key_scale
                else:
                    shares *= load_scales(scales, offset + BLOCK * ROW, held, WIDTH, 0)[None, :]
            total = tl.dot(shares.to(tl.bfloat16), v, total * fade[:, None])

    mass = tl.maximum(mass, 1e-30)  # padding, and a split past the end, saw no key
    if log_sums is not None:
        row = ((item // tiles).to(tl.int64) * (KV_HEADS * SHARING) + head) * splits
        row += tl.program_id(1)
        tl.store(log_sums + row, peak + tl.log2(mass), live)
    if scales is not None:
        total *= BOOST
    result = (total / mass[:, None]).to(out.dtype.element_ty)
    tl.store(out + row[:, None] * VALUE + column, result, live[:, None] & (column < VALUE))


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
