"""Decides which nodes may take a job, and which of them do."""

from proxy.dispatch.tracked_job import TrackedJob
from proxy.fleet.member import Member
from proxy.fleet.registry import Fleet
from proxy.routing import POLICIES
from proxy.routing.auto import AutoRoutes
from proxy.routing.expected_time import shortlist
from proxy.routing.policy import Demand
from proxy.routing.prefixes import Prefixes, extended
from proxy.routing.route import Route
from proxy.routing.strain import Strain
from proxy.settings import ProxySettings


class Router:
    def __init__(self, settings: ProxySettings, fleet: Fleet) -> None:
        self.fleet = fleet
        self._policy = POLICIES[settings.routing_policy]()
        self.targets = settings.targets if settings.disaggregate == "auto" else None
        self._first_token = settings.targets.first_token
        self._has_peer_links = settings.transfer != "store"
        self._decisions = 0
        self._usual_output = 128.0
        self._strain = Strain(self._first_token)
        self.prefixes = Prefixes(settings.prefix_entries)

    @property
    def token_seconds(self) -> float:
        """How long a node takes for a prompt token, or 0 if there is no node."""
        computing = self.fleet.prefillers or self.fleet.ready
        return computing[0].token_seconds if computing else 0.0

    @property
    def prompt_rate(self) -> float:
        """The prompt tokens that the fleet computes in a second."""
        computing = self.fleet.prefillers or self.fleet.ready
        return len(computing) / computing[0].token_seconds if computing else 0.0

    def stream_capacity(self, context: float) -> float:
        """How many streams of this length the fleet can run at once."""
        total = 0.0
        for node in self.fleet.decoders or self.fleet.ready:
            most = min(node.info.max_num_seqs, node.kv_tokens / (context + node.state_tokens))
            if self.targets and node.info.follows_targets:
                most = min(most, node.forecast.cost.streams_within(self.targets.gap, context))
            total += most
        return total

    def candidates(self, tracked: TrackedJob) -> list[Member]:
        """The nodes that can write the answer. Prefill nodes do it when no decode node can."""
        nodes = self._long_enough(tracked, self.fleet.decoders)
        nodes = nodes or self._long_enough(tracked, self.fleet.prefillers)
        if tracked.failed_on in nodes:  # Any other node is better than the one that just failed.
            others = nodes if len(nodes) > 1 else self._long_enough(tracked, self.fleet.ready)
            nodes = [node for node in others if node is not tracked.failed_on] or nodes
        return nodes

    def free_candidates(self, tracked: TrackedJob) -> list[Member]:
        return [n for n in self.candidates(tracked) if n.capacity.has_room_for(tracked.job)]

    def without_queue(self, tracked: TrackedJob, nodes: list[Member]) -> list[Member]:
        """Those that would begin the job soon. With targets, `route` sees to that instead."""
        if self.targets and all(node.info.follows_targets for node in nodes):
            return nodes
        backlogs = (n.own_queued * n.token_seconds for n in self.fleet.prefillers or nodes)
        if min(backlogs, default=0.0) > self._first_token:
            return []
        demand = self.demand(tracked)
        return [
            node
            for node in nodes
            if node.capacity.has_free_slot
            and not (node.own_streams and demand.short_of_blocks(node) > 0)
        ]

    def has_room_for_others(self, tracked: TrackedJob) -> bool:
        return any(node.capacity.has_room for node in self.candidates(tracked))

    def route(
        self, tracked: TrackedJob, nodes: list[Member], now: float, eager: bool = True
    ) -> Route:
        """The route to one of `nodes`, or to a prefill node that relieves them.

        It notes any strain that the job meets, and changes nothing else.
        """
        demand, prefillers = self.demand(tracked), []
        if self._can_hand_off(tracked) and nodes[0].status.role == "decode":
            prefillers = self._long_enough(tracked, self.fleet.prefillers)
        prefill = self._policy.prefill(demand, prefillers) if prefillers else None
        decode = self._policy.decode(demand, nodes, prefill)
        if prefill is decode:
            prefill = None
        # A favoured job goes first on its nodes, but a full prefill node cannot make room.
        is_blocked = tracked.job.favoured and prefill and prefill.status.waiting
        direct = Route(demand, decode, None if is_blocked else prefill)
        if self.targets is None:
            return direct

        # A job that has lost its node has a whole target again.
        waited = 0.0 if tracked.log.attempts else now - tracked.arrived
        left = self.targets.first_token - waited
        routes = AutoRoutes(demand, self.targets, left, now, self._strain.holds(now))
        if route := routes.usual(decode, prefill):
            return route
        if prefill and routes.is_busy(prefill):
            self._strain.note_busy(tracked.job.group or tracked.job.id, now)
        decoders = [decode, *(node for node in shortlist(demand, nodes) if node is not decode)]
        prefillers = [node for node in shortlist(demand, prefillers) if node not in nodes]
        spare = [node for node in prefillers if may_answer(node, tracked)]
        route = routes.best(decoders, prefillers, spare, eager)
        if not route.is_safe and self._has_peer_links and self._can_hand_off(tracked):
            others = self._long_enough(tracked, self.fleet.prefillers + self.fleet.decoders)
            if shared := routes.shared(route, [n for n in others if n is not tracked.failed_on]):
                return shared
        # The forecasts count the work that a favoured job will pass.
        return direct if tracked.job.favoured and not route.is_safe else route

    def take(self, tracked: TrackedJob, route: Route, now: float) -> int:
        """Note that a job goes this way. Returns the tokens that its first node has to compute."""
        decode, first = route.decode, route.prefill or route.decode
        to_compute = route.demand.missing(first)
        for node, start, end in route.rows():
            node.forecast.add_prompt(start, end, route.late, now)
        self._decisions += 1
        for node in (decode,) if route.ranges else {decode: None, first: None}:
            node.turn = self._decisions
            self.prefixes.record(node, tracked.marks)
        return to_compute

    def learn(self, tracked: TrackedJob, node: Member) -> None:
        """Note that `node` has the finished answer cached, since a chat's next turn repeats it."""
        job, output = tracked.job, next(iter(tracked.outputs.values()))
        self._usual_output += 0.05 * (len(output) - self._usual_output)
        marks = extended(
            tracked.marks, job.prompt, output[:-1], job.cache_salt, self.prefixes.naming
        )
        self.prefixes.record(node, marks)

    def output_left(self, tracked: TrackedJob) -> float:
        """How many more tokens each of its choices is expected to write."""
        sampling = tracked.job.sampling
        left = sampling.max_tokens - (tracked.context - len(tracked.job.prompt))
        if sampling.stop_token_ids:
            return min(left, max(self._usual_output, sampling.min_tokens))
        return left

    def demand(self, tracked: TrackedJob) -> Demand:
        context, output = tracked.context, self.output_left(tracked)
        held = self.prefixes.held(tracked.marks)
        return Demand(
            context,
            output,
            len(tracked.unfinished),
            held,
            self.targets is not None,
            tracked.job.group,
        )

    @staticmethod
    def _can_hand_off(tracked: TrackedJob) -> bool:
        # Prompt logprobs need logits, which loaded KV lacks. A suspect may endanger only one node.
        return tracked.context > 1 and not tracked.wants_prompt_logprobs and not tracked.log.suspect

    def _long_enough(self, tracked: TrackedJob, nodes: list[Member]) -> list[Member]:
        length = len(tracked.job.prompt) + tracked.job.sampling.max_tokens
        if length <= (self.fleet.max_model_len or 0):
            return nodes
        return [node for node in nodes if node.max_model_len >= length]


def may_answer(prefill: Member, tracked: TrackedJob) -> bool:
    # Half of a prefill node's batch stays free, or hand-offs would wait for answers to end.
    streams = max(prefill.own_streams, prefill.forecast.streams) + len(tracked.unfinished)
    has_room = streams <= prefill.info.max_num_seqs // 2
    return has_room and prefill.info.follows_targets and prefill is not tracked.failed_on
