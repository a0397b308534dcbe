"""Prompts that are computed for other nodes."""

import asyncio
import time
from collections.abc import Callable

from engine.errors import LoadFailure
from engine.live_request import Handoff, LiveRequest, Owner, RequestTimeline
from engine.parcels import Tables
from engine.request import State
from node.core import NodeCore
from protocol.errors import Failure, error_name
from protocol.jobs import Precedence, Salt, Targets


class Export(Owner):
    """It holds its blocks, and keeps a draining node alive, until it is released."""

    def __init__(
        self,
        exports: "Exports",
        timeline: RequestTimeline,
        tokens: list[int],
        cache_salt: Salt,
        targets: Targets | None,
        precedence: Precedence,
        source: Handoff | None = None,
    ) -> None:
        self._exports = exports
        self._engine = exports.node.engine
        self._progress = asyncio.Event()
        self._computed_at: float | None = None
        self.timeline = timeline
        self.cache_salt = cache_salt
        self.failure: Failure | None = None
        self.claimed = False
        """It is a lease with no deadline, because a request in a node's queue is to pull it."""
        self.request = LiveRequest(
            timeline.request_id,
            self._engine.open_sequence(tokens, cache_salt),
            export=True,
            # The prompts of one request come with its id, which another tenant could send too.
            group=f"{precedence.tenant} {timeline.request_id}",
            targets=targets,
            precedence=precedence,
            arrived=timeline.arrived_at,
            prompt_len=len(tokens),
            owner=self,
            timeline=timeline,
            handoff=source,
        )
        exports.live[self] = None

    @property
    def prefill_seconds(self) -> float:
        return max(0.0, (self._computed_at or 0) - (self.timeline.admitted_at or time.monotonic()))

    @property
    def cached_tokens(self) -> int:
        """The leading tokens that neither this node nor one before it computed for the export."""
        request = self.request
        if request.loads.is_split and request.handoff and (report := request.handoff.report):
            return min(request.cached_tokens, report.cached_tokens)
        return request.cached_tokens

    async def leave_queue(self) -> None:
        await self._until(lambda: self.request.state is not State.WAITING)

    async def reach(self, tokens: int) -> None:
        """Wait until this much of the KV is there. Raises LoadFailure if it ends first."""
        await self._until(lambda: self.request.sequence.computed_tokens >= tokens)

    async def reach_layer(self, layer: int) -> Tables:
        """Wait until a layer's KV is there for all tokens, and return the blocks that hold it.

        An export that was cached, or whose range has failed, has all its layers at once.
        """
        request = self.request

        def in_range() -> bool:
            return request.own_range is not None and request.own_range.layers_done > layer

        await self._until(lambda: in_range() or request.state is State.HELD)
        if request.own_range:
            return request.own_range.tables
        return [table.blocks for table in request.sequence.tables]

    async def _until(self, condition: Callable[[], bool]) -> None:
        request = self.request
        while request.state is not State.ENDED and not condition():
            self._progress.clear()
            await self._progress.wait()
        if request.state is State.ENDED:
            raise LoadFailure("peer", self.failure.message if self.failure else "it was released")

    def release(self) -> None:
        if self in self._exports.live:
            del self._exports.live[self]
            # The stage ends with the last token computed, however long the blocks were held.
            self.timeline.stage("prefill").end(
                error_name(self.failure) if self.failure else None,
                self._computed_at,
                tokens=self.request.sequence.computed_tokens,
                cached_tokens=self.cached_tokens,
            )
        self._engine.end(self.request)

    def on_progress(self) -> None:
        if self.request.state is not State.ENDED:
            self._computed_at = time.monotonic()
        self._progress.set()

    def on_failure(self, failure: Failure) -> None:
        self.failure = failure
        for follower in list(self.request.followers):  # The job that leased it fails too.
            follower.owner.on_failure(failure)
        self.release()


class Exports:
    """All of a node's exports."""

    def __init__(self, node: NodeCore) -> None:
        self.node = node
        self.live: dict[Export, None] = {}

    def in_state(self, *states: State) -> list[Export]:
        return [export for export in self.live if export.request.state in states]

    def give_up_stalled(self) -> bool:
        """Peers hear our heartbeat, so they would wait for a stalled export without end.

        Returns whether the reason is that leases fill the cache.
        """
        watchdog, timeout = self.node.engine.watchdog, self.node.settings.peer_timeout
        # A queued lease has followers, and no other node waits for it yet.
        queued = [each for each in self.in_state(State.WAITING) if not each.request.followers]
        if watchdog.trouble:
            self._fail(self.in_state(State.WAITING, State.LOADING, State.RUNNING), watchdog.trouble)
        elif watchdog.gridlocked_seconds > timeout:
            # Two nodes that have swapped roles may each be full of requests for the other.
            self._fail(queued, "it is full of requests that wait for peers")
        elif watchdog.blocked_seconds > timeout and any(export.claimed for export in self.live):
            self._fail(queued, "its paged cache is full of leases")
            return True
        return False

    def _fail(self, exports: list[Export], reason: str) -> None:
        failure = Failure(503, f"Node {self.node.info.id} cannot get on: {reason}", "node_stalled")
        for export in exports:
            export.on_failure(failure)
