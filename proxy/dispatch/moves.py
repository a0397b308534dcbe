"""Moves a running stream off a crowded node, without a pause.

The stream goes on where it is, while the new node fetches its KV and writes the same tokens a few
steps behind. The new node has the shorter steps, so it catches up, and takes over with the first
token that it has before the old one. If it falls short or fails, the stream never knew of it.
"""

import logging
from dataclasses import dataclass
from itertools import count

from msgspec.structs import replace

from protocol.jobs import Targets, Token
from protocol.wire import Frame, FromPeer, Submit
from proxy.dispatch.attempts import Attempts
from proxy.dispatch.router import Router, may_answer
from proxy.dispatch.tracked_job import Attempt
from proxy.fleet.member import Member
from proxy.metrics import Metrics
from proxy.settings import ProxySettings
from telemetry.tracing import Stage

logger = logging.getLogger(__name__)

CATCH_UP_TOKENS = 32
"""The new node has this many tokens to catch up. A stream with fewer to go is not moved."""
QUICKER = 0.75
"""The new node's steps must take at most this share of the old node's."""
_NEAR = 0.9
"""Streams that take more than this share of the gap target will miss it now and then."""
PAUSE_SECONDS = 5.0
"""After a try that has failed, the old node is left alone for this long."""


@dataclass(eq=False)
class _Race:
    old: Attempt
    new: Attempt
    ends_at: float
    position: int
    """Where in the answer the new node's next token belongs."""


class Moves:
    """A node takes part in one race at a time."""

    def __init__(
        self, settings: ProxySettings, router: Router, attempts: Attempts, metrics: Metrics
    ) -> None:
        self._transfer = settings.transfer
        self._router = router
        self._attempts = attempts
        self._metrics = metrics
        self._races: dict[Member, _Race] = {}
        """By the new node."""
        self._paused_until: dict[Member, float] = {}
        self._numbers = count(1)

    def tick(self, now: float) -> None:
        for race in list(self._races.values()):
            if race.old.racer is None or now > race.ends_at or race.new.decode.state != "ready":
                self._give_up(race, now)
        self._paused_until = {node: at for node, at in self._paused_until.items() if at > now}
        if (targets := self._router.targets) is None or self._transfer == "store":
            return
        racing = {each.decode for race in self._races.values() for each in (race.old, race.new)}
        nodes = [n for n in self._router.fleet.ready if n.info.follows_targets and n not in racing]
        crowded = {node for node in nodes if _is_crowded(node, targets, now)}
        if not (to_relieve := crowded - self._paused_until.keys()):
            return
        free = sorted(
            (node for node in nodes if node not in crowded),
            key=lambda node: (node.status.role == "prefill", node.forecast.present_step),
        )
        for old in self._most_worth_moving(to_relieve):
            if new := next((node for node in free if _is_better(node, old, targets, now)), None):
                free.remove(new)
                self._start(old, new, targets, now)

    def receive(self, member: Member, frame: Frame, now: float) -> None:
        """Follow the race that a node runs. Once it has won, its new tokens are the stream's."""
        if (race := self._races.get(member)) is None:
            return
        name, tracked = race.new.job.id, race.old.tracked
        if race.old.racer is None or any(job == name for job, _ in frame.failed):
            self._give_up(race, now)
            return
        known = tracked.outputs[race.new.job.choices[0].index]
        kept: list[tuple[str, Token]] = []
        for job, token in frame.tokens:
            if job != name or race.position == len(known):
                kept.append((job, token))
            elif token.id == known[race.position]:
                race.position += 1
            else:  # Nodes that are not batch-invariant can differ.
                self._give_up(race, now)
                return
        frame.tokens = kept
        frame.served = [(job, served) for job, served in frame.served if job != name]
        if any(job == name for job, _ in kept):
            self._take_over(race, now)

    def _most_worth_moving(self, nodes: set[Member]) -> list[Attempt]:
        """For each node, the stream that is expected to go on for longest."""
        best: dict[Member, tuple[float, Attempt]] = {}
        for attempt in self._attempts.by_job.values():
            tracked, node = attempt.tracked, attempt.decode
            if node in nodes and attempt.tokens > 1 and len(attempt.job.choices) == 1:
                left = self._router.output_left(tracked)
                if left > best.get(node, (CATCH_UP_TOKENS,))[0]:
                    best[node] = (left, attempt)
        return [attempt for _, attempt in best.values()]

    def _start(self, old: Attempt, node: Member, targets: Targets, now: float) -> None:
        tracked, source = old.tracked, old.decode
        job = tracked.remainder(f"{tracked.job.id}.move{next(self._numbers)}")
        stage = Stage("attempt", job.request_id, job.trace)
        stage.note(number=tracked.log.attempts + 1, decode_node=node.id, prefill_node=None)
        targets = replace(targets, resumed=True, catch_up=CATCH_UP_TOKENS)
        job = replace(job, trace=stage.trace or job.trace, targets=targets)
        old.racer = Attempt(tracked, job, node, None, 0, tracked.context, old.streams, stage)
        self._attempts.add_load(old.racer)
        ends_at = now + targets.first_token + CATCH_UP_TOKENS * source.forecast.longest_step
        self._races[node] = _Race(old, old.racer, ends_at, len(job.choices[0].output))
        # The last token has no KV yet, and only whole blocks are cached.
        holds = (tracked.context - 1) // source.block_size * source.block_size
        assert self._transfer != "store"
        peer = FromPeer(source.id, source.info.url, self._transfer, holds=holds)
        node.link.send(Submit(job, peer))

    def _take_over(self, race: _Race, now: float) -> None:
        old, new, tracked = race.old, race.new, race.old.tracked
        del self._races[new.decode]
        old.racer = None
        self._attempts.close(old, abort=True)
        self._attempts.prompt_done(new)
        tracked.attempt = self._attempts.by_job[new.job.id] = new
        tracked.note_moved(new.decode, now)
        self._metrics.moves["moved"].inc()
        extra = {"request_id": new.job.request_id}
        logger.info("Moved off the crowded %s to %s", old.decode.id, new.decode.id, extra=extra)

    def _give_up(self, race: _Race, now: float) -> None:
        del self._races[race.new.decode]
        self._attempts.drop_racer(race.old)
        race.new.stage.end("stayed")
        self._paused_until[race.old.decode] = now + PAUSE_SECONDS
        self._metrics.moves["stayed"].inc()


