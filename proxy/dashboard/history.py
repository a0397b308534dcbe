"""The proxy's recent past, within fixed bounds. The time is passed in."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection
from itertools import count, islice
from typing import Any

from msgspec.structs import asdict

from protocol.jobs import Account, Speculation
from proxy.dashboard.series import Slots, Tally
from proxy.dashboard.timeline import Timeline, timeline_of
from proxy.dispatch.tracked_job import AttemptRecord, TrackedJob

POINTS = 60
WINDOWS = (60, 300, 3600)
"""Seconds that a plot can span."""
MAX_REQUESTS = 50
"""How many ended requests are kept. As many troubled ones are kept besides."""
MAX_RUNNING_SHOWN = 20
"""The newest running requests are shown, plus those that are troubled or that a page follows."""
MAX_FOLLOWED = 200
_FLOW_STEP, _FLOW_SLOTS = 3, 20

_Flows = defaultdict[tuple[str, str, str], Counter[str]]


class History:
    """Each tenant has a view of its own requests, and operators have one of everyone's."""

    def __init__(self, now: float) -> None:
        self._everyone = _View()
        self._by_tenant = defaultdict[str, _View](_View)
        self._ticked = now
        self._numbers = count()
        self._ends = count()

    def open(self, tracked: TrackedJob, unix_time: float, version: str | None = None) -> "Entry":
        views = (self._by_tenant[tracked.job.tenant], self._everyone)
        entry = Entry(views, next(self._numbers), unix_time, tracked, version)
        for view in views:
            view.running[entry.number] = entry
        return entry

    def close(self, entry: "Entry", now: float) -> Timeline | None:
        """Keep only a timeline of the job, so that its tokens are freed."""
        if entry.number not in self._everyone.running:
            return None
        entry.count_attempts(closing=True)
        timeline = entry.timeline(now, next(self._ends))
        entry.views[0].tally.counts[timeline.outcome] += 1
        for view in entry.views:
            view.close(timeline)
        return timeline

    def discard(self, entry: "Entry") -> None:
        for view in entry.views:
            del view.running[entry.number]

    def tick(self, now: float) -> None:
        # A request that has lost its node may get no token for a long time, and must count now.
        for entry in self._everyone.running_troubled():
            entry.count_attempts()
        seconds, self._ticked = now - self._ticked, now
        for view in self._by_tenant.values():
            self._everyone.tally.merge(view.tally)
            view.tick(seconds, now)
        self._everyone.tick(seconds, now)

    def describe(
        self, window: int, now: float, follow: Collection[int] = (), tenant: str | None = None
    ) -> dict[str, Any]:
        """`follow` has the numbers of the rows that the page still shows as running."""
        view = self._everyone if tenant is None else self._by_tenant[tenant]
        return view.describe(window, now, follow)


