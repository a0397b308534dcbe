"""The marks that a tier was seen to hold or to lack, kept until the node collects them."""

import re
import threading
from collections import OrderedDict
from collections.abc import Iterable

from msgspec import Struct

from kv_cache.keys import is_mark

MAX_NEWS = 2**16

# A block's heads are stored and evicted together, so the first speaks for all of them.
_FIRST_HEAD = re.compile(r"([0-9a-f]{32})-([0-9]{1,10})-0-([0-9]{1,10})")


class Sighting(Struct, frozen=True, array_like=True, gc=False):
    key: bytes
    group: int
    depth: int
    held: bool


class TierReport(Struct, frozen=True):
    store: str | None
    """The same on all nodes that share the tier. None if it is not shared, or cannot be read."""
    sightings: list[Sighting]
    room: int
    """How many blocks it can be asked to check with the next report."""
    home: int = 0


class News:
    """Any thread may use it. Only the latest sighting of a block is kept."""

    def __init__(self) -> None:
        self._sightings = OrderedDict[tuple[bytes, int], Sighting]()
        self._lock = threading.Lock()

    def note(self, names: Iterable[str], held: bool) -> None:
        self.add(
            Sighting(bytes.fromhex(entry[1]), int(entry[2]), int(entry[3]), held)
            for entry in map(_FIRST_HEAD.fullmatch, names)
            if entry and is_mark(int(entry[3]))
        )

    def add(self, sightings: Iterable[Sighting]) -> None:
        for sighting in sightings:
            block = sighting.key, sighting.group
            with self._lock:
                self._sightings[block] = sighting
                self._sightings.move_to_end(block)
                if len(self._sightings) > MAX_NEWS:
                    self._sightings.popitem(last=False)

    def take(self, most: int) -> list[Sighting]:
        """The oldest first."""
        with self._lock:
            count = min(most, len(self._sightings))
            return [self._sightings.popitem(last=False)[1] for _ in range(count)]
