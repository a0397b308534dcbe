"""Failover: moves jobs off nodes that fail or drain, and gives up on those that keep failing.

A job is *suspect* once several nodes have gone down under it, because it may be the cause.
"""

import logging
from collections import OrderedDict

from protocol.errors import Failure
from protocol.jobs import Job
from protocol.wire import Abort, Frame
from proxy.dispatch.attempts import Attempts
from proxy.dispatch.router import Router
from proxy.dispatch.tracked_job import SUSPECT_AFTER_NODES_LOST, Attempt, TrackedJob
from proxy.fleet.member import Member
from proxy.metrics import Metrics
from proxy.settings import ProxySettings

logger = logging.getLogger(__name__)

MAX_REMEMBERED = 1024
REMEMBER_SECONDS = 600.0
"""A suspect prompt is forgotten in the end, since it may only have run beside the one at fault."""


class Failover:
    def __init__(
        self, settings: ProxySettings, router: Router, attempts: Attempts, metrics: Metrics
    ) -> None:
        self._settings = settings
        self._router = router
        self._attempts = attempts
        self._metrics = metrics
        self.displaced: dict[TrackedJob, None] = {}
        """Jobs that have lost their node. They go before the queue, and even to a full node."""
        self._suspect_until: OrderedDict[int, float] = OrderedDict()

    def evacuate(self, member: Member, cause: str, now: float) -> None:
        """Take every job off a node that has gone down."""
        reason = f"{member.id} went down: {self._router.fleet.trouble(member)}"
        for attempt in list(self._attempts.by_job.values()):
            if member is not attempt.decode and member not in attempt.computing:
                continue
            if cause != "drain":
                attempt.tracked.log.nodes_lost += 1
            if member is attempt.decode:
                self._displace(attempt, cause, now, Failure(503, reason, "node_lost"))
                continue
            attempt.tracked.note_prefill_lost(now)
            if attempt.storing:
                member.link.send(Abort(attempt.job.id))
                self._attempts.after_store(attempt, None, reason)
            else:
                # Each node watches its peer, and computes what has not arrived.
                self._attempts.go_on_without(attempt, member)

    def leave_draining_nodes(self, now: float) -> None:
        """A job stays on a draining node only while no other node can take it."""
        for attempt in list(self._attempts.by_job.values()):
            if attempt.decode.state == "draining" and self._targets(attempt.tracked):
                self._displace(attempt, "drain", now)

    def receive(self, member: Member, frame: Frame, now: float) -> None:
        """Retry or end the jobs that a node reports as failed."""
        draining = member.state == "draining" or bool(frame.status and frame.status.draining)
        for job, failure in frame.failed:
            attempt = self._attempts.by_job.get(job)
            if attempt is None or member is not attempt.submitted_to:
                continue
            if attempt.storing:
                attempt.tracked.note_prefill_lost(now)
                self._attempts.after_store(attempt, None, f"{member.id}: {failure.message}")
            elif failure.status < 500 or failure.code == "kv_load_failed":
                self._attempts.end_job(attempt.tracked, "error", failure)
            else:
                attempt.tracked.failed_on = member
                self._displace(attempt, "drain" if draining else "node_error", now, failure)

    def resume_displaced(self, now: float) -> None:
        for tracked in list(self.displaced):
            if nodes := self._targets(tracked):
                del self.displaced[tracked]
                self._attempts.start(tracked, self._router.route(tracked, nodes, now), now)

    def remember_suspect(self, job: Job, now: float) -> None:
        """Clients retry a 503 by themselves, and a retry must not start with a clean record."""
        self._suspect_until[key := _key(job)] = now + REMEMBER_SECONDS
        self._suspect_until.move_to_end(key)
        if len(self._suspect_until) > MAX_REMEMBERED:
            self._suspect_until.popitem(last=False)

    def is_known_suspect(self, job: Job, now: float) -> bool:
        while self._suspect_until and next(iter(self._suspect_until.values())) <= now:
            self._suspect_until.popitem(last=False)
        return bool(self._suspect_until) and _key(job) in self._suspect_until

    def admit_suspect(self, tracked: TrackedJob, now: float) -> None:
        """A known suspect starts at once or not at all, so that it never holds up the queue."""
        tracked.log.nodes_lost = SUSPECT_AFTER_NODES_LOST
        if nodes := self._targets(tracked):
            self._attempts.start(tracked, self._router.route(tracked, nodes, now), now)
        else:
            message = "Nodes went down under this prompt lately, and none can be spared for it now."
            failure = Failure(503, message, "no_node", retry_after=5)
            self._attempts.end_job(tracked, "unavailable", failure)

    def _targets(self, tracked: TrackedJob) -> list[Member]:
        """The nodes on which a job can resume."""
        nodes, on_trial = self._router.candidates(tracked), self._attempts.on_trial
        if not tracked.log.suspect:
            return nodes
        # Keep a suspect off the last healthy node, and off any node that runs another suspect.
        if len(on_trial) >= len(self._router.fleet.ready) - 1:
            return []
        return [node for node in nodes if node not in on_trial]

    def _displace(
        self, attempt: Attempt, cause: str, now: float, error: Failure | None = None
    ) -> None:
        tracked, log, settings = attempt.tracked, attempt.tracked.log, self._settings
        extra = {"request_id": tracked.job.request_id}
        attempt.stage.end(cause, output_tokens=attempt.tokens)
        tracked.note_given_up(cause, now)
        tries, in_a_row = log.failures(), log.failures(since=log.progress_at)
        if error and (in_a_row > settings.max_retries or tries > settings.max_failovers):
            message = f"{error.message} (gave up after {tries} tries)"
            logger.warning(message, extra=extra)
            self._attempts.end_job(tracked, "error", Failure(error.status, message, error.code))
            return
        self._attempts.close(attempt, abort=True)
        log.records[-1].moved = True
        self.displaced[tracked] = None
        self._metrics.failovers[cause].inc()
        logger.info("Moving off %s (%s)", attempt.decode.id, cause, extra=extra)


def _key(job: Job) -> int:
    """The key leaves out the seed, which a client's retry may draw anew."""
    return hash((job.cache_salt, job.sampling.grammar, *job.prompt))