class _View:
    def __init__(self) -> None:
        self.tally = Tally()
        """What has happened since the last tick."""
        self.flows = Slots[_Flows](_FLOW_STEP, _FLOW_SLOTS, lambda: defaultdict(Counter))
        self.running: dict[int, Entry] = {}
        self._series = {window: Slots(window // POINTS, POINTS, Tally) for window in WINDOWS}
        self._ended: deque[Timeline] = deque(maxlen=MAX_REQUESTS)
        # These are kept apart, or under load healthy requests would push them out within a second.
        self._troubled: deque[Timeline] = deque(maxlen=MAX_REQUESTS)
        # A page that has paused its list must still learn how each of its running rows ended.
        self._followed: deque[Timeline] = deque(maxlen=MAX_FOLLOWED)

    def close(self, timeline: Timeline) -> None:
        self._ended.append(timeline)
        if timeline.troubled:
            self._troubled.append(timeline)
        if self.running.pop(timeline.number).shown:
            self._followed.append(timeline)

    def tick(self, seconds: float, now: float) -> None:
        tally, self.tally = self.tally, Tally()
        tally.seconds = seconds
        for series in self._series.values():
            series.at(now).merge(tally)

    def describe(self, window: int, now: float, follow: Collection[int]) -> dict[str, Any]:
        series, total, points = self._series[window], Tally(), []
        for age, tally in series.recent(now):
            total.merge(tally)
            # A slot that has only just begun would make its rates jump.
            if age or tally.seconds >= 2:
                points.append({"age": age, **tally.describe()})
        return {
            "running_requests": len(self.running),
            "plots": {"step": series.step, "slots": POINTS, "points": points},
            "total": total.describe(),
            "flows": self._describe_flows(now),
            "requests": self._describe_requests(now, follow),
        }

    def running_troubled(self) -> list["Entry"]:
        return [entry for entry in self.running.values() if entry.tracked.had_incident]

    def _describe_requests(self, now: float, follow: Collection[int]) -> list[Timeline]:
        running = {
            *islice(reversed(self.running.values()), MAX_RUNNING_SHOWN),
            *self.running_troubled()[-MAX_REQUESTS:],
            *(self.running[number] for number in follow if number in self.running),
        }
        followed = (timeline for timeline in self._followed if timeline.number in follow)
        requests = {t.number: t for t in (*self._ended, *self._troubled, *followed)}
        for entry in running:
            entry.shown = True
            requests[entry.number] = entry.timeline(now)
        return [requests[number] for number in sorted(requests, reverse=True)]

    def _describe_flows(self, now: float) -> list[dict[str, Any]]:
        flows: dict[tuple[str, str, str], dict[str, Any]] = {}
        for age, slot in self.flows.recent(now):
            for key, counts in slot.items():
                if (flow := flows.get(key)) is None:
                    flow = flows[key] = dict(zip(("from", "to", "transport"), key, strict=True))
                    flow |= {"tokens": 0, "handoffs": 0, "load_failures": 0}
                for name, amount in counts.items():
                    flow[name] += amount
                flow["active"] = age <= 1
        return sorted(flows.values(), key=lambda flow: -flow["tokens"])


class Entry:
    """A running request."""

    def __init__(
        self,
        views: tuple[_View, _View],
        number: int,
        unix_time: float,
        tracked: TrackedJob,
        version: str | None,
    ) -> None:
        self.number = number
        self.tracked = tracked
        self.shown = False
        """Whether a page has been told that it runs."""
        self.views = views
        """Its tenant's, and everyone's. It is counted in the first, which each tick adds up."""
        self._unix_time = unix_time
        self._version = version
        self._counted_attempts = 0
        self._counted_failovers = 0
        self._counted_prompt = False
        self._counted_drafts = Speculation()
        self._last_token_at: float | None = None

    def timeline(self, now: float, ended: int | None = None) -> Timeline:
        timeline = timeline_of(self.tracked, self.number, self._unix_time, now, ended)
        timeline.version = self._version
        return timeline

    def note_unread(self) -> None:
        """Count the unread tokens. Call it just before they are read."""
        tracked, tally = self.tracked, self.views[0].tally
        tally.counts["output"] += len(tracked.unread)
        if tracked.served and tracked.served.account.speculation != self._counted_drafts:
            before, self._counted_drafts = self._counted_drafts, tracked.served.account.speculation
            tally.counts["drafted"] += self._counted_drafts.drafted - before.drafted
            tally.counts["accepted"] += self._counted_drafts.accepted - before.accepted
        if self._last_token_at is not None:
            tally.token_gap.add(tracked.unread_since - self._last_token_at)
        self._last_token_at = tracked.last_token_at
        if self._counted_attempts < len(tracked.log.records):
            self.count_attempts()

    def count_attempts(self, *, closing: bool = False) -> None:
        """Add what is new to the tally. An attempt counts at its first token, or at its end."""
        tracked = self.tracked
        self.views[0].tally.counts["failovers"] += tracked.log.failovers - self._counted_failovers
        self._counted_failovers = tracked.log.failovers
        for record in tracked.log.records[self._counted_attempts :]:
            if record.first_token_at is None and record.given_up_at is None and not closing:
                return
            self._counted_attempts += 1
            if record.account:
                self._count(record, record.account)

    def _count(self, record: AttemptRecord, account: Account) -> None:
        tracked, tally, sources = self.tracked, self.views[0].tally, account.prompt_tokens
        if record.first_token_at is not None and tracked.served and not self._counted_prompt:
            self._counted_prompt = True
            tally.first_token.add(record.first_token_at - tracked.arrived)
            tally.counts["prompt"] += len(tracked.job.prompt)
            tally.counts["cached"] += tracked.served.cached_tokens
            tally.counts.update(asdict(sources))
        tally.counts["load_failures"] += account.load_failures
        if account.prefill_node:
            stored = account.transport == "store"
            tokens = sources.offloaded if stored else sources.pushed + sources.pulled
            key = (account.prefill_node, account.decode_node, account.transport or "")
            for view in self.views:
                flow = view.flows.at(record.first_token_at or record.began)[key]
                flow.update(tokens=tokens, handoffs=1, load_failures=account.load_failures)