def _is_crowded(node: Member, targets: Targets, now: float) -> bool:
    """Its streams miss their gaps or are about to be preempted, or keep it from its prompts."""
    if not (forecast := node.forecast).streams:
        return False
    if node.status.role == "prefill" and forecast.backlog(now)[1] > targets.first_token / 2:
        return True
    is_slow = forecast.present_step > _NEAR * targets.gap
    is_full = forecast.streams > 1 and node.free_tokens < forecast.streams * CATCH_UP_TOKENS
    return is_slow or is_full


def _is_better(node: Member, old: Attempt, targets: Targets, now: float) -> bool:
    """Whether a node has room for the stream, and can catch up with it."""
    tracked, there, here = old.tracked, node.forecast, old.decode.forecast
    length = len(tracked.job.prompt) + tracked.job.sampling.max_tokens
    if node.info.kernels != old.decode.info.kernels or length > node.max_model_len:
        return False
    if node.state_tokens:
        # A recurrent state moves as a snapshot, and the first may be yet to come.
        stride, begun = node.info.snapshot_stride, len(old.job.choices[0].output)
        if (tracked.context - 1) // stride * stride <= len(old.job.prompt) + begun:
            return False
        if old.decode.free_tokens < node.state_tokens:  # It has had no room for one.
            return False
    if node.status.role == "prefill":
        # Its prompts would stand still while the stream catches up.
        is_idle = old.decode.status.role == "decode" and not there.backlog(now)[1]
        if not (is_idle and may_answer(node, tracked)):
            return False
    step_here, step_there = here.present_step, there.step_with(old.streams)
    # Where no node can keep the gaps, a node is crowded only past what it admits by itself.
    if step_there > _NEAR * targets.gap and step_here <= here.longest_step:
        return False
    if here.backlog(now)[1]:
        step_here = max(step_here, here.longest_step)
    growth = (there.streams + 1) * CATCH_UP_TOKENS + node.state_tokens
    has_blocks = node.free_tokens > tracked.context + 2 * growth
    has_room = has_blocks and not there.stream_wait(old.streams, tracked.job.group, 0.0)
    return has_room and step_there <= QUICKER * step_here
