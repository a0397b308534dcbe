"""Draws a model's drafts with the numbers that will verify them.

Where the drafter's distribution is close to the model's, the same number selects the same token.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.plan import Draw
from engine.sampling import device_draws
from engine.sampling.draws import GREEDY_BELOW, draw, uniform
from engine.streams import take_rows, upload


class Drafted(NamedTuple):
    """The drafts that the ranks made, for the rows that have a `draw`."""

    counts: list[int]
    """A row may get fewer than were planned, and then has fewer logits too."""
    tokens: Tensor
    """int64, end to end, on the logits' device."""


def draw_drafts(logits: Tensor, draws: Sequence[Draw], depth: int) -> Tensor:
    """Draft number `depth`, from 0, for each row of fp32 `logits`. It never waits for a device."""
    if not logits.is_cuda:
        return torch.tensor(draw_drafts_with_chances(logits, draws, depth)[0], dtype=torch.int64)
    tokens = logits.argmax(1)
    if hot := {row: each for row, each in enumerate(draws) if each.temperature >= GREEDY_BELOW}:
        numbers = [uniform(each.seed, each.choice, each.position + depth) for each in hot.values()]
        drawn = device_draws.draw(take_rows(logits, list(hot)), list(hot.values()), numbers)
        tokens.index_copy_(0, upload(list(hot), torch.int64, logits.device), drawn)
    return tokens


def draw_drafts_with_chances(
    logits: Tensor, draws: Sequence[Draw], depth: int
) -> tuple[list[int], list[float]]:
    """On the host. Also gives each draft's probability, which is at temperature 1 if greedy."""
    tokens, chances = [], []
    for scores, each in zip(logits.numpy(), draws, strict=True):
        token = int(scores.argmax())
        highest, chance = scores[token], 0.0
        if np.isfinite(highest):  # Otherwise any token will do, since it is only a guess.
            temperature = 1.0
            with np.errstate(over="ignore"):
                if each.temperature >= GREEDY_BELOW:
                    number = uniform(each.seed, each.choice, each.position + depth)
                    token, temperature = (
                        draw(scores.copy(), highest, each, number),
                        each.temperature,
                    )
                weights = np.exp((scores - highest) / temperature)
            chance = float(weights[token] / weights.sum())
        tokens.append(token)
        chances.append(chance)
    return tokens, chances
