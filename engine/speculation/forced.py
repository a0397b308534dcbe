"""Drafts from the tokens that a grammar forces, such as the name of a JSON object's next key."""

from collections.abc import Callable
from itertools import repeat

from engine.speculation.drafter import Acceptance, Draft, Drafter, Verdict, run_chances


class Forced(Drafter):
    name = "grammar"

    def __init__(self, forced: Callable[[], list[int]]) -> None:
        self._forced = forced
        # The model may spell the forced text with other tokens.
        self._acceptance = Acceptance(0.97, weight=16, memory=48)

    def propose(self, tokens: list[int], most: int, least_chance: float) -> Draft | None:
        forced = self._forced()[:most]
        chances = run_chances(repeat(self._acceptance.rate, len(forced)), least_chance)
        return Draft(forced[: len(chances)], chances) if chances else None

    def learn(self, verdict: Verdict) -> None:
        self._acceptance.add_verdict(verdict)
