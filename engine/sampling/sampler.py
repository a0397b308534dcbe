"""Turns logits into tokens, row by row.

A choice's next token depends only on its logits, its request and its output so far, so it is the
same in any batch and on whichever node resumes it. The steps come in vLLM's order: grammar, allowed
tokens and bad words, logit bias, `min_tokens`, penalties, then the draw.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch

from engine.errors import SamplingError
from engine.sampling.draws import GREEDY_BELOW, Floats, draw, largest, uniform
from engine.sampling.grammar import Grammars, Mask, Masker
from engine.sampling.restrictions import restrict
from engine.sampling.verification import verify_in_turn
from protocol.jobs import Choice, FinishReason, Logprob, Sampling, Token

logger = logging.getLogger(__name__)

LEAST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""

_MASK_WAIT_SECONDS = 0.001
"""For all the masks of one step together."""
_MASK_POLL_SECONDS = 0.00005
"""A worker can be waited for only in whole milliseconds, so a shorter wait has to poll."""


Outcome = Token | Future[Token]
"""A future if the row's mask is late, or if the row failed: then it raises SamplingError."""

Drafts = list[int] | torch.Tensor
"""One choice's drafts. Those that the ranks made are on the logits' device."""


class Drawing(NamedTuple):
    tokens: torch.Tensor
    """On the logits' device, for the next step. Where an outcome is a future, it means nothing."""
    read: Callable[[], list[Outcome]]
    """Call it once, when the step has ended."""
    masked: Sequence[int] = ()
    """The rows under a grammar whose `tokens` the next step may take before they are read."""


class Penalties:
    """Repetition counts the prompt and the output; presence and frequency, only the output."""

    def __init__(self, sampling: Sampling, prompt: list[int], output: list[int]) -> None:
        self._sampling = sampling
        seen = prompt + output if sampling.repetition_penalty != 1 else output
        self._ids = np.unique(np.array(seen, np.intp))
        self._counts = np.bincount(self._ids.searchsorted(output), minlength=len(self._ids))

    def add(self, token: int) -> None:
        at = self._ids.searchsorted(token)
        if at == len(self._ids) or self._ids[at] != token:
            self._ids = np.concatenate((self._ids[:at], [token], self._ids[at:]))
            self._counts = np.concatenate((self._counts[:at], [0], self._counts[at:]))
        self._counts[at] += 1

    def apply(self, scores: Floats) -> None:
        sampling, seen = self._sampling, scores[self._ids]
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.where(seen > 0, seen / penalty, seen * penalty)
        seen -= sampling.frequency_penalty * self._counts
        seen -= sampling.presence_penalty * (self._counts > 0)
        scores[self._ids] = seen


