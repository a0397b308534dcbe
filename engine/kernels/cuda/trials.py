"""For each op: the choices that compete for a shape, and a call on random values to try them on.

A rehearsal's own values would not do. Its tokens are all alike, so they take the same experts, and
its streams have no context.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import GenericAlias
from typing import Any, NamedTuple, get_type_hints

import numpy as np
import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cuda import rivals
from engine.kernels.cuda.attention_choice import attend
from engine.kernels.cuda.batch import DeviceBatch, to_device
from engine.kernels.cuda.candidates import attention_tiles, matmul_tiles
from engine.kernels.cuda.expanded import Piece, attend_piece, carried_sums
from engine.kernels.cuda.launch import ceil_div
from engine.kernels.cuda.ops import TritonKernels
from engine.kernels.cuda.rope import rotate_and_write
from engine.kernels.cuda.tiles import Choice, ExpertTiles, Op, Shape, Tile
from engine.kernels.interface import Attention, Matrix, Routing
from engine.plan import Row

_PREFIX = 1000
"""The cached tokens before a prompt's. It is no multiple of a tile."""


class Trial(NamedTuple):
    x: Tensor
    """The call's main input, which the tuner fills with random values."""
    run: Callable[[TritonKernels], Tensor]


class Contest(NamedTuple):
    shape: Shape
    choices: list[Choice]
    """The default comes first."""
    trial: Callable[[torch.Generator], Trial]


Entry = tuple[Sequence[Choice], Sequence[Choice], Callable[[torch.Generator], Trial]]
"""Our other tiles, the rivals, and the trial."""


def contests(kernels: TritonKernels) -> list[Contest]:
    """One for each shape that the kernels have been called with."""
    found = []
    for shape, (default, constants) in kernels.tuning.seen.items():
        tiles, others, trial = _OPS[shape.op](kernels, shape, default, *constants)
        if kernels.tuning.batch_invariant:
            others = []
        found.append(Contest(shape, list(dict.fromkeys([default, *others, *tiles])), trial))
    return found


def constant_types(op: Op) -> Any:
    """The type of the tuple that the op's calls leave in `Call.constants`."""
    _kernels, _shape, _default, *constants, _result = get_type_hints(_OPS[op]).values()
    return GenericAlias(tuple, tuple(constants))


def _random(source: torch.Generator, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, generator=source, dtype=dtype, device=source.device)


def _linear(kernels: TritonKernels, shape: Shape, _: Choice, matrix: Matrix, added: bool) -> Entry:
    def trial(source: torch.Generator) -> Trial:
        x, residual = _random(source, shape.rows, matrix.inputs), None
        if added:
            residual = _random(source, shape.rows, matrix.outputs, dtype=torch.float32)
        return Trial(x, lambda tried: tried.linear(x, matrix, residual=residual))

    return matmul_tiles(kernels.tuning, shape.rows, matrix, 1), [], trial


def _heads(kernels: TritonKernels, shape: Shape, _: Choice, matrix: Matrix, rest: int) -> Entry:
    def trial(source: torch.Generator) -> Trial:
        x = _random(source, shape.rows, matrix.count * (matrix.inputs + rest))
        return Trial(x, lambda tried: tried.linear_heads(x, matrix))

    return matmul_tiles(kernels.tuning, shape.rows, matrix, matrix.count), [], trial


def _experts(
    kernels: TritonKernels,
    shape: Shape,
    _: Choice,
    experts: int,
    routing: Routing,
    gate_up: Matrix,
    down: Matrix,
) -> Entry:
    def trial(source: torch.Generator) -> Trial:
        x = _random(source, shape.rows, gate_up.inputs)
        logits = _random(source, shape.rows, experts, dtype=torch.float32)
        logits[0, routing.first] = 20  # so that a rank with only some experts has work
        return Trial(x, lambda tried: tried.experts(x, logits, routing, gate_up, down))

    rows = shape.rows * routing.top_k
    each, busy = ceil_div(rows, experts), min(down.count, ceil_div(rows * down.count, experts))
    tiles = (matmul_tiles(kernels.tuning, each, matrix, busy) for matrix in (gate_up, down))
    return list(map(ExpertTiles, *tiles)), rivals.expert_rivals(gate_up, down), trial


