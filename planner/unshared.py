"""A cache for requests that share nothing, which counts blocks instead of hashing them.

Hashing and indexing blocks takes much of a simulation's time. It changes no result unless a block
is asked for again, by another request or by the same one after a preemption or a move.
"""

from array import array
from collections.abc import Iterable

from benchmarks.load.workloads import Session
from kv_cache.keys import BlockRef
from kv_cache.layout import KVLayout
from kv_cache.manager import CacheManager, Sequence
from kv_cache.pool import BlockPool

_REF = BlockRef(b"", 0, 0, 0, 0)
_BLOCK = array("i", [0])


class KeysNeeded(Exception):
    """A request was preempted or has returned to a node, and may find some of its blocks again."""


def share_nothing(sessions: list[Session]) -> bool:
    """Keys are chained, so prompts that start differently have no block in common."""
    firsts = {
        next((piece.name for piece in prompt if piece.tokens), None)
        for session in sessions
        if len(session.turns) == 1 and not isinstance(prompt := session.turns[0].prompt, str)
    }
    return len(firsts) == len(sessions)


class _Count(BlockPool):
    """Needs no reference counts: a block is pinned only just before its one owner releases it."""

    def __init__(self, size: int) -> None:
        super().__init__(0)
        self.size = self.left = size

    def free_in(self, home: int) -> int:
        return self.left

    def hold(self, blocks: Iterable[int]) -> None:
        self.left -= len(list(blocks))

    def release(self, blocks: Iterable[int]) -> None:
        self.left += len(list(blocks))


class CountingCache(CacheManager):
    """For one group of layers with full attention, and loads that arrive whole."""

    pool: _Count

    def __init__(self, layout: KVLayout, blocks: int, max_model_len: int) -> None:
        super().__init__(layout, 0, max_model_len)
        self.pool = _Count(blocks)

    def free(self, sequence: Sequence) -> None:
        blocks = sequence.tables[0].blocks
        self.pool.left += len(blocks)
        del blocks[:]
        sequence.computed_tokens = 0

    def blocks_to_come(self, sequence: Sequence, tokens: int, chunk: int) -> int:
        needed = -(-min(tokens, self.max_model_len) // self.block_size)
        return max(0, needed - len(sequence.tables[0].blocks))

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        if tokens <= len(sequence.tables[0].blocks) * self.block_size:
            return True
        needed = self.blocks_to_come(sequence, tokens, 0)
        if needed > self.pool.left:
            return False
        self.pool.left -= needed
        sequence.tables[0].blocks += _BLOCK * needed
        return True

    def computed(self, sequence: Sequence, tokens: int) -> list[BlockRef]:
        sequence.computed_tokens = tokens
        return []

    def next_block_is_cached(self, sequence: Sequence, limit: int) -> bool:
        return False

    def take_hit(self, sequence: Sequence, limit: int) -> list[BlockRef]:
        return []

    def begin_load(self, sequence: Sequence, tokens: int) -> list[BlockRef] | None:
        needed = self.blocks_to_come(sequence, tokens, 0)
        if needed > self.pool.left:
            return None
        self.pool.left -= needed
        return [_REF] * needed

    def end_load(
        self, sequence: Sequence, tokens: int, refs: list[BlockRef], verified: int
    ) -> list[BlockRef]:
        assert verified == len(refs)
        sequence.tables[0].blocks += _BLOCK * verified
        return self.computed(sequence, tokens)
