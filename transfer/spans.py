"""What a carrier is asked to move, and how long it may take."""

from collections.abc import Iterable
from typing import Literal

Direction = Literal["read", "write"]
Span = tuple[int, int, int]
"""Local address, remote address, length."""

_SLOWEST_BYTES_PER_SECOND = 5e6


def seconds_for(spans: Iterable[Span], timeout: float) -> float:
    """A transfer with a frozen peer never ends by itself, so each has a deadline."""
    return timeout + sum(length for _, _, length in spans) / _SLOWEST_BYTES_PER_SECOND
