"""Passes each event, from a client, a node or the clock, to the part that it concerns.

They are one state machine without clocks or sockets. Jobs, frames and the time are passed in;
messages leave through each node's `NodeConnection`, and tokens through each `TrackedJob`.
"""

import logging
from collections.abc import Iterator

from protocol.errors import Failure
from protocol.wire import BEAT_SECONDS, Abort, Drain, Frame, NodeInfo, NodeStatus, Refused
from proxy.dispatch.admission import AdmissionQueue
from proxy.dispatch.attempts import Attempts
from proxy.dispatch.failover import Failover
from proxy.dispatch.moves import Moves
from proxy.dispatch.router import Router
from proxy.dispatch.tracked_job import TrackedJob
from proxy.fleet.member import Member, NodeConnection
from proxy.fleet.pools import Pools
from proxy.fleet.registry import Fleet
from proxy.metrics import Metrics
from proxy.routing.prefixes import Mark
from proxy.settings import ProxySettings

logger = logging.getLogger(__name__)

TICK_SECONDS = BEAT_SECONDS / 2
"""How often `tick` is to be called."""


class Dispatcher:
    """A job that has not ended is in one place: `queue`, `attempts` or `failover.displaced`."""

    def __init__(
        self, settings: ProxySettings, tokenizer: str | None = None, metrics: Metrics | None = None
    ) -> None:
        self._settings = settings
        self.metrics = metrics or Metrics()
        self.fleet = Fleet(settings, tokenizer)
        self.router = Router(settings, self.fleet)
        self.attempts = Attempts(settings, self.router, self.metrics)
        self.queue = AdmissionQueue(settings, self.router, self.attempts, self.metrics)
        self.failover = Failover(settings, self.router, self.attempts, self.metrics)
        self.moves = Moves(settings, self.router, self.attempts, self.metrics)
        self.pools = Pools(settings, self.fleet, self.metrics)
        self.jobs: dict[TrackedJob, None] = {}
        """Every job from its admission until its reader releases it, in order of arrival."""

    # Events from clients.

    def admit(self, tracked: TrackedJob, now: float) -> None:
        self.jobs[tracked] = None
        if self.failover.is_known_suspect(tracked.job, now):
            self.failover.admit_suspect(tracked, now)
            return
        self.queue.admit(tracked, now)
        if not (tracked.attempt or tracked.ended):
            self._start_waiting(now)

    def stop(self, tracked: TrackedJob, choice: int, now: float) -> None:
        """End one choice early, as at a stop string."""
        if tracked.ended or choice not in tracked.unfinished:
            return
        tracked.unfinished.remove(choice)
        if not tracked.unfinished:
            self._unqueue(tracked)
            self.attempts.finish_job(tracked, now, abort=True)
            self._start_waiting(now)
        elif tracked.attempt:
            tracked.attempt.decode.link.send(Abort(tracked.attempt.job.id, choice))

    def release(self, tracked: TrackedJob, now: float) -> None:
        """The reader is done with a job, whether or not the job has ended."""
        self.jobs.pop(tracked, None)
        if tracked.log.suspect and tracked.log.attempts and (tracked.failure or not tracked.ended):
            self.failover.remember_suspect(tracked.job, now)
        if not tracked.ended:
            self._end(tracked, "cancelled")
            self._start_waiting(now)
        else:
            self.queue.discard(tracked)

    def fail_all(self, failure: Failure) -> None:
        for tracked in self.jobs:
            self._end(tracked, "unavailable", failure)

    def hand_back(self, failure: Failure) -> None:
        """End the jobs that are on no node and have no token, so that they can start elsewhere."""
        for tracked in self.jobs:
            if tracked.attempt is None and not any(tracked.outputs.values()):
                self._end(tracked, "rerouted", failure)

    # Events from nodes and operators.

    def join(self, info: NodeInfo, status: NodeStatus, link: NodeConnection, now: float) -> Member:
        """Add a node to the fleet. The caller has checked `fleet.objection`."""
        old = self.fleet.members.get(info.id)
        if old is not None and old.linked:
            if old.info.incarnation != info.incarnation:
                old.link.send(Refused(f"another process has joined as {info.id}"))
            self._disconnect(old, now)
        member = self.fleet.add(info, status, link, now)
        self.router.prefixes.watch(member)
        self._state_changed(member, now)
        return member

    def leave(self, member: Member, now: float) -> None:
        """A node's link has closed."""
        if member.linked:
            self._disconnect(member, now)
            self._start_waiting(now)

    def drain(self, member: Member, now: float) -> None:
        member.told_to_drain = True
        member.link.send(Drain())
        if self.fleet.review(member):
            self._state_changed(member, now)

    def receive(self, member: Member, frame: Frame, now: float) -> None:
        if not member.linked:
            return
        member.silence = 0.0
        if frame.holdings:
            self.router.prefixes.report(member, frame.holdings)
        running = len(self.attempts.by_job)
        self.moves.receive(member, frame, now)
        self.attempts.receive(member, frame, now)
        if frame.failed:
            self.failover.receive(member, frame, now)
        if frame.status:
            self.fleet.report(member, frame.status, now)
        if member.state == "down" and (reason := self.fleet.objection(member.info)):
            # The fleet has changed while this node was down, and the node no longer fits.
            member.link.send(Refused(reason))
            self.leave(member, now)
        elif (frame.status or member.state == "down") and self.fleet.review(member):
            self._state_changed(member, now)
        elif self.failover.displaced or (
            self.queue and (frame.status or frame.served or len(self.attempts.by_job) < running)
        ):
            self._start_waiting(now)

    def tick(self, now: float) -> None:
        """Apply the time-outs."""
        for member in list(self.fleet.members.values()):
            if member.linked:
                # Silence is counted in ticks, so that a stall of the proxy blames no node.
                member.silence += TICK_SECONDS
                if member.silence > 2 * BEAT_SECONDS and self.fleet.review(member):
                    self._state_changed(member, now)
        for tracked in list(self.jobs):
            if tracked.unread:
                self._drop_if_unread(tracked, now)
            if not tracked.ended and tracked.attempt is None:
                self._end_if_stranded(tracked, now)
        self.queue.shares.tick()
        self.moves.tick(now)
        self.pools.tick(self.queue, now)
        self.router.prefixes.expire(now, self._prompts_under_way())
        self._start_waiting(now)

    def _start_waiting(self, now: float) -> None:
        if self.fleet.ready:
            self.failover.resume_displaced(now)
            self.queue.start_waiting(now)

    def _prompts_under_way(self) -> Iterator[tuple[Member, list[Mark]]]:
        for attempt in self.attempts.by_job.values():
            if attempt.arriving:
                for node in filter(None, (attempt.decode, attempt.prefill)):
                    yield node, attempt.tracked.marks

    def _disconnect(self, member: Member, now: float) -> None:
        cause = "drain" if member.state == "draining" else "link_closed"
        self.fleet.unlink(member)
        self.failover.evacuate(member, cause, now)
        self.router.prefixes.forget(member)
        member.hang_up()

    def _state_changed(self, member: Member, now: float) -> None:
        if member.state == "down":
            cause = "unhealthy" if member.status.unhealthy else "silent"
            self.failover.evacuate(member, cause, now)
        elif member.state == "ready" and len(self.fleet.ready) == 1:
            for tracked in self.queue:  # Their responses were held back while there was no node.
                tracked.wake()
        if any(node.state == "draining" for node in self.fleet.members.values()):
            self.failover.leave_draining_nodes(now)
        self._start_waiting(now)

    def _drop_if_unread(self, tracked: TrackedJob, now: float) -> None:
        settings, idle = self._settings, now - tracked.unread_since
        overflowing = len(tracked.unread) > settings.max_unread_tokens and idle > TICK_SECONDS
        if overflowing or idle > settings.slow_client_timeout:
            message = f"The client left {len(tracked.read())} tokens unread for {idle:.1f} s."
            logger.warning(message, extra={"request_id": tracked.job.request_id})
            tracked.failure = Failure(408, message, "slow_client")
            self._end(tracked, "slow_client", tracked.failure)
            del self.jobs[tracked]

    def _end_if_stranded(self, tracked: TrackedJob, now: float) -> None:
        """A job may wait for room on a node as long as it takes, but not for a node to exist."""
        enough = len(self.fleet.ready) >= (2 if tracked.log.suspect else 1)
        if enough and self.router.candidates(tracked):
            tracked.stranded_since = None
            return
        if tracked.stranded_since is None:
            tracked.stranded_since = now
        timeout = self._settings.node_wait_timeout
        if now - tracked.stranded_since >= timeout:
            message = f"No node could take the request within {timeout:g} s."
            if tracked.log.suspect:
                message += f" {tracked.log.nodes_lost} nodes went down while they worked on it."
            self._end(tracked, "unavailable", Failure(503, message, "no_node", retry_after=5))

    def _end(self, tracked: TrackedJob, outcome: str, failure: Failure | None = None) -> None:
        if not tracked.ended:
            self._unqueue(tracked)
            self.attempts.end_job(tracked, outcome, failure)

    def _unqueue(self, tracked: TrackedJob) -> None:
        self.queue.discard(tracked)
        self.failover.displaced.pop(tracked, None)