class ChoiceState:
    """All that one choice carries from token to token."""

    mask: Future[Mask] | None = None
    """For the next token, if there is a grammar."""

    def __init__(
        self, sampling: Sampling, choice: Choice, prompt: list[int], masker: Masker | None
    ) -> None:
        self._sampling = sampling
        self._index = choice.index
        self._position = len(choice.output)
        self._stops = frozenset(sampling.stop_token_ids)
        self._bias: tuple[np.ndarray, Floats] | None = None
        self._prompt, self._output = prompt, list(choice.output)
        self.penalized = bool(
            sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.repetition_penalty != 1
        )
        self._still_forced: list[int] = []
        self.masker = masker
        if masker:
            self._number = masker.add_choice()
            self.mask = masker.ask(self._number, list(choice.output))

    @cached_property
    def _penalties(self) -> Penalties | None:
        """Made at the first draw. Sorting a long prompt for each choice would stall the node."""
        if not self.penalized:
            return None
        return Penalties(self._sampling, self._prompt, self._output)

    @property
    def has_mask(self) -> bool:
        return _ready(self.mask) is not None

    def request_mask(self) -> Future[Mask] | None:
        """Start the work on its next mask, if it has a grammar. The first includes compiling."""
        if self.masker:
            self.masker.send()
        return self.mask

    def forced(self) -> list[int]:
        """The next tokens, as far as its grammar is known by now to force them."""
        mask = _ready(self.mask)
        return mask.forced if mask else self._still_forced

    def close(self) -> None:
        """Stop any work on its grammar. It may be called again."""
        if self.masker and self.mask:
            self.masker.end_choice(self._number)
            self.mask.cancel()

    def next_token(self, logits: Floats) -> Token:
        """Draw and advance. The mask must be done; `logits` is overwritten."""
        sampling = self._sampling
        mask = self.mask.result() if self.mask else None
        best = _best(logits, "The model's logits are not finite.")
        raw = None if sampling.logprobs is None else logits.copy()
        token = self._choose(logits, best, mask)

        finish = self.follow(token, self._position, mask)
        self._position += 1
        if not finish and self._penalties:
            self._penalties.add(token)
        self._output.append(token)
        top, named = sampling.logprobs or 0, sampling.logprob_token_ids
        logprob = None if raw is None else _logprob(raw, token, top, named)
        return Token(self._index, token, finish, logprob)

    def follow(self, token: int, position: int, mask: Mask | None) -> FinishReason | None:
        """Say whether this token ends the choice. If not, ask the grammar for the mask after it."""
        if token in self._stops or (mask and token in mask.end_tokens):
            return "stop"
        if position + 1 >= self._sampling.max_tokens:
            return "length"
        if self.masker and mask:
            self._still_forced = mask.forced[1:] if mask.forced[:1] == [token] else []
            self.mask = self.masker.ask(self._number, [token])
        return None

    def barred(self, position: int, mask: Mask | None) -> frozenset[int]:
        """The tokens that would end the choice before the request wants it ended."""
        ends = frozenset(mask.end_tokens if mask else ())
        return ends | self._stops if position < self._sampling.min_tokens else ends - self._stops

    def _choose(self, scores: Floats, best: int, mask: Mask | None) -> int:
        sampling = self._sampling
        greedy = sampling.temperature < GREEDY_BELOW
        if sampling.logit_bias or self._penalties:
            self._adjust(scores)
            best = _best(scores, "The penalties and logit_bias leave no finite logits.")
        if sampling.restricted:
            restrict(scores, sampling, self._output)
            best = _best(scores, "allowed_token_ids and bad_words rule out every token.")
        barred = self.barred(self._position, mask)
        if greedy and best not in barred and (mask is None or mask.allows(best)):
            return best

        ids = None
        if mask:
            allowed = mask.allowed(len(scores), barred)
            if np.count_nonzero(allowed) > len(scores) // 2:
                scores[(~allowed).nonzero()[0]] = -np.inf
            else:
                ids = allowed.nonzero()[0]
                scores = scores[ids]
        elif barred:
            scores[[token for token in barred if 0 <= token < len(scores)]] = -np.inf
        if mask or barred:
            best = _best(scores, "The request's constraints rule out every token.")
        if not greedy:
            u = uniform(sampling.seed, self._index, self._position)
            with np.errstate(over="ignore"):
                best = draw(scores, scores[best], sampling, u)
        return best if ids is None else int(ids[best])

    def _adjust(self, scores: Floats) -> None:
        with np.errstate(all="ignore"):
            if bias := self._sampling.logit_bias:
                if self._bias is None:
                    if min(bias) < 0 or max(bias) >= len(scores):
                        raise SamplingError(f"logit_bias takes token ids 0 to {len(scores) - 1}.")
                    self._bias = np.array(list(bias)), np.array(list(bias.values()), np.float32)
                scores[self._bias[0]] += self._bias[1]
            if self._penalties:
                self._penalties.apply(scores)


