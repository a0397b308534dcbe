"""One job on the engine: a request for each of its choices, and the account of its prompt."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from msgspec.structs import asdict

from engine.engine import Engine
from engine.live_request import PEER, Handoff, LiveRequest, Owner, PromptScores, RequestTimeline
from engine.request import LOCAL
from engine.speculation.ngrams import PromptIndex
from protocol.errors import Failure, bad_request, error_name
from protocol.jobs import Account, Choice, Job, PromptTokens, Seconds, Served, Speculation, Token
from protocol.wire import handoff_tokens
from telemetry.tracing import Stage


class Listener(Protocol):
    def on_served(self, job: str, served: Served) -> None: ...

    def on_drafts(self, job: str, counts: Speculation) -> None: ...

    def on_token(self, job: str, token: Token) -> None: ...

    def on_failure(self, job: str, failure: Failure) -> None: ...


class LeasedPrompt(NamedTuple):
    """An export of a job's prompt, not yet added to the engine, and the voucher to pull it with."""

    export: LiveRequest
    voucher: dict[str, Any]


def check_job(job: Job, vocab_size: int, max_model_len: int) -> None:
    """The OpenAI layer checks all this too, but a bad index would take the whole node down."""
    sampling = job.sampling
    if not job.prompt or not job.choices:
        raise bad_request("The prompt is empty, or no choice was asked for.", "prompt")
    if len({choice.index for choice in job.choices}) != len(job.choices):
        raise bad_request("Two choices have the same index.", "n")
    if any(len(choice.output) >= sampling.max_tokens for choice in job.choices):
        raise bad_request("max_tokens leaves no room for a token.", "max_tokens")
    if len(job.prompt) + sampling.max_tokens > max_model_len:
        raise bad_request(
            f"{len(job.prompt)} prompt tokens and {sampling.max_tokens} output tokens exceed "
            f"this node's context of {max_model_len}.",
            "prompt",
            "context_length_exceeded",
        )
    outputs = (choice.output for choice in job.choices)
    named = [*sampling.logit_bias, *sampling.allowed_token_ids, *sampling.logprob_token_ids]
    if not all(sampling.bad_words):
        raise bad_request("A bad word has no tokens.", "bad_words")
    for tokens in (job.prompt, named, *sampling.bad_words, *outputs):
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
            raise bad_request(f"Token ids must be from 0 to {vocab_size - 1}.", "prompt")


