"""The proxy's recent past, within fixed bounds. The time is passed in."""

from collections import Counter, defaultdict, deque
from itertools import count, islice
from typing import Any

from msgspec.structs import asdict

from api.jobs import Served
from proxy.dashboard.series import Slots, Tally
from proxy.dashboard.timeline import Start, Timeline, timeline_of
from proxy.ticket import Ticket

POINTS = 60
WINDOWS = (60, 300, 3600)
"""Seconds that a plot can span."""
MAX_REQUESTS = 50
"""That have ended, and as many again that were troubled."""
MAX_RUNNING_SHOWN = 20
_FLOW_STEP, _FLOW_SLOTS = 3, 20

_Flows = defaultdict[tuple[str, str, str], Counter[str]]


class History:
    def __init__(self, now: float) -> None:
        self.tally = Tally()
        """Since the last tick."""
        self.flows = Slots[_Flows](_FLOW_STEP, _FLOW_SLOTS, lambda: defaultdict(Counter))
        self._ticked = now
        self._series = {window: Slots(window // POINTS, POINTS, Tally) for window in WINDOWS}
        self._numbers = count()
        self._running: dict[Entry, None] = {}
        self._ended: deque[Timeline] = deque(maxlen=MAX_REQUESTS)
        # Apart, or under load the healthy requests would push them out within a second.
        self._troubled: deque[Timeline] = deque(maxlen=MAX_REQUESTS)

    def open(self, ticket: Ticket, unix_time: float) -> "Entry":
        entry = Entry(self, next(self._numbers), unix_time, ticket)
        self._running[entry] = None
        return entry

    def close(self, entry: "Entry", now: float) -> None:
        """Only a timeline is kept: the ticket, with its tokens, is let go."""
        if entry not in self._running:
            return
        del self._running[entry]
        entry.count_failovers()
        timeline = entry.timeline(now, closed=True)
        self.tally.counts[timeline.outcome] += 1
        self._ended.append(timeline)
        if timeline.failure or timeline.incidents:
            self._troubled.append(timeline)

    def tick(self, now: float) -> None:
        tally, self.tally = self.tally, Tally()
        tally.seconds, self._ticked = now - self._ticked, now
        for series in self._series.values():
            series.at(now).merge(tally)

    def describe(self, window: int, now: float) -> dict[str, Any]:
        series, total, points = self._series[window], Tally(), []
        for age, tally in series.recent(now):
            total.merge(tally)
            # A slot that has only just begun would make its rates jump.
            if age or tally.seconds >= 2:
                points.append({"age": age, **tally.describe()})
        newest = islice(reversed(self._running), MAX_RUNNING_SHOWN)
        running = [entry.timeline(now, closed=False) for entry in newest]
        requests = {t.number: t for t in (*running, *self._ended, *self._troubled)}
        return {
            "running_requests": len(self._running),
            "plots": {"step": series.step, "slots": POINTS, "points": points},
            "total": total.describe(),
            "flows": self._describe_flows(now),
            "requests": [requests[number] for number in sorted(requests, reverse=True)],
        }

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

    def __init__(self, history: History, number: int, unix_time: float, ticket: Ticket) -> None:
        self._history = history
        self._number = number
        self._unix_time = unix_time
        self._ticket = ticket
        self._served: Served | None = None
        self._starts: list[Start] = []
        self._failovers = 0
        self._last_token_at: float | None = None

    def note_unread(self) -> None:
        """Call it before the ticket is read. It is all that the dashboard adds to a token's way."""
        ticket, tally = self._ticket, self._history.tally
        tally.counts["output"] += len(ticket.unread)
        if self._last_token_at is not None:
            tally.token_gap.add(ticket.unread_since - self._last_token_at)
        self._last_token_at = ticket.last_token_at
        if ticket.served is not self._served and ticket.served:
            self._note_attempt(ticket.served, tally)

    def _note_attempt(self, served: Served, tally: Tally) -> None:
        ticket, account, counts = self._ticket, served.account, tally.counts
        sources = account.prompt_tokens
        if self._served is None:
            tally.first_token.add(account.seconds.first_token)
            counts["prompt"] += len(ticket.job.prompt)
            counts["cached"] += served.cached_tokens
            counts.update(asdict(sources))
        # An account's failures include those of the attempts before it.
        failures = account.load_failures - sum(start.load_failures for start in self._starts)
        counts["load_failures"] += failures
        self.count_failovers()
        self._served = served
        self._starts.append(Start(ticket.unread_since, failures))
        if account.prefill_node:
            stored = account.transport == "store"
            tokens = sources.offloaded if stored else sources.pushed + sources.pulled
            key = (account.prefill_node, account.decode_node, account.transport or "")
            flow = self._history.flows.at(ticket.unread_since)[key]
            flow.update(tokens=tokens, handoffs=1, load_failures=failures)

    def count_failovers(self) -> None:
        self._history.tally.counts["failovers"] += self._ticket.failovers - self._failovers
        self._failovers = self._ticket.failovers

    def timeline(self, now: float, *, closed: bool) -> Timeline:
        return timeline_of(
            self._ticket,
            self._starts,
            now,
            number=self._number,
            unix_time=self._unix_time,
            closed=closed,
        )
