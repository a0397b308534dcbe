"""Sampling on the device, in two halves: one is enqueued behind its step, one reads the result.

It follows `sampler.py` step for step. All that the next draw depends on stays on the device,
so that draw can be enqueued before this one is read. A grammar must see each token on the host,
but it works out the next mask while the device runs the next forward pass. Rows with other
constraints are copied to the host, and drawn by the host's sampler.

Drafts are verified all at once: each position is drawn as if the drafts before it were accepted.
The choice itself moves on only when the host has read which of them were. Under a grammar they are
verified in turn, since each mask depends on the token before it.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from engine.sampling.device_batch import Batch, DeviceChoice, Place, index_like
from engine.sampling.device_draws import ROWS_AT_ONCE
from engine.sampling.sampler import ChoiceState, Drafts, Drawing, Outcome, Sampler, defer
from engine.sampling.verification import accepts, first_rows, verify_in_turn
from engine.streams import Stream, download, take_rows
from protocol.jobs import Choice, Sampling, Token

_WORKING_BYTES_PER_LOGIT = 64  # at its peak, in the sort


def sampling_bytes(vocab_size: int, rows: int) -> int:
    """Device memory to keep free: working space, and each row's logits and token counts."""
    return vocab_size * (min(rows, ROWS_AT_ONCE) * _WORKING_BYTES_PER_LOGIT + rows * 12)


class DeviceSampler(Sampler):
    on_device = True

    def open(
        self, sampling: Sampling, choice: Choice, prompt: list[int], group: str | None = None
    ) -> ChoiceState:
        kind = ChoiceState if sampling.restricted or sampling.logprob_token_ids else DeviceChoice
        return kind(sampling, choice, prompt, self._masker(sampling, group))

    def start(self, states: Sequence[ChoiceState], logits: Tensor, idle: float = 0.0) -> Drawing:
        """Enqueue a draw for each row of fp32 `logits`, which it overwrites.

        Only rows under a grammar make it wait: for their last tokens, and then for their masks.
        """
        tokens = logits.new_zeros(len(states), dtype=torch.int64)
        parts: list[tuple[list[int], Callable[[], list[Outcome]]]] = []
        ours = {row: state for row, state in enumerate(states) if isinstance(state, DeviceChoice)}
        if others := [row for row in range(len(states)) if row not in ours]:
            copies = download(take_rows(logits, others))
            parts.append((others, partial(self.sample, [states[r] for r in others], copies)))
        if late := self._without_mask(ours, idle):
            waiting = [ours.pop(row) for row in late]
            kept, stream = take_rows(logits, late).clone(), Stream.current(logits.device)
            parts.append((late, partial(_draw_when_masked, waiting, kept, stream)))
        for start in range(0, len(ours), ROWS_AT_ONCE):
            rows = list(ours)[start : start + ROWS_AT_ONCE]
            batch = Batch.next_of([ours[row] for row in rows], take_rows(logits, rows))
            if len(rows) == len(states):
                tokens = batch.tokens
            else:
                tokens.index_copy_(0, index_like(rows, logits), batch.tokens)
            parts.append((rows, batch.read))

        def read() -> list[Outcome]:
            outcomes: dict[int, Outcome] = {}
            for rows, read_part in parts:
                outcomes.update(zip(rows, read_part(), strict=True))
            return [outcomes[row] for row in range(len(outcomes))]

        return Drawing(tokens, read, [row for row, choice in ours.items() if choice.masker])

    def verify(
        self,
        states: Sequence[ChoiceState],
        logits: Tensor,
        drafts: Sequence[Drafts],
        patience: float,
    ) -> Callable[[], list[list[Outcome]]]:
        """Enqueue the draws that need no mask. It never waits."""
        firsts = first_rows([len(each) for each in drafts])
        places: dict[int, Place] = {}
        free: dict[int, DeviceChoice] = {}
        for c, state in enumerate(states):
            if isinstance(state, DeviceChoice) and not state.masker:
                free[c] = state
                places.update(enumerate(_places(state, drafts[c], logits), firsts[c]))
        known = [each if isinstance(each, list) else download(each) for each in drafts]
        bound = [c for c in range(len(states)) if c not in free]
        kept = take_rows(logits, [row for row in range(len(logits)) if row not in places]).clone()
        draw_now = partial(self._draw_now, Stream.current(logits.device))
        batches = []
        for start in range(0, len(places), ROWS_AT_ONCE):
            rows = list(places)[start : start + ROWS_AT_ONCE]
            batches.append(Batch([places[row] for row in rows], take_rows(logits, rows)))

        def read() -> list[list[Outcome]]:
            ids = [each if isinstance(each, list) else each.tolist() for each in known]
            drawn = dict(zip(places, (each for b in batches for each in b.read()), strict=True))
            in_turn = [states[c] for c in bound], kept.__getitem__, [ids[c] for c in bound]
            runs = dict(zip(bound, verify_in_turn(draw_now, *in_turn, patience), strict=True))
            for c, choice in free.items():
                run = runs[c] = [drawn[firsts[c]]]
                for draft in ids[c]:
                    if not accepts(run[-1], draft):
                        break
                    run.append(drawn[firsts[c] + len(run)])
                choice.accept(run)
            return [runs[c] for c in range(len(states))]

        return read

    def _without_mask(self, choices: dict[int, DeviceChoice], patience: float) -> list[int]:
        """Wait for the masks of the rows under a grammar. Returns those that got none in time."""
        bound = {row: choice for row, choice in choices.items() if choice.masker}
        for batch in filter(None, {choice.unread for choice in bound.values()}):
            batch.read()
        self._collect_masks(bound.values(), patience)
        return [row for row, choice in bound.items() if not choice.has_mask]

    def _draw_now(
        self, stream: Stream, states: list[ChoiceState], rows: list[Tensor], patience: float
    ) -> list[Outcome]:
        if not states:
            return []
        stream.enter()
        drawing = self.start(states, torch.stack(rows), patience)
        stream.finish()
        return drawing.read()


def _draw_when_masked(choices: list[DeviceChoice], logits: Tensor, stream: Stream) -> list[Outcome]:
    """On the device too. The host rounds differently, so a late mask could change a token."""

    def draw(choice: DeviceChoice, scores: Tensor) -> Token:
        stream.enter()
        [outcome] = Batch.next_of([choice], scores).read()
        return outcome if isinstance(outcome, Token) else outcome.result()

    rows = zip(choices, torch.split(logits, 1), strict=True)
    return [defer(choice, partial(draw, choice, scores)) for choice, scores in rows]


def _places(choice: DeviceChoice, drafts: Drafts, like: Tensor) -> list[Place]:
    depths = range(1 + len(drafts))
    if not (choice.penalized and len(drafts)):
        return [Place(choice, choice.drawn + depth) for depth in depths]
    drafts = index_like(drafts, like) if isinstance(drafts, list) else drafts
    return [Place(choice, choice.drawn + depth, drafts[:depth]) for depth in depths]
