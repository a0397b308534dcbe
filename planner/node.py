"""A simulated node: the real scheduler and cache manager, with a profile in place of a model."""

from contextlib import ExitStack
from typing import Protocol

from msgspec.structs import replace

from engine.request import State
from engine.schedule import queued_tokens, schedule_of
from engine.scheduler import Limits, Scheduler
from engine.step_timer import StepTimer
from kv_cache.holdings import Feed, Holdings
from kv_cache.layout import KVLayout, group_layers
from kv_cache.manager import CacheManager
from node.role import CurrentRole
from planner.handoffs import Handoffs
from planner.loop import Machine, SimulatedLoop
from planner.profile import Profile, StepShape
from planner.requests import Answer, SimulatedRequest
from planner.unshared import CountingCache, KeysNeeded
from protocol import wire
from protocol.jobs import Account, Job, Served, Token
from protocol.step_cost import StepCost

REPORT_PAUSE_SECONDS = 0.02
"""Between two reports of what the cache holds, as on a real node."""


class Surroundings(Protocol):
    machine: Machine
    handoffs: dict[str, Handoffs]
    answers: dict[str, Answer]
    """By request id."""
    one_machine: bool
    unshared: bool
    frames_every_token: bool

    def hear(self, node: "SimulatedNode", frame: wire.Frame) -> None: ...


def layout_of(profile: Profile) -> KVLayout:
    """The sizes are made up, since the simulation counts blocks and never bytes."""
    groups, size = group_layers(profile.windows), profile.block_size
    return KVLayout(
        block_size=size, kv_heads=1, planes=1, width=1, groups=groups, config="", weights=""
    )


def _first_guess(profile: Profile, chunk: int) -> StepCost:
    """What a real node learns from its first steps."""
    cost, windows = profile.step, profile.windows
    step = cost.seconds(StepShape(1, 1, 0, 0))
    token = max(cost.seconds(StepShape(chunk, 1, 0, 0)) - step, step / 4) / chunk
    return StepCost(
        step=step,
        stream=token + cost.per_sampled,
        token=token,
        context=cost.per_context,
        pair=cost.per_pair,
        jitter=step / 20,
        windows=tuple((w, windows.count(w) / len(windows)) for w in set(windows) if w),
    )


