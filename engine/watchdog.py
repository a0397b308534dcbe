"""Notices when requests wait and none gets further than it has ever been. Health is then red."""

from engine.live_request import PEER, LiveRequest
from engine.ranges import Ranges
from engine.request import State
from engine.scheduler import Scheduler


class Watchdog:
    def __init__(
        self, scheduler: Scheduler[LiveRequest], stall_timeout: float, ranges: Ranges | None = None
    ) -> None:
        self._ranges = ranges
        self._scheduler = scheduler
        self._stall_timeout = stall_timeout
        self._progress = scheduler.progress
        self._step: object = None
        self._step_seconds = 0.0
        self._fruitless_seconds = 0.0
        self.gridlocked_seconds = 0.0
        """How long a queue has stood behind requests that all wait for peers."""
        self.blocked_seconds = 0.0
        """How long a queue has stood with no request admitted, as when exports hold the blocks."""

    def tick(self, seconds: float, leases: int) -> None:
        scheduler = self._scheduler
        # Prompts may be waiting for a split, whose slices and peers are timed by themselves.
        is_split = self._ranges and self._ranges.holds_blocks
        judged = (request for request in scheduler.active if request.started or not is_split)
        running = any(request.state is State.RUNNING for request in judged)
        # Waiting for a peer, or for blocks that a peer is to read, has deadlines of its own.
        loads = (each.awaited.load if each.awaited else each.load for each in scheduler.active)
        on_peers = [bool(load and load.source == PEER) for load in loads]
        waits = bool(scheduler.active or scheduler.waiting) and not (leases or any(on_peers))
        fruitless = (running or waits) and scheduler.progress == self._progress
        self._fruitless_seconds = self._fruitless_seconds + seconds if fruitless else 0.0
        self._progress = scheduler.progress

        # A step is timed by itself: its requests may have left, and new ones may be cache hits.
        slices = self._ranges.oldest_step if self._ranges else None
        step, before = scheduler.oldest_step or slices, self._step
        self._step_seconds = self._step_seconds + seconds if step and step is before else 0.0
        self._step = step

        gridlocked = scheduler.waiting and on_peers and all(on_peers) and not slices
        self.gridlocked_seconds = self.gridlocked_seconds + seconds if gridlocked else 0.0
        blocked = scheduler.waiting and not scheduler.active
        self.blocked_seconds = self.blocked_seconds + seconds if blocked else 0.0

    @property
    def stalled_seconds(self) -> float:
        return max(self._step_seconds, self._fruitless_seconds)

    @property
    def trouble(self) -> str | None:
        if self._step_seconds > self._stall_timeout:
            return f"one step has been running for {self._step_seconds:.0f} s"
        if self._fruitless_seconds <= self._stall_timeout:
            return None
        count = len(self._scheduler.active) + len(self._scheduler.waiting)
        return (
            f"{count} requests wait, and none has got further than before "
            f"for {self._fruitless_seconds:.0f} s"
        )
