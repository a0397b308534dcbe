"""Shares out a step so that as many requests as possible meet both latency targets.

Streams have their tokens first. The rest of the step, up to the length that the gap target allows,
goes in this order to:

1. answers that are ready to begin, if the gate lets them;
2. prompts that are on time, by deadline. The node's ranges of split prompts take their place
   among them (`engine/range_claim.py`);
3. *late* ranges, and then late prompts, which cannot meet their deadline, or only at the cost of
   several others;
4. *surplus* streams, which are past their request's fair share (`engine/fairness.py`), or
   which are paused to make room for a *favoured* request. That goes first at each of these points.

So that late prompts cannot starve, the oldest is owed a tenth of the time. Prompts that are on time
pay that only to an overdue one, since in a short burst it would just make more of them late.
While they keep coming, late ones get only short steps, since the next must wait for a step.
"""

import heapq
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from math import inf
from typing import Generic

from engine.fairness import in_turn
from engine.range_claim import RangeClaim
from engine.request import R
from engine.stream_gate import StreamGate
from protocol.jobs import LATE_SHARE, PATIENCE
from protocol.step_cost import STREAMS_SHARE, StepCost

_FEWEST_LATE_TOKENS = 8
"""A shorter row would spend most of its time on reading its context."""
_STEPS_TO_BEGIN = 4
"""KV that arrives waits for up to two planned steps, and a third gives its token. One is spare."""
_HASTE = 2
"""Streams are paused until a favoured prompt goes this many times as fast as it has to."""
_ROOM_BESIDE_FAVOURED = 0.5
"""Prompts take only this part of the room beside a favoured stream, unless a favoured one would be
late. A flood would fill every step to the brim, and then any overrun breaks the gap."""


@dataclass
class _Draft(Generic[R]):
    """A step while it is being filled. Times are in seconds."""

    cost: StepCost
    now: float
    streaming: float
    """What a step of its streams takes, with those that begin in it."""
    seconds: float
    room: float
    budget: int
    """Tokens."""
    shares: dict[R, int] = field(default_factory=dict)
    only_favoured_begin: bool = False

    def fitting(self, request: R, seconds: float = inf) -> int:
        most = min(request.most_in_a_step, self.budget)
        return self.cost.tokens_within(min(seconds, self.room), request.planned, most)

    def add(self, request: R, tokens: int) -> float:
        """Returns the row's cost."""
        spent = self.cost.of_row(request.planned, tokens)
        self.shares[request] = tokens
        self.seconds += spent
        self.room -= spent
        self.budget -= tokens
        return spent

    def end_in_time_for(self, request: R) -> None:
        """Its first token comes only when the step ends."""
        if self.now < request.deadline:
            self.room = min(self.room, (request.deadline - self.now - self.seconds) / 2)