class Sampler:
    on_device = False

    def __init__(self, vocab_size: int, tokenizer_json: str, end_tokens: list[int]) -> None:
        self._grammars = Grammars(tokenizer_json, [t for t in end_tokens if t < vocab_size])

    def warm_up(self) -> None:
        """Have the sandbox index the tokenizer now, or the first grammar will wait for that."""
        self._grammars.sandbox.start()

    def close(self) -> None:
        self._grammars.sandbox.close()

    def open(
        self, sampling: Sampling, choice: Choice, prompt: list[int], group: str | None = None
    ) -> ChoiceState:
        """The state after `choice.output`. It returns at once; `sample` reports any fault.

        The choices of a `group` share one compiled grammar.
        """
        return ChoiceState(sampling, choice, prompt, self._masker(sampling, group))

    def start(
        self, states: Sequence[ChoiceState], logits: torch.Tensor, idle: float = 0.0
    ) -> Drawing:
        """Draw for each row of a step. On the CPU, that is done when this returns.

        A device is still busy with the step, so its sampler can wait `idle` seconds for free.
        """
        outcomes = self.sample(states, logits)
        ids = [outcome.id if isinstance(outcome, Token) else 0 for outcome in outcomes]
        return Drawing(torch.from_numpy(np.array(ids, np.int64)), lambda: outcomes)

    def sample(self, states: Sequence[ChoiceState], logits: torch.Tensor) -> list[Outcome]:
        """Each state's next token, from fp32 logits [len(states), vocab], which it overwrites.

        A row that gets a future must not be sampled again until that is done. A completed grammar
        is followed by an end token, so a choice never stops on a token of its text.
        """
        return self._sample(states, logits.cpu().numpy(), 0.0)

    def verify(
        self,
        states: Sequence[ChoiceState],
        logits: torch.Tensor,
        drafts: Sequence[Drafts],
        patience: float,
    ) -> Callable[[], list[list[Outcome]]]:
        """Draw for rows with drafts. Each has logits before its first draft and after every one.

        When the step has ended, the result gives each choice's accepted drafts and one outcome.
        """
        known = [each if isinstance(each, list) else each.tolist() for each in drafts]
        row = logits.cpu().numpy().__getitem__
        runs = verify_in_turn(self._sample, states, row, known, patience)
        return lambda: runs

    def await_forced(self, states: Sequence[ChoiceState], patience: float) -> None:
        """Give grammars a moment to say what they force next, in time for the next step's plan."""
        deadline = time.monotonic() + min(patience, _MASK_WAIT_SECONDS)
        waiting = [(state.masker, state.mask) for state in states if state.masker and state.mask]
        while waiting:
            for masker in {masker for masker, _ in waiting}:
                masker.collect(0, is_due=False)
            waiting = [(masker, mask) for masker, mask in waiting if not mask.done()]
            if not waiting or time.monotonic() >= deadline:
                return
            time.sleep(_MASK_POLL_SECONDS)

    def _masker(self, sampling: Sampling, group: str | None) -> Masker | None:
        return self._grammars.masker(sampling.grammar, group) if sampling.grammar else None

    def _collect_masks(self, states: Iterable[ChoiceState], patience: float) -> None:
        deadline = time.monotonic() + patience + _MASK_WAIT_SECONDS
        for state in states:
            if state.masker and state.mask and not state.mask.done():
                state.masker.collect(max(0.0, deadline - time.monotonic()))

    def _sample(
        self, states: Sequence[ChoiceState], rows: Iterable[Floats], patience: float
    ) -> list[Outcome]:
        results: list[Outcome] = []
        self._collect_masks(states, patience)
        for state, row in zip(states, rows, strict=True):
            if state.mask and not state.mask.done():
                results.append(defer(state, partial(state.next_token, row.copy())))
                continue
            try:
                results.append(state.next_token(row))
            except Exception as error:
                failed: Future[Token] = Future()
                failed.set_exception(_as_sampling_error(error))
                results.append(failed)
        for masker in {state.masker for state in states if state.masker}:
            masker.send()
        return results


def prompt_logprobs(logits: torch.Tensor, next_tokens: Sequence[int], top: int) -> list[Logprob]:
    """For each row of `logits`, the logprob of the token that follows it in the prompt."""
    rows = logits.cpu().numpy()
    logprobs = []
    for row, token in zip(rows, next_tokens, strict=True):
        logprobs.append(logprob := _logprob(row, token, top))
        logprob.rank = 1 + int(np.count_nonzero(row > row[token]))
    return logprobs


def defer(state: ChoiceState, draw_token: Callable[[], Token]) -> Future[Token]:
    """Draw on the thread that finishes the state's mask."""
    assert state.mask is not None
    result: Future[Token] = Future()
    # A future keeps its callbacks for ever, so this one lets go of the state and the logits itself.
    held = [(state, draw_token)]

    def finish(mask: Future[Mask]) -> None:
        state, draw_token = held.pop()
        try:
            mask.result()
            token = draw_token()
            state.request_mask()
        except Exception as error:
            result.set_exception(_as_sampling_error(error))
        else:
            result.set_result(token)

    state.mask.add_done_callback(finish)
    return result


def _ready(mask: Future[Mask] | None) -> Mask | None:
    if mask and mask.done() and not (mask.cancelled() or mask.exception()):
        return mask.result()
    return None


def _as_sampling_error(error: Exception) -> SamplingError:
    if isinstance(error, SamplingError):
        return error
    if isinstance(error, CancelledError):  # Its choice was closed while the step ran.
        return SamplingError("The request has ended.")
    logger.error("Sampling failed", exc_info=error, extra={"may_quote_request": True})
    return SamplingError(f"Sampling failed: {error!r}")


def _best(scores: Floats, problem: str) -> int:
    """The lowest id with the highest score. `argmax` finds any NaN, so this is the check too."""
    if len(scores) and math.isfinite(scores[best := int(scores.argmax())]):
        return best
    raise SamplingError(problem)


def _logprob(logits: Floats, token: int, top: int, named: Sequence[int] = ()) -> Logprob:
    highest = float(logits.max())
    if not math.isfinite(highest):
        logger.warning("Logits are not finite; their logprob is given as %s", LEAST_LOGPROB)
        return Logprob(LEAST_LOGPROB, [])
    weights = logits - highest
    log_total = math.log(np.exp(weights, out=weights).sum())

    def of(token: int) -> float:
        return max(float(logits[token]) - highest - log_total, LEAST_LOGPROB)

    if named:
        ids = sorted({token, *named})
    else:
        ids = largest(logits, min(top, len(logits))).tolist() if top else []
    ids.sort(key=lambda other: -logits[other])
    return Logprob(of(token), [(other, of(other)) for other in ids])
