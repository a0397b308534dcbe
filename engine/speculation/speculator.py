"""Adds drafts to a step's rows, and takes back what was computed for those that were rejected.

Like the scheduler that calls it, it has no clock and no tensors. Rejected KV needs no erasing: it
lies past the sequence's computed tokens, in a block that is not published before later tokens have
overwritten it. A recurrent state cannot be undone, so drafts advance a copy.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.plan import Row, StepPlan
from engine.speculation.config import MOST_DRAFTS
from engine.speculation.depth import MARGIN, Offer, choose_depths
from engine.speculation.drafter import Draft, Drafter, Drafting, Verdict
from kv_cache.manager import CacheManager
from protocol.step_cost import StepCost

_PAUSES = 16
_HICCUP = 0.001
_MOST_EAGER_STEPS = 8
_EAGER_SHARE = 0.25
"""Drafts that were accepted are likely to go on soon. So for a few steps, the loop waits to see
each token, as long as that costs at most this share of a step in all."""


class Room(NamedTuple):
    """What a step has to spare. Each is worked out only if there are drafts to fit."""

    seconds: Callable[[], float]
    blocks: Callable[[], int]


class _Proposal(NamedTuple):
    row: int
    drafting: Drafting
    drafter: Drafter
    draft: Draft
    offer: Offer


class Speculator:
    """In each method, the rows are all of a step's, and each is a stream's."""

    def __init__(
        self,
        cache: CacheManager,
        cost: Callable[[], StepCost],
        most_tokens: int,
        state_tokens: int = 0,
        draft_share: float = 0.0,
        stops_early: bool = False,
    ) -> None:
        """`draft_share` is a pass of the ranks' drafter, as a share of a step of the model.

        With `stops_early`, that drafter ends a row where its own confidence falls too low.
        """
        self._pause = 0.0
        """For how long the ranks wait when a step is planned only after the last has ended."""
        self._cache = cache
        self._cost = cost
        self._most_tokens = most_tokens
        self._state_tokens = state_tokens
        self._draft_share = draft_share
        self._stops_early = stops_early
        self._eager_steps = 0

    def note_pause(self, seconds: float) -> None:
        """A hiccup counts for little, since it could end all drafting and so all measuring."""
        self._pause += (min(seconds, 2 * self._pause + _HICCUP) - self._pause) / _PAUSES

    def add_drafts(self, plan: StepPlan, streams: Sequence[Drafting | None], room: Room) -> bool:
        """Returns whether it added any."""
        chosen = self._choose(plan.rows, streams, room)
        if not chosen:
            self._eager_steps = max(0, self._eager_steps - 1)
            return False
        spare, pool = room.blocks(), self._cache.pool
        for proposal in chosen:
            free = pool.free
            self._extend(plan, proposal, spare)
            spare -= free - pool.free
        return any(row.drafts for row in plan.rows)

    def wants_next_tokens(
        self, rows: list[Row], streams: Sequence[Drafting | None], room: Room, just_chose: bool
    ) -> bool:
        """Whether the next step should wait for this one's tokens, in order to draft after them.

        With `just_chose`, `add_drafts` has already seen all tokens that are known.
        """
        if self._eager_steps and rows:
            return True
        return not just_chose and bool(self._choose(rows, streams, room))

    def settle(
        self, drafting: Drafting, row: Row, verdict: Verdict, spare_blocks: Callable[[], int]
    ) -> int:
        """Append the accepted drafts. Returns the position up to which the cache is right."""
        sequence, accepted = drafting.sequence, verdict.accepted
        assert drafting.last_used is not None
        drafting.last_used.learn(verdict)
        if accepted:
            affordable = _EAGER_SHARE * self._cost().step / max(self._pause, 1e-9)
            self._eager_steps = min(_MOST_EAGER_STEPS, int(affordable))
        sequence.tokens += accepted
        end = row.start + len(row.tokens) - row.drafts + len(accepted)
        self._cache.shrink(sequence, end)
        if sequence.state and len(accepted) < verdict.drafted:
            self._cache.states.fall_back(sequence.state)
            return row.start
        if sequence.state:
            self._cache.states.keep(sequence.state, end, spare_blocks)
        return end

    def _extend(self, plan: StepPlan, proposal: _Proposal, spare: int) -> None:
        """Add as much of a draft as fits into the row's own blocks and the spare ones."""
        row, cache, sequence = plan.rows[proposal.row], self._cache, proposal.drafting.sequence
        end, tables = row.start + len(row.tokens), sequence.tables
        blocks = len(tables[0].blocks) + max(0, spare - cache.states.size) // len(tables)
        tokens = proposal.draft.tokens[: blocks * cache.block_size - end]
        if not tokens or (sequence.state and spare < cache.states.size):
            return
        grown = cache.grow(sequence, end + len(tokens))
        assert grown
        row.tokens += tokens
        row.drafts, row.logits, row.draw = len(tokens), 1 + len(tokens), proposal.draft.draw
        row.tables = [table.blocks.tobytes() for table in tables]
        if sequence.state:
            plan.copies += cache.states.branch(sequence.state)
            row.state = sequence.state.blocks.tobytes()
        proposal.drafting.last_used = proposal.drafter

    def _choose(
        self, rows: list[Row], streams: Sequence[Drafting | None], room: Room
    ) -> list[_Proposal]:
        """The drafts that pay, each cut to its depth."""
        cost, tokens = self._cost(), self._most_tokens - sum(len(row.tokens) for row in rows)
        if tokens <= 0 or not rows:
            return []
        plain = cost.step + sum(cost.of_stream(row.start) for row in rows)
        rate, proposals = MARGIN * len(rows) / plain, []
        for index, drafting in enumerate(streams):
            price = cost.of_draft(rows[index].start)
            if drafting and rate * price < 1:
                known = len(rows[index].tokens)
                if proposal := self._best(index, drafting, known, price, rate, len(rows)):
                    proposals.append(proposal)
        state_blocks = self._cache.states.size
        if not proposals or (state_blocks and room.blocks() < state_blocks):
            return []
        offers = [proposal.offer for proposal in proposals]
        depths = choose_depths(offers, len(rows), plain, self._pause, room.seconds(), tokens)
        chosen = []
        for proposal, depth in zip(proposals, depths.drafts, strict=True):
            if depth:
                draft, offer = proposal.draft, proposal.offer
                if draft.draw:
                    price = offer.prices[0] + offer.per_pass / len(rows)
                    draft.draw.least_chance = depths.rate * price
                    if self._stops_early and len(rows) == 1:  # It may go on while it is sure.
                        depth = max(depth, int(min(tokens, room.seconds() / (MARGIN * price))))
                chosen.append(proposal._replace(draft=draft._replace(tokens=draft.tokens[:depth])))
        return chosen

    def _best(
        self, index: int, drafting: Drafting, known: int, price: float, rate: float, streams: int
    ) -> _Proposal | None:
        """Of a stream's drafters, the one whose draft gains most."""
        sequence, length = drafting.sequence, len(drafting.sequence.tokens)
        if length not in drafting.lengths:
            return None
        most = min(MOST_DRAFTS + 1 - known, drafting.lengths.stop - length)
        if sequence.state:
            most = min(most, sequence.state.tokens_to_stop(length))
        best, highest = None, 0.0
        for drafter in drafting.drafters:
            if most > 0 and (draft := drafter.propose(sequence.tokens, most, rate * price)):
                offer = self._offer(draft, known, price)
                if (gain := offer.gain(rate, streams)) > highest:
                    best, highest = _Proposal(index, drafting, drafter, draft, offer), gain
        return best

    def _offer(self, draft: Draft, known: int, price: float) -> Offer:
        cost, chances = self._cost(), draft.chances
        share = self._draft_share if draft.draw else 0.0
        prices = [price + share * cost.stream] * len(chances)
        if self._cache.states.size:  # After a rejection, all that came before it is computed again.
            for depth, (before, chance) in enumerate(zip([1.0, *chances], chances, strict=False)):
                prices[depth] += (before - chance) * (known + depth) * price
        copying = 2 * self._state_tokens * cost.context
        return Offer(chances, prices, copying, share * cost.step)
