"""Which rank holds a block, where ranks attend over different sequences.

MLA has one KV head, so ranks cannot split its cache by heads. With expert parallelism they split it
by blocks: each block lies whole on one rank of every stage, its *home*, and all of a sequence's
blocks have the same home. In any other node there is one home, which all ranks make up together.
"""

from typing import NamedTuple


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
