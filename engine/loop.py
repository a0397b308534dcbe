"""Runs the scheduler's steps on the ranks, and hands out their tokens.

The next step is planned and queued before the running one ends, so the ranks never wait for Python.
They feed each sampled token to the next step themselves, and the loop learns it a step later. A
choice that stops has therefore cost one row too many, whose token is dropped. Only drafts make the
ranks wait, since a row with drafts begins and ends with tokens that the loop must have seen.

A node with several stages keeps a step in flight for each of them instead, and a stream's next row
is planned once its token is known. `engine/pipelining.py` tells of that.

All bookkeeping happens on the event loop, so none of it needs a lock.
"""

import asyncio
import time
from collections import deque
from concurrent.futures import Future
from functools import partial
from itertools import compress
from math import inf
from typing import NamedTuple

from torch import Tensor

from engine.draft_planner import DraftPlanner
from engine.errors import SamplingError
from engine.live_request import LiveRequest
from engine.metrics import EngineMetrics
from engine.overlap import planning_delay
from engine.plan import StepPlan
from engine.range_claim import RangeClaim
from engine.ranges import Ranges, ScheduledSlice
from engine.ranks.group import Ranks
from engine.ranks.rank import Sample
from engine.request import State
from engine.sampling.drafts import Drafted
from engine.sampling.sampler import Sampler
from engine.scheduler import ScheduledStep, Scheduler
from engine.speculation.speculator import Speculator
from engine.step_output import Drawn, StepOutput
from engine.step_timer import StepTimer
from protocol.errors import Failure
from protocol.jobs import Speculation, Token

_MOST_IN_FLIGHT = 2
"""A row can name only the samples of the step just before it."""


class _InFlight(NamedTuple):
    step: ScheduledStep[LiveRequest] | None
    """None if there are only slices."""
    slices: list[ScheduledSlice]
    expected_seconds: float
    catching_up: float
    """The part of those that a draft model is expected to spend on earlier tokens."""
    queued_at: float
    drawn: asyncio.Task[Drawn | None]


