"""`--disaggregate auto`: chooses a job's route by when its first token is forecast to come.

The hand-off is the normal route, because it leaves the decode node's streams their quiet pace. The
others are taken only as the load demands: a decode node computes the prompt itself, a prefill node
also writes the answer, or idle nodes share a long prompt.

While prompts keep queueing, the fleet is *strained*, and only an idle prefill node is preferred.
Otherwise long prompts would miss in the prefill nodes' queue while decode nodes stood idle.
"""

from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

from protocol.jobs import Targets
from protocol.wire import BEAT_SECONDS
from proxy.fleet.member import NOISE, Member
from proxy.routing.policy import Demand
from proxy.routing.ranges import Chain, split
from proxy.routing.route import Route

BUSY = 0.5
"""A node is busy while its prompts will take more than this share of the first-token target."""
SOON = 1 / 3
"""A node will soon be idle if all its work ends within this share of the first-token target."""
SAFE = 0.8
"""Forecasts err, so a route is safe only if it needs at most this share of the time left."""
REDOING = 8
"""The extra weight of computing a prefix that some node already holds. A wait within the target
costs nothing, whereas work that is done twice delays every later job."""


class Option(NamedTuple):
    """A route and its forecast, in seconds from now."""

    route: Route
    first_token: float
    """If the job goes before the late prompts."""
    backlog: float
    """How long the prompts will take that its node already has."""
    computing: float
    redoing: float
    """The part of `computing` that some other node has already done."""
    stream_wait: float

    @property
    def price(self) -> float:
        """Its own computing counts twice, since the next job waits for that too."""
        waiting = max(self.backlog + self.computing, self.stream_wait)
        return waiting + self.computing + REDOING * self.redoing


