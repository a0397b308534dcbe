"""What a step's logits become. Each is made on the compute thread, as the step is enqueued."""

from itertools import accumulate, compress, pairwise
from typing import NamedTuple

from torch import Tensor

from engine.live_request import LiveRequest
from engine.sampling.drafts import Drafted
from engine.sampling.sampler import Drafts, Outcome, Sampler, prompt_logprobs
from engine.scheduler import ScheduledStep
from engine.speculation.drafter import Verdict
from engine.streams import download, take_rows
from protocol.jobs import Token

_MASKS_SHARE = 0.1
"""Verification may wait for grammars' masks for this share of the step's expected time."""
_IDLE_SHARE = 0.5
"""While a device runs a step, its masks are waited for this share of the step's time."""
_FORCED_SHARE = 0.02
"""After a step, the tokens that grammars force next are waited for this share of its time."""


class Drawn(NamedTuple):
    outcomes: list[Outcome]
    """For each row that is sampled, its last token in this step."""
    accepted: dict[int, list[Token]] = {}
    """By row with drafts, the tokens before that one."""
    verdicts: dict[int, Verdict] = {}


class StepOutput:
    def __init__(
        self,
        sampler: Sampler,
        step: ScheduledStep[LiveRequest],
        seconds: float,
        logits: Tensor,
        drafted: Drafted | None = None,
    ) -> None:
        self._sampler, self._step, self._seconds = sampler, step, seconds
        sampled = list(compress(step.requests, step.sampled))
        self._choices = [request.sampling for request in sampled if request.sampling]
        self.masked: list[LiveRequest] = []
        """The requests under a grammar whose tokens are being drawn on the device."""
        self._scored: list[tuple[LiveRequest, int, Tensor]] = []
        if step.has_drafts:
            self._drafts = self._drafts_of(drafted)
            self._read_runs = sampler.verify(
                self._choices, logits, self._drafts, _MASKS_SHARE * seconds
            )
            self.tokens = logits[:0]  # No step runs ahead of one with drafts.
        else:
            drawing = sampler.start(self._choices, self._to_sample(logits), _IDLE_SHARE * seconds)
            self.tokens, self._read = drawing.tokens, drawing.read
            self.masked = [sampled[row] for row in drawing.masked]

    def read(self) -> Drawn:
        for request, start, logits in self._scored:
            end, scores = start + len(logits), request.scores
            following = request.sequence.tokens[start + 1 : end + 1]
            # A slice, because a preempted prompt is scored again from its start.
            scores.logprobs[start:end] = prompt_logprobs(logits, following, scores.alternatives)
        drawn = self._verified() if self._step.has_drafts else Drawn(self._read())
        if any(request.drafting for request in self._step.requests):
            self._sampler.await_forced(self._choices, _FORCED_SHARE * self._seconds)
        return drawn

    def _to_sample(self, logits: Tensor) -> Tensor:
        """The last logits of each row that is sampled. Those that score a prompt are set aside."""
        step = self._step
        ends = list(accumulate(row.logits for row in step.plan.rows))
        for request, row, end in zip(step.requests, step.plan.rows, ends, strict=True):
            if request.scores_prompt:
                first, count = end - row.logits, min(row.logits, request.prompt_len - 1 - row.start)
                if count > 0:
                    self._scored.append((request, row.start, download(logits[first:][:count])))
        return take_rows(logits, [end - 1 for end in compress(ends, step.sampled)])

    def _drafts_of(self, drafted: Drafted | None) -> list[Drafts]:
        spans = pairwise(accumulate(drafted.counts if drafted else (), initial=0))
        made = (drafted.tokens[first:end] for first, end in spans if drafted)
        return [
            next(made) if row.draw else row.tokens[len(row.tokens) - row.drafts :]
            for row in self._step.plan.rows
        ]

    def _verified(self) -> Drawn:
        runs = self._read_runs()
        drawn = Drawn([run[-1] for run in runs], {}, {})
        for index, row in enumerate(self._step.plan.rows):
            if row.drafts:
                accepted = [token for token in runs[index][:-1] if isinstance(token, Token)]
                drawn.accepted[index] = accepted
                ids, is_open = [t.id for t in accepted], not isinstance(runs[index][-1], Token)
                drawn.verdicts[index] = Verdict(len(self._drafts[index]), ids, is_open)
        return drawn
