"""Which rank holds a block, where ranks attend over different sequences.

MLA has one KV head, so ranks cannot split its cache by heads. With expert parallelism they split it
by blocks: each block lies whole on one rank of every stage, its *home*, and all of a sequence's
blocks have the same home. In any other node there is one home, which all ranks make up together.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from kv_cache.keys import mark_depths

_MOST_MARKS = 2**16


class Home(NamedTuple):
    """A node numbers its blocks through all homes in turn."""

    number: int = 0
    homes: int = 1

    def holds(self, block: int) -> bool:
        return block % self.homes == self.number

    def place(self, block: int) -> int:
        """Where a block lies in its home's memory."""
        return block // self.homes


ONLY_HOME = Home()


class RecentHomes:
    """Where prefixes were last used. A home's host tier may keep one after its paged cache."""

    def __init__(self) -> None:
        self._by_mark: OrderedDict[bytes, int] = OrderedDict()

    def note(self, keys: Sequence[bytes], home: int) -> None:
        for depth in mark_depths(0, len(keys)):
            self._by_mark[keys[depth]] = home
            self._by_mark.move_to_end(keys[depth])
        while len(self._by_mark) > _MOST_MARKS:
            self._by_mark.popitem(last=False)

    def blocks_in(self, home: int, keys: Sequence[bytes]) -> int:
        """The longest prefix of these blocks that was last used in this home."""
        depths = reversed(mark_depths(0, len(keys)))
        return next((depth + 1 for depth in depths if self._by_mark.get(keys[depth]) == home), 0)
