"""A node as the proxy sees it: its state, its load and its speed."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, Protocol

from protocol.jobs import Job, Targets, fair_share
from protocol.step_cost import StepCost
from protocol.wire import NodeInfo, NodeStatus, Schedule, ToNode
from proxy.fleet.forecast import Forecast

State = Literal["starting", "ready", "draining", "down"]

NOISE = 1.5
"""A node's speed is taken to be the fleet's while it is within this factor of it. Otherwise the
jitter between equal machines would outweigh real differences in load and cached prefixes."""
FADE = 0.05
"""With each report from an idle node, its measured slowness fades by this share. Otherwise a node
that was once slow would get no work, and so could never show that it is quick again."""


class NodeConnection(Protocol):
    """A `Link`, or a stand-in. Neither method blocks, raises, or calls the dispatcher."""

    def send(self, message: ToNode) -> None: ...

    def close(self) -> None: ...


class NoConnection:
    def send(self, message: ToNode) -> None: ...

    def close(self) -> None: ...


@dataclass(slots=True)
class Speed:
    """Smoothed measurements, in seconds. None until there is one."""

    token: float | None = None
    """The time to compute one prompt token."""
    step: float | None = None
    """The fixed time of a step, to which each of its tokens adds."""
    transfer: float | None = None
    """The time to receive one token's KV."""

    def learn(self, status: NodeStatus, weight: float) -> None:
        def blend(old: float | None, new: float) -> float:
            return new if old is None else old + weight * (new - old)

        if status.prefill_rate:
            self.token = blend(self.token, 1 / status.prefill_rate)
        if status.transfer_rate:
            self.transfer = blend(self.transfer, 1 / status.transfer_rate)
        if status.schedule:
            self.step = blend(self.step, status.schedule.cost.step)
        # An idle node repeats the time of a batch whose size is no longer known.
        elif status.step_seconds and (status.running or self.step is None):
            bare = status.step_seconds - status.running * (self.token or 0.0)
            self.step = blend(self.step, max(bare, status.step_seconds / (status.running + 1)))


def _speeds(status: NodeStatus) -> tuple[float | None, ...]:
    return status.prefill_rate, status.step_seconds, status.transfer_rate


def _estimate(own: float | None, fading: float, usual: float | None, guess: float) -> float:
    if own is None or usual is None:
        return own or usual or guess
    return usual if usual / NOISE < own * fading < usual * NOISE else own * fading


class Capacity:
    """A proxy may give a node two batches: one runs while the other's prompts are computed.

    Only a fair share of one request's sequences counts, because the node runs the others only
    while no other request needs their slots. So one request cannot keep others in the queue.
    Each proxy counts by itself, or the first to fill a node would starve the other proxies.
    """

    def __init__(self, max_num_seqs: int) -> None:
        self._total = 2 * max_num_seqs
        self._share = fair_share(max_num_seqs)
        self._by_request: Counter[str] = Counter()
        self._taken = 0

    @property
    def has_room(self) -> bool:
        return self._taken < self._total

    @property
    def has_free_slot(self) -> bool:
        """In the batch that runs."""
        return 2 * self._taken < self._total

    def has_room_for(self, job: Job) -> bool:
        return self.has_room and not (job.group and self._by_request[job.group] >= self._total)

    def add(self, job: Job, sequences: int) -> None:
        """Count sequences of `job` in or, with a negative number, out."""
        request = job.group or job.id
        before = self._by_request.pop(request, 0)
        if after := before + sequences:
            self._by_request[request] = after
        self._taken += min(after, self._share) - min(before, self._share)


class Member:
    """A node, for as long as one link lasts. A node that joins again is a new member.

    Its load is what this proxy has sent it, which is always current, plus the rest of what the
    node last reported, which came from other proxies.
    """

    def __init__(
        self,
        info: NodeInfo,
        status: NodeStatus,
        link: NodeConnection,
        usual: Speed,
        targets: Targets,
        now: float,
    ) -> None:
        self.id = info.id
        self.info = info
        self.link = link
        self.linked = True
        self.replaced: list[str] = []
        """The last few incarnations that had this id before it."""
        self.silence = 0.0
        self.told_to_drain = False
        self.state: State = "starting"
        self.block_size: int = info.layout.get("block_size", 16)
        self._tokens_per_block = self.block_size / len(info.layout.get("groups") or [0])
        self.layers = sum(len(group["layers"]) for group in info.layout.get("groups", ()))
        self.kv_tokens: int = max(1, int(info.kv_blocks * self._tokens_per_block))
        self.state_tokens = info.state_tokens
        self.max_model_len = info.max_model_len
        self.capacity = Capacity(info.max_num_seqs)
        self.turn = 0
        """The number of the routing decision that last chose it."""
        self.own_streams = 0
        self.own_queued = 0
        self.arriving = 0
        """Tokens of jobs that were sent to it and may not hold their blocks yet."""
        self.forecast = Forecast(targets, info.max_num_seqs)
        self.status = NodeStatus(role=status.role)
        self._measured = Speed()
        self._usual = usual
        self._fading = 1.0
        """Scales its measured times while they are too old to trust."""
        self.report(status, now)

    def report(self, status: NodeStatus, now: float) -> None:
        before, self.status = self.status, status
        schedule, own, usual = status.schedule, self._measured, self._usual
        self._other_streams = max(0, status.running + status.waiting - self.own_streams)
        self._other_queued = max(0, status.queued_tokens - self.own_queued)
        if status.running or _speeds(status) != _speeds(before):
            self._fading = 1.0
            own.learn(status, weight=1.0 if schedule else 0.3)  # A schedule is already smoothed.
            usual.learn(status, weight=0.05)
        elif own.token and usual.token:
            self._fading = min(1.0, max(self._fading * (1 - FADE), usual.token / own.token))
        # The guesses only have to be alike for all nodes, until the first request is measured.
        self.token_seconds = _estimate(own.token, self._fading, usual.token, guess=1e-3)
        self.bare_step_seconds = _estimate(own.step, self._fading, usual.step, guess=2e-2)
        self.transfer_seconds = _estimate(own.transfer, 1.0, usual.transfer, guess=1e-5)
        if schedule is None:
            token = self.token_seconds
            cost = StepCost(step=self.bare_step_seconds, stream=token, token=token)
            # What a prefill node reports as running is mostly other nodes' prompts.
            streams = self._other_streams + self.own_streams if status.role == "decode" else 0
            queued = self.own_queued + self._other_queued
            schedule = Schedule(cost=cost, streams=streams, on_time=queued * token)
        else:
            cost = schedule.cost.scaled(self._fading)
        self.forecast.report(schedule, cost, now)
        self.add_load()

    def hang_up(self) -> None:
        """A node that has left is still listed, but its connection's buffers are freed."""
        self.link.close()
        self.link = NoConnection()

    def seconds_to_receive(self, tokens: int) -> float:
        return (tokens + self.state_tokens) * self.transfer_seconds

    def add_load(self, streams: int = 0, queued: int = 0, arriving: int = 0) -> None:
        """Change this proxy's share of the load, and update the figures that routing reads."""
        self.own_streams += streams
        self.own_queued += queued
        self.arriving += arriving
        self.streams = self.own_streams + self._other_streams
        self.queued = self.own_queued + self._other_queued
        self.free_tokens: float = (
            self.status.kv_blocks_free * self._tokens_per_block - self.arriving
        )
        self.backlog_seconds = self.queued * self.token_seconds
        self.step_seconds = self.bare_step_seconds + self.streams * self.token_seconds
        self.busy_seconds = self.backlog_seconds + self.step_seconds
