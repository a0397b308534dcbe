"""`engine/loop.py` under a virtual clock: the real scheduler's steps take a profile's time."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from math import inf
from typing import NamedTuple

from engine.overlap import planning_delay
from engine.plan import Row
from engine.range_claim import FEWEST_SLICE_TOKENS, RangeClaim, RangeLeft, claim_of
from engine.scheduler import ScheduledStep, Scheduler
from engine.step_timer import StepTimer
from planner.clock import Clock
from planner.decode_run import DecodeRun, steps_without_a_choice
from planner.jitter import Jitter
from planner.profile import Attention, Profile, StepShape
from planner.requests import SimulatedRequest

LEARNED_REPEATS = 3
"""The step timer learns from only this many repeats of one batch of decodes. More would teach it
little, and would take most of a simulation's time."""


@dataclass(eq=False)
class Range:
    """A node's part of a split prompt. It is computed layer by layer, in what steps leave over."""

    row: Row
    layer_seconds: float
    ready: int
    """The layers for which the KV before it has arrived."""
    computed: Callable[[int], None]
    """Hears how many layers are done."""
    deadline: float
    layer: int = 0
    left: float = 1.0
    """The share of `layer` that is not yet planned."""


class _InFlight(NamedTuple):
    step: ScheduledStep[SimulatedRequest] | None
    slice_seconds: float
    completes: tuple[Range, int] | None
    """A range, and how many of its layers are done after this step."""


@dataclass(frozen=True)
class Machine:
    """What a loop needs of the simulation around it."""

    clock: Clock
    profile: Profile
    decode_runs: bool
    slowed: Callable[["SimulatedLoop", float, StepShape], float]
    """The time of a step that starts now, and that would take so long on an idle machine."""