def _attention(
    kernels: TritonKernels,
    shape: Shape,
    default: Tile,
    layer: Attention,
    heads: int,
    width: int,
    top_k: int,
    cache: tuple[int, ...],
    dtype: torch.dtype,
) -> Entry:
    layer, longest = replace(layer, group=0, slot=0), len(layer.rope.cos)
    if shape.op == "decode":  # Fewer streams get longer contexts.
        context = min(longest, max(600, min(4100, 65_000 // shape.rows)))
        sequences, count = shape.rows, 1
    else:
        context = min(longest, _PREFIX + shape.rows)
        sequences, count = 1, min(shape.rows, context)

    def trial(source: torch.Generator) -> Trial:
        paged = (cache[1], 1, *cache[3:])
        batch = _contexts(source, layer, width, paged, dtype, sequences, context, count)
        x, chosen = _random(source, sequences * count, heads * width), None
        if top_k:
            chosen = torch.arange(top_k, dtype=torch.int32, device=x.device).repeat(len(x), 1)
        return Trial(x, lambda tried: attend(x, width, chosen, layer, batch, tried.tuning))

    others = []
    if rivals.is_plain(layer, fp8=dtype == torch.uint8):
        if shape.op == "decode":
            others = rivals.decode_rivals()
        elif count > kernels.tuning.long_row:
            others = rivals.prompt_rivals()
    pairs = heads // cache[1] * (1 if top_k else count)
    return attention_tiles(default, pairs, layer.latent or width), others, trial


def _contexts(
    source: torch.Generator,
    layer: Attention,
    width: int,
    block: tuple[int, ...],
    dtype: torch.dtype,
    sequences: int,
    context: int,
    count: int,
) -> DeviceBatch:
    """The last `count` tokens of each sequence, in a cache of one layer that has NaN elsewhere."""
    each = ceil_div(context, block[3])
    cache = torch.empty(sequences * each, *block, dtype=dtype, device=source.device)
    cache.view(torch.uint8).fill_(0xFF)
    tables = np.random.default_rng(0).permutation(len(cache)).astype(np.int32).reshape(-1, each)

    def last(tokens: int) -> DeviceBatch:
        rows = [Row([0] * tokens, context - tokens, [table.tobytes()], 0) for table in tables]
        return to_device(Batch.of(rows, cache))

    k, v = _random(source, 2, sequences * context, block[0] * width)
    rotate_and_write(k[:, :0], k, None if layer.latent else v, layer, last(context))
    return last(count)


def _expanded(
    _: TritonKernels, shape: Shape, default: Tile, heads: int, plain: int, rope: int, value: int
) -> Entry:
    def trial(source: torch.Generator) -> Trial:
        x, length = _random(source, shape.rows, heads, plain + rope), _PREFIX + shape.rows
        sides = (heads, length, plain), (length, rope), (length, heads * value)
        keys, rotated, values = (_random(source, *side) for side in sides)
        piece = Piece(keys, rotated, values, 0)

        def run(tried: TritonKernels) -> Tensor:
            out = x.new_empty(shape.rows, heads, value)
            attend_piece(out, carried_sums(out), x, _PREFIX, piece, plain**-0.5, tried.tuning)
            return out

        return Trial(x, run)

    return attention_tiles(default, shape.rows, value), [], trial


_OPS: dict[str, Callable[..., Entry]] = {
    "linear": _linear,
    "heads": _heads,
    "experts": _experts,
    "decode": _attention,
    "prompt": _attention,
    "expanded": _expanded,
}
