"""One tenant's jobs that wait in the proxy."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Container, Iterator

from proxy.dispatch.tracked_job import TrackedJob

_Entry = tuple[int, float, int, TrackedJob]


class Line:
    """Jobs wait by priority, and then by when their prompts would be done on a node of their own.

    So a short prompt passes a long one, but only if it arrives within the long one's own
    computing time: neither kind can starve the other. A request's prompts count one after another.
    """

    def __init__(self) -> None:
        self._order: list[_Entry] = []
        self._entries: dict[TrackedJob, _Entry] = {}
        self._added = 0
        self._tokens_by_group: Counter[str | None] = Counter()
        self.tokens = 0
        self.owed_tokens = 0.0
        """The line's share of the prompt tokens that have passed it."""
        self.last_start = 0.0
        """When a job last left the line, or the line was last empty."""

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[TrackedJob]:
        return iter(self._entries)

    def __contains__(self, tracked: TrackedJob) -> bool:
        return tracked in self._entries

    def first(self, skipped_groups: Container[str | None] = ()) -> TrackedJob | None:
        return next((e[-1] for e in self._order if e[-1].job.group not in skipped_groups), None)

    def add(self, tracked: TrackedJob, token_seconds: float) -> None:
        tokens, group = len(tracked.job.prompt), tracked.job.group
        ahead = self._tokens_by_group[group] if group else 0
        done_at = tracked.arrived + (ahead + tokens) * token_seconds
        self._added += 1
        self._entries[tracked] = (tracked.job.priority, done_at, self._added, tracked)
        insort(self._order, self._entries[tracked])
        self._tokens_by_group[group] += tokens
        self.tokens += tokens

    def discard(self, tracked: TrackedJob) -> None:
        if entry := self._entries.pop(tracked, None):
            del self._order[bisect_left(self._order, entry[:-1])]
            self.tokens -= len(tracked.job.prompt)
            self._tokens_by_group[group := tracked.job.group] -= len(tracked.job.prompt)
            if not self._tokens_by_group[group]:
                del self._tokens_by_group[group]
