"""Shares this machine's GPUs out among nodes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

_BESIDE_WEIGHTS = 4 * 2**30
"""What even a small model needs of a GPU, for its steps and its KV."""


@dataclass(frozen=True)
class Placement:
    gpus: tuple[int, ...]
    """One for each rank."""
    sharers: int
    """How many ranks use the busiest of those GPUs."""
    share: float
    """Of each GPU's memory."""


def place(gpus: Sequence[int], ranks: Sequence[int], weights: Sequence[int]) -> list[Placement]:
    """Deal the GPUs out in turn, so that one is shared only when there are too few.

    `weights` are the bytes of each node's model. Ranks that share a GPU get its memory by need.
    """
    turns = cycle(gpus)
    dealt = [tuple(islice(turns, size)) for size in ranks]
    users = Counter(gpu for own in dealt for gpu in own)
    needs = [size // count + _BESIDE_WEIGHTS for size, count in zip(weights, ranks, strict=True)]
    wanted = Counter[int]()
    for own, need in zip(dealt, needs, strict=True):
        for gpu in own:
            wanted[gpu] += need
    return [
        Placement(own, max(users[gpu] for gpu in own), need / max(wanted[gpu] for gpu in own))
        for own, need in zip(dealt, needs, strict=True)
    ]
