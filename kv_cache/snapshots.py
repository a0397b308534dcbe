"""Snapshots: recurrent states at the end of a full block, which later sequences can resume from.

A snapshot has the key of that block. Its own blocks are cached and evicted like any others, as the
groups that follow the layer groups, but they come and go together.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from kv_cache.holdings import Holdings
from kv_cache.keys import mark_before
from kv_cache.pool import BlockPool

_SHARE_OF_POOL = 0.5


class _Snapshot(NamedTuple):
    blocks: Sequence[int]
    mark: bytes
    """The last mark that it covers, by which routing knows of it."""


class Snapshots:
    """The snapshots in the paged cache. A sequence's `keys` and a depth name one."""

    def __init__(self, pool: BlockPool, groups: range, holdings: Holdings | None) -> None:
        self._pool = pool
        self._groups = groups
        self._holdings = holdings
        self._by_key: OrderedDict[bytes, _Snapshot] = OrderedDict()
        """The next to make room for a new one comes first."""

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key

    def __len__(self) -> int:
        return len(self._by_key)

    @property
    def limit(self) -> int:
        """How many there may be. Only those that are in use can exceed it."""
        return max(2, int(_SHARE_OF_POOL * self._pool.size) // len(self._groups))

    def add(self, keys: Sequence[bytes], depth: int, blocks: Sequence[int]) -> None:
        """Publish blocks that the caller holds, unless there is such a snapshot already."""
        key, mark = keys[depth], mark_before(depth)
        if key in self._by_key:
            return
        for group, block in zip(self._groups, blocks, strict=True):
            self._pool.publish(block, key, group)
        self._by_key[key] = _Snapshot(blocks, keys[mark])
        if self._holdings:
            self._holdings.gain_snapshot(keys[mark], mark)
        while len(self._by_key) > self.limit and (unused := self._first_unused()):
            self.drop(unused)

    def use(self, key: bytes) -> Sequence[int]:
        """Its blocks. It is now the last to make room."""
        self._by_key.move_to_end(key)
        return self._by_key[key].blocks

    def demote(self, key: bytes) -> None:
        if key in self._by_key:
            self._by_key.move_to_end(key, last=False)

    def drop(self, key: bytes) -> None:
        blocks, mark = self._by_key.pop(key)
        self._pool.forget(blocks)
        if self._holdings and all(other.mark != mark for other in self._by_key.values()):
            self._holdings.drop_snapshot(mark)

    def _first_unused(self) -> bytes | None:
        is_held = self._pool.is_held
        return next(
            (key for key, each in self._by_key.items() if not is_held(each.blocks[0])), None
        )
