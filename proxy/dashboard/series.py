"""Counts and latencies over time, in a fixed number of slots."""

from collections import Counter, deque
from collections.abc import Callable
from math import exp, floor, log
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_BUCKETS_PER_E = 25
"""The middle of a bucket is within about 2% of all that it holds."""


class Slots(Generic[T]):
    """One value for each of the last `count` periods of `step` seconds."""

    def __init__(self, step: int, count: int, new: Callable[[], T]) -> None:
        self.step = step
        self._count = count
        self._new = new
        self._slots: deque[tuple[int, T]] = deque(maxlen=count)

    def at(self, now: float) -> T:
        number = int(now // self.step)
        if not self._slots or self._slots[-1][0] < number:
            self._slots.append((number, self._new()))
        return self._slots[-1][1]

    def recent(self, now: float) -> list[tuple[int, T]]:
        """Each value with its age in periods, oldest first."""
        current = int(now // self.step)
        return [(current - n, value) for n, value in self._slots if current - n < self._count]


class Latencies:
    def __init__(self) -> None:
        self._buckets: dict[int, int] = {}

    def add(self, seconds: float) -> None:
        bucket = floor(log(seconds + 1e-6) * _BUCKETS_PER_E)
        self._buckets[bucket] = self._buckets.get(bucket, 0) + 1

    def merge(self, other: "Latencies") -> None:
        for bucket, count in other._buckets.items():
            self._buckets[bucket] = self._buckets.get(bucket, 0) + count

    def describe(self) -> dict[str, float | None]:
        return {"p50": self._quantile(0.5), "p99": self._quantile(0.99)}

    def _quantile(self, share: float) -> float | None:
        left = share * sum(self._buckets.values())
        for bucket in sorted(self._buckets):
            left -= self._buckets[bucket]
            if left <= 0:
                return exp((bucket + 0.5) / _BUCKETS_PER_E)
        return None


class Tally:
    """What happened in a stretch of time."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.counts: Counter[str] = Counter()
        self.first_token = Latencies()
        self.token_gap = Latencies()

    def merge(self, other: "Tally") -> None:
        self.seconds += other.seconds
        self.counts.update(other.counts)
        self.first_token.merge(other.first_token)
        self.token_gap.merge(other.token_gap)

    def describe(self) -> dict[str, Any]:
        return {
            "seconds": self.seconds,
            "counts": dict(self.counts),
            "first_token": self.first_token.describe(),
            "token_gap": self.token_gap.describe(),
        }
