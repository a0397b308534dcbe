"""A node's health: it is red while work waits and no request gets further than it has ever been."""

from engine.request import State
from engine.scheduler import Scheduler
from node.work import PEER


class Watchdog:
    def __init__(self, scheduler: Scheduler, stall_timeout: float) -> None:
        self._scheduler = scheduler
        self._stall_timeout = stall_timeout
        self._progress = scheduler.progress
        self.stalled_seconds = 0.0

    def tick(self, seconds: float, leases: int) -> None:
        scheduler = self._scheduler
        running = any(request.state is State.RUNNING for request in scheduler.active)
        # Waiting for a peer, or for blocks that a peer is to read, has deadlines of its own.
        on_peers = leases or any(r.load and r.load.source == PEER for r in scheduler.active)
        expected = running or (bool(scheduler.active or scheduler.waiting) and not on_peers)
        if expected and scheduler.progress == self._progress:
            self.stalled_seconds += seconds
        else:
            self.stalled_seconds = 0.0
        self._progress = scheduler.progress

    @property
    def trouble(self) -> str | None:
        if self.stalled_seconds <= self._stall_timeout:
            return None
        count = len(self._scheduler.active) + len(self._scheduler.waiting)
        return (
            f"{count} requests wait, and none has got further than before "
            f"for {self.stalled_seconds:.0f} s"
        )
