"""One manager per attention type: all block handling that depends on what a query can see."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable

from kv_cache.layout import LayerGroup
from kv_cache.pool import BlockPool

NO_BLOCK = -1


class BlockTable:
    """One sequence's blocks in one layer group, by depth. Those before `first` were dropped."""

    def __init__(self) -> None:
        self.blocks = array("i")
        self.first = 0

    @property
    def held(self) -> int:
        return len(self.blocks) - self.first


class TypeManager(ABC):
    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self.pool = pool
        self.block_size = block_size

    @abstractmethod
    def first_needed(self, position: int) -> int:
        """The depth of the first block that a query at this position attends to."""

    @abstractmethod
    def longest_hit(self, has: Callable[[int], bool], have: int, limit: int) -> int:
        """The longest prefix, in blocks, from which computing can resume. `have` are in place."""

    @abstractmethod
    def peak_blocks(self, tokens: int, chunk: int) -> int:
        """The most blocks that a sequence holds as it grows to `tokens`, `chunk` at a time."""

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def lacking(self, have: int, tokens: int) -> range:
        """The depths of the blocks needed to advance from `have` computed tokens to `tokens`."""
        first = max(have // self.block_size, self.first_needed(tokens))
        return range(first, self.blocks_for(tokens))

    def blocks_needed(self, table: BlockTable, tokens: int) -> int:
        return max(0, self.blocks_for(tokens) - len(table.blocks))

    def grow(self, table: BlockTable, tokens: int, home: int) -> None:
        table.blocks.extend(self.pool.take(home) for _ in range(self.blocks_needed(table, tokens)))

    def shrink(self, table: BlockTable, tokens: int) -> None:
        self._truncate(table, self.blocks_for(tokens))

    def drop_unneeded(self, table: BlockTable, position: int) -> None:
        """Release the blocks that no query from this position on attends to."""
        first = self.first_needed(position)
        if first > table.first:
            self.pool.release(table.blocks[table.first : first])
            table.blocks[table.first : first] = array("i", [NO_BLOCK]) * (first - table.first)
            table.first = first

    def skip_to(self, table: BlockTable, have: int, tokens: int, blocks: list[int]) -> None:
        """Go from `have` to `tokens` without computing, by holding the `lacking` blocks."""
        self.pool.hold(blocks)
        self._truncate(table, have // self.block_size)
        self.drop_unneeded(table, tokens)
        table.blocks.extend(blocks)

    def free(self, table: BlockTable) -> None:
        self._truncate(table, table.first)
        table.blocks, table.first = array("i"), 0

    def _truncate(self, table: BlockTable, depth: int) -> None:
        # Release the last block first, so that it is evicted before the prefix that it needs.
        self.pool.release(reversed(table.blocks[depth:]))
        del table.blocks[depth:]


class FullAttention(TypeManager):
    def first_needed(self, position: int) -> int:
        return 0

    def longest_hit(self, has: Callable[[int], bool], have: int, limit: int) -> int:
        return next((depth for depth in range(have, limit) if not has(depth)), limit)

    def peak_blocks(self, tokens: int, chunk: int) -> int:
        return self.blocks_for(tokens)


class SlidingWindow(TypeManager):
    def __init__(self, pool: BlockPool, block_size: int, window: int) -> None:
        super().__init__(pool, block_size)
        self.window = window

    def first_needed(self, position: int) -> int:
        return max(0, position - self.window + 1) // self.block_size

    def longest_hit(self, has: Callable[[int], bool], have: int, limit: int) -> int:
        # Search backwards. The longest hit ends with the first run of blocks that covers a window.
        hit = limit
        for depth in reversed(range(have, limit)):
            if depth < self.first_needed(hit * self.block_size):
                break
            if not has(depth):
                hit = depth
        return hit

    def peak_blocks(self, tokens: int, chunk: int) -> int:
        # A sequence holds its window, plus the chunk that it computes or a window that it loads.
        window = self.blocks_for(self.window) + 1
        return min(self.blocks_for(tokens), window + max(window, self.blocks_for(chunk)))


def manager_for(group: LayerGroup, pool: BlockPool, block_size: int) -> TypeManager:
    if group.window is None:
        return FullAttention(pool, block_size)
    return SlidingWindow(pool, block_size, group.window)
