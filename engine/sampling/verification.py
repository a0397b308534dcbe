"""Verifies drafts: each position is drawn as usual, and a draft is accepted if it is that draw.

So the tokens are those of one step at a time, whatever was drafted.
"""

import time
from collections.abc import Callable, Sequence
from itertools import accumulate, count
from typing import TypeVar

from protocol.jobs import Token

State = TypeVar("State")
Logits = TypeVar("Logits")
Outcome = TypeVar("Outcome")


def accepts(outcome: object, draft: int) -> bool:
    """Whether the logits after this draft count."""
    return isinstance(outcome, Token) and outcome.id == draft and outcome.finish is None


def first_rows(counts: Sequence[int]) -> list[int]:
    """Where each choice's logits begin, given how many drafts each has."""
    return list(accumulate((1 + drafts for drafts in counts[:-1]), initial=0))


def verify_in_turn(
    sample: Callable[[list[State], list[Logits], float], list[Outcome]],
    states: Sequence[State],
    logits: Callable[[int], Logits],
    drafts: Sequence[list[int]],
    patience: float,
) -> list[list[Outcome]]:
    """Each choice's accepted drafts, and the outcome after them.

    A choice is drawn only at positions that it reaches, so its state never has to be undone. All
    choices go one position at a time, so that their grammars work side by side. Those are waited
    for up to `patience` seconds in all, after which a late mask ends its choice's run.
    """
    firsts, deadline = first_rows([len(each) for each in drafts]), time.monotonic() + patience
    runs: list[list[Outcome]] = [[] for _ in states]
    live = list(range(len(states)))
    for depth in count():
        rows, left = [logits(firsts[each] + depth) for each in live], deadline - time.monotonic()
        for each, outcome in zip(live, sample([states[c] for c in live], rows, left), strict=True):
            runs[each].append(outcome)
        live = [
            c for c in live if depth < len(drafts[c]) and accepts(runs[c][-1], drafts[c][depth])
        ]
        if not live:
            break
    return runs
