"""Routed experts in five launches. The host never learns where a token went.

Row `token * top_k + rank` of the products belongs to a token's `rank`-th choice. If the stacks
lack that expert, the row stays unwritten, and its weight is zero.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.launch import ceil_div, launch, padded
from engine.kernels.cuda.matmul import Groups, multiply
from engine.kernels.cuda.rowwise import tile_of, tiling
from engine.kernels.cuda.tiles import ExpertTiles, Rival, Shape, Tuning, describe
from engine.kernels.interface import Matrix, Routing


def mix_experts(
    x: Tensor,
    logits: Tensor,
    routing: Routing,
    gate_up: Matrix,
    down: Matrix,
    residual: Tensor | None,
    tuning: Tuning,
) -> Tensor:
    (tokens, experts), top_k = logits.shape, routing.top_k
    ranks, weights = route(logits, routing, down.count)
    members, counts = torch.empty_like(ranks), ranks.new_empty(down.count)
    launch(_list_members, (down.count,), members, counts, ranks, tokens, TOP_K=top_k, TILE=512)

    groups, most = Groups(members, counts, top_k), padded(tokens)
    each = ceil_div(most * top_k, experts)
    shape = Shape("experts", f"{top_k}/{experts} {describe(gate_up)}, {describe(down)}", most)
    default = ExpertTiles(tuning.matmul(each, gate_up), tuning.matmul(each, down))
    choice = tuning.choose(shape, default, experts, routing, gate_up, down)
    if isinstance(choice, Rival):
        products = choice.run(x, gate_up, down, groups)
    else:
        assert isinstance(choice, ExpertTiles)
        inner = x.new_empty(tokens * top_k, gate_up.outputs)
        multiply(x, gate_up, inner, choice.gate_up, groups=groups)
        products = x.new_empty(tokens * top_k, down.outputs)
        multiply(inner, down, products, choice.down, groups=groups._replace(fan_out=1))

    out = weights.new_empty(tokens, down.outputs)
    grid, constants = tiling(*out.shape)
    stride = 0 if residual is None else residual.stride(0)
    launch(_weigh, grid, out, products, weights, residual, tokens, stride, TOP_K=top_k, **constants)
    return out


def route(logits: Tensor, routing: Routing, held: int) -> tuple[Tensor, Tensor]:
    """Each held expert's rank or -1, as `[held, tokens]`, and the weights, `[tokens, top_k]`."""
    tokens, experts = logits.shape
    ranks = logits.new_empty(held, tokens, dtype=torch.int32)
    weights = logits.new_empty(tokens, routing.top_k, dtype=torch.float32)
    size = experts // routing.groups
    launch(
        _route,
        (tokens,),
        *(ranks, weights, logits, routing.bias, tokens, logits.stride(0), float(routing.scale)),
        FIRST=routing.first,
        HELD=held,
        SOFTMAX=routing.scoring == "softmax",
        NORMALIZE=routing.normalize,
        TOP_K=routing.top_k,
        TOP_GROUPS=routing.top_groups,
        GROUP_TOP=min(routing.group_top, size),
        GROUPS=routing.groups,
        SIZE=size,
        GROUP_TILE=padded(routing.groups),
        SIZE_TILE=padded(size),
        num_warps=1,  # so that no reduction leaves the warp
    )
    return ranks, weights


@triton.jit
def _rank_best(values, index, free, COUNT: tl.constexpr):
    """0 to COUNT - 1 for the best of the free values, and -1 for the rest."""
    rank = tl.full(values.shape, -1, tl.int32)
    for turn in range(COUNT):
        best = tl.max(tl.where(free, values, float("-inf")))
        taken = free & (index == tl.min(tl.where(free & (values == best), index, 1 << 30)))
        rank = tl.where(taken, turn, rank)
        free = free & (rank < 0)
    return rank


@triton.jit(do_not_specialize=["tokens"])
def _route(
    ranks, weights, logits, bias, tokens, stride, scale,
    FIRST: tl.constexpr, HELD: tl.constexpr, SOFTMAX: tl.constexpr, NORMALIZE: tl.constexpr,
    TOP_K: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_TOP: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, GROUP_TILE: tl.constexpr, SIZE_TILE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, GROUP_TILE), tl.arange(0, SIZE_TILE)[None, :]
    expert = group[:, None] * SIZE + member
    real = (group[:, None] < GROUPS) & (member < SIZE)
    scores = tl.load(logits + token * stride + expert, real, float("-inf")).to(tl.float32)
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores = scores / tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    merit = scores
    if bias is not None:
        merit += tl.load(bias + expert, real, 0.0)
    # Even a token of NaNs must get its experts, or rows of the products would stay unwritten.
    merit = tl.where(real & (merit == merit), merit, float("-inf"))

    if GROUPS > 1:
        worth = tl.max(merit, 1)
        if GROUP_TOP == 2:
            leader = tl.min(tl.where(merit == worth[:, None], member, SIZE_TILE), 1)
            worth += tl.max(tl.where(member == leader[:, None], float("-inf"), merit), 1)
        kept = _rank_best(worth, group, group < GROUPS, TOP_GROUPS) >= 0
        merit = tl.where(kept[:, None], merit, float("-inf"))
    rank = _rank_best(merit, expert, real, TOP_K)
    if NORMALIZE:
        scores = scores / (tl.sum(tl.where(rank >= 0, scores, 0.0)) + 1e-20)
    held = real & (expert >= FIRST) & (expert < FIRST + HELD)
    tl.store(ranks + (expert - FIRST).to(tl.int64) * tokens + token, rank, held)
    tl.store(weights + token * TOP_K + rank, tl.where(held, scores * scale, 0.0), rank >= 0)


@triton.jit(do_not_specialize=["tokens"])
def _list_members(members, counts, ranks, tokens, TOP_K: tl.constexpr, TILE: tl.constexpr):
    own = tl.program_id(0).to(tl.int64) * tokens
    count = 0
    for first in range(0, tokens, TILE):
        token = first + tl.arange(0, TILE)
        rank = tl.load(ranks + own + token, token < tokens, -1)
        chosen = (rank >= 0).to(tl.int32)
        place = count + tl.cumsum(chosen, 0) - 1
        tl.store(members + own + place, token * TOP_K + rank, rank >= 0)
        count += tl.sum(chosen, 0)
    tl.store(counts + tl.program_id(0), count)


@triton.jit(do_not_specialize=["tokens"])
def _weigh(
    out, products, weights, residual, tokens, residual_stride,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, column, live = tile_of(tokens, WIDTH, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if residual is not None:
        total += tl.load(residual + token * residual_stride + column, live, 0.0).to(tl.float32)
    for rank in tl.static_range(TOP_K):
        row = token * TOP_K + rank
        weight = tl.load(weights + row, token < tokens, 0.0)
        product = tl.load(products + row * WIDTH + column, live & (weight != 0), 0.0)
        total += product.to(tl.float32) * weight
    tl.store(out + token * WIDTH + column, total, live)
