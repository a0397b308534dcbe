"""Whose turn it is, when tenants contend for a fleet.

This is the virtual token counter of "Fairness in Serving Large Language Models" (Sheng et al.).
Each tenant's tokens are counted, divided by its share, and the lowest count goes first. A tenant
with nothing waiting is lifted to the others' count, so it saves up no credit.

Turns alone would make a light tenant wait until the others' answers end. So the jobs of a tenant
that is within its share are *favoured*: they start at once, and the nodes make room for them.
"""

from dataclasses import dataclass, field

from proxy.dispatch.line import Line
from proxy.dispatch.router import Router
from proxy.dispatch.tracked_job import TrackedJob

_FORESEEN = 64
"""The most tokens of an answer that count towards its tenant's place before they are written."""
_MOST_BORROWED = 0.75
"""No tenant goes past its share of the streams once the favoured have this part of them."""


@dataclass(slots=True)
class _Bill:
    """A started job's tokens."""

    prompt: int
    """Those that have to be computed. It is the router's guess until the node reports them."""
    done: int
    to_come: float = 0.0


@dataclass(eq=False)
class Party:
    """A tenant, as one fleet's dispatcher sees it."""

    share: float = 1.0
    line: Line = field(default_factory=Line)
    started: dict[TrackedJob, _Bill] = field(default_factory=dict)
    count: float = 0.0
    """The prompt tokens computed and the tokens written for it, divided by its share."""
    to_come: float = 0.0
    """The tokens that its started jobs are about to get."""

    @property
    def place(self) -> float:
        """Without the tokens to come, the lowest tenant would take every slot that comes free."""
        return self.count + self.to_come / self.share


class Shares:
    def __init__(self, router: Router, first_token: float) -> None:
        self._router = router
        self._first_token = first_token
        self._parties: dict[str, Party] = {}
        self.present: dict[str, Party] = {}
        """The tenants that have jobs."""
        self._highest = 0.0
        """The highest count, also of the tenants that have left."""

    @property
    def contended(self) -> bool:
        return len(self.present) > 1

    def enter(self, tracked: TrackedJob) -> Party:
        name = tracked.job.tenant
        party = self._parties.get(name) or self._parties.setdefault(name, Party())
        self.present[name], party.share = party, tracked.job.share
        if not party.line:
            # While nobody waits, nobody is wronged, so all start level. That includes the absent,
            # or they would come back in debt for all that they have ever had.
            level = min((each.count for each in self.waiting()), default=self._highest)
            party.count = max(party.count, level)
        return party

    def start(self, party: Party, tracked: TrackedJob) -> None:
        assert tracked.attempt
        party.started[tracked] = _Bill(tracked.attempt.queued, tracked.output_tokens)
        self._settle(party, tracked)

    def leave(self, tracked: TrackedJob) -> None:
        """The job has ended, or is about to."""
        if party := self.present.get(tracked.job.tenant):
            party.line.discard(tracked)
            if tracked in party.started:
                self._settle(party, tracked, for_good=True)
                del party.started[tracked]
            if not (party.line or party.started):
                del self.present[tracked.job.tenant]

    def tick(self) -> None:
        """Tokens are counted here, and not as each comes, which would slow every stream."""
        for party in list(self.present.values()):
            for tracked in list(party.started):
                if tracked.ended:
                    self.leave(tracked)
                else:
                    self._settle(party, tracked)

    def waiting(self) -> list[Party]:
        return [party for party in self.present.values() if party.line]

    def has_turn(self, party: Party) -> bool:
        return not self.contended or all(party.place <= each.place for each in self.waiting())

    def favours(self, party: Party) -> bool:
        """Whether the tenant's next job may take room from the others' jobs."""
        if not (self.contended and self._router.fleet.ready):
            return False
        burst = self._first_token * self._router.prompt_rate
        if self._is_backlogged(party, burst):
            # It gets its share by turns, unless the others' answers go on and on.
            others = self.present.values()
            is_due = any(
                (p.count - party.count) * min(p.share, party.share) > burst for p in others
            )
        elif party.line:
            is_due = self.has_turn(party)
        else:
            is_due = all((party.count - p.count) * party.share <= burst for p in self.waiting())
        return is_due and self._holds_less_than_its_share(party, burst)

    def fraction(self, party: Party) -> float:
        return party.share / sum(each.share for each in self.present.values())

    def _is_backlogged(self, party: Party, burst: float) -> bool:
        """A light tenant has a short line after a burst. By turns, it would be late for long."""
        if not (line := party.line):
            return False
        fraction, streams = (
            self.fraction(party),
            self._router.stream_capacity(line.tokens / len(line)),
        )
        return len(line) > fraction * streams or line.tokens > fraction * burst

    def _holds_less_than_its_share(self, party: Party, burst: float) -> bool:
        """Of the streams that the fleet can run, and the prompts that it can compute in time."""
        attempts = [tracked.attempt for tracked in party.started if tracked.attempt]
        if not attempts:
            return True
        streams = sum(len(attempt.job.choices) for attempt in attempts)
        context = sum(attempt.tracked.context for attempt in attempts) / len(attempts)
        fraction, capacity = self.fraction(party), self._router.stream_capacity(context)
        few_streams = streams < fraction * capacity or self._may_borrow(party, capacity)
        return few_streams and sum(attempt.queued for attempt in attempts) < fraction * burst

    def _may_borrow(self, party: Party, capacity: float) -> bool:
        """A light tenant's requests come in bursts. While it is behind, it may hold more."""
        others = [each for each in self.waiting() if each is not party]
        if not others or len(party.line) > 1 or any(party.place > each.place for each in others):
            return False
        started = (tracked for each in self.present.values() for tracked in each.started)
        favoured = sum(len(each.unfinished) for each in started if each.job.favoured)
        return favoured < _MOST_BORROWED * capacity

    def _settle(self, party: Party, tracked: TrackedJob, *, for_good: bool = False) -> None:
        """Count what has been done for a started job since the last call."""
        bill = party.started[tracked]
        if tracked.served:
            bill.prompt = max(0, len(tracked.job.prompt) - tracked.served.cached_tokens)
        is_computed = for_good or tracked.served is not None
        done = tracked.output_tokens + bill.prompt * is_computed
        output = min(self._router.output_left(tracked), _FORESEEN) * len(tracked.unfinished)
        to_come = 0.0 if for_good else output + bill.prompt * (not is_computed)
        party.count += (done - bill.done) / party.share
        self._highest = max(self._highest, party.count)
        party.to_come += to_come - bill.to_come
        bill.done, bill.to_come = done, to_come
