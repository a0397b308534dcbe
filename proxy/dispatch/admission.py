"""Admission: a new job starts at once, waits for the nodes to have room, or gets a 429.

With targets, a job that can meet them starts at once, even past the queue. The queue then holds the
late jobs, which start when a node has little else to do. So that they cannot starve, they also get
a share of all starts, and one starts anyway whenever none has for several first-token targets.

Each tenant has its own line in the queue, and `shares.py` says whose turn it is.
"""

from collections.abc import Iterator
from itertools import chain
from math import ceil
from operator import attrgetter

from msgspec.structs import replace

from protocol.errors import Failure
from protocol.jobs import LATE_SHARE, PATIENCE
from proxy.dispatch.attempts import Attempts
from proxy.dispatch.router import Router
from proxy.dispatch.shares import Party, Shares
from proxy.dispatch.tracked_job import TrackedJob
from proxy.fleet.member import Member
from proxy.metrics import Metrics
from proxy.routing.route import Route
from proxy.settings import ProxySettings


class AdmissionQueue:
    def __init__(
        self, settings: ProxySettings, router: Router, attempts: Attempts, metrics: Metrics
    ) -> None:
        self._metrics = metrics
        self._settings = settings
        self._router = router
        self._attempts = attempts
        self.shares = Shares(router, settings.targets.first_token)
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[TrackedJob]:
        return chain.from_iterable(party.line for party in self.shares.waiting())

    @property
    def tokens(self) -> int:
        return sum(party.line.tokens for party in self.shares.waiting())

    def admit(self, tracked: TrackedJob, now: float) -> None:
        party = self.shares.enter(tracked)
        if not party.line:
            party.line.owed_tokens, party.line.last_start = 0.0, now
            if self._start_favoured(party, tracked, now):
                return
        if self._start_at_once(party, tracked, now):
            return
        if bound := self._bound_reached(party, len(tracked.job.prompt)):
            self._refuse(tracked, bound)
        else:
            party.line.add(tracked, self._router.token_seconds)
            self._length += 1

    def start_waiting(self, now: float) -> None:
        """Start jobs in turn, until one finds no node with room."""
        # A request of many prompts that has used up its share must not hold up those behind it.
        skipped: set[str | None] = set()
        while self._length and self._start_next(skipped, now):
            pass

    def discard(self, tracked: TrackedJob) -> None:
        """The job has ended, or is about to."""
        if party := self.shares.present.get(tracked.job.tenant):
            self._length -= tracked in party.line
            self.shares.leave(tracked)

    def _start_at_once(self, party: Party, tracked: TrackedJob, now: float) -> bool:
        first = party.line.first()
        if first and not (self._router.targets and tracked.job.priority <= first.job.priority):
            return False
        if not (self.shares.has_turn(party) and (nodes := self._free_nodes(tracked))):
            return False
        route = self._router.route(tracked, nodes, now, eager=False)
        if route.late and (first or not route.has_room):
            self._metrics.late.inc()
            return False
        party.line.owed_tokens += LATE_SHARE * len(tracked.job.prompt)
        self._start(party, tracked, route, now)
        return True

    def _start_next(self, skipped: set[str | None], now: float) -> bool:
        """Start or skip one job. Returns whether it is worth going on."""
        fleet_is_full = False
        for party in sorted(self.shares.waiting(), key=attrgetter("place")):
            if (tracked := party.line.first(skipped)) is None:
                continue
            if self._start_favoured(party, tracked, now):
                return True
            if fleet_is_full:
                continue
            if self._start_if_room(party, tracked, now):
                return True
            if tracked.job.group and self._router.has_room_for_others(tracked):
                skipped.add(tracked.job.group)
                return True
            # A job that no node can take must not hold up other tenants.
            fleet_is_full = bool(self._router.candidates(tracked))
        return False

    def _start_if_room(self, party: Party, tracked: TrackedJob, now: float) -> bool:
        if not (nodes := self._free_nodes(tracked)):
            return False
        line, route = party.line, self._router.route(tracked, nodes, now, eager=len(self) > 1)
        tokens, patience = len(tracked.job.prompt), PATIENCE * self._settings.targets.first_token
        is_overdue = now - line.last_start >= patience
        if not (route.has_room or is_overdue or line.owed_tokens >= tokens):
            return False
        line.owed_tokens, line.last_start = max(0.0, line.owed_tokens - tokens), now
        self._start(party, tracked, route, now)
        return True

    def _start_favoured(self, party: Party, tracked: TrackedJob, now: float) -> bool:
        if not (self.shares.favours(party) and (nodes := self._router.candidates(tracked))):
            return False
        tracked.job = replace(tracked.job, favoured=True)
        party.line.last_start = now
        self._start(party, tracked, self._router.route(tracked, nodes, now), now)
        return True

    def _start(self, party: Party, tracked: TrackedJob, route: Route, now: float) -> None:
        self._length -= tracked in party.line
        party.line.discard(tracked)
        self._attempts.start(tracked, route, now)
        self.shares.start(party, tracked)

    def _free_nodes(self, tracked: TrackedJob) -> list[Member]:
        nodes = self._router.free_candidates(tracked)
        # A node's own queue knows nothing of turns, so contending jobs wait here instead.
        return self._router.without_queue(tracked, nodes) if self.shares.contended else nodes

    def _bound_reached(self, party: Party, tokens: int) -> str | None:
        """In a full queue, a tenant may still fill its share of the bounds."""
        settings, line, fraction = self._settings, party.line, self.shares.fraction(party)
        most = settings.max_queued_requests
        if len(self) >= most and len(line) >= fraction * most:
            return f"{len(self)} requests are waiting (--max-queued-requests)"
        most = settings.max_queued_tokens
        if line and self.tokens + tokens > most and line.tokens + tokens > fraction * most:
            return f"{self.tokens} prompt tokens are waiting (--max-queued-tokens)"
        return None

    def _refuse(self, tracked: TrackedJob, bound: str) -> None:
        # The client is told to come back when about a tenth of the queue has been computed.
        seconds = self.tokens / rate / 10 if (rate := self._router.prompt_rate) else 0.0
        message = f"The cluster is at capacity: {bound}."
        refusal = Failure(429, message, "overloaded", None, min(60, max(1, ceil(seconds))))
        self.shares.leave(tracked)
        self._attempts.end_job(tracked, "rejected", refusal)