class Pacer(Generic[R]):
    """In each method, `streams` are the sequences that are sure of a token in the step, and `now`
    is when that step begins."""

    def __init__(self, cost: Callable[[], StepCost], stages: int = 1) -> None:
        """With several stages, it plans in rounds (`engine/pipelining.py`) where it says steps."""
        self._cost: Callable[[], StepCost] = lambda: cost().per_round(stages)
        self._stages = stages
        self._gate = StreamGate[R]()
        self._owed_to_late = 0.0
        self._last_on_time = -inf, 0.0
        """When a step last had a prompt that was on time, and that prompt's target."""

    def longest_step(self, streams: list[R], others: list[R]) -> float:
        """Infinite if no request has targets."""
        cost = self._cost()
        if gaps := [stream.targets.gap for stream in streams if stream.targets]:
            return cost.longest_beside_streams(min(gaps))
        waits = [other.targets.first_token for other in others if other.targets]
        return cost.longest_without_streams(min(waits)) if waits else inf

    def share_out(
        self,
        streams: list[R],
        others: list[R],
        loading: Iterable[R],
        surplus: Container[R],
        budget: int,
        now: float,
        ranges: RangeClaim,
    ) -> dict[R, int]:
        """The tokens that each of `others` gets. Some request must have targets.

        The `loading` requests get none, but their KV may arrive during the step.

        A split prompt began on nodes with little to do, so its `ranges` are taken to be older than
        any late prompt, which may well be waiting for the same prefix.
        """
        draft, reserve = self._draft(streams, others, budget, now), ranges.reserve
        draft.room *= 1 - reserve
        one_left = [each for each in others if each.samples and each.target - each.planned <= 1]
        prompts = [each for each in others if not each.samples or each.target - each.planned > 1]
        if any(len(stream.sequence.tokens) < stream.catch_up_until for stream in streams):
            prompts = [prompt for prompt in prompts if prompt.started]
        room, is_cautious = draft.room, bool(prompts) and _any_favoured(streams)
        if is_cautious:
            draft.room *= _ROOM_BESIDE_FAVOURED
        on_time, late = self._triage(draft, prompts, surplus)
        if is_cautious and _any_favoured(late):
            draft.room = room
            on_time, late = self._triage(draft, prompts, surplus)
        if ranges.due < inf:
            on_time, late = _due_by(on_time, ranges.due), _due_by(late, ranges.due)
        if not (streams or reserve):  # A split prompt would take the time that this frees.
            longest = self._longest_before_answers([*one_left, *loading], now)
            draft.room = min(draft.room, longest - draft.seconds)
        draft.room /= self._stages  # The round's other steps get the rest.
        if any(each.started and each in surplus for each in one_left):
            draft.only_favoured_begin = _any_favoured(streams + others)

        for request in self._gate.in_order([r for r in one_left if r not in surplus], now):
            if draft.budget and self._begin(draft, request):
                draft.add(request, 1)
                if not request.started:
                    draft.end_in_time_for(request)
        owed = late if reserve else (each for each in late if on_time and each.is_overdue(now))
        if first := next(iter(owed), None):
            self._pay_late(draft, first)
        self._add_prompts(draft, on_time, surplus)
        if late and not reserve:
            if not streams:
                draft.room = min(draft.room, self._longest_late_step(now) - draft.seconds)
            self._add_prompts(draft, late, surplus)
        if on_time and (targets := on_time[-1].targets):
            self._last_on_time = now, targets.first_token
        # Those that sat out the last step go first, so that they take turns.
        for stream in sorted((r for r in one_left if r in surplus), key=lambda r: r.awaits_token):
            if draft.budget and draft.cost.of_stream(stream.planned) <= draft.room:
                draft.add(stream, 1)
        return draft.shares

    def to_pause(self, running: list[R], now: float) -> list[R]:
        """The last streams of `running`, which leave too little of a step for the favoured."""
        favoured = [each for each in running if each.precedence.favoured and each.targets]
        if not favoured:
            return []
        cost, longest = self._cost(), self.longest_step(favoured, [])
        room = STREAMS_SHARE * longest - cost.step
        for request in favoured:
            room -= cost.of_stream(request.target + 1) if request.samples else 0.0
            if request.target - request.planned > 1:
                time_left = max(longest, request.deadline - now)
                room -= _HASTE * longest * self._seconds_left(request) / time_left
        paused = []
        for request in running:
            if request.started and request.samples and not request.precedence.favoured:
                room -= cost.of_stream(request.target)
                if room < 0:
                    paused.append(request)
        return paused

    def backlog(
        self, streams: list[R], prompts: list[R], surplus: Container[R], now: float
    ) -> tuple[float, float]:
        """The seconds that are left of the prompts that are on time, and of the late ones."""
        on_time, late = self._triage(self._draft(streams, prompts, 0, now), prompts, surplus)
        return sum(map(self._seconds_left, on_time)), sum(map(self._seconds_left, late))

    def _draft(self, streams: list[R], others: list[R], budget: int, now: float) -> _Draft[R]:
        cost = self._cost()
        seconds = cost.step + sum(cost.of_stream(stream.planned) for stream in streams)
        room = self.longest_step(streams, others) - seconds
        if room <= 0 and any(each.targets and seconds > each.targets.gap for each in streams):
            room = seconds / 4  # The gaps are lost anyway, and prompts must not starve.
        if streams and room > 0:
            cost = cost.when_filled(room)
        return _Draft(cost, now, seconds, seconds, max(room, cost.token), budget)

    def _triage(
        self, draft: _Draft[R], prompts: list[R], surplus: Container[R]
    ) -> tuple[list[R], list[R]]:
        """The prompts that are on time, by deadline, and the late ones, oldest first."""
        slowdown = 1 + draft.seconds / draft.room
        within_share = [prompt for prompt in prompts if prompt not in surplus]
        favoured = [prompt for prompt in within_share if prompt.precedence.favoured]
        on_time, done_at = self._in_time(favoured, draft.now, slowdown)
        if len(on_time) == len(favoured):  # Even a late one that is favoured goes before the rest.
            rest = [prompt for prompt in within_share if not prompt.precedence.favoured]
            on_time += self._in_time(rest, done_at, slowdown)[0]
        kept = set(on_time)
        late = in_turn([prompt for prompt in prompts if prompt not in kept])
        return in_turn(on_time), sorted(late, key=lambda prompt: prompt in surplus)

    def _in_time(self, prompts: list[R], now: float, slowdown: float) -> tuple[list[R], float]:
        """Those that can meet their deadlines, and when the last of them is done.

        This is Moore and Hodgson's rule, which leaves the fewest late: whenever a deadline would
        be missed, the longest prompt so far gives way.
        """
        resumed = [prompt for prompt in prompts if prompt.started]
        timed = [prompt for prompt in prompts if prompt.targets and not prompt.started]
        timed.sort(key=lambda prompt: prompt.deadline)
        longest_first: list[tuple[float, int]] = []
        start = done_at = now + slowdown * sum(map(self._seconds_left, resumed))
        for place, prompt in enumerate(timed):
            seconds = slowdown * self._seconds_left(prompt)
            if start + seconds <= prompt.deadline:
                heapq.heappush(longest_first, (-seconds, place))
                done_at += seconds
                if done_at > prompt.deadline:
                    done_at += heapq.heappop(longest_first)[0]
        return resumed + [timed[place] for place in sorted(p for _, p in longest_first)], done_at

    def _seconds_left(self, prompt: R) -> float:
        return self._cost().of_row(prompt.left_from, prompt.target - prompt.left_from)

    def _pay_late(self, draft: _Draft[R], oldest: R) -> None:
        """It saves up its share of each step, until that is worth a row."""
        most = min(oldest.most_in_a_step, oldest.target - oldest.planned - oldest.samples)
        row = draft.cost.of_row(oldest.planned, min(_FEWEST_LATE_TOKENS, most))
        room = max(0.0, draft.room)
        self._owed_to_late = min(self._owed_to_late + LATE_SHARE * room, max(row, room))
        if self._owed_to_late >= row and draft.budget:
            tokens = min(most, max(1, draft.fitting(oldest, self._owed_to_late)))
            self._owed_to_late -= draft.add(oldest, tokens)

    def _longest_before_answers(self, requests: list[R], now: float) -> float:
        """The longest step that lets these answers begin on time, or go on after a failover.

        Their KV may arrive shortly before the deadline.
        """
        longest = inf
        for request in requests:
            left = 0.0 if request.started else request.deadline - now
            if request.targets and not request.export and left >= 0:
                paced = self._cost().longest_beside_streams(request.targets.gap)
                longest = min(longest, max(paced, left / _STEPS_TO_BEGIN))
        return longest

    def _longest_late_step(self, now: float) -> float:
        seen, target = self._last_on_time
        return max(target / 20, 3 * self._cost().step) if now - seen < PATIENCE * target else inf

    def _add_prompts(self, draft: _Draft[R], prompts: list[R], surplus: Container[R]) -> None:
        for prompt in prompts:
            if draft.budget and prompt not in draft.shares:
                self._add_prompt(draft, prompt, prompt in surplus)

    def _add_prompt(self, draft: _Draft[R], prompt: R, is_surplus: bool) -> None:
        # However full the step is, it takes one token, so that prompts cannot stand still.
        tokens = draft.fitting(prompt) or (0 if draft.shares else 1)
        finishes = prompt.planned + tokens == prompt.target
        if finishes and prompt.samples and not (is_surplus or self._begin(draft, prompt)):
            tokens, finishes = tokens - 1, False
        if tokens:
            draft.add(prompt, tokens)
        if finishes:
            draft.end_in_time_for(prompt)

    def _begin(self, draft: _Draft[R], request: R) -> bool:
        """Count it among the streams, if its answer may begin in this step."""
        if draft.only_favoured_begin and not (request.precedence.favoured or request.started):
            return request.one_token
        if not self._gate.lets_in(request, draft.cost, draft.streaming, draft.now):
            return False
        if not request.one_token:
            draft.streaming += draft.cost.of_stream(request.target)
        return True


def _due_by(prompts: list[R], due: float) -> list[R]:
    """Those that do not wait for a split which is due then."""
    return [p for p in prompts if p.deadline <= due or p.started or p.precedence.favoured]


def _any_favoured(requests: list[R]) -> bool:
    return any(request.precedence.favoured for request in requests)
