"""The draws of `draws.py`, for a batch on a device. Nothing here waits for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.plan import Draw
from engine.streams import upload
from protocol.jobs import Sampling

# Weights become integers, whose running sums are exact: a GPU adds floats in an order that depends
# on the batch. This scale leaves room for a vocabulary of 2^22 tokens.
_SCALE = 2.0**40
ROWS_AT_ONCE = 64
"""A node keeps working space free for so many."""


def draw(scores: Tensor, samplings: Sequence[Sampling | Draw], uniforms: Sequence[float]) -> Tensor:
    """The token that each row's number selects. In `scores` [rows, vocab], -inf rules one out."""
    if len(scores) > ROWS_AT_ONCE:
        parts = (slice(at, at + ROWS_AT_ONCE) for at in range(0, len(scores), ROWS_AT_ONCE))
        return torch.cat([draw(scores[part], samplings[part], uniforms[part]) for part in parts])
    device, vocab = scores.device, scores.shape[1]
    table = [
        (s.temperature, s.min_p, s.top_k if 0 < s.top_k < vocab else vocab, s.top_p, u)
        for s, u in zip(samplings, uniforms, strict=True)
    ]
    temperature, min_p, top_k, top_p, u = upload(table, torch.float64, device).chunk(5, dim=1)
    weights = (scores - scores.amax(1, keepdim=True)).div_(temperature.float()).exp_()
    weights = weights.masked_fill_(weights < min_p.float(), 0).mul_(_SCALE).long()

    if cut := [row for row, s in enumerate(samplings) if 0 < s.top_k < vocab or s.top_p < 1]:
        rows = upload(cut, torch.int64, device)
        kept = _likeliest(*(each.index_select(0, rows) for each in (scores, weights, top_k, top_p)))
        weights.index_copy_(0, rows, kept)

    sums = weights.cumsum_(1)
    total = sums[:, -1:]
    goal = torch.minimum((u * total).long(), total - 1)
    # A row that is not finite selects rubbish, which the next step must still be able to embed.
    return torch.searchsorted(sums, goal, right=True).squeeze(1).clamp_(max=vocab - 1)


def _likeliest(scores: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The weights that `top_k` and then `top_p` leave, with zeros for the rest."""
    order = scores.argsort(dim=1, descending=True, stable=True)
    ranks = torch.arange(scores.shape[1], device=scores.device)
    ranked = weights.gather(1, order).masked_fill_(ranks >= top_k.long(), 0)
    sums = ranked.cumsum(1)
    goal = (top_p * sums[:, -1:]).ceil().long().clamp_(min=1)
    ranked.masked_fill_(sums.sub_(ranked) >= goal, 0)
    return weights.scatter_(1, order, ranked)