class AutoRoutes:
    """The routes of one job, which has `left` seconds until its first token is due."""

    def __init__(
        self, demand: Demand, targets: Targets, left: float, now: float, is_strained: bool
    ) -> None:
        self._is_strained = is_strained
        self._demand = demand
        self._left = left
        self._now = now
        self._busy = BUSY * targets.first_token
        self._soon = SOON * targets.first_token
        self._margin = targets.handoff_margin
        self._holder = next(iter(demand.held), None)
        """The node that has the most of the prompt cached."""
        self._stream_waits: dict[Member, float] = {}

    def usual(self, decode: Member, prefill: Member | None) -> Route | None:
        """The route over the policy's nodes, unless the load speaks against it."""
        if prefill is None or self._is_nearly_cached(decode, prefill):
            option = self._option(decode, None)
        else:
            option = self._option(decode, prefill)
        longest_queue = 0.0 if self._is_strained and option.route.prefill else self._busy
        is_easy = option.backlog <= longest_queue and not (option.stream_wait or option.redoing)
        return option.route if is_easy and option.route.is_safe else None

    def is_busy(self, node: Member) -> bool:
        return node.forecast.backlog(self._now)[1] > self._busy

    def best(
        self, decoders: list[Member], prefillers: list[Member], spare: list[Member], eager: bool
    ) -> Route:
        """The best route over these nodes. `spare` are prefill nodes that may write the answer.

        With `eager`, other jobs are waiting, so a late job takes any node that has room.
        """
        decode = decoders[0]
        if self._stream_wait(decode):
            decode = min(decoders, key=self._stream_wait)
        options = [self._option(decode, prefill) for prefill in prefillers]
        if prefillers and (holder := self._holder) and holder in decoders and holder is not decode:
            # It lends its prefix to a prefill node, or if it is crowded, hands the prompt off.
            options += [self._option(holder, prefill) for prefill in prefillers]
            if holder.info.follows_targets and self._stream_wait(holder):
                options.append(self._option(decode, holder))
        # A node that does not pace its steps would stall its streams for the whole prompt.
        able = (n for n in decoders if n.info.follows_targets or not (n.streams and prefillers))
        options += [self._option(node, None) for node in able]
        # Its first stream costs a prefill node much of its speed.
        is_crowded = self._stream_wait(decode) > 0
        options += [self._option(n, None) for n in spare if is_crowded or n.forecast.streams]
        if in_time := [option for option in options if option.first_token <= self._left]:
            return min([o for o in in_time if o.route.is_safe] or in_time, key=self._price).route
        # Waiting jobs are looked at with each report, and a node must not run dry in between.
        busy = max(self._busy, BEAT_SECONDS)
        with_room = [each for each in options if each.backlog <= busy and not each.stream_wait]
        option = min(with_room if eager and with_room else options, key=self._price)
        route = option.route
        route.late = True
        route.has_room = option in with_room or not route.decode.info.follows_targets
        return route

    def shared(self, route: Route, others: list[Member]) -> Route | None:
        """The prompt split among the idle nodes, if its route's node is one and that is quicker.

        For a job that would be late, nodes that will soon be idle count too.
        """
        soon = self._soon if route.late else 0.0

        def able(*nodes: Member) -> Chain:
            waits = ((n, n.forecast.idle_in(self._now, soon)) for n in nodes)
            return [(n, wait) for n, wait in waits if wait <= soon and n.info.computes_ranges]

        decode, first = route.decode, route.prefill or route.decode
        if not (decode.info.computes_ranges and (head := able(first))):
            return None
        helpers = able(*(node for node in others if node is not first and node is not decode))
        helpers.sort(key=itemgetter(1))
        nodes, last = (head + helpers, able(decode)) if route.prefill else (helpers, head)
        if len(nodes + last) < 2:
            return None
        # Unlike a prefill node, the first node of a split borrows nothing from the decode node.
        end = self._demand.tokens - 1
        start = self._demand.tokens - self._demand.missing(nodes[0][0])
        if start < self._cached(first, decode):
            return None
        ranges, seconds = split(nodes, last, start, end, SAFE * self._left)
        if not last:  # Between its streams' tokens, the decode node takes in a layer a step.
            seconds = max(seconds, 1.5 * decode.layers * decode.forecast.present_step)
        whole = self._option(decode, route.prefill)
        if len(ranges) < 2 or seconds >= whole.backlog + whole.computing:
            return None
        own = tuple((node, stop) for node, stop in ranges if node is not decode)
        is_late = route.late and max(seconds + self._margin, whole.stream_wait) > self._left
        return replace(route, prefill=own[0][0], ranges=own, late=is_late)

    def _is_nearly_cached(self, decode: Member, prefill: Member) -> bool:
        """Whether a hand-off would cost more than the few tokens that it saves the decode node."""
        demand, missing = self._demand, self._demand.missing(decode)
        moved = max(missing, demand.missing(prefill))  # The prefill node borrows what it lacks.
        handing_off = prefill.forecast.cost.step + decode.seconds_to_receive(moved)
        staying = decode.forecast.cost.of_row(demand.tokens - missing, missing)
        return 2 * missing <= demand.tokens and staying <= handing_off

    def _cached(self, node: Member, decode: Member) -> int:
        """A node that computes for another borrows what only that one has."""
        return self._demand.tokens - min(map(self._demand.missing, (node, decode)))

    def _stream_wait(self, node: Member) -> float:
        if not node.info.follows_targets:
            return 0.0
        if node not in (waits := self._stream_waits):
            demand, short = self._demand, self._demand.short_of_blocks(node)
            waits[node] = node.forecast.stream_wait(demand.streams, demand.group, short)
        return waits[node]

    def _option(self, decode: Member, prefill: Member | None) -> Option:
        forecast, start = (prefill or decode).forecast, self._cached(prefill or decode, decode)
        on_time, backlog = forecast.backlog(self._now)
        seconds = forecast.cost.of_row(start, self._demand.tokens - start)
        computing = seconds / forecast.prompt_speed()
        # A step is under way when the job arrives, and one more gives its first token.
        steps = forecast.cost.step + decode.forecast.present_step
        moving = decode.seconds_to_receive(self._demand.missing(decode)) if prefill else 0.0
        wait = self._stream_wait(decode)
        first_token = max(on_time + max(computing, moving), wait) + steps
        is_safe = first_token <= SAFE * self._left
        if prefill:  # However quick the decode node is, a prompt that misses the margin is late.
            first_token = max(first_token, on_time + computing + self._margin)
        route = Route(self._demand, decode, prefill, is_safe=is_safe and first_token <= self._left)
        held = self._cached(self._holder or decode, decode)
        redoing = computing * max(0, held - start) / (self._demand.tokens - start)
        return Option(route, first_token, backlog, computing, redoing, wait)

    def _price(self, option: Option) -> float:
        """Without strain, the hand-off wins unless another route is better by more than noise."""
        return option.price / (NOISE if option.route.prefill and not self._is_strained else 1.0)
