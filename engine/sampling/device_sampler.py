"""Sampling on the device, in two halves: one is enqueued behind its step, one reads the result.

It follows `sampler.py` step for step. All that the next draw depends on stays on the device,
so that draw can be enqueued before this one is read. Constraints, such as grammars, live on the
host: their rows are copied there, and drawn by the host's sampler.

Drafts are verified all at once: each position is drawn as if the drafts before it were accepted.
The choice itself moves on only when the host has read which of them were.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from engine.errors import SamplingError
from engine.sampling.device_draws import ROWS_AT_ONCE, draw
from engine.sampling.draws import GREEDY_BELOW, uniform
from engine.sampling.sampler import (
    LEAST_LOGPROB,
    ChoiceState,
    Drafts,
    Drawing,
    Outcome,
    Sampler,
)
from engine.sampling.verification import accepts, first_rows
from engine.streams import download, take_rows, upload
from protocol.jobs import Choice, FinishReason, Logprob, Sampling, Token

_WORKING_BYTES_PER_LOGIT = 64  # at its peak, in the sort
_IN_PROMPT, _IN_OUTPUT = 1, 2


def sampling_bytes(vocab_size: int, rows: int) -> int:
    """Device memory to keep free: working space, and each row's logits and token counts."""
    return vocab_size * (min(rows, ROWS_AT_ONCE) * _WORKING_BYTES_PER_LOGIT + rows * 12)


class DeviceChoice(ChoiceState):
    """A choice without a constraint. Only the thread that enqueues steps touches its tensor."""

    def __init__(self, sampling: Sampling, choice: Choice, prompt: list[int]) -> None:
        super().__init__(sampling, choice, prompt, None)
        self.sampling, self.choice, self.prompt = sampling, choice, prompt
        self.drawn = len(choice.output)
        self.counts: Tensor | None = None
        """[vocab]: _IN_OUTPUT for each time that a token was output, plus _IN_PROMPT if it is."""
        self.uncounted = list(choice.output)
        """Output tokens that `counts` still lacks."""

    def accept(self, run: list[Outcome]) -> None:
        """Move on past the outcomes of a step with drafts. No later step is enqueued yet."""
        self.drawn += len(run)
        if self.penalized:
            self.uncounted += [each.id for each in run if isinstance(each, Token)]

    def token(self, token: int, position: int, logprob: Logprob | None) -> Token:
        finish: FinishReason | None = None
        if token in self._stops:
            finish = "stop"
        elif position + 1 >= self.sampling.max_tokens:
            finish = "length"
        return Token(self.choice.index, token, finish, logprob)


class _Place(NamedTuple):
    """One position of one choice."""

    choice: DeviceChoice
    position: int
    drafts: Tensor | None = None
    """If the choice has penalties, the drafts before this position."""


