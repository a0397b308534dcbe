"""Keeps one request's many sequences, from `n` or several prompts, from shutting others out.

A request's first few sequences have rank 0, its next few rank 1, and so on. Sequences of one rank
are served in order of arrival, and a higher rank gets only what the lower ones leave.

The first few of a *favoured* request, whose tenant is within its share, have rank -1. So they take
slots and blocks from all others. A request's priority counts only against its own tenant's.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable
from typing import Generic

from engine.request import R
from protocol.jobs import fair_share


class Ranking(Generic[R]):
    """The ranks at one moment. `active` is oldest first."""

    def __init__(self, active: Iterable[R], max_num_seqs: int) -> None:
        self._share = fair_share(max_num_seqs)
        self._counts: Counter[str | None] = Counter()
        self.ranks: dict[R, int] = {}
        for request in active:
            self.ranks[request] = self.if_admitted(request)
            self._counts[request.group] += request.group is not None

    def if_admitted(self, request: R) -> int:
        return self._counts[request.group] // self._share or -request.precedence.favoured

    def next_of(self, waiting: Collection[R]) -> R:
        """The first of the lowest rank. There must be one."""
        first_of_group: dict[str | None, R] = {}
        for request in in_turn(waiting):
            if self.if_admitted(request) <= 0:
                return request
            first_of_group.setdefault(request.group, request)
        return min(first_of_group.values(), key=self.if_admitted)

    def in_order(self) -> list[R]:
        """The active sequences. The last is the first to give way."""
        return sorted(in_turn(self.ranks), key=self.ranks.__getitem__)


def in_turn(requests: Collection[R]) -> list[R]:
    """The favoured go first, and each tenant's requests fill its places in order of priority."""
    if not any(each.precedence.priority or each.precedence.favoured for each in requests):
        return list(requests)
    by_tenant = defaultdict[str, deque[R]](deque)
    for request in sorted(requests, key=lambda each: each.precedence.priority):
        by_tenant[request.precedence.tenant].append(request)
    by_priority = (by_tenant[each.precedence.tenant].popleft() for each in requests)
    return sorted(by_priority, key=lambda each: not each.precedence.favoured)


def share_fairly(prompts: list[R], budget: int) -> dict[R, int]:
    """Share a step's tokens among prompts that have no deadlines.

    The oldest prompt gets a quarter, so that it cannot starve. The rest goes to the shortest first.
    Favoured prompts have the step to themselves, since a longer step would delay them.
    """
    prompts = in_turn([prompt for prompt in prompts if prompt.precedence.favoured] or prompts)
    shares = dict.fromkeys(prompts, 0)
    by_length = in_turn(_shortest_first(prompts))
    for prompt, most in [(prompts[0], -(-budget // 4)), *((each, budget) for each in by_length)]:
        tokens = min(most, budget, prompt.most_in_a_step - shares[prompt])
        shares[prompt] += tokens
        budget -= tokens
    return {prompt: tokens for prompt, tokens in shares.items() if tokens}


def _shortest_first(prompts: list[R]) -> list[R]:
    """By the tokens left to compute. One request's prompts count together, so a batch is long."""
    left = {prompt: prompt.target - prompt.planned for prompt in prompts}
    totals: Counter[str | R] = Counter()
    for prompt in prompts:
        totals[prompt.group or prompt] += left[prompt]
    return sorted(prompts, key=lambda prompt: (totals[prompt.group or prompt], left[prompt]))