class SimulatedNode:
    """It serves the proxy as the link to a node. It has run for a while, so its role may change."""

    def __init__(self, fleet: Surroundings, name: str, role: wire.Role, chunk: int) -> None:
        machine, profile = fleet.machine, fleet.machine.profile
        self.name = name
        self.role = CurrentRole(role, -wire.ROLE_DWELL_SECONDS)
        self.preemptions = 0
        self._fleet = fleet
        self._clock, self._profile = machine.clock, profile
        layout = layout_of(profile)
        self._holdings = Holdings(layout)
        self.cache = (
            CountingCache(layout, profile.kv_blocks, profile.max_model_len)
            if fleet.unshared
            else CacheManager(layout, profile.kv_blocks, profile.max_model_len, self._holdings)
        )
        self._timer = timer = StepTimer(_first_guess(profile, chunk))
        handoffs = Handoffs(machine, name, fleet.handoffs, lambda: self.loop, fleet.one_machine)
        limits = Limits(profile.max_num_seqs, chunk)
        self._scheduler = Scheduler[SimulatedRequest](
            self.cache, limits, handoffs, lambda: timer.cost, handoffs.push, self._preempted
        )
        self.loop: SimulatedLoop = SimulatedLoop(
            machine, len(fleet.handoffs), self._scheduler, timer, self._emit
        )
        self._handoffs = fleet.handoffs[name] = handoffs
        self._streams: dict[str, SimulatedRequest] = {}
        self._at_rest: tuple[int, wire.NodeStatus] | None = None
        """An idle node's status, which holds until its loop has had more changes than these."""
        self._feeds = ExitStack()
        self._report_is_due = False
        self._reported_at = 0.0

    def send(self, message: wire.ToNode) -> None:
        match message:
            case wire.Submit(job=job, handoff=wire.FromPeer() | wire.FromRanges() | None as source):
                self.loop.soon(self._start, job, source)
            case wire.Abort(job=job_id):
                self.loop.soon(self._end, job_id)
            case wire.Switch():
                self.role.switch(message, self._clock.now)
                self._clock.soon(self.beat)
            case wire.WatchHoldings(most=most):
                feed = self._holdings.feed(most, self._report_soon)
                self._feed: Feed = self._feeds.enter_context(feed)
            case _:
                raise AssertionError(f"{type(message).__name__} is not simulated")

    def close(self) -> None:
        raise AssertionError("no simulated node fails")

    def beat(self) -> None:
        self._fleet.hear(self, wire.Frame(status=self.status()))

    def status(self) -> wire.NodeStatus:
        loop, role = self.loop, self.role
        if self._at_rest and self._at_rest[0] == loop.changes:
            status = self._at_rest[1]
        else:
            status = self._work()
            is_idle = not (loop.busy or status.running or status.waiting)
            self._at_rest = (loop.changes, status) if is_idle else None
        seconds = self._clock.now - role.since
        return replace(status, role=role.name, role_seconds=seconds, role_reason=role.reason)

    def _work(self) -> wire.NodeStatus:
        scheduler, loop, now = self._scheduler, self.loop, self._clock.now
        loop.catch_up()
        loop.settle_timer()
        own = [each for each in (*scheduler.active, *scheduler.waiting) if not each.awaits_peer]
        schedule = schedule_of(scheduler, self._timer, own, now, loop.claim())
        queued = queued_tokens(own)
        queued += sum(round(loop.share_left(part) * len(part.row.tokens)) for part in loop.ranges)
        transfer_seconds = self._profile.transfer_seconds_per_token
        return wire.NodeStatus(
            role=self.role.name,
            running=len(scheduler.active),
            waiting=len(scheduler.waiting),
            queued_tokens=queued,
            kv_blocks_in_use=self.cache.pool.in_use,
            kv_blocks_free=self.cache.pool.free,
            prefill_rate=schedule.prefill_rate,
            step_seconds=schedule.step_seconds,
            schedule=schedule,
            transfer_rate=1 / transfer_seconds if transfer_seconds else None,
        )

    def _start(self, job: Job, handoff: wire.FromPeer | wire.FromRanges | None) -> None:
        answer, output = self._fleet.answers[job.request_id], job.choices[0].output
        for catch_up in answer.writers:
            catch_up()
        answer.writers.append(self.loop.catch_up)
        stream = self._streams[job.id] = SimulatedRequest(
            job.id,
            self.cache.open(job.prompt + output, None),
            ahead_until=len(job.prompt) + job.sampling.max_tokens,
            targets=job.targets,
            precedence=job.precedence,
            arrived=self._clock.now,
            answer=answer,
            handoff=handoff,
            written=len(output),
            framed_until=len(output) + 2,
        )
        self._handoffs.take_in(stream)

    def _end(self, job_id: str) -> None:
        if stream := self._streams.pop(job_id, None):
            stream.answer.writers.remove(self.loop.catch_up)
            self._scheduler.end(stream)

    def _emit(self, streams: list[SimulatedRequest]) -> None:
        """The tokens of a step. Those that the proxy would not act on get no frame."""
        now, append, frame = self._clock.now, self._scheduler.append, wire.Frame()
        always = self._fleet.frames_every_token
        for stream in streams:
            if stream.state is State.ENDED:
                continue
            answer, written = stream.answer, stream.written
            append(stream, answer.token)
            is_last = len(stream.sequence.tokens) == stream.ahead_until
            if is_last or written < stream.framed_until or len(answer.writers) > 1 or always:
                answer.tell_proxy()
                if written == stream.framed_until - 2:
                    stream.handoff = None
                    frame.served.append((stream.id, Served(account=Account(decode_node=self.name))))
                token = Token(0, answer.token, "length" if is_last else None)
                frame.tokens.append((stream.id, token))
                if is_last:
                    self._end(stream.id)
            stream.written = written + 1
            if len(times := answer.sample.times) == written:
                times.append(now)
        if frame.tokens:
            self._fleet.hear(self, frame)

    def _preempted(self, request: SimulatedRequest) -> None:
        if self._fleet.unshared:
            raise KeysNeeded
        self.preemptions += 1

    def _report_soon(self) -> None:
        if not self._report_is_due:
            self._report_is_due = True
            at = max(self._clock.now, self._reported_at + REPORT_PAUSE_SECONDS)
            self._clock.at(at, self._report)

    def _report(self) -> None:
        self._report_is_due, self._reported_at = False, self._clock.now
        self._fleet.hear(self, wire.Frame(holdings=self._feed.take()))