class DeviceSampler(Sampler):
    on_device = True

    def open(
        self, sampling: Sampling, choice: Choice, prompt: list[int], group: str | None = None
    ) -> ChoiceState:
        if sampling.constrained:
            return super().open(sampling, choice, prompt, group)
        return DeviceChoice(sampling, choice, prompt)

    def start(self, states: Sequence[ChoiceState], logits: Tensor) -> Drawing:
        """Enqueue a draw for each row of fp32 `logits`, which it overwrites. It never waits."""
        tokens = logits.new_zeros(len(states), dtype=torch.int64)
        parts: list[tuple[list[int], Callable[[], list[Outcome]]]] = []
        ours = {row: state for row, state in enumerate(states) if isinstance(state, DeviceChoice)}
        if others := [row for row in range(len(states)) if row not in ours]:
            copies = download(take_rows(logits, others))
            parts.append((others, partial(self.sample, [states[r] for r in others], copies)))
        for start in range(0, len(ours), ROWS_AT_ONCE):
            rows = list(ours)[start : start + ROWS_AT_ONCE]
            places = [_Place(ours[row], ours[row].drawn) for row in rows]
            draws = _Draws(places, take_rows(logits, rows))
            draws.advance()
            if len(rows) == len(states):
                tokens = draws.tokens
            else:
                tokens.index_copy_(0, _index(rows, logits), draws.tokens)
            parts.append((rows, draws.read))

        def read() -> list[Outcome]:
            outcomes: dict[int, Outcome] = {}
            for rows, read_part in parts:
                outcomes.update(zip(rows, read_part(), strict=True))
            return [outcomes[row] for row in range(len(outcomes))]

        return Drawing(tokens, read)

    def verify(
        self,
        states: Sequence[ChoiceState],
        logits: Tensor,
        drafts: Sequence[Drafts],
        patience: float,
    ) -> Callable[[], list[list[Outcome]]]:
        """Enqueue the draws. It never waits."""
        firsts = first_rows([len(each) for each in drafts])
        places: dict[int, _Place] = {}
        for state, first, own in zip(states, firsts, drafts, strict=True):
            if isinstance(state, DeviceChoice):
                places.update(enumerate(_places(state, own, logits), first))
        known = [each if isinstance(each, list) else download(each) for each in drafts]
        others = [c for c, state in enumerate(states) if not isinstance(state, DeviceChoice)]
        copies = download(take_rows(logits, [r for r in range(len(logits)) if r not in places]))
        parts = []
        for start in range(0, len(places), ROWS_AT_ONCE):
            rows = list(places)[start : start + ROWS_AT_ONCE]
            parts.append(_Draws([places[row] for row in rows], take_rows(logits, rows)))

        def read() -> list[list[Outcome]]:
            drawn = dict(zip(places, (each for part in parts for each in part.read()), strict=True))
            on_host = [states[c] for c in others], copies, [known[c] for c in others]
            runs = dict(zip(others, self._verify(*on_host, patience), strict=True))
            for c, (state, first, own) in enumerate(zip(states, firsts, known, strict=True)):
                if isinstance(state, DeviceChoice):
                    run = runs[c] = [drawn[first]]
                    for draft in own if isinstance(own, list) else own.tolist():
                        if not accepts(run[-1], draft):
                            break
                        run.append(drawn[first + len(run)])
                    state.accept(run)
            return [runs[c] for c in range(len(states))]

        return read


def _places(choice: DeviceChoice, drafts: Drafts, like: Tensor) -> list[_Place]:
    depths = range(1 + len(drafts))
    if not (choice.penalized and len(drafts)):
        return [_Place(choice, choice.drawn + depth) for depth in depths]
    drafts = _index(drafts, like) if isinstance(drafts, list) else drafts
    return [_Place(choice, choice.drawn + depth, drafts[:depth]) for depth in depths]


def _index(values: Sequence[int], like: Tensor) -> Tensor:
    return upload(values, torch.int64, like.device)


