"""Adds a drafter's work to each step, and notes which of its entries are in place.

A state machine over integers, beside the scheduler, which knows nothing of shadows.
"""

from collections import deque
from collections.abc import Callable
from typing import Generic

from engine.draft_plan import NOT_KEPT, DraftPlan, HeadRow, ModelRow, ring_size
from engine.plan import Row
from engine.request import R, State
from engine.scheduler import ScheduledStep
from kv_cache.manager import Sequence
from kv_cache.pool import Shadow
from kv_cache.shadows import Run, Shadows
from protocol.step_cost import StepCost

CATCH_UP_TOKENS = 256
"""The most that a draft model which is behind gains in one step, over all its rows."""
_LEAST_CATCH_UP = 8
"""It may always gain so many, in the time that was set aside for the drafts that it cannot make."""
SAVING = 0.25
"""The share of a stream's time that drafts are taken to save. Catching up must cost less."""


class DraftPlanner(Generic[R]):
    """`computed` hears how many entries a step writes, and `completed` of whole runs."""

    def __init__(
        self,
        shadows: Shadows,
        most_stream_tokens: int,
        cost: Callable[[], StepCost],
        draft_share: float,
        computed: Callable[[int], None],
        completed: Callable[[R, Run], None],
    ) -> None:
        self._shadows = shadows
        self._cost = cost
        self._draft_share = draft_share
        self._computed = computed
        self._completed = completed
        self._in_flight: deque[tuple[list[tuple[int, Shadow]], list[tuple[R, Run]]]] = deque()
        """For each step: the shadows and the runs that are in place once it has ended."""
        self._ring_size = ring_size(most_stream_tokens)
        self._ring_used = 0
        """How many hidden states the ring has ever taken."""

    def plan(self, step: ScheduledStep[R], spare_seconds: float) -> float:
        """Returns how many of the seconds that the step has to spare go into catching up."""
        self._in_flight.append(([], []))
        copies = [pair for pair in step.plan.copies if self._shadows.copy(*pair)]
        plan = step.plan.drafter = DraftPlan(copies=copies)
        rows = list(zip(step.requests, step.plan.rows, strict=True))
        for request, row in rows:
            if (progress := request.sequence.shadow).has_drafts:
                # Its last row left the entries of all accepted drafts, but perhaps for the last.
                progress.planned = max(progress.planned, row.first_draft - 2)
                progress.has_drafts = False
        if not self._shadows.is_head:
            return self._plan_model(rows, plan, spare_seconds)
        oldest, last = self._ring_used - self._ring_size, self._ring_used + self._ring_size
        for request, row in rows:
            plan.head_rows.append(self._head_row(request, row, plan, oldest, last))
        return 0.0

    def step_ended(self) -> None:
        """Call it while the step's blocks are still held."""
        shadows, runs = self._in_flight.popleft()
        for block, shadow in shadows:
            self._shadows.note(block, shadow)
        for request, run in runs:
            sequence = request.sequence
            if request.state is State.RUNNING and self._shadows.is_whole(sequence, run):
                self._completed(request, run)

    def _plan_model(self, rows: list[tuple[R, Row]], plan: DraftPlan, seconds: float) -> float:
        """A draft model follows prompts, but costs a stream nothing until that wants drafts."""
        cost = self._cost()
        per_token = self._draft_share * cost.token
        spare = most = int(max(_LEAST_CATCH_UP, min(CATCH_UP_TOKENS, seconds / per_token)))
        for index, (request, row) in enumerate(rows):
            sequence, known = request.sequence, row.first_draft
            is_wanted = sequence.following is not None or not request.export
            if not (is_wanted and (request.export or row.draw or row.is_prompt)):
                continue
            # It needs the logits of the last known token, whatever is in place.
            start = self._shadows.reach(sequence, sequence.shadow.planned, known - bool(row.draw))
            behind = max(0, row.start - 1 - start)
            if row.draw and request.drafting:
                left = request.drafting.lengths.stop - known
                if behind * per_token > SAVING * left * (cost.step / len(rows) + cost.stream):
                    continue
            end, spare = known - max(0, behind - spare), max(0, spare - behind)
            if start < end:
                drafts = sequence.shadow.has_drafts = bool(row.draw) and end == known
                plan.model_rows.append(ModelRow(index, start, sequence.tokens[start:end], drafts))
                self._writes(request, start, end)
        return (most - spare) * per_token

    def _head_row(self, request: R, row: Row, plan: DraftPlan, oldest: int, last: int) -> HeadRow:
        """The ring has the states numbered from `oldest` on, and this step may go up to `last`."""
        sequence, progress = request.sequence, request.sequence.shadow

        def place_of(position: int) -> int:
            if position not in progress.kept or progress.first_kept < oldest:
                return NOT_KEPT
            return (progress.first_kept + position - progress.kept.start) % self._ring_size

        before, anchor = place_of(row.start - 1), place_of(row.first_draft - 2)
        start, end = row.start - (before != NOT_KEPT), row.start + len(row.tokens)
        following = sequence.token_at(end)
        self._blank(sequence, start, plan)
        self._writes(request, start, row.first_draft - (following is None))
        progress.has_drafts = bool(row.drafts)

        # The states from the last known token's on. Which of them counts depends on the draws.
        count = 1 + row.drafts if following is None else 0
        numbers = range(self._ring_used, self._ring_used + count)
        if numbers.stop > last:
            numbers = range(0)
        progress.kept = range(row.first_draft - 1, row.first_draft - 1 + len(numbers))
        progress.first_kept, self._ring_used = self._ring_used, self._ring_used + len(numbers)
        return HeadRow(before, anchor, following, [n % self._ring_size for n in numbers])

    def _blank(self, sequence: Sequence, end: int, plan: DraftPlan) -> None:
        """Blank what is missing before `end`. It would be what another request left there."""
        progress, size = sequence.shadow, self._shadows.block_size
        if progress.planned >= end:
            return
        for depth in range(progress.planned // size, -(-end // size)):
            block = sequence.tables[0].blocks[depth]
            self._shadows.drop_foreign_entry(block, sequence.token_at((depth + 1) * size))
            first = max(self._shadows.entries(block), progress.planned - depth * size)
            if first < min(size, end - depth * size):
                plan.blanks.append((block, first))
        progress.noted = end

    def _writes(self, request: R, start: int, end: int) -> None:
        """The step writes these entries, after which all before `end` are in place."""
        sequence, progress = request.sequence, request.sequence.shadow
        if start > progress.planned:  # Those before `start` were found in place.
            progress.noted = start
        progress.planned = end
        self._computed(end - start)
        if self._shadows.is_head:  # A row that runs ahead has a token that is not known yet.
            end = min(end, len(sequence.tokens) - (sequence.following is None))
        shadows, runs = self._in_flight[-1]
        blocks, whole = sequence.tables[0].blocks, end - end % self._shadows.run_tokens
        described = self._shadows.describe(sequence, progress.noted, end)
        shadows += [(blocks[depth], shadow) for depth, shadow in described]
        runs += [(request, run) for run in self._shadows.runs(sequence, progress.noted, whole)]
        progress.noted = max(progress.noted, end)
