"""When a node would get to a new prompt, and when it would have room for a new stream.

A node reports its work twice a second. In between, the forecast adds what this proxy has sent it,
and takes off what the node should have got through.
"""

from collections import deque
from dataclasses import dataclass
from math import inf

from protocol.jobs import Targets, fair_share
from protocol.step_cost import StepCost
from protocol.wire import Schedule

_ON_ITS_WAY_SECONDS = 0.02
"""A prompt that was sent this shortly before a report is taken to be missing from it."""
_SLOWEST = 0.02
"""Prompts are never forecast to get less than this share of a node's time."""
_USUAL_BACKLOG = 2 / 3
"""The share of the first-token target that a busy node's prompts usually take."""


@dataclass(frozen=True, slots=True)
class Streams:
    """The streams that a job puts on a node, or the sum of such."""

    count: int = 0
    context: float = 0.0
    """Their tokens, halfway through their answers."""
    output: float = 0.0
    """The tokens that they are expected to write."""

    def plus(self, other: "Streams", sign: int = 1) -> "Streams":
        return Streams(
            self.count + sign * other.count,
            self.context + sign * other.context,
            self.output + sign * other.output,
        )

    def at_most(self, count: int) -> "Streams":
        if self.count <= count:
            return self
        return Streams(count, self.context * count / self.count, self.output * count / self.count)


NO_STREAMS = Streams()


class Forecast:
    """Only a fair share of each request's streams counts, since the node pauses the others."""

    def __init__(self, targets: Targets, max_num_seqs: int) -> None:
        self.cost = StepCost(step=0.0, stream=0.0, token=0.0)
        self._targets = targets
        self._max_num_seqs = max_num_seqs
        self._share = fair_share(max_num_seqs)
        self._by_request: dict[str, Streams] = {}
        self._own = self._others = NO_STREAMS
        self._present_context = 0.0
        """The length of its average stream, as it last reported."""
        self.not_started = 0
        """This proxy's streams whose prompts are not done."""
        self._prompt_speed: float | None = None
        """Every routing decision asks for it, so it is kept until the costs or streams change."""
        self._on_time = self._late = self._as_of = 0.0
        self._on_its_way: deque[tuple[float, float, bool]] = deque(maxlen=64)

    def report(self, schedule: Schedule, cost: StepCost, now: float) -> None:
        self.cost, self._prompt_speed = cost, None
        other_streams = max(0, schedule.streams - self._own.count)
        context = self._present_context = schedule.context / max(1, schedule.streams)
        self._others = Streams(other_streams, other_streams * context)
        self._on_time, self._late, self._as_of = schedule.on_time, schedule.late, now
        for sent, seconds, late in self._on_its_way:
            if now - sent < _ON_ITS_WAY_SECONDS:
                self._add(seconds, late)
        self._on_its_way.clear()

    def add_prompt(self, start: int, end: int, late: bool, now: float) -> None:
        self._pass_time(now)
        seconds = self.cost.of_row(start, end - start)
        self._on_its_way.append((now, seconds, late))
        self._add(seconds, late)

    def clear_prompts(self) -> None:
        self._on_time = self._late = 0.0
        self._on_its_way.clear()

    def add_streams(self, request: str, streams: Streams, sign: int = 1) -> None:
        before = self._by_request.pop(request, NO_STREAMS)
        if (after := before.plus(streams, sign)).count:
            self._by_request[request] = after
        self._own = self._own.plus(after.at_most(self._share)).plus(before.at_most(self._share), -1)
        self._prompt_speed = None

    def add_not_started(self, streams: int) -> None:
        self.not_started += streams
        self._prompt_speed = None

    @property
    def streams(self) -> int:
        return self._own.count + self._others.count

    @property
    def present_step(self) -> float:
        """The time of a step of the streams that have begun, with no prompt in it."""
        each = self.cost.of_stream(self._present_context)
        return self.cost.step + (self.streams - self._to_begin) * each

    def step_with(self, added: Streams) -> float:
        """The same once all have begun, and these too."""
        return self.cost.step + (self.streams + added.count) * self._each(added)

    @property
    def longest_step(self) -> float:
        return self.cost.longest_beside_streams(self._targets.gap)

    def prompt_speed(self) -> float:
        """The share of its time that prompts get."""
        if self._prompt_speed is None:
            self._prompt_speed = self._share_of_prompts()
        return self._prompt_speed

    def backlog(self, now: float) -> tuple[float, float]:
        """How long the prompts that are on time will take, and how long all will."""
        self._pass_time(now)
        speed = self.prompt_speed()
        return self._on_time / speed, (self._on_time + self._late) / speed

    def idle_in(self, now: float, within: float) -> float:
        """When its work should have ended. A time past `within` may be given as infinite."""
        if self._others.count:  # Other proxies' answers may have any length.
            return inf
        if (own := self._own).count and own.output / own.count * self.cost.step > within:
            return inf  # Even an answer of the mean length lasts too long.
        steps = max((each.output / each.count for each in self._by_request.values()), default=0.0)
        return self.backlog(now)[1] + steps * self.step_with(NO_STREAMS)

    def stream_wait(self, added: Streams, request: str | None, short_of_blocks: float) -> float:
        """How long it takes until enough streams have ended to make room for these.

        The streams of their own `request` count in full. `short_of_blocks` is the share of the
        cache that has to come free.
        """
        if not (self.streams and added.count):
            return 0.0
        siblings = self._by_request.get(request or "", NO_STREAMS)
        own = self._own.plus(siblings).plus(siblings.at_most(self._share), -1)
        own = own.plus(added.at_most(self._share))
        total = own.plus(self._others)
        fitting = self.cost.streams_within(self._targets.gap, total.context / total.count)
        fitting = max(1, int(min(fitting, self._max_num_seqs)))
        turnovers = max(0.0, total.count / fitting - 1, short_of_blocks)
        return turnovers * own.output / own.count * self.longest_step

    @property
    def _to_begin(self) -> int:
        return min(self.not_started, self._own.count)

    def _share_of_prompts(self) -> float:
        cost = self.cost
        alone = 1 - cost.step / cost.longest_without_streams(self._targets.first_token)
        if not self.streams:
            return alone
        longest = self.longest_step
        streams = self._streams_beside_prompts(longest)
        step = cost.step + max(1, streams) * self._each(NO_STREAMS)
        beside = 1 - step / longest
        return max(_SLOWEST, alone + min(1, streams) * (beside - alone))

    def _streams_beside_prompts(self, step: float) -> float:
        """How many run at once, on average, while the present prompts are computed."""
        # Some of the streams that are yet to start will only replace those that end.
        most = self.streams - self._to_begin / 2
        # A short answer is there for only a part of that time.
        steps = _USUAL_BACKLOG * self._targets.first_token / step
        running = self.streams - self._to_begin
        return min(most, max(running, self._others.count + self._own.output / steps))

    def _each(self, added: Streams) -> float:
        """What the average stream adds to a step."""
        context = self._own.context + self._others.context + added.context
        return self.cost.of_stream(context / max(1, self.streams + added.count))

    def _add(self, seconds: float, late: bool) -> None:
        if late:
            self._late += seconds
        else:
            self._on_time += seconds

    def _pass_time(self, now: float) -> None:
        if self._on_time or self._late:
            done = (now - self._as_of) * self.prompt_speed()
            self._late = max(0.0, self._late - max(0.0, done - self._on_time))
            self._on_time = max(0.0, self._on_time - done)
        self._as_of = now
