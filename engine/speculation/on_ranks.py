"""The scheduler's side of a draft model or a multi-token head. The ranks make the tokens."""

from itertools import repeat

from engine.plan import Draw
from engine.speculation.drafter import Acceptance, Draft, Drafter, Verdict, run_chances
from protocol.jobs import Sampling

PRIOR = 0.75
_HOPE = 0.004
"""Acceptance is known only from drafts. So while there are none, a low rate recovers by this
share at each step, until it is worth another try."""


class OnRanks(Drafter):
    name = "model"

    def __init__(
        self, sampling: Sampling, choice: int, prompt_len: int, most: int, overall: Acceptance
    ) -> None:
        """`overall` is the acceptance of all choices, from which a new one starts."""
        self._sampling = sampling
        self._choice = choice
        self._prompt_len = prompt_len
        self._most = most
        self._overall = overall
        self._acceptance = Acceptance(overall.rate, weight=16, memory=64)
        self._is_resting = False

    def propose(self, tokens: list[int], most: int, least_chance: float) -> Draft | None:
        acceptance, sampling = self._acceptance, self._sampling
        if self._is_resting:
            acceptance.rate += _HOPE * max(0.0, PRIOR - acceptance.rate)
        self._is_resting = True
        chances = run_chances(repeat(acceptance.rate, min(most, self._most)), least_chance)
        if not chances:
            return None
        key = sampling.seed, self._choice, len(tokens) - self._prompt_len
        draw = Draw(*key, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
        return Draft([0] * len(chances), chances, draw)

    def learn(self, verdict: Verdict) -> None:
        self._is_resting = False
        self._acceptance.add_verdict(verdict)
        self._overall.add_verdict(verdict)
