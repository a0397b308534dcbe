"""What a tier has to do. Its methods block, and raise when the store cannot be reached.

Threads, deadlines, checksums and outages are handled in `reader` and `writer`.
A stamp is the time of an entry's last use, in microseconds. The entry with the lowest
(stamp, -depth) is evicted first. A new entry never evicts one that ranks higher than itself.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import NamedTuple

from kv_cache.checksum import Bytes
from kv_cache.layout import KVLayout
from kv_cache.tiers.news import News


def full_groups(layout: KVLayout) -> set[int]:
    """The groups in which a block is of no use without all earlier ones."""
    return {index for index, group in enumerate(layout.groups) if group.window is None}


class Usage(NamedTuple):
    entries: int
    bytes_used: int


class Tier(ABC):
    location: str
    """For people to read; it holds no password."""
    size: int | None
    bytes_used: int = 0
    """The last known total, over every node that shares the tier."""
    evictions: int = 0
    look_up_batch: int = 2048
    """The most names in one call of `contains`. A miss among them can end the look-up."""
    batch_bytes: int = 2 * 2**20
    """How much to read or write at a time: little enough to stay in the processor's cache."""

    @cached_property
    def news(self) -> News:
        """For routing. A tier notes here the entries that it evicts, or finds when it starts."""
        return News()

    @abstractmethod
    def contains(self, names: Sequence[str]) -> list[bool]: ...

    @abstractmethod
    def read(
        self, names: Sequence[str], scratch: Bytes
    ) -> AbstractContextManager[list[Bytes | None]]:
        """Each entry's unverified bytes, valid inside the context. None is a missing entry.

        `scratch` has a row for each name, longer than a good entry. What is longer may be cut.
        """

    @abstractmethod
    def drop(self, names: Sequence[str]) -> None: ...

    def check(self, writing: bool) -> None:  # noqa: B027
        """Raise unless the tier can be read, or written."""

    def close(self) -> None:  # noqa: B027
        """Close the tier's connections."""


class SharedTier(Tier):
    """A tier outside the process. One thread at a time touches, writes and drops."""

    identity: str = ""
    """Tells this store from others, if the settings that lead to it do not."""

    @abstractmethod
    def touch(self, names: Sequence[str], stamp: int) -> list[bool]:
        """Raise the stamps of the entries that are there, and say which those are."""

    @abstractmethod
    def write(self, entries: Mapping[str, Bytes], stamp: int) -> int:
        """Store entries, each one atomically, evicting as needed. Returns how many were stored."""

    @abstractmethod
    def usage(self) -> Usage:
        """Count our entries, changing nothing."""

    @abstractmethod
    def clear(self) -> Usage:
        """Remove our entries, and nothing else. Returns what was removed."""