class SimulatedLoop:
    def __init__(
        self,
        machine: Machine,
        number: int,
        scheduler: Scheduler[SimulatedRequest],
        timer: StepTimer,
        emit: Callable[[list[SimulatedRequest]], None],
    ) -> None:
        self.scheduler = scheduler
        self.ranges: list[Range] = []
        self.changes = 0
        self._machine = machine
        self._clock, self._profile = machine.clock, machine.profile
        self._priority = number
        self._timer = timer
        self._emit = emit
        self._attention = Attention(self._profile.windows)
        self._jitter = Jitter(self._profile.jitter, number)
        self._on_gpu = self._profile.on_gpu
        self._in_flight: deque[_InFlight] = deque()
        self._began = self._held_up = self._alarm = 0.0
        self._decode_run: DecodeRun | None = None
        self._last_decodes: list[SimulatedRequest] = []
        self._repeats = 0
        self._unlearned_rows, self._unlearned_context = 0, 0.0

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    def apply(self, change: Callable[..., None], *given: object) -> None:
        """Every change from outside comes through here, and finds the scheduler up to date."""
        self.catch_up()
        self.changes += 1
        change(*given)
        self._plan()

    def soon(self, change: Callable[..., None], *given: object) -> None:
        self._clock.soon(self.apply, change, *given)

    def hold_up(self, seconds: float) -> None:
        """Something else takes the node's cores, so its current step ends later."""
        if self._in_flight:
            self._held_up += seconds

    def catch_up(self) -> None:
        if self._decode_run:
            self._end_decode_run(self._decode_run)

    def pass_time(self) -> None:
        """Bring only the times of the answers' tokens up to date."""
        if self._decode_run:
            self._decode_run.pass_time(self._clock.now)

    def settle_timer(self) -> None:
        """Add the steps that the timer did not learn from to the time that it has counted."""
        cost, rows, context = self._timer.cost, self._unlearned_rows, self._unlearned_context
        self._timer.spent_on_streams += rows * cost.stream + context * cost.context
        self._unlearned_rows, self._unlearned_context = 0, 0.0

    def open_range(
        self, start: int, end: int, ready: int, computed: Callable[[int], None], deadline: float
    ) -> Range:
        shape = self._attention.shape([(start, end - start)], 0)
        seconds = self._profile.step.seconds(shape) if end > start else 0.0
        row = Row([0] * (end - start), start, [], 0)
        layer_seconds = seconds / len(self._profile.windows)
        self.ranges.append(Range(row, layer_seconds, ready, computed, deadline))
        return self.ranges[-1]

    def share_left(self, own: Range) -> float:
        return 1 - (own.layer + 1 - own.left) / len(self._profile.windows)

    def claim(self) -> RangeClaim:
        return claim_of(map(self._left_of, self.ranges), self._clock.now)

    def _left_of(self, own: Range) -> RangeLeft:
        seconds = self._timer.cost.of_row(own.row.start, len(own.row.tokens))
        return RangeLeft(own.deadline, self.share_left(own) * seconds, own.layer < own.ready)

    def _plan(self) -> None:
        scheduler, now = self.scheduler, self._clock.now
        while len(self._in_flight) < 2:
            due, begins = self._next_step() if self._in_flight else (now, now)
            if due > now:
                self._plan_at(due)
                return
            step = scheduler.plan(max(now, begins), claim := self.claim())
            if not (step or claim.is_ready):
                self._plan_at(claim.lapses)
                return
            planned = self._with_slice(step) if claim.is_ready else _InFlight(step, 0, None)
            self._in_flight.append(planned)
            if len(self._in_flight) == 1:
                self._begin(now)

    def _plan_at(self, due: float) -> None:
        if due not in (self._alarm, inf):
            self._alarm = due
            self._clock.at(due, self._ring, due, priority=self._priority)

    def _ring(self, due: float) -> None:
        if due == self._alarm and not self._decode_run:
            self._plan()

    def _next_step(self) -> tuple[float, float]:
        """When the step after the running one is to be planned, and when it should begin."""
        step, expected, _ = self._in_flight[0]
        expected += self._timer.expected_seconds(step.plan.rows) if step else 0.0
        has_all = len(step.requests if step else ()) == len(self.scheduler.active)
        return self._began + planning_delay(expected, self._on_gpu, has_all), self._began + expected

    def _with_slice(self, step: ScheduledStep[SimulatedRequest] | None) -> _InFlight:
        own = next(each for each in self.ranges if each.layer < each.ready)
        room = self.scheduler.spare_seconds(step.plan.rows if step else [])
        share = own.left
        if share * own.layer_seconds > room:
            least = FEWEST_SLICE_TOKENS / len(own.row.tokens)
            share = min(share, max(least, room / own.layer_seconds))
        own.left -= share
        if own.left:
            return _InFlight(step, share * own.layer_seconds, None)
        own.layer, own.left = own.layer + 1, 1.0
        return _InFlight(step, share * own.layer_seconds, (own, own.layer))

    def _begin(self, start: float) -> None:
        step, seconds, _ = self._in_flight[0]
        shape, cost = StepShape(0, 0, 0, 0), self._profile.step
        if step:
            rows = [(row.start, len(row.tokens)) for row in step.plan.rows]
            shape = self._attention.shape(rows, sum(step.sampled))
            fixed = cost.before_context(shape)
            seconds += fixed + cost.per_context * shape.context + self._jitter.take(fixed)
        self._began, seconds = start, self._machine.slowed(self, seconds, shape)
        self._clock.at(start + seconds, self._finish, shape, priority=self._priority)

    def _finish(self, shape: StepShape) -> None:
        now = self._clock.now
        if late := self._held_up:
            self._held_up = 0.0
            self._clock.at(now + late, self._finish, shape, priority=self._priority)
            return
        step, slice_seconds, completes = self._in_flight.popleft()
        if step:
            if not slice_seconds:
                self._learn(step, shape, now - self._began)
            self.scheduler.step_ended(step)
            self._emit(list(compress(step.requests, step.sampled)))
        if completes and completes[0] in self.ranges:
            own, layers = completes
            if layers == len(self._profile.windows):
                self.ranges.remove(own)
                self._timer.add([own.row], layers * own.layer_seconds)
            own.computed(layers)
        if self._in_flight:
            if self._start_decode_run():
                return
            self._begin(now)
        self._plan()

    def _learn(
        self, step: ScheduledStep[SimulatedRequest], shape: StepShape, seconds: float
    ) -> None:
        decodes = step.requests if shape.tokens == shape.sampled else []
        self._repeats = self._repeats + 1 if decodes and decodes == self._last_decodes else 0
        self._last_decodes = decodes
        if self._repeats > LEARNED_REPEATS:
            self._unlearned_rows += shape.tokens
            self._unlearned_context += shape.context
        else:
            self.settle_timer()
            self._timer.add(step.plan.rows, seconds)

    def _start_decode_run(self) -> bool:
        step = self._in_flight[0].step
        if not self._machine.decode_runs or self.ranges or self._repeats < LEARNED_REPEATS:
            return False
        if step is None or self._in_flight[0].slice_seconds or step.requests != self._last_decodes:
            return False
        if (steps := steps_without_a_choice(self.scheduler, step)) < 2:
            return False
        run = DecodeRun(step, steps, self._profile.step, self._jitter, self._clock.now)
        self._decode_run = run
        self._clock.at(run.times[-1], self._end_decode_run, run, priority=self._priority)
        return True

    def _end_decode_run(self, run: DecodeRun) -> None:
        if run is self._decode_run:
            self._decode_run, self._alarm = None, 0.0
            self._unlearned_context += run.end(self.scheduler, self._clock.now)
            self._unlearned_rows += run.done * len(self._last_decodes)
            self._repeats += run.done
            self._jitter.skip(run.done)
            self._begin(run.times[run.done])
            self._plan()
