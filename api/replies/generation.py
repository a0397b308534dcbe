"""Runs one request's jobs on a back end, and hands each token to its choice's Output."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec import Struct

from api.replies.output import Output, TextRules
from protocol.errors import ApiError, Failure
from protocol.jobs import (
    Account,
    Backend,
    Job,
    OffersBatches,
    PromptTokens,
    Seconds,
    Served,
    Speculation,
    Token,
    TokenStream,
)


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    reasoning_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class Order(Struct):
    """What to generate, and how its tokens become text."""

    jobs: list[Job]
    rules: TextRules
    ignored: list[str] = []


class Shortcut(NamedTuple):
    """A reader's way to take a batch at once, without its task being woken."""

    is_open: Callable[[], bool]
    take: Callable[[list[Output]], None]


class Generation:
    """There is a job for each prompt, and choice `c` of job `j` is output `j * n + c`."""

    def __init__(self, order: Order) -> None:
        self.jobs = jobs = order.jobs
        self.rules = rules = order.rules
        self.n = len(jobs[0].choices)
        self.outputs = [Output(index, rules) for index in range(len(jobs) * self.n)]
        self.unfinished = len(self.outputs)
        self._ignored = order.ignored
        self._streams: list[TokenStream] = []
        self._begun: set[int] = set()
        self._last: list[Output] = []
        """What the last batch changed, if it came by the shortcut."""

    @property
    def admitted(self) -> bool:
        return len(self._streams) == len(self.jobs)

    @property
    def has_begun(self) -> bool:
        return bool(self._begun)

    async def run(
        self, backend: Backend, shortcut: Shortcut | None = None
    ) -> AsyncGenerator[list[Output]]:
        """Yield the outputs that each batch of tokens changed. Closing this ends every job.

        While the reader waits, batches other than the last may go by the `shortcut` instead.
        """
        readers: list[asyncio.Task[None]] = []
        try:
            for job in self.jobs:
                self._streams.append(await backend.start(job))
            if len(self.jobs) == 1:
                if shortcut and isinstance(self._streams[0], OffersBatches):
                    self._streams[0].offer_batches(partial(self._take, shortcut))
                async for batch in self._streams[0]:
                    if changed := self._add(0, batch):
                        yield changed
                    if not self.unfinished:
                        break
                if self.unfinished:
                    raise _cut_short()
                if self._last:
                    yield self._last
                return
            arrivals: asyncio.Queue[tuple[int, list[Token]] | Exception] = asyncio.Queue(1)
            readers += (asyncio.create_task(self._read(j, arrivals)) for j in range(len(self.jobs)))
            while self.unfinished:
                if isinstance(arrival := await arrivals.get(), Exception):
                    raise arrival
                if changed := self._add(*arrival):
                    yield changed
        finally:
            for reader in readers:
                reader.cancel()
            for stream in self._streams:
                stream.close()

    def _take(self, shortcut: Shortcut, batch: list[Token]) -> bool:
        if not shortcut.is_open():
            return False
        changed = self._add(0, batch)
        if not self.unfinished:  # Stopping the last choice has ended the stream.
            self._last = changed
        elif changed:
            shortcut.take(changed)
        return True

    async def _read(
        self, job: int, arrivals: asyncio.Queue[tuple[int, list[Token]] | Exception]
    ) -> None:
        batches: AsyncIterator[list[Token]] = aiter(self._streams[job])
        try:
            async for batch in batches:
                await arrivals.put((job, batch))
            # The queue holds one item, so when this put returns, `run` has added the last batch.
            await arrivals.put((job, []))
            if not all(output.finish for output in self.outputs[job * self.n :][: self.n]):
                raise _cut_short()
        except Exception as error:
            await arrivals.put(error)

    def _add(self, job: int, batch: list[Token]) -> list[Output]:
        changed: dict[int, Output] = {}
        for token in batch:
            output = self.outputs[job * self.n + token.choice]
            if output.finish:
                continue
            output.add(token)
            changed[token.choice] = output
            if output.finish:
                self.unfinished -= 1
                if not token.finish:
                    self._streams[job].stop(token.choice)
        if changed:
            self._begun.add(job)
        return list(changed.values())

    def served(self, job: int = 0) -> Served:
        return self._streams[job].served

    def usage(self) -> Usage:
        prompt = sum(len(job.prompt) for job in self.jobs)
        completion = sum(output.count for output in self.outputs)
        return Usage(
            prompt,
            completion,
            prompt + completion,
            PromptDetails(sum(self.served(job).cached_tokens for job in self._begun)),
            CompletionDetails(sum(output.reasoning_count for output in self.outputs)),
        )

    def account(self) -> Account:
        """For several prompts, sum the counts, and take the longest times and the first nodes."""
        accounts = [stream.served.account for stream in self._streams]
        if len(accounts) == 1:
            return msgspec.structs.replace(accounts[0], ignored=self._ignored)
        tokens = zip(*(msgspec.structs.astuple(a.prompt_tokens) for a in accounts), strict=True)
        seconds = zip(*(msgspec.structs.astuple(a.seconds) for a in accounts), strict=True)
        return msgspec.structs.replace(
            next((a for a in accounts if a.prefill_node), accounts[0]),
            prompt_tokens=PromptTokens(*map(sum, tokens)),
            load_failures=sum(a.load_failures for a in accounts),
            failovers=sum(a.failovers for a in accounts),
            moves=sum(a.moves for a in accounts),
            speculation=sum((a.speculation for a in accounts), Speculation()),
            seconds=Seconds(*map(max, seconds)),
            ignored=self._ignored,
        )


def _cut_short() -> ApiError:
    return ApiError(Failure(502, "The node ended the answer before it was complete."))
