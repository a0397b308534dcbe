"""The wanted size of the prefill and the decode pool.

It follows from the load alone, and not from how many nodes there are or which roles they have.
So an autoscaler that follows it and nodes that switch their roles cannot chase each other.
"""

from collections.abc import Sized
from math import ceil
from typing import get_args

from protocol.wire import Role
from proxy.fleet.registry import Fleet
from proxy.fleet.settings import FleetSettings
from proxy.fleet.switching import Switching
from proxy.fleet.workload import Average, Workload
from proxy.metrics import Metrics

REVIEW_SECONDS = 1.0
MEMORY_SECONDS = 30.0
UTILISATION = 0.8
"""Requests come in bursts, so a pool that is busier than this misses first-token targets."""


class Pools:
    def __init__(self, settings: FleetSettings, fleet: Fleet, metrics: Metrics) -> None:
        self._settings = settings
        self._fleet = fleet
        self._metrics = metrics
        self._workload = Workload(settings.targets, MEMORY_SECONDS)
        self._switching = Switching(settings.targets, fleet)
        self._waiting, self._running = Average(MEMORY_SECONDS), Average(MEMORY_SECONDS)
        self._reviewed_at: float | None = None

    def tick(self, waiting: Sized, now: float) -> None:
        if self._reviewed_at is None:
            self._reviewed_at = now
        if (seconds := now - self._reviewed_at) < REVIEW_SECONDS:
            return
        for change in self._fleet.role_changes:
            if self._reviewed_at <= change.at < now:
                self._metrics.role_changes[change.role].inc()
        self._reviewed_at = now
        self._workload.measure(self._fleet.working, seconds)
        self._waiting.add(len(waiting), seconds)
        self._running.add(sum(node.own_streams for node in self._fleet.working), seconds)
        if self.why_roles_stay():
            self._switching.pause()
        else:
            self._switching.review(seconds, now)

    def needed(self) -> dict[Role, float]:
        """The nodes that the load needs, which may be more than there are. Empty if unknown."""
        if self._why_unmeasured():
            return {}
        fleet = self._fleet
        # Requests that wait are taken to be like those that run. They at most double the sizes,
        # because a queue keeps growing for as long as new nodes take to start.
        unserved = min(1.0, self._waiting.value / max(1.0, self._running.value))
        scale = (1 + unserved) / UTILISATION
        return {
            role: scale * self._workload.nodes_needed(role, fleet.pool(role) or fleet.ready)
            for role in get_args(Role)
        }

    @property
    def is_colocated(self) -> bool:
        return all(node.status.role == "decode" for node in self._fleet.members.values())

    def why_roles_stay(self) -> str | None:
        """Why the load switches no node at all, or None if it may."""
        if self._settings.disaggregate == "always":
            return "--disaggregate is always"
        if not self._settings.auto_switch:
            return "--no-auto-switch is set"
        return self._why_unmeasured()

    def _why_unmeasured(self) -> str | None:
        for node in self._fleet.ready:
            if node.status.schedule is None:
                return f"{node.id} does not report its work"
        return None if self._fleet.ready else "no node is ready"


def wanted_sizes(*versions: Pools) -> dict[Role, int]:
    """One model's sizes. They are rounded once, so that a second version alone adds no node."""
    if not (needs := [need for pools in versions if (need := pools.needed())]):
        return {}
    prefill, decode = (sum(need[role] for need in needs) for role in get_args(Role))
    if all(pools.is_colocated for pools in versions):
        return {"prefill": 0, "decode": max(1, ceil(prefill + decode))}
    return {"prefill": max(1, ceil(prefill)), "decode": max(1, ceil(decode))}
