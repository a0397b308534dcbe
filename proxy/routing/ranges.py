"""Splits a long prompt among idle nodes, so that all of them end at the same time.

A later token attends to more positions, so later ranges are shorter. See KV-Runahead (Cho,
Rastegari and Naik, 2024).
"""

from proxy.fleet.member import Member

MOST_NODES = 8
FEWEST_BLOCKS = 4
"""The least mean length of a split's ranges. Shorter ones would not be worth their messages."""

Chain = list[tuple[Member, float]]
"""Nodes in the order of their ranges, each with the seconds until it can begin."""


def split(
    first: Chain, last: Chain, start: int, end: int, seconds: float
) -> tuple[list[tuple[Member, int]], float]:
    """Nodes, each with the end of its range, and the time that they will take.

    They are `last`, and before it the fewest of `first` that get the prompt done in `seconds`.
    """
    size = first[0][0].block_size
    most = min(MOST_NODES, len(first + last), (end - start) // (FEWEST_BLOCKS * size))
    chains = [first[: count - len(last)] + last for count in range(2, most + 1)]
    if not chains:
        return [], 0.0
    quick_enough = (nodes for nodes in chains if _ends(nodes, start, end, seconds)[-1] == end)
    chain = next(quick_enough, chains[-1])

    node, wait = chain[0]
    too_short, enough = 0.0, wait + node.forecast.cost.of_row(start, end - start)
    for _ in range(12):
        middle = (too_short + enough) / 2
        if _ends(chain, start, end, middle)[-1] == end:
            enough = middle
        else:
            too_short = middle

    ranges = []
    for (node, _), stop in zip(chain, _ends(chain, start, end, enough), strict=True):
        if stop < end:
            stop = end if node is chain[-1][0] else min(end, round(stop / size) * size)
        if stop > start:
            ranges.append((node, stop))
            start = stop
    return ranges, enough


def _ends(chain: Chain, start: int, end: int, seconds: float) -> list[int]:
    """How far each node gets in `seconds`, if it starts where the one before it stops."""
    ends, begins = [], 0.0
    for node, wait in chain:
        begins = max(begins, wait)  # It needs the earlier nodes' first layer.
        start += node.forecast.cost.tokens_within(seconds - begins, start, end - start)
        ends.append(start)
    return ends
