"""What a node's ranges of split prompts claim of its steps.

A split's nodes wait for each other at every layer, so a step of another prompt on one node holds
them all up. While a split can meet its deadline, prompts that are due later therefore wait for it.
A split that cannot gets what the prompts that are on time leave.
"""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from protocol.jobs import LATE_SHARE

FEWEST_SLICE_TOKENS = 32
"""However full a step is, it takes this many tokens through a layer, so that no range starves."""


class RangeLeft(NamedTuple):
    deadline: float
    seconds: float
    is_ready: bool
    """The KV before it has arrived for its next layer."""


class RangeClaim(NamedTuple):
    is_ready: bool = False
    """Some range can go on."""
    due: float = inf
    """The first deadline among the ranges that are on time."""
    lapses: float = inf
    """When the first of those will be late, if it gets no further."""
    on_time: float = 0.0
    late: float = 0.0
    """Both are seconds of work."""

    @property
    def reserve(self) -> float:
        """The share of the time beside the streams that prompts have to leave."""
        return LATE_SHARE if self.is_ready or self.due < inf else 0.0


NO_RANGES = RangeClaim()


def claim_of(ranges: Iterable[RangeLeft], now: float) -> RangeClaim:
    any_ready, due, lapses, on_time, late = NO_RANGES
    for deadline, seconds, is_ready in ranges:
        # A node with streams has an empty range, and only takes the layers in.
        if seconds and now < deadline - seconds < inf:
            due, lapses = min(due, deadline), min(lapses, deadline - seconds)
            on_time += seconds
        else:
            late += seconds
        any_ready |= is_ready
    return RangeClaim(any_ready, due, lapses, on_time, late)
