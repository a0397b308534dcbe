"""What a drafter is. A wrong draft costs only time, so a drafter cannot change a token."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from engine.plan import Draw
from kv_cache.manager import Sequence


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]
    """For each token, how likely it is to be accepted together with all before it."""
    draw: Draw | None = None
    """If set, the ranks make the tokens, and `tokens` are zeros."""


class Verdict(NamedTuple):
    """What a step made of a row's drafts."""

    drafted: int
    """The ranks may make fewer drafts than were planned."""
    accepted: list[int]
    is_open: bool = False
    """The next draft was not found wrong: the run ended because a grammar's mask was late."""


class Drafter(ABC):
    """Guesses the next tokens of one choice, from nothing but its own request."""

    name: str
    """Its label in the metrics."""

    @abstractmethod
    def propose(self, tokens: list[int], most: int, least_chance: float) -> Draft | None:
        """From 1 to `most` tokens to follow `tokens`, which only grow from call to call.

        A token whose chance is below `least_chance` would not be used.
        """

    def learn(self, verdict: Verdict) -> None:  # noqa: B027  some need no feedback
        """Its last draft, or the start of it, has been verified."""


@dataclass(eq=False)
class Drafting:
    """One choice's drafters."""

    sequence: Sequence
    drafters: list[Drafter]
    lengths: range
    """The lengths of the sequence at which it may draft. A draft stays within them too."""
    last_used: Drafter | None = None


class Acceptance:
    """The share of guesses that come true. It begins at a prior, and follows recent guesses."""

    __slots__ = ("_memory", "_weight", "rate")

    def __init__(self, prior: float, weight: int, memory: int) -> None:
        """The prior counts as `weight` guesses, and about the last `memory` guesses count."""
        self.rate = prior
        self._weight = weight
        self._memory = memory

    def add(self, came_true: bool) -> None:
        self._weight = min(self._weight + 1, self._memory)
        self.rate += (came_true - self.rate) / self._weight

    def add_verdict(self, verdict: Verdict) -> None:
        """The drafts after the first wrong one were never tried."""
        for depth in range(min(len(verdict.accepted) + (not verdict.is_open), verdict.drafted)):
            self.add(depth < len(verdict.accepted))


def run_chances(rates: Iterable[float], least: float) -> list[float]:
    """The chances of a run of guesses, for as long as they are at least `least`."""
    chances, chance = [], 1.0
    for rate in rates:
        if (chance := chance * rate) < least:
            break
        chances.append(chance)
    return chances
