"""Decides when an answer may begin: only once its gaps and the other streams' can be kept."""

from math import inf
from typing import Generic

from engine.fairness import in_turn
from engine.request import R
from protocol.jobs import LATE_SHARE, PATIENCE
from protocol.step_cost import STREAMS_SHARE, StepCost


class StreamGate(Generic[R]):
    def __init__(self) -> None:
        self._starts_since_late = 0
        self._last_forced_start = -inf

    def in_order(self, ready: list[R], now: float) -> list[R]:
        """Those that are on time go first, except that every tenth start is a late one's."""
        ready = sorted(ready, key=lambda request: request.deadline)
        late = [request for request in ready if request.deadline < now]
        on_time = ready[len(late) :]
        if self._starts_since_late * LATE_SHARE >= 1:
            return in_turn(late[:1] + on_time + late[1:])
        return in_turn(on_time + late)

    def lets_in(self, request: R, cost: StepCost, streaming: float, now: float) -> bool:
        """`streaming` is the time of a step of the streams so far."""
        if request.started or request.one_token or (targets := request.targets) is None:
            return True
        most = STREAMS_SHARE * cost.longest_beside_streams(targets.gap)
        if streaming > cost.step and streaming + cost.of_stream(request.target) > most:
            waits_since = max(request.arrived - targets.waited, self._last_forced_start)
            if now - waits_since < PATIENCE * targets.first_token:
                return False
            self._last_forced_start = now
        self._starts_since_late = 0 if request.deadline < now else self._starts_since_late + 1
        return True