class EngineLoop:
    """Set `wake` after any change to the scheduler."""

    def __init__(
        self,
        scheduler: Scheduler[LiveRequest],
        ranges: Ranges,
        ranks: Ranks,
        sampler: Sampler,
        step_timer: StepTimer,
        metrics: EngineMetrics,
        wake: asyncio.Event,
        speculator: Speculator | None,
        draft_planner: DraftPlanner[LiveRequest] | None,
    ) -> None:
        self._scheduler = scheduler
        self._ranges = ranges
        self._ranks = ranks
        self._sampler = sampler
        self._step_timer = step_timer
        self._metrics = metrics
        self._wake = wake
        self._speculator = speculator
        self._draft_planner = draft_planner
        self._in_flight: deque[_InFlight] = deque()
        self._last_end = 0.0
        self._has_just_ended = False
        self._idle = 0.0

    async def run(self) -> None:
        while True:
            self._wake.clear()
            if self._in_flight and self._in_flight[0].drawn.done():
                self._finish(self._in_flight.popleft())
            elif (delay := self._seconds_until_planning()) is None:
                await self._wake.wait()
            elif delay > 0:
                await self._wait(delay)
            else:
                now = time.monotonic()
                claim = self._ranges.claim(now)
                if not self._start_next(now, claim):
                    await self._rest(claim.lapses - now)

    async def _wait(self, seconds: float) -> None:
        """Until it is woken, or for so long."""
        loop = asyncio.get_running_loop()
        timer = loop.call_later(seconds, self._wake.set) if seconds < inf else None
        await self._wake.wait()
        if timer:
            timer.cancel()

    def _seconds_until_planning(self) -> float | None:
        """None if a step has to end first."""
        if not self._in_flight:
            return 0.0
        if self._scheduler.limits.stages > 1:
            return 0.0 if self._scheduler.can_plan_ahead else None
        if len(self._in_flight) == _MOST_IN_FLIGHT:
            return None
        if self._scheduler.oldest_step and not self._scheduler.can_plan_ahead:
            return None
        running = self._in_flight[0]
        has_all = len(running.step.requests if running.step else ()) == len(self._scheduler.active)
        after = planning_delay(running.expected_seconds, self._sampler.on_device, has_all)
        delay = self._began(running) + after - time.monotonic()
        return delay if delay > 0.001 else 0.0  # Timers are no finer.

    def _began(self, running: _InFlight) -> float:
        return max(running.queued_at, self._last_end)

    def _next_begins(self, now: float) -> float:
        """With several stages, the first one takes the next step at once."""
        if not self._in_flight or self._scheduler.limits.stages > 1:
            return now
        running = self._in_flight[0]
        return max(now, self._began(running) + running.expected_seconds)

    def _start_next(self, now: float, claim: RangeClaim) -> bool:
        """Returns whether there was work for a step."""
        step = self._scheduler.plan(self._next_begins(now), claim)
        plan = step.plan if step else StepPlan([])
        expected = self._step_timer.expected_seconds(plan.rows) if plan.rows else 0.0
        catching_up = 0.0
        if step and self._draft_planner:
            spare = self._scheduler.spare_seconds([]) + self._step_timer.cost.step - expected
            catching_up = self._draft_planner.plan(step, spare)
        slices = []
        if claim.is_ready:
            slices = self._ranges.plan(self._scheduler.spare_seconds(plan.rows))
        if not (step or slices):
            return False
        self._idle = 0.0
        plan.slices = [each.plan for each in slices]
        expected += catching_up + sum(each.seconds for each in slices)
        sample = self._sampling_of(step, expected) if step else None
        # Tasks start in the order in which they are made, and so do their steps.
        task = asyncio.create_task(self._ranks.run(plan, sample))
        task.add_done_callback(lambda _: self._wake.set())
        now = time.monotonic()
        # With several stages the ranks always wait for the tokens, so drafts add no pause.
        paused = self._has_just_ended and not self._in_flight and self._scheduler.limits.stages == 1
        if self._speculator and paused:
            self._speculator.note_pause(now - self._last_end)
        self._in_flight.append(_InFlight(step, slices, expected, catching_up, now, task))
        return True

    def _sampling_of(self, step: ScheduledStep[LiveRequest], seconds: float) -> Sample[Drawn]:
        """A mask may come too late for its step, so a request under a grammar runs ahead only once
        its draw is known to be enqueued."""
        output = partial(StepOutput, self._sampler, step, seconds)
        bound = [each for each in step.requests if each.sampling and each.sampling.masker]
        if not (bound and self._sampler.on_device):
            return output
        for request in bound:
            request.ahead_until = 0
        on_loop = asyncio.get_running_loop().call_soon_threadsafe

        def sample(logits: Tensor, drafted: Drafted | None) -> StepOutput:
            enqueued = output(logits, drafted)
            on_loop(self._let_run_ahead, enqueued.masked)
            return enqueued

        return sample

    def _let_run_ahead(self, requests: list[LiveRequest]) -> None:
        for request in requests:
            request.ahead_until = request.longest
        self._wake.set()

    def _finish(self, ended: _InFlight) -> None:
        step, drawn, now = ended.step, ended.drawn.result(), time.monotonic()
        # A step that queued behind others shows only how long it took in the last of the stages.
        in_stages = (now - self._last_end) * self._scheduler.limits.stages
        seconds = min(now - ended.queued_at, in_stages)
        self._last_end, self._has_just_ended = now, True
        self._metrics.step_seconds.observe(seconds)
        if ended.slices:
            slowness = seconds / ended.expected_seconds
            self._metrics.count_rows(self._ranges.step_ended(ended.slices, slowness))
        if step is None or drawn is None:
            return
        self._metrics.count_rows(zip(step.requests, step.plan.rows, strict=True))
        if not ended.slices:
            made = {index: verdict.drafted for index, verdict in drawn.verdicts.items()}
            self._step_timer.add(step.plan.rows, seconds - ended.catching_up, made)
        if self._draft_planner:
            self._draft_planner.step_ended()
        self._scheduler.step_ended(step, drawn.verdicts)
        for index, verdict in drawn.verdicts.items():
            self._deliver_drafts(step.requests[index], verdict.drafted, drawn.accepted[index])
        sampled = compress(step.requests, step.sampled)
        for request, outcome in zip(sampled, drawn.outcomes, strict=True):
            if not isinstance(outcome, Future):
                self._deliver(request, outcome)
            elif outcome.done():
                self._settle(request, outcome)
            else:  # Its grammar is slow, and only this request waits for it.
                asyncio.wrap_future(outcome).add_done_callback(partial(self._settle, request))

    def _settle(self, request: LiveRequest, token: Future[Token] | asyncio.Future[Token]) -> None:
        if error := token.exception():
            refuse(request, error)
        else:
            self._deliver(request, token.result())
        self._wake.set()

    def _deliver_drafts(self, request: LiveRequest, drafted: int, accepted: list[Token]) -> None:
        assert request.drafting and request.drafting.last_used
        counts = Speculation(drafted, len(accepted))
        self._metrics.count_drafts(request.drafting.last_used.name, counts)
        request.owner.on_drafts(counts)
        for token in accepted:  # If the request ends meanwhile, it gets an owner that is deaf.
            request.owner.on_token(request, token)

    def _deliver(self, request: LiveRequest, token: Token) -> None:
        if request.state is not State.ENDED:
            request.scores_prompt = False
            self._scheduler.append(request, token.id)
            request.owner.on_token(request, token)

    async def _rest(self, seconds: float) -> None:
        self._has_just_ended = False
        started, scheduler = time.monotonic(), self._scheduler
        is_stuck = not self._in_flight and bool(scheduler.active or scheduler.waiting)
        await self._wait(seconds)
        self._idle = self._idle + time.monotonic() - started if is_stuck else 0.0
        self._metrics.note_idle(self._idle)


def refuse(request: LiveRequest, error: BaseException) -> None:
    """Fail a request whose grammar or sampling has failed."""
    status = error.status if isinstance(error, SamplingError) else 400
    request.owner.on_failure(Failure(status, str(error), "sampling_failed"))
