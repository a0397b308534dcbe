"""From one row of scores to one token. Nothing here sees another row or uses a second thread.

The definition, which any other sampler can follow to make the same draws:

1. A token's weight is exp((score - highest score) / temperature).
2. `min_p`, `top_k` and `top_p` cut in that order, each from what the last one left. Among equal
   weights the lowest id stays.
3. The token is the first, in order of id, at which the running sum of the weights that are left
   exceeds `uniform(seed, choice, position)` times their total.
"""

import numpy as np
from numpy.typing import NDArray

from engine.plan import Draw
from protocol.jobs import Sampling

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

GREEDY_BELOW = 1e-5
_WORD = 2**64 - 1
_BLOCK = 512


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1): SplitMix64, reseeded with its last output xor each part of the key.

    `position` counts the choice's output tokens from 0.
    """
    x = 0
    for part in (seed, choice, position):
        x = ((x ^ part) + 0x9E3779B97F4A7C15) & _WORD
        x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _WORD
        x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _WORD
        x ^= x >> 31
    return (x >> 11) / 2**53


def draw(scores: Floats, highest: float, sampling: Sampling | Draw, u: float) -> int:
    """The token that `u` selects. `scores` is overwritten; -inf rules a token out."""
    if 0 < sampling.top_k < len(scores):
        # Both cuts keep the likeliest, so `top_k` may go first and spare most of the exponentials.
        ids = largest(scores, sampling.top_k)
        return int(ids[_draw_among(scores[ids], highest, sampling, u)])
    return _draw_among(scores, highest, sampling, u)


def largest(values: Floats, count: int) -> Ids:
    """Where the `count` largest values are, in order of id. Ties go to the lowest ids."""
    # Each of some columns' maxima is one of the values, so their `count`th bounds the answer.
    columns = max(_BLOCK, 4 * count)
    peaks = values
    if len(values) >= 2 * columns:
        peaks = values[: len(values) // columns * columns].reshape(-1, columns).max(axis=0)
    ids = (values >= np.partition(peaks, -count)[-count]).nonzero()[0]
    candidates = values[ids]
    kept: Ids = ids[_first(candidates, count, np.partition(candidates, -count)[-count])]
    return kept


def _draw_among(weights: Floats, highest: float, sampling: Sampling | Draw, u: float) -> int:
    weights -= highest
    if sampling.temperature != 1:
        weights /= sampling.temperature
    np.exp(weights, out=weights)
    if sampling.min_p == 0 and sampling.top_p >= 1:
        return _select(weights, u)

    if sampling.min_p > 0:
        ids = (weights >= sampling.min_p).nonzero()[0]
        total = float(weights[ids].sum())
    else:
        # Tokens under this floor weigh less than the tail that `top_p` cuts, even all together.
        total = float(weights.sum())
        ids = (weights >= min(1, (1 - sampling.top_p) * total / len(weights))).nonzero()[0]
    weights = weights[ids]
    if sampling.top_p < 1:
        ranked = np.sort(weights)[::-1]
        last = _reach(ranked, sampling.top_p * total, _block_ends(ranked))
        kept = _first(weights, last + 1, ranked[last])
        ids, weights = ids[kept], weights[kept]
    return int(ids[_select(weights, u)])


def _first(values: Floats, count: int, least: np.float32) -> Ids:
    """Where the `count` largest values are, given the least of them."""
    ids = (values >= least).nonzero()[0]
    if surplus := len(ids) - count:
        return np.delete(ids, (values[ids] == least).nonzero()[0][-surplus:])
    return ids


def _select(weights: Floats, u: float) -> int:
    ends = _block_ends(weights)
    return _reach(weights, np.nextafter(u * ends[-1], np.inf), ends)


def _block_ends(weights: Floats) -> NDArray[np.float64]:
    """The running sum at the end of each block. A running sum of every weight is far slower."""
    return np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=np.float64)


def _reach(weights: Floats, goal: float, ends: NDArray[np.float64]) -> int:
    """Where the running sum first reaches `goal`. Rounding never leads it to a weight of 0."""
    block = int(ends.searchsorted(min(goal, ends[-1])))
    sums = weights[block * _BLOCK : (block + 1) * _BLOCK].cumsum(dtype=np.float64)
    rest = goal - ends[block - 1] if block else goal
    return block * _BLOCK + int(sums.searchsorted(min(rest, sums[-1])))
