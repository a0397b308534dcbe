"""How many drafts each stream of a step gets: as many as raise the step's tokens a second.

A draft is expected to add its chance to the step's tokens, and is sure to add its price to the
step's time. So drafts are taken in order of chance for price, for as long as the rate rises.
"""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

MARGIN = 1.2
"""Drafts are priced this much above their estimate, so that a close call goes to the plain step."""


class Offer(NamedTuple):
    """One stream's draft. Times are in seconds."""

    chances: list[float]
    prices: list[float]
    """What each draft adds to the step."""
    entry: float = 0.0
    """What it costs the stream to have any drafts."""
    per_pass: float = 0.0
    """What each depth costs a drafter on the ranks. All its streams share that."""

    def gain(self, rate: float, sharing: int) -> float:
        """The most tokens that it adds to a step, less what its time would yield at `rate`."""
        best, net = 0.0, -rate * self.entry
        for chance, price in zip(self.chances, self.prices, strict=True):
            net += chance - rate * (price + self.per_pass / sharing)
            best = max(best, net)
        return best


class Depths(NamedTuple):
    drafts: list[int]
    rate: float
    """The tokens a second that are expected with them."""


def choose_depths(
    offers: Sequence[Offer], streams: int, plain: float, pause: float, seconds: float, tokens: int
) -> Depths:
    """A step of `streams` takes `plain`, and any draft makes the ranks wait for `pause` after it.

    The drafts must fit into `seconds` and `tokens`.
    """
    ranked = []
    for index, offer in enumerate(offers):
        worth = inf
        for depth, (chance, price) in enumerate(zip(offer.chances, offer.prices, strict=True)):
            worth = min(worth, chance / price)  # A draft cannot go before an earlier one.
            ranked.append((-worth, depth, index))
    ranked.sort()

    expected, added, passes = float(streams), pause, 0
    best, taken = streams / plain, 0
    for count, (_, depth, index) in enumerate(ranked[: max(0, tokens)], 1):
        offer = offers[index]
        expected += offer.chances[depth]
        added += offer.prices[depth] + (0.0 if depth else offer.entry)
        if offer.per_pass and depth == passes:
            added, passes = added + offer.per_pass, passes + 1
        if added > seconds:
            break
        if (rate := expected / (plain + MARGIN * added)) > best:
            best, taken = rate, count
    drafts = [0] * len(offers)
    for _, _, index in ranked[:taken]:
        drafts[index] += 1
    return Depths(drafts, best)