class RunningJob(Owner):
    """One request, the leader, gets the prompt's KV, and the job's other requests fork from it.

    The leader is the first choice, or the export of a leased prompt. `ended` is called once, when
    the last choice has finished or been stopped.
    """

    def __init__(
        self,
        engine: Engine,
        node_id: str,
        job: Job,
        listener: Listener,
        ended: Callable[["RunningJob"], None],
        handoff: Handoff | None = None,
        leased: LeasedPrompt | None = None,
    ) -> None:
        self.job = job
        self._engine = engine
        self._node_id = node_id
        self._listener = listener
        self._ended = ended
        self._voucher = leased.voucher if leased else None
        self._decoding: Stage | None = None
        """From the first token on."""
        self._tokens = 0
        timeline = RequestTimeline(job.request_id or job.id, job.trace)
        prompt = PromptIndex(job.prompt)
        self._choices = {
            choice.index: self._request(choice, prompt, timeline, None if number else handoff)
            for number, choice in enumerate(job.choices)
        }
        choices = list(self._choices.values())
        self._leader, *followers = [leased.export, *choices] if leased else choices
        self._leader.lead(followers, len(handoff_tokens(job)))
        engine.add(self._leader)

    def _request(
        self,
        choice: Choice,
        prompt: PromptIndex,
        timeline: RequestTimeline,
        handoff: Handoff | None,
    ) -> LiveRequest:
        job, sampling, group = self.job, self.job.sampling, self.job.group or self.job.id
        sequence = self._engine.open_sequence(job.prompt + choice.output, job.cache_salt)
        state = self._engine.sampler.open(sampling, choice, job.prompt, group)
        drafting, longest = None, len(job.prompt) + sampling.max_tokens
        if (drafters := self._engine.drafters) is not None:
            drafting = drafters.open(sequence, prompt, sampling, choice.index, state.forced)
        return LiveRequest(
            f"{job.id}/{choice.index}",
            sequence,
            group=group,
            scores_prompt=choice is job.choices[0] and sampling.prompt_logprobs is not None,
            ahead_until=0 if sampling.constrained else longest,
            longest=longest,
            drafting=drafting,
            targets=job.targets,
            precedence=job.precedence,
            one_token=sampling.max_tokens - len(choice.output) == 1,
            may_await=not (choice.output or (handoff and handoff.is_computed)),
            arrived=timeline.arrived_at,
            prompt_len=len(job.prompt),
            owner=self,
            timeline=timeline,
            handoff=handoff,
            sampling=state,
            scores=PromptScores(sampling.prompt_logprobs or 0),
        )

    def stop(self, choice: int, error: str | None = None) -> None:
        if request := self._choices.pop(choice, None):
            self._engine.end(request)
            if not self._choices:
                self._end(error)

    def close(self, error: str | None = None) -> None:
        for choice in reversed(list(self._choices)):  # Followers first, so that none is requeued.
            self.stop(choice, error)

    def on_failure(self, failure: Failure) -> None:
        if self._choices:
            self._listener.on_failure(self.job.id, failure)
            self.close(error_name(failure))

    def on_drafts(self, counts: Speculation) -> None:
        self._listener.on_drafts(self.job.id, counts)

    def on_token(self, request: LiveRequest, token: Token) -> None:
        if self._decoding is None:
            served, timeline = self._served(request), self._leader.timeline
            self._listener.on_served(self.job.id, served)
            sources = asdict(served.account.prompt_tokens)
            timeline.stage("prompt").end(load_failures=served.account.load_failures, **sources)
            self._decoding = timeline.stage("decode", time.monotonic())
            if self._leader.handoff:
                self._leader.handoff.close()
        self._tokens += 1
        self._listener.on_token(self.job.id, token)
        if token.finish is not None:
            self.stop(token.choice)

    def _end(self, error: str | None) -> None:
        if self._voucher and not self._decoding:  # Nobody got the voucher, so nobody will pull.
            self._engine.end(self._leader)
        stage = self._decoding or self._leader.timeline.stage("prompt")
        stage.end(error, output_tokens=self._tokens)
        self._ended(self)
        del self._listener  # It may refer to us, and that cycle would keep the prompt.

    def _served(self, request: LiveRequest) -> Served:
        leader, length = self._leader, len(self.job.prompt)
        report = leader.handoff.report if leader.handoff else None
        origins = {LOCAL: "local", PEER: report.origin if report else "offloaded"}
        counts, received = {"computed": length}, leader.loads.received
        for source, start, end in request.reused:
            origin, tokens = (
                origins.get(source, "offloaded"),
                received(source, start, min(end, length)),
            )
            counts[origin] = counts.get(origin, 0) + tokens
            counts["computed"] -= tokens

        total = time.monotonic() - leader.timeline.arrived_at
        queued, loading = leader.timeline.queue_seconds, leader.loads.seconds
        seconds = Seconds(queued, total - queued - loading, loading, total)
        account = Account(
            decode_node=self._node_id,
            prompt_tokens=PromptTokens(**counts),
            load_failures=leader.loads.failures,
            seconds=seconds,
        )
        cached = min(request.cached_tokens, length)
        if report is not None:
            account.prefill_node, account.transport = report.node, report.transport
            seconds.queue += report.queue_seconds
            seconds.prefill += report.prefill_seconds
            if report.transport != "store":
                hidden = report.queue_seconds + report.prefill_seconds
                seconds.transfer = max(0.0, seconds.transfer - hidden)
            cached = min(cached, report.cached_tokens)
        scored = self.job.sampling.prompt_logprobs is not None
        return Served(
            account=account,
            cached_tokens=cached,
            prompt_logprobs=leader.scores.logprobs if scored else None,
            kv_transfer_params=self._voucher,
        )
