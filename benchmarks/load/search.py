"""The search for goodput: the highest request rate at which 90% of requests meet their targets."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter

from benchmarks.errors import BenchError
from benchmarks.load import trial
from benchmarks.load.client import Client
from benchmarks.load.generator import Run, play
from benchmarks.load.stats import Targets, meets, warn_of
from benchmarks.load.workloads import Source, at_rate, uniform
from benchmarks.report.results import Report, stderr

DOUBLINGS = 5
"""How far the search goes down from its first guess. It goes twice as far up."""
PROBE = 1 / 4
"""The share of a trial after which it may be put aside as likely to pass."""
BURST = 8
"""The throughput of this many sessions at once is the search's first guess."""


async def highest(
    passes: Callable[[int], Awaitable[bool]], start: int, stride: int, low: int, high: int
) -> int | None:
    """The highest rung from `low` to `high` that passes, given that lower rungs are easier."""
    good, bad, rung = low - 1, high + 1, min(max(start, low), high)
    while bad - good > 1:
        if await passes(rung):
            good = rung
        else:
            bad = rung
        if bad > high:
            rung = min(good + stride, high)
        elif good < low:
            rung = max(bad - stride, low)
        else:
            rung = (good + bad) // 2
        stride *= 2
    return good if good >= low else None


class Judge:
    """Follows one trial under one set of targets, as it runs or afterwards.

    It works out each thing only once, because it may share its cores with the server.
    """

    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._seen = self._missed = 0
        self._grew: bool | None = None
        self._promising: bool | None = None

    def misses(self, run: Run) -> int:
        self._missed += sum(not meets(each, self._targets) for each in run.samples[self._seen :])
        self._seen = len(run.samples)
        now = run.end or perf_counter()
        late = (trial.has_missed(each, self._targets, now) for each in run.in_flight.values())
        return self._missed + sum(late)

    def failure(self, run: Run) -> str | None:
        """Why the trial can no longer pass."""
        if (misses := self.misses(run)) > trial.allowed_misses(run.requests):
            return f"{misses} of {run.requests} requests missed"
        if self._grew is None and len(run.started) == run.requests:
            self._grew = self._queue_grows(run)
        return "the queue grew" if self._grew else None

    def promising(self, run: Run) -> bool:
        """Whether the trial's beginning would pass as a trial of its own."""
        if self._promising is None and (started := len(run.started)) >= PROBE * run.requests:
            few_missed = self.misses(run) <= trial.allowed_misses(started)
            self._promising = few_missed and not self._queue_grows(run)
        return bool(self._promising)

    def _queue_grows(self, run: Run) -> bool:
        return trial.queue_grows(run.started, self._targets, run.end or perf_counter())


