"""One batch of draws on the device, and what each choice keeps there between them."""

import math
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from engine.errors import SamplingError
from engine.sampling.device_draws import draw
from engine.sampling.draws import GREEDY_BELOW, uniform
from engine.sampling.grammar import Mask, Masker
from engine.sampling.sampler import LEAST_LOGPROB, ChoiceState, Outcome
from engine.streams import Stream, download, pinned, take_rows, upload
from protocol.jobs import Choice, Logprob, Sampling, Token

_IN_PROMPT, _IN_OUTPUT = 1, 2


class DeviceChoice(ChoiceState):
    """Only one thread at a time enqueues its draws, and so touches its tensor."""

    def __init__(
        self, sampling: Sampling, choice: Choice, prompt: list[int], masker: Masker | None
    ) -> None:
        super().__init__(sampling, choice, prompt, masker)
        self.sampling, self.choice, self.prompt = sampling, choice, prompt
        self.drawn = len(choice.output)
        self.counts: Tensor | None = None
        """[vocab]: _IN_OUTPUT for each time that a token was output, plus _IN_PROMPT if it is."""
        self.uncounted = list(choice.output)
        """Output tokens that `counts` still lacks."""
        self.unread: Batch | None = None
        """The batch with a token that its grammar has not seen yet."""

    def accept(self, run: list[Outcome]) -> None:
        """Move on past the outcomes of a step with drafts. No later step is enqueued yet."""
        self.drawn += len(run)
        if self.penalized:
            self.uncounted += [each.id for each in run if isinstance(each, Token)]


class Place(NamedTuple):
    """One position of one choice."""

    choice: DeviceChoice
    position: int
    drafts: Tensor | None = None
    """If the choice has penalties, the drafts before this position."""
    mask: Mask | None = None


def index_like(values: Sequence[int], like: Tensor) -> Tensor:
    return upload(values, torch.int64, like.device)


class Batch:
    def __init__(self, places: list[Place], scores: Tensor) -> None:
        self._places = places
        self._choices = choices = [place.choice for place in places]
        self._scored = [row for row, c in enumerate(choices) if c.sampling.logprobs is not None]
        logprobs = take_rows(scores, self._scored).log_softmax(1) if self._scored else None

        # The highest score after each stage that was needed, and what it means if not finite.
        highest, self.tokens = scores.max(1)
        checks = {"The model's logits are not finite.": highest}
        for stage, problem in (
            (self._adjust, "The penalties and logit_bias leave no finite logits."),
            (self._constrain, "The request's constraints rule out every token."),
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
        self._maskers = {choice.masker for choice in choices if choice.masker}
        self._await_device = Stream.current(scores.device).mark() if self._maskers else lambda: None
        self._outcomes: list[Outcome] | None = None
        self._lock = threading.Lock()

    @classmethod
    def next_of(cls, choices: list[DeviceChoice], scores: Tensor) -> Self:
        """Draw each choice's next token, and move it on. Any masks must be done."""
        masks = (choice.mask.result() if choice.mask else None for choice in choices)
        places = [Place(c, c.drawn, mask=mask) for c, mask in zip(choices, masks, strict=True)]
        batch, once = cls(places, scores), None
        for row, choice in enumerate(choices):
            choice.drawn += 1
            choice.unread = batch if choice.masker else None
            if choice.counts is not None:
                once = choice.counts.new_full((1,), _IN_OUTPUT) if once is None else once
                choice.counts.index_add_(0, batch.tokens[row : row + 1], once)
        return batch

    def read(self) -> list[Outcome]:
        """Call it once the step has ended. With a grammar, the next step may call it sooner."""
        with self._lock:
            if self._outcomes is None:
                self._await_device()
                self._outcomes = self._read()
                for masker in self._maskers:
                    masker.send()
                for choice in self._choices:
                    choice.unread = None
            return self._outcomes

    def _read(self) -> list[Outcome]:
        logprobs = self._read_logprobs() if self._scored else {}
        outcomes: list[Outcome] = []
        results = zip(self._places, self._ids.tolist(), self._highest.tolist(), strict=True)
        for row, ((choice, position, _, mask), token, highest) in enumerate(results):
            finite = list(map(math.isfinite, highest))
            if all(finite):
                finish = choice.follow(token, position, mask)
                outcomes.append(Token(choice.choice.index, token, finish, logprobs.get(row)))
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
            scores.view(-1).index_add_(0, index_like(list(biases), scores), values)
        if rows := [row for row, choice in enumerate(self._choices) if choice.penalized]:
            penalized = _penalize(take_rows(scores, rows), [self._places[row] for row in rows])
            scores.index_copy_(0, index_like(rows, scores), penalized)
        return bool(biases or rows)

    def _constrain(self, scores: Tensor) -> bool:
        vocab, barred = scores.shape[1], list[int]()
        allowed: dict[int, bytes] = {}
        for row, (choice, position, _, mask) in enumerate(self._places):
            if mask:
                allowed[row] = mask.packed(vocab, choice.barred(position, mask))
            elif position < choice.sampling.min_tokens:
                stops = choice.sampling.stop_token_ids
                barred += (row * vocab + token for token in stops if 0 <= token < vocab)
        if barred:
            scores.view(-1).index_fill_(0, index_like(barred, scores), -math.inf)
        if allowed:
            masked = _masked(take_rows(scores, list(allowed)), list(allowed.values()))
            if masked is not scores:
                scores.index_copy_(0, index_like(list(allowed), scores), masked)
        return bool(barred or allowed)

    def _draw(self, scores: Tensor) -> None:
        hot = {r: c for r, c in enumerate(self._choices) if c.sampling.temperature >= GREEDY_BELOW}
        if hot:
            uniforms = [
                uniform(c.sampling.seed, c.choice.index, self._places[row].position)
                for row, c in hot.items()
            ]
            drawn = draw(take_rows(scores, list(hot)), [c.sampling for c in hot.values()], uniforms)
            self.tokens.index_copy_(0, index_like(list(hot), scores), drawn)


def _masked(scores: Tensor, allowed: list[bytes]) -> Tensor:
    """It overwrites `scores`. Each row has a bit for each token."""
    device, vocab = scores.device, scores.shape[1]
    packed = pinned((len(allowed), -(-vocab // 8)), torch.uint8, device)
    packed.numpy()[:] = np.frombuffer(b"".join(allowed), np.uint8).reshape(packed.shape)
    shifts = torch.arange(8, dtype=torch.uint8, device=device)
    bits = (packed.to(device, non_blocking=True).unsqueeze(2) >> shifts) & 1
    return scores.masked_fill_(bits.flatten(1)[:, :vocab] == 0, -math.inf)


def _penalize(scores: Tensor, places: list[Place]) -> Tensor:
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


def _counts(place: Place, scores: Tensor) -> Tensor:
    choice, _, drafts, _ = place
    if choice.counts is None:
        choice.counts = scores.new_zeros(scores.shape[1], dtype=torch.int32)
        if choice.sampling.repetition_penalty != 1:
            choice.counts.index_fill_(0, index_like(choice.prompt, scores), _IN_PROMPT)
    if choice.uncounted:
        _count(choice.counts, index_like(choice.uncounted, scores))
        choice.uncounted = []
    return choice.counts if drafts is None else _count(choice.counts.clone(), drafts)


def _count(counts: Tensor, output: Tensor) -> Tensor:
    return counts.index_add_(0, output, counts.new_full((len(output),), _IN_OUTPUT))
