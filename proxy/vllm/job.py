"""Runs one job on stock vLLM workers, and reports to the dispatcher in frames, as a node does."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, nullcontext
from typing import Any

from protocol.errors import ApiError, Failure
from protocol.jobs import Account, Choice, Job, PromptTokens, Served, Token
from protocol.wire import Frame
from proxy.vllm.client import VllmClient
from proxy.vllm.protocol import Delta, Event, decode_body, prefill_body, replays

logger = logging.getLogger(__name__)

_DIVERGED = Failure(
    409,
    "The stream lost its vLLM worker, and another did not reproduce its structured output so far. "
    "Send the request again.",
    "cannot_resume",
)


class VllmJob:
    """Each choice is a vLLM request of its own, since vLLM frees a hand-off after its first read.

    The first choice takes the hand-off. The others start with its first token, when the prompt is
    in the decode worker's prefix cache. A choice holds one of its request's `slots` while it runs.
    """

    def __init__(
        self,
        job: Job,
        decode: VllmClient,
        prefill: VllmClient | None,
        emit: Callable[[Frame], None],
        check_worker: Callable[[], Awaitable[None]],
        slots: asyncio.Semaphore,
    ) -> None:
        self._slots = slots
        self._job = job
        self._decode = decode
        self._prefill = prefill
        self._emit = emit
        self._check_worker = check_worker
        self._served = Served(account=Account(decode_node=decode.name))
        self._begun = asyncio.Event()
        self._stopped: set[int] = set()
        self.tasks = [asyncio.create_task(self._run(choice)) for choice in job.choices]

    def abort(self, choice: int | None = None) -> None:
        if choice is not None:
            # The choice hangs up only at its next token, which other choices may be waiting for.
            self._stopped.add(choice)
            return
        for task in self.tasks:
            task.cancel()

    async def _run(self, choice: Choice) -> None:
        try:
            if not (leads := choice is self._job.choices[0]):
                await self._begun.wait()
            async with self._slots:
                first, events = await (self._lead(choice) if leads else self._open(choice, None))
                async with aclosing(events):
                    await self._relay(choice, first, events)
            return
        except ApiError as error:
            failure = error.failure
        except Exception as error:  # An answer of the wrong shape must fail the job, not hang it.
            extra = {"request_id": self._job.request_id, "may_quote_request": True}
            logger.exception("%s failed", self._decode.name, extra=extra)
            failure = self._decode.broken(type(error).__name__).failure
        if failure.status >= 500:
            await self._check_worker()
        self.abort()
        self._emit(Frame(failed=[(self._job.id, failure)]))

    async def _lead(self, choice: Choice) -> tuple[Event, AsyncGenerator[Event]]:
        """Start the first choice with a hand-off or, if the hand-off fails, without one."""
        job, prefill, account = self._job, self._prefill, self._served.account
        began = time.monotonic()
        params = None
        try:
            async with prefill.while_healthy() if prefill else nullcontext():
                if prefill:
                    body = prefill_body(job, choice, prefill.model)
                    params = await prefill.prefill(body, self._headers(job.id))
                    account.seconds.prefill = time.monotonic() - began
                opened = await self._open(choice, params)
        except ApiError as error:
            if prefill is None or error.failure.status < 500:
                raise
            logger.warning(
                "On %s the hand-off failed (%s), so %s computes the prompt",
                *(prefill.name, error, self._decode.name),
                extra={"request_id": job.request_id},
            )
            account.load_failures, params = 1, None
            opened = await self._open(choice, None)

        # vLLM does not say where one request's KV came from, so this is what it was asked to do.
        if prefill and params:
            account.prefill_node, account.transport = prefill.name, "vllm"
            account.prompt_tokens = PromptTokens(pulled=len(job.prompt) - 1, computed=1)
            account.seconds.transfer = time.monotonic() - began - account.seconds.prefill
        else:
            account.prompt_tokens = PromptTokens(computed=len(job.prompt))
            account.seconds.prefill = time.monotonic() - began
        return opened

    async def _open(
        self, choice: Choice, params: dict[str, Any] | None
    ) -> tuple[Event, AsyncGenerator[Event]]:
        job = self._job
        leads = choice is job.choices[0]
        echo = leads and job.sampling.prompt_logprobs is not None
        body = decode_body(job, choice, self._decode.model, echo=echo)
        headers = self._headers(job.id if leads else f"{job.id}-{choice.index}")
        events = self._decode.stream(body | {"kv_transfer_params": params}, headers)
        if (first := await anext(events, None)) is None:
            raise self._decode.broken("its stream was empty")
        return first, events

    async def _relay(self, choice: Choice, first: Event, events: AsyncGenerator[Event]) -> None:
        job, leads = self._job, choice is self._job.choices[0]
        if leads:
            self._announce(first.choices[0])
        replay = choice.output if replays(job) else []
        seen = 0
        last: list[Token] = []
        event: Event | None = first
        while event and choice.index not in self._stopped:
            for delta in event.choices:
                ids = delta.new_ids(echoed=len(job.prompt) if event is first else 0)
                tokens = self._tokens(choice, ids, delta)
                known = replay[seen : seen + len(tokens)]
                seen += len(tokens)
                if ids[: len(known)] != known or (delta.finish_reason and seen <= len(replay)):
                    raise ApiError(_DIVERGED)
                if delta.finish_reason:
                    last = tokens[len(known) :]
                else:
                    self._send(tokens[len(known) :])
            if leads and event.usage and (details := event.usage.prompt_tokens_details):
                self._served.cached_tokens = min(details.cached_tokens or 0, len(job.prompt) - 1)
            event = await anext(events, None)
        if not last and choice.index not in self._stopped:
            raise self._decode.broken("its stream ended without a finish reason")
        # The last tokens end the job, so they were held back until the usage had come after them.
        self._send(last)

    def _headers(self, request_id: str) -> dict[str, str]:
        return {"X-Request-Id": request_id, **(self._job.trace or {})}

    def _announce(self, first: Delta) -> None:
        job = self._job
        if (top := job.sampling.prompt_logprobs) is not None:
            if first.logprobs is None or len(first.logprobs.token_logprobs) < len(job.prompt):
                raise self._decode.broken("it gave no logprobs for the prompt")
            self._served.prompt_logprobs = first.logprobs.each(top, slice(1, len(job.prompt)))
        self._begun.set()
        self._emit(Frame(served=[(job.id, self._served)]))

    def _tokens(self, choice: Choice, ids: list[int], delta: Delta) -> list[Token]:
        tokens = [Token(choice.index, token) for token in ids]
        if tokens and (top := self._job.sampling.logprobs) is not None:
            if delta.logprobs is None:
                raise self._decode.broken("it gave no logprobs")
            logprobs = delta.logprobs.each(top, slice(-len(tokens), None))
            for token, logprob in zip(tokens, logprobs, strict=True):
                token.logprob = logprob
        if reason := delta.finish_reason:
            if not tokens or reason not in ("stop", "length"):
                raise self._decode.broken(f"it ended the request with {reason[:40]!r}")
            tokens[-1].finish = "stop" if reason == "stop" else "length"
        return tokens

    def _send(self, tokens: list[Token]) -> None:
        if tokens:
            self._emit(Frame(tokens=[(self._job.id, token) for token in tokens]))