@dataclass
class Ladder:
    """Trials of one server and one workload, at the rates 2^(rung / steps).

    A trial ends as soon as it has failed. In a search from a guess, one that begins well is put
    aside as a probe, and only the highest of those is run in full. So a result always rests on a
    whole trial that passed.
    A trial is kept, and can be judged again under other targets with the same `ttft`.
    """

    report: Report
    name: str
    client: Client
    source: Source
    steps: int
    fewest: int = trial.FEWEST_SESSIONS
    workload: str = ""
    trials: dict[int, Run] = field(default_factory=dict)
    title: str | None = "requests"
    """The title of each trial's progress bar."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Ladders that share it can search at once, and then take turns trial by trial."""

    def __str__(self) -> str:
        return f"{self.name} on {self.workload}" if self.workload else self.name

    def rate(self, rung: int | None) -> float:
        return 0.0 if rung is None else 2 ** (rung / self.steps)

    async def warm_up(self) -> None:
        await self._burst(3)

    async def goodput(
        self, targets: Targets, beat: int | None = None, start: int | None = None
    ) -> int | None:
        """The highest rung that passes, or None. With `beat`, only higher rungs are tried."""
        # A trace may begin easily, so probes pay only where the result may be far off.
        stride, is_guess = 1, start is None and beat is None
        if start is None and beat is not None:
            start = beat + 1
        elif start is None:
            start, stride = await self._burst(BURST), max(1, self.steps // 2)
        low = start - DOUBLINGS * self.steps if beat is None else beat + 1
        high = max(start, low) + 2 * DOUBLINGS * self.steps
        failed = [rung for rung, run in self.trials.items() if Judge(targets).failure(run)]
        ceiling = min([*failed, high + 1])

        async def passes(rung: int, probe: bool = is_guess) -> bool:
            nonlocal ceiling
            # Just under a rung that failed, a pass is the result, so a probe would be wasted.
            if not (passed := await self._passes(rung, targets, probe and rung + 1 < ceiling)):
                ceiling = rung
            return passed

        rung = await highest(passes, start, stride, low, ceiling - 1)
        while rung is not None and not await passes(rung, probe=False):
            rung = await highest(passes, rung - 1, 1, low, rung - 1)
        if rung == high:
            self.report.warn(f"{self} passed at every rate tried.")
        return rung

    async def good_rate(self, rate: float, targets: Targets) -> float:
        """How many of `rate` arrivals a second are good, in a whole trial that may well fail."""

        def only_a_backlog_is_left(run: Run) -> bool:
            return len(run.started) == run.requests and all(
                trial.has_missed(each, targets, perf_counter()) for each in run.in_flight.values()
            )

        run = await self._play(rate, targets, only_a_backlog_is_left)
        good = rate * sum(meets(sample, targets) for sample in run.samples) / run.requests
        stderr.print(f"{self} at {rate:.3g}/s: {good:.3g}/s were good")
        return good

    async def _burst(self, sessions: int) -> int:
        """Send some sessions at once, and return the rung of their throughput."""
        few = at_rate(self.source(self.fewest)[:sessions], math.inf)
        async with self.turn:
            run = await play(self.client, few, title=None)
        if all(sample.error for sample in run.samples):
            raise BenchError(f"{self.name} failed every warm-up request: {run.samples[0].error}")
        return round(math.log2(len(few) / run.seconds) * self.steps)

    async def _passes(self, rung: int, targets: Targets, probe: bool) -> bool:
        def settled(run: Run, judge: Judge) -> bool:
            whole = len(run.samples) == run.requests
            return whole or bool(judge.failure(run)) or (probe and judge.promising(run))

        if fresh := rung not in self.trials or not settled(self.trials[rung], Judge(targets)):
            watch = partial(settled, judge=Judge(targets))
            self.trials[rung] = await self._play(self.rate(rung), targets, watch)
        run, judge = self.trials[rung], Judge(targets)
        failure, whole = judge.failure(run), len(run.samples) == run.requests
        if fresh:
            outcome = f"failed, as {failure}" if failure else "passed" if whole else "began well"
            stderr.print(
                f"{self} at {self.rate(rung):.3g}/s, {describe(targets)}: {outcome} "
                f"({run.end - run.start:.0f} s)"
            )
        if failure or whole:
            entry = {
                "server": self.name,
                "workload": self.workload,
                "rate": self.rate(rung),
                "targets_ms": targets,
                "requests": run.requests,
                "finished": len(run.started),
                "missed": judge.misses(run),
                "cached_tokens": sum(sample.cached_tokens or 0 for sample in run.samples),
                "passed": not failure,
                "failure": failure,
            }
            if entry not in (entries := self.report.data.setdefault("trials", [])):
                entries.append(entry)
        return not failure and (whole or probe)

    async def _play(self, rate: float, targets: Targets, watch: Callable[[Run], bool]) -> Run:
        sessions = trial.sessions(self.source, rate, targets, self.fewest)
        spare = max(0.0, sessions[-1].at - trial.seconds(targets))
        async with self.turn:
            run = await play(self.client, sessions, skip_idle=spare, watch=watch, title=self.title)
            if run.in_flight:  # wait for the server to drop the cancelled requests
                await play(self.client, uniform(1, 8, 2), title=None)
        warn_of(self.report, run)
        return run


def describe(targets: Targets) -> str:
    return ", ".join(f"{name} {limit:g} ms" for name, limit in targets.items())
