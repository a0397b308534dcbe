"""Switches nodes from one pool to the other, so that both pools are about equally busy.

A switch needs evidence, which builds up while it would relieve the busier pool, and ebbs while it
would not. So a flipped mix is followed within seconds, but chance in a steady one is waited out.

Proxies do not talk to each other. They see the same reports and so name the same nodes, and each
starts afresh when it sees a role change. A node obeys the first order, and ignores the repeats.
"""

from itertools import pairwise
from math import ceil
from statistics import fmean

from protocol.jobs import Targets
from protocol.wire import ROLE_DWELL_SECONDS, Role, Switch
from proxy.fleet.member import Member
from proxy.fleet.registry import Fleet
from proxy.fleet.workload import Average, Workload

MEMORY_SECONDS = 3.0
BUSY = 0.6
"""A pool gets no more nodes while its work takes less than this share of its time."""
MARGIN = 0.15
"""Only the relief beyond this share of the busier pool's load is evidence."""
EVIDENCE_SECONDS = 2.5
"""The evidence that a switch needs, as relief times seconds."""
REVERSAL_SECONDS = 900.0
"""Within this time, each change of direction after the first doubles the evidence needed."""
MAX_DOUBLINGS = 4
AT_ONCE = 1 / 3
"""At most this share of the fleet, rounded up, switches at a time."""

_OTHER: dict[Role, Role] = {"prefill": "decode", "decode": "prefill"}
_WORK: dict[Role, str] = {"prefill": "prompts", "decode": "streams"}


class _Trend:
    def __init__(self) -> None:
        self._last = 0.0
        self._slope = Average(MEMORY_SECONDS)

    def add(self, value: float, seconds: float) -> None:
        if self._last:  # A first value is no rise: the proxy may have just started.
            self._slope.add((value - self._last) / seconds, seconds)
        self._last = value

    def rise_within(self, seconds: float) -> float:
        return max(0.0, self._slope.value) * seconds


class Switching:
    def __init__(self, targets: Targets, fleet: Fleet) -> None:
        self._fleet = fleet
        self._workload = Workload(targets, MEMORY_SECONDS)
        self._evidence = dict.fromkeys(_OTHER, 0.0)
        """For giving nodes to each pool."""
        self._roles: dict[Member, Role] = {}
        self._streams = _Trend()

    def review(self, seconds: float, now: float) -> None:
        """`seconds` have passed since the last review. Every ready node must report a schedule."""
        fleet = self._fleet
        self._workload.measure(fleet.working, seconds)
        before, self._roles = self._roles, {node: node.status.role for node in fleet.ready}
        if any(before.get(node, role) != role for node, role in self._roles.items()):
            self._evidence = dict.fromkeys(_OTHER, 0.0)
        needed = {
            role: self._workload.nodes_needed(role, fleet.pool(role) or fleet.ready)
            for role in _OTHER
        }
        self._streams.add(needed["decode"], seconds)
        for role in _OTHER:
            gain = self._relief(role, needed) - MARGIN
            # A stall of the proxy must not make one review count for many.
            self._evidence[role] = max(0.0, self._evidence[role] + gain * min(seconds, 2.0))
            if gain > 0 and self._evidence[role] >= (enough := self._evidence_needed(role, now)):
                self._evidence[role] = 0.0 if self._give_to(role, needed) else enough

    def pause(self) -> None:
        """Reviews stop for a while, so the next one must not take all since the last as news."""
        self._workload.measure((), 0.0)
        self._streams = _Trend()
        self._evidence = dict.fromkeys(_OTHER, 0.0)

    def _relief(self, role: Role, needed: dict[Role, float], given: int = 0) -> float:
        """By what share one more node for this pool would lower the load of the busier pool."""
        taking = len(self._fleet.pool(role)) + given
        giving = len(self._fleet.pool(_OTHER[role])) - given
        if giving < 2:
            return -1.0
        if not taking:
            return 1.0
        if (load := needed[role] / taking) < BUSY:
            return -1.0
        kept = needed[_OTHER[role]]
        if role == "prefill":
            # New traffic shows in prompts at once, but in streams only over an answer's length.
            # So they are judged by what they will need when a node that leaves could come back.
            kept += self._streams.rise_within(ROLE_DWELL_SECONDS)
        return max(-1.0, 1 - kept / (giving - 1) / load)

    def _evidence_needed(self, role: Role, now: float) -> float:
        changes = self._fleet.role_changes
        roles = [each.role for each in changes if each.reason and now - each.at < REVERSAL_SECONDS]
        reversals = sum(first != second for first, second in pairwise([*roles, role]))
        return EVIDENCE_SECONDS * 2.0 ** min(max(0, reversals - 1), MAX_DOUBLINGS)

    def _give_to(self, role: Role, needed: dict[Role, float]) -> bool:
        """Returns whether any node was told to switch."""
        if self._fleet.pool(role):
            most = ceil(AT_ONCE * len(self._fleet.ready))
            count = sum(self._relief(role, needed, given) > MARGIN / 2 for given in range(most))
            nodes = self._cheapest_for(role)[:count]
            reason = ", while ".join(self._describe(each, needed) for each in (role, _OTHER[role]))
        else:
            nodes, reason = self._earlier_members_of(role)[:1], f"no {role} node was left"
        for node in nodes:
            node.link.send(Switch(role, reason))
        return bool(nodes)

    def _describe(self, role: Role, needed: dict[Role, float]) -> str:
        had = len(self._fleet.pool(role))
        return f"{_WORK[role]} needed {needed[role]:.1f} nodes and had {had}"

    def _cheapest_for(self, role: Role) -> list[Member]:
        """Those with little to finish come first. A finer order would differ between proxies."""
        pool = _in_order(self._fleet.pool(_OTHER[role]))
        little = fmean(map(self._workload.done_by, pool)) / 2
        kinds = set(map(_kind, self._fleet.pool(role)))
        able = [node for node in pool if _may_switch(node) and _kind(node) in kinds]
        if len(able) == len(pool):
            able.pop()  # All proxies spare this one, so together they cannot empty the pool.
        return sorted(able, key=lambda node: self._workload.done_by(node) >= little)

    def _earlier_members_of(self, role: Role) -> list[Member]:
        """An empty pool gets back a node that the load took, unless an operator has set roles."""
        others = _in_order(self._fleet.pool(_OTHER[role]))
        if any(node.status.role_pinned for node in others):
            return []
        return [node for node in others if node.status.role_reason and _may_switch(node)]


def _in_order(nodes: list[Member]) -> list[Member]:
    """Nodes that have switched before come first, so that most keep the role they started in."""
    return sorted(nodes, key=lambda node: (bool(node.status.role_reason), node.id), reverse=True)


def _may_switch(node: Member) -> bool:
    status = node.status
    is_settled = status.role_seconds >= ROLE_DWELL_SECONDS
    return node.info.follows_targets and is_settled and not status.role_pinned


def _kind(node: Member) -> tuple[object, ...]:
    """Pools that differ in these were made to differ, so a node only joins its own kind."""
    info = node.info
    sizes = info.tensor_parallel_size, info.pipeline_parallel_size, info.expert_parallel
    return sizes, info.kernels, frozenset(info.tiers)