class _Draws:
    def __init__(self, places: list[_Place], scores: Tensor) -> None:
        self._places = places
        self._choices = choices = [place.choice for place in places]
        self._scored = [row for row, c in enumerate(choices) if c.sampling.logprobs is not None]
        logprobs = take_rows(scores, self._scored).log_softmax(1) if self._scored else None

        # The highest score after each stage that was needed, and what it means if not finite.
        highest, self.tokens = scores.max(1)
        checks = {"The model's logits are not finite.": highest}
        for stage, problem in (
            (self._adjust, "The penalties and logit_bias leave no finite logits."),
            (self._bar_stops, "The request's constraints rule out every token."),
        ):
            if stage(scores):
                checks[problem], self.tokens = scores.max(1)
        self._draw(scores)

        self._problems = list(checks)
        self._highest = download(torch.stack(list(checks.values()), dim=1))
        self._ids = download(self.tokens)
        if logprobs is not None:
            most = max(choice.sampling.logprobs or 0 for choice in choices)
            chosen = logprobs.gather(1, take_rows(self.tokens, self._scored).unsqueeze(1))
            best = logprobs.topk(max(1, min(most, scores.shape[1])), dim=1)
            self._logprobs = [download(part) for part in (chosen, best.indices, best.values)]

    def read(self) -> list[Outcome]:
        logprobs = self._read_logprobs() if self._scored else {}
        outcomes: list[Outcome] = []
        results = zip(self._choices, self._ids.tolist(), self._highest.tolist(), strict=True)
        for row, (choice, token, highest) in enumerate(results):
            finite = list(map(math.isfinite, highest))
            if all(finite):
                outcomes.append(choice.token(token, self._places[row].position, logprobs.get(row)))
            else:
                failed: Future[Token] = Future()
                failed.set_exception(SamplingError(self._problems[finite.index(False)]))
                outcomes.append(failed)
        return outcomes

    def _read_logprobs(self) -> dict[int, Logprob]:
        logprobs = {}
        parts = (part.tolist() for part in self._logprobs)
        for row, (chosen,), ids, values in zip(self._scored, *parts, strict=True):
            best = sorted(zip(ids, values, strict=True), key=lambda pair: (-pair[1], pair[0]))
            best = best[: self._choices[row].sampling.logprobs]
            top = [(token, max(value, LEAST_LOGPROB)) for token, value in best]
            logprobs[row] = Logprob(max(chosen, LEAST_LOGPROB), top)
        return logprobs

    def _adjust(self, scores: Tensor) -> bool:
        vocab = scores.shape[1]
        biases = {
            row * vocab + token: bias
            for row, choice in enumerate(self._choices)
            for token, bias in choice.sampling.logit_bias.items()
            if 0 <= token < vocab  # a bad index would end the device's context
        }
        if biases:
            values = upload(list(biases.values()), scores.dtype, scores.device)
            scores.view(-1).index_add_(0, _index(list(biases), scores), values)
        if rows := [row for row, choice in enumerate(self._choices) if choice.penalized]:
            penalized = _penalize(take_rows(scores, rows), [self._places[row] for row in rows])
            scores.index_copy_(0, _index(rows, scores), penalized)
        return bool(biases or rows)

    def _bar_stops(self, scores: Tensor) -> bool:
        vocab = scores.shape[1]
        barred = [
            row * vocab + token
            for row, (choice, position, _) in enumerate(self._places)
            if position < choice.sampling.min_tokens
            for token in choice.sampling.stop_token_ids
            if 0 <= token < vocab
        ]
        if barred:
            scores.view(-1).index_fill_(0, _index(barred, scores), -math.inf)
        return bool(barred)

    def _draw(self, scores: Tensor) -> None:
        hot = {r: c for r, c in enumerate(self._choices) if c.sampling.temperature >= GREEDY_BELOW}
        if hot:
            uniforms = [
                uniform(c.sampling.seed, c.choice.index, self._places[row].position)
                for row, c in hot.items()
            ]
            drawn = draw(take_rows(scores, list(hot)), [c.sampling for c in hot.values()], uniforms)
            self.tokens.index_copy_(0, _index(list(hot), scores), drawn)

    def advance(self) -> None:
        once = None
        for row, choice in enumerate(self._choices):
            choice.drawn += 1
            if choice.counts is not None:
                once = choice.counts.new_full((1,), _IN_OUTPUT) if once is None else once
                choice.counts.index_add_(0, self.tokens[row : row + 1], once)


def _penalize(scores: Tensor, places: list[_Place]) -> Tensor:
    table = [
        (s.repetition_penalty, s.frequency_penalty, s.presence_penalty)
        for s in (place.choice.sampling for place in places)
    ]
    repetition, frequency, presence = upload(table, scores.dtype, scores.device).chunk(3, dim=1)
    counts = torch.stack([_counts(place, scores) for place in places])
    repeated = torch.where(scores > 0, scores / repetition, scores * repetition)
    outputs = counts // _IN_OUTPUT
    return (
        torch.where(counts > 0, repeated, scores) - frequency * outputs - presence * (outputs > 0)
    )


def _counts(place: _Place, scores: Tensor) -> Tensor:
    choice, _, drafts = place
    if choice.counts is None:
        choice.counts = scores.new_zeros(scores.shape[1], dtype=torch.int32)
        if choice.sampling.repetition_penalty != 1:
            choice.counts.index_fill_(0, _index(choice.prompt, scores), _IN_PROMPT)
    if choice.uncounted:
        _count(choice.counts, _index(choice.uncounted, scores))
        choice.uncounted = []
    return choice.counts if drafts is None else _count(choice.counts.clone(), drafts)


def _count(counts: Tensor, output: Tensor) -> Tensor:
    return counts.index_add_(0, output, counts.new_full((len(output),), _IN_OUTPUT))
